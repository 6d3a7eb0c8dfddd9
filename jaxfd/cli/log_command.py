"""Running a detector over a log, from a file or a stream: what `monitor` and `count` share."""

import argparse
import copy
import io
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Self, SupportsIndex, TextIO, TypeAlias, TypedDict

import numpy as np

from jaxfd.cli import output
from jaxfd.cli.forecasts import Forecasts, as_json
from jaxfd.cli.stream import StandardInput
from jaxfd.core.status import OnError, Status
from jaxfd.core.types import Array, Json
from jaxfd.detect.driver import Detector
from jaxfd.detect.results import FilterState, Trace
from jaxfd.io.checkpoint import load_state, read_beside, read_notes, write_checkpoint
from jaxfd.io.covered import Covered
from jaxfd.io.form import LogFormat
from jaxfd.io.model import NoPeriod
from jaxfd.io.reader import Bookmark, LogReader
from jaxfd.io.steps import Steps
from jaxfd.io.table import Lines, Verbatim, format_row, open_lines

_LONG_GAP = 100  # steps; a longer one is answered at once, so that gaps cannot pile up in memory

_AFTER_STATUS = "error", "expected_count", "count_std"  # so that older columns keep their places

_STATUS = {int(status): status.name.lower() for status in Status}

Columns: TypeAlias = dict[str, Iterable[object]]
"""A part of the table of results, by the names of its columns."""


class Where(TypedDict):
    """A step, with its time and its line in the log if it has them."""

    step: int
    time: str | None
    line: int | None


class BadStep(Where):
    """A step that could not be computed, and why."""

    status: str
    message: str


@dataclass
class Totals:
    """What the summary needs of the steps so far. Saved states hold these fields by name."""

    steps: int = 0
    skipped: int = 0
    first_skipped: BadStep | None = None
    failure: BadStep | None = None


class _FailedStep(ValueError):
    pass


