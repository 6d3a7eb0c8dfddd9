"""The `jaxfd` command."""

import argparse
import io
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Sequence
from typing import NoReturn

from jaxfd import __version__
from jaxfd.cli import check, count, monitor, select, verify
from jaxfd.cli.output import BAD_INPUT, INTERRUPTED, USAGE, complain
from jaxfd.cli.stream import on_signals


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        complain("error", f"{message}. See {self.prog} --help")
        self.exit(USAGE)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command with `argv`, or the process's own arguments, and give its exit status."""
    parser = _Parser(prog="jaxfd", description="Fault detection under noisy sensors.")
    parser.add_argument("--version", action="version", version=f"jaxfd {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    modules = {
        "check": check,
        "monitor": monitor,
        "count": count,
        "select": select,
        "verify": verify,
    }
    for name, module in modules.items():
        command = commands.add_parser(name, help=module.HELP, description=module.HELP)
        module.configure(command)
        group = command.add_argument_group("output")
        group.add_argument("--json", action="store_true", help="print JSON")
        group.add_argument("--out", metavar="FILE.csv", help="write the table")
        if module is not verify:
            group.add_argument("--plot", metavar="FILE.png", help="draw a picture: png, svg or pdf")
        group.add_argument("--traceback", action="store_true", help="show an error in full")
    args = parser.parse_args(argv)

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings(), on_signals(signal.default_int_handler):
            warnings.showwarning = lambda message, *_, **__: complain("warning", str(message))
            return args.run(args)
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # The reader has gone, and Python must not flush to it at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return BAD_INPUT
    except (Exception, SystemExit) as error:
        if args.traceback:
            traceback.print_exc()
        complain("error", _explain(error, getattr(args, "model", None)))
        return BAD_INPUT


def _explain(error: BaseException, model: str | None) -> str:
    """The gist of an error, with the line of the model file that it came through, if any."""
    text, *rest = str(error).strip().splitlines() or [""]
    if text.endswith(":") and rest:
        text += f" {rest[0].strip()}"
    lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == model]
    if isinstance(error, SyntaxError) and error.filename == model:
        text, lines = error.msg, [error.lineno]
    if not (text and isinstance(error, ValueError | OSError | ImportError)):
        text = f"{type(error).__name__}: {text}".removesuffix(": ")
        if not lines:
            text += " (--traceback shows where)"
    return f"{model}, line {lines[-1]}: {text}" if lines else text
