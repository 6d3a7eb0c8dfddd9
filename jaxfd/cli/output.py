"""What the commands print and write, and their exit statuses."""

import json
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import SupportsFloat, TextIO

from jaxfd.core.files import atomic_path

VERSION = 1
"""Of the JSON that the commands print."""

DONE, BAD_INPUT, USAGE, UNKNOWN, INTERRUPTED = 0, 1, 2, 3, 130


def complain(kind: str, message: str) -> None:
    """Print one line on standard error."""
    print(f"jaxfd: {kind}: {printable(' '.join(message.splitlines()))}", file=sys.stderr)


def printable(text: str) -> str:
    """Text in which a name from a file cannot steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def to_json(value: object) -> str:
    """Strict JSON on one line, with null for NaN and infinity."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None))


def shortest(value: SupportsFloat) -> float:
    """A NumPy float as the Python float with the fewest digits that stand for it."""
    return float(str(value))


def plural(number: int, noun: str) -> str:
    """Such as "1 step" and "2,000 steps"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def protect(inputs: Iterable[str], **outputs: str | None) -> None:
    """Refuse an output that cannot be written, or is an input or another output by any path."""
    taken = {_identity(path): f"the input {path}" for path in inputs}
    with suppress(OSError, AttributeError):  # Standard input may be a file under another name.
        taken[_identity(sys.stdin.fileno())] = "standard input"
    for option, path in outputs.items():
        if path is None:
            continue
        if path in ("", "-"):
            raise ValueError(f"--{option} needs the name of a file")
        if (identity := _identity(path)) in taken:
            raise ValueError(f"--{option} {path} would overwrite {taken[identity]}. Name another")
        with suppress(_Tried), atomic_path(path) as scratch:  # Fail now, not after the work.
            if option.startswith("plot") and scratch.suffix.lower() not in (".png", ".svg", ".pdf"):
                raise ValueError(f"--{option} {path} must end in .png, .svg or .pdf")
            raise _Tried
        taken[identity] = f"--{option} {path}"


@contextmanager
def staged(out: str | None, plot: str | None) -> Iterator[tuple[TextIO | None, Path | None]]:
    """An open table and a path for the picture, which take their places if all goes well."""
    with ExitStack() as stack:
        table, picture = (stack.enter_context(atomic_path(p)) if p else None for p in (out, plot))
        file = stack.enter_context(table.open("w", encoding="utf-8", newline="")) if table else None
        yield file, picture


class _Tried(Exception):
    pass


def _identity(path: str | int) -> object:
    try:
        status = os.stat(path)
    except OSError:
        return os.path.normcase(os.path.realpath(str(path)))
    return status.st_dev, status.st_ino