class LogCommand:
    """One run of a command over a log.

    A file is one batch of entries, and a stream is a series of them. Both go through the
    detector's `run`, so their answers are the same.

    Args:
        settings: the options that a saved state must have been made with.
        files: those that have been read, apart from the log. No output may replace one.
    """

    reader_type: type[LogReader]
    totals: Totals
    trace: Trace  # of the latest batch
    unit: str | None = None  # in a fleet, the one that this copy of the command follows
    writes_header = True
    forecasts: Forecasts | None  # which all the units of a fleet share
    says_fit = False  # whether the text also says that the log fits the model, if it does

    def __init__(
        self, args: argparse.Namespace, form: LogFormat, settings: Json, files: Collection[str]
    ):
        self.args, self.settings, self.files = args, settings, files
        self.live, self.on_error = args.log == "-", args.on_error or "raise"
        options = {each.name for each in fields(form)} - {"readings", "inputs"}
        given = {name: getattr(args, name, None) for name in options}
        self.form = replace(form, **{name: v for name, v in given.items() if v is not None})
        self.bookmark: Json = None
        self.detector: Detector | None = None
        self.state: FilterState | None = None

    @property
    def policy(self) -> OnError:
        """The detector's `on_error`. Raising is left to `check`, which knows the line."""
        return "skip" if self.on_error == "skip" else "nan"

    @property
    def source(self) -> str:
        """The log, and in a fleet the unit, as an error names them."""
        return self.reader.table.lines.name + ("" if self.unit is None else f", unit {self.unit!r}")

    def build(self, first_batch: Steps | None) -> Detector:
        """Make the detector. There is no batch if the totals come from a saved state."""
        raise NotImplementedError

    def advance(self, entries: Steps) -> Columns:
        """Set `trace`, from `state`, add it to `totals`, and give the columns for these entries."""
        raise NotImplementedError

    def finish(self) -> None:
        """Do what must wait for the end of the log."""

    def summary(self) -> tuple[Mapping[str, object], list[str]]:
        """The result, for JSON and as lines of text."""
        raise NotImplementedError

    def draw(self, entries: Steps, path: Path) -> None:
        """Save a picture of `trace`."""
        raise NotImplementedError

    def for_unit(self, unit: str) -> Self:
        """A copy that follows one unit of a fleet from its start, and shares all that is built."""
        own = copy.copy(self)
        own.unit, own.totals, own.writes_header = unit, copy.deepcopy(self.totals), False
        return own

    def run_together(self, commands: Sequence[Self], steps: Steps) -> None:
        """Work out the traces of a fleet as one batch, for each unit's command to take."""

    def about_log(self) -> tuple[dict[str, object], str]:
        """What was read, for JSON and as a line of text."""
        raise NotImplementedError

    def brief(self) -> tuple[str, str]:
        """The verdict, and the gist of the summary in one line."""
        raise NotImplementedError

    def beside(self) -> dict[str, np.ndarray]:
        """Arrays to save with the detector's state."""
        return {}

    def run(self) -> int:
        """Do it all, and give the exit status."""
        args = self.args
        assert self.form.by is None, "`fleet.run` takes a log of several units"
        if self.live and args.plot:
            raise ValueError("--plot needs the whole log. Give it as a file")
        self.protect()
        if args.state and Path(args.state).exists():
            self._restore()
        self._first_step = self.totals.steps
        with output.staged(args.out, args.plot) as (self.out, picture):
            stopped = self.live and self._follow()
            if not self.live:
                self._read_file(picture)
            if self.totals.steps == self._first_step:
                if stopped:
                    raise KeyboardInterrupt
                if not self.totals.steps or args.plot:
                    rows = "new rows" if self.totals.steps else "rows"
                    raise ValueError(f"{self.reader.table.lines.name} has a header but no {rows}")
            self.finish()
        self._save()
        self.report(*self.result())
        if self.totals.failure:
            return output.UNKNOWN
        return output.INTERRUPTED if stopped else output.DONE

    def locate(self, entries: Steps, index: SupportsIndex) -> Where:
        """Where an entry of the current batch stands."""
        entry, step = entries[int(index)], self.totals.steps + int(index)
        return Where(step=step, time=entry["time"] or None, line=int(entry["line"]) or None)

    def check(self, entries: Steps, failed: Array) -> None:
        """Stop at the first step of `trace` that went wrong, or note it, by `on_error`."""
        totals, status = self.totals, np.asarray(self.trace.status)
        skipped = (status != 0) & ~failed

        def first(steps: Array) -> BadStep | None:
            if not steps.any():
                return None
            index = int(steps.argmax())
            where = self.locate(entries, index)
            cause = self.explain(entries[index], Status(status[index] or Status.INVALID_MODEL))
            if self.on_error == "raise":
                raise _FailedStep(f"{self.source}, {describe(where)}: {cause}")
            return BadStep(**where, status=_STATUS[status[index]], message=cause)

        totals.first_skipped = totals.first_skipped or first(skipped)
        totals.failure = totals.failure or first(failed)
        totals.skipped += int(skipped.sum())

    def explain(self, entry: np.void, status: Status) -> str:
        """Why an entry could not be used."""
        return status.message.replace('on_error="skip"', "--on-error skip")

    def protect(self) -> None:
        """Refuse outputs that would replace an input."""
        args = self.args
        output.protect(
            [*sorted(self.files), args.log], out=args.out, plot=args.plot, state=args.state
        )

    def _restore(self) -> dict[str, np.ndarray]:
        """Go on from the saved state, and give the arrays that `beside` saved with it."""
        notes = read_notes(self.args.state)
        if notes.get("settings") != self.settings:
            raise ValueError(
                f"{self.args.state} was not saved by this command with these settings. It has "
                f"{notes.get('settings', 'none')}. Use those, or another file"
            )
        self.totals, self.bookmark = replace(self.totals, **notes["tally"]), notes["place"]
        self.detector = self.build(None)
        self.state, arrays = (
            load_state(self.args.state, self.detector),
            read_beside(self.args.state),
        )
        if self.forecasts:
            self.forecasts.restore(arrays)
        return arrays

    def _save(self) -> None:
        if self.args.state and self.detector and self.state is not None:
            notes = {"settings": self.settings, "tally": vars(self.totals), "place": self.bookmark}
            arrays = self.beside() | (self.forecasts.export() if self.forecasts else {})
            write_checkpoint(self.args.state, self.detector, self.state, notes, arrays)

    def open(self, lines: Lines) -> LogReader:
        """Set `reader`, which reads down to the header."""
        fresh = Bookmark(covered=Covered() if self.args.state else None)
        bookmark = Bookmark.restore(self.bookmark) if self.bookmark else fresh
        self.reader = self.reader_type(lines, self.form, bookmark)
        return self.reader

    def _read_file(self, picture: Path | None) -> None:
        with open_lines(self.args.log, self.form.encoding) as lines:
            blocks = list(self.open(lines))
        for entries in blocks:
            self._answer(entries, asdict(self.reader.bookmark))
            if picture:
                self.draw(entries, picture)

    def _follow(self) -> bool:
        """Answer the rows as they come, and say whether a signal ended them."""
        pending: list[tuple[Steps, Json]] = []

        def catch_up(last: bool = False) -> None:
            rows, pending[:] = pending[:], []
            if not rows:
                return
            try:
                self._answer(np.concatenate([entries for entries, _ in rows]), rows[-1][1])
            except NoPeriod:
                if last or len(rows) > 1 or not self.reader.table.time:
                    raise
                pending[:] = rows  # The second row will show it.
            except _FailedStep:  # The rows above it still get their answers.
                for row in rows:
                    self._answer(*row)
            self._save()  # No more rows may come for hours. Those that wait meanwhile share a save.

        stream = StandardInput(catch_up)
        text = io.TextIOWrapper(stream, self.form.encoding, newline="")  # type: ignore[type-var]
        try:
            with stream.until_signal():
                try:
                    for entries in self.open(Lines(text, stream.name, live=True)):
                        pending.append((entries, asdict(self.reader.bookmark)))
                        if len(entries) > _LONG_GAP:
                            catch_up()
                finally:
                    catch_up(last=True)
        except (ValueError, OSError):
            self._save()
            raise
        return stream.stopped

    def _answer(self, entries: Steps, bookmark: Json) -> None:
        start = self.totals.steps
        if self.detector is None:
            self.detector = self.build(entries)
        if start == self._first_step:
            self.protect()  # Building the detector may have read more files.
        self.take(entries)
        self.totals.steps, self.bookmark = start + len(entries), bookmark

    def take(self, entries: Steps) -> None:
        """Answer a batch of entries, with a row for each."""
        start, results = self.totals.steps, self.advance(entries)
        self.state = self.trace.state
        self.note_forecasts(start, entries, self.trace.tails, self.trace.status)
        columns: Columns = {"step": range(start, start + len(entries))}
        if self.reader.table.time:
            columns["time"] = map(Verbatim, entries["time"])
        last = {name: results.pop(name) for name in [*results] if name.startswith(_AFTER_STATUS)}
        statuses = (_STATUS[code] for code in np.asarray(self.trace.status))
        columns |= results | {"status": statuses} | last
        if self.out or self.live:
            self._write_steps(columns)

    def note_forecasts(
        self, first: int, entries: Steps, tails: Array | None, status: Array
    ) -> None:
        """Keep the `tails` of some steps, for the check of the model."""
        if self.forecasts and tails is not None:
            self.forecasts.add(self.unit, first, entries, tails, status)

    @property
    def tables(self) -> list[TextIO]:
        """Where the rows of results go as CSV."""
        files = [self.out] if self.out else []
        return [*files, sys.stdout] if self.live and not self.args.json else files

    def write_header(self, names: Iterable[str]) -> None:
        """Begin the table of results, unless that has been done."""
        for file in self.tables if self.writes_header else ():
            file.write(format_row(["unit"] * (self.unit is not None) + [*names]))
        self.writes_header = False

    def write_row(self, cells: Iterable[object]) -> None:
        """Add to the table of results."""
        for file in self.tables:
            file.write(format_row(cells if self.unit is None else [self.unit, *cells]))

    def _write_steps(self, columns: Columns) -> None:
        self.write_header(columns)
        for row in zip(*map(_cells, columns.values()), strict=True):
            self.write_row(row)
            if self.live and self.args.json:
                print(output.to_json(dict(zip(columns, row, strict=True))))
        sys.stdout.flush()

    def result(self) -> tuple[dict[str, object], list[str]]:
        """The summary, with what was skipped and any failure."""
        result, lines = self.summary()
        skipped, failure = self.totals.first_skipped, self.totals.failure
        shared = {"skipped": self.totals.skipped, "first_skipped": skipped, "failure": failure}
        return {**result, **shared}, lines + self.troubles()

    def troubles(self) -> list[str]:
        """What was skipped and any failure, as lines of text."""
        totals, lines = self.totals, []
        if skipped := totals.first_skipped:
            lines.append(
                f"skipped {output.plural(totals.skipped, 'unusable reading')} "
                f"({skipped['status']}), the first at {describe(skipped)}"
            )
        if totals.failure:
            lines.append(f"FAILED at {describe(totals.failure)}: {totals.failure['message']}")
        return lines

    def report(self, result: dict[str, object], lines: list[str]) -> None:
        """Print a result and the check of the model, as JSON or as text."""
        check = self.forecasts and self.forecasts.check()
        result = result | {"model_check": check and as_json(check)}
        if check and (check.fits is False or self.says_fit):
            lines = [*lines, str(check)]
        if self.args.json:
            print(output.to_json(result | {"version": output.VERSION}), flush=True)
        else:
            file = sys.stderr if self.live else sys.stdout
            print(output.printable("\n".join(lines)), file=file, flush=True)


def describe(where: Where) -> str:
    """A place in the log, in words."""
    details = [f"time {where['time']}"] if where["time"] else []
    details.append(f"line {where['line']}" if where["line"] else "in a gap")
    return f"step {where['step']} ({', '.join(details)})"


def _cells(column: Iterable[object]) -> Iterable[object]:
    if isinstance(column, np.ndarray):
        return map(output.shortest if column.dtype.kind == "f" else int, column)
    return column
