"""`--by`: a command over a log of several units, with a result for each."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import jax
import numpy as np

from jaxfd.cli import output
from jaxfd.cli.log_command import LogCommand
from jaxfd.detect.results import Trace
from jaxfd.io.steps import Steps, unit_starts
from jaxfd.io.table import open_lines

VERDICTS = "alarm", "unknown", "no alarm"
"""The gravest first."""


def run(command: LogCommand) -> int:
    """Run a command over its log, by units if it has any, and give the exit status."""
    args = command.args
    if command.form.by is None:
        return command.run()
    if command.live or args.state:
        raise ValueError("--by needs the whole log: give a file, and no --state")
    refuse_plot(command.form.by, args.plot)
    command.protect()
    with open_lines(args.log, command.form.encoding) as lines:
        blocks = list(command.open(lines))
    if not blocks:
        raise ValueError(f"{lines.name} has a header but no rows")
    with output.staged(args.out, None) as (command.out, _):
        units = _follow(command, blocks[0])
    command.report(*_result(command, units))
    return output.UNKNOWN if any(unit.totals.failure for unit in units) else output.DONE


def refuse_plot(by: str | None, plot: str | None) -> None:
    """A fleet has no one picture."""
    if by is not None and plot:
        raise ValueError("--plot draws one run. Leave it out, or give a log of one unit")


def gravest(verdicts: Iterable[str]) -> str:
    """Of several verdicts."""
    return min(verdicts, key=VERDICTS.index)


def split_steps(steps: Steps) -> list[Steps]:
    """Those of each unit."""
    return np.split(steps, np.flatnonzero(unit_starts(steps))[1:])


def split_trace(trace: Trace, steps: Steps) -> list[Trace]:
    """Each unit's part of the trace of a batch, without the padding."""
    whole = jax.tree.map(np.asarray, trace._replace(state=None, times=None))

    def part(run: int, length: int) -> Trace:
        return jax.tree.map(lambda a: a[run, :length] if a.ndim > 1 else a[run], whole)

    return [part(run, len(own)) for run, own in enumerate(split_steps(steps))]


def _follow(command: LogCommand, steps: Steps) -> list[LogCommand]:
    """A copy of the command for each unit, which has taken that unit's steps."""
    parts, units = split_steps(steps), list[LogCommand]()
    for part in parts:
        unit = (units[-1] if units else command).for_unit(part["unit"][0])
        with _naming(unit):
            unit.detector = unit.build(part)
        units.append(unit)
    command.protect()  # Building the detectors may have read more files.
    units[0].writes_header = True
    units[0].run_together(units, steps)
    for unit, part in zip(units, parts, strict=True):
        with _naming(unit):
            unit.take(part)
            unit.totals.steps = len(part)
            unit.finish()
    return units


@contextmanager
def _naming(unit: LogCommand) -> Iterator[None]:
    """Let a refusal say which unit it is about."""
    try:
        yield
    except ValueError as error:
        if not str(error).startswith(unit.source):
            error.args = (f"{unit.source}: {error}",)
        raise


def _result(command: LogCommand, units: list[LogCommand]) -> tuple[dict[str, object], list[str]]:
    """The result for the whole fleet, for JSON and as lines of text."""
    for count in {"steps", "missing", "filled"} & vars(command.totals).keys():
        setattr(command.totals, count, sum(getattr(unit.totals, count) for unit in units))
    about, line = command.about_log()
    lines = [f"{output.plural(len(units), 'unit')} by column {command.form.by!r}, with {line}"]
    rows, verdicts = [], []
    for unit in units:
        verdict, gist = unit.brief()
        rows.append({"unit": unit.unit, "verdict": verdict} | unit.result()[0])
        lines.append(f"  {unit.unit} ({output.plural(unit.totals.steps, 'step')}): {gist}")
        lines += [f"    {trouble}" for trouble in unit.troubles()]
        verdicts.append(verdict)
    lines.append(", ".join(f"{v}: {verdicts.count(v):,}" for v in VERDICTS if v in verdicts))
    return {"verdict": gravest(verdicts), "by": command.form.by, "units": rows} | about, lines
