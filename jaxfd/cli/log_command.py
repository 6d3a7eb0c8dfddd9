"""Running a detector over a log, from a file or a stream: what `monitor` and `count` share."""

import argparse
import io
import sys
from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import SupportsIndex, TextIO, TypeAlias, TypedDict, get_args

import numpy as np

from jaxfd.cli import output
from jaxfd.cli.stream import StandardInput
from jaxfd.core.status import OnError, Status
from jaxfd.core.types import Array, Json
from jaxfd.detect.driver import Detector
from jaxfd.detect.results import FilterState, Trace
from jaxfd.io.checkpoint import load_state, read_notes, write_checkpoint
from jaxfd.io.covered import Covered
from jaxfd.io.form import LogFormat
from jaxfd.io.logs import Bookmark, LogEntry, LogReader
from jaxfd.io.model import NoPeriod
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


def configure_log(parser: argparse.ArgumentParser) -> None:
    """Add the log and the options for reading it."""
    parser.add_argument("log", metavar="LOG.csv", help="the log, or - to follow standard input")
    parser.add_argument(
        "--on-error",
        choices=get_args(OnError),
        help="at a step that cannot be computed: stop (raise, the default), give no result from "
        "there on (nan), or count the reading as missing (skip)",
    )
    parser.add_argument(
        "--state", metavar="FILE", help="go on from this saved state if it exists, and save to it"
    )
    group = parser.add_argument_group("where the log leaves room for doubt")
    group.add_argument("--time-column", metavar="NAME", help="the column of times")
    group.add_argument(
        "--no-time-column", dest="time_column", action="store_const", const=False, help="use none"
    )
    group.add_argument("--decimal", choices=[".", ","], metavar="MARK", help="the mark: . or ,")
    group.add_argument(
        "--dayfirst", action=argparse.BooleanOptionalAction, help="01/02/2024 is in February"
    )
    group.add_argument("--timezone", metavar="ZONE", help="of local times, such as Europe/Paris")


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

    def __init__(
        self, args: argparse.Namespace, form: LogFormat, settings: Json, files: Collection[str]
    ):
        self.args, self.settings, self.files = args, settings, files
        self.live, self.on_error = args.log == "-", args.on_error or "raise"
        options = ("time_column", "decimal", "dayfirst", "timezone", "period", "hold")
        given = {name: getattr(args, name, None) for name in options}
        self.form = replace(form, **{name: v for name, v in given.items() if v is not None})
        self.bookmark: Json = None
        self.detector: Detector | None = None
        self.state: FilterState | None = None

    @property
    def policy(self) -> OnError:
        """The detector's `on_error`. Raising is left to `check`, which knows the line."""
        return "skip" if self.on_error == "skip" else "nan"

    def build(self, first_batch: list[LogEntry]) -> Detector:
        """Make the detector. The batch is empty if the totals come from a saved state."""
        raise NotImplementedError

    def advance(self, entries: list[LogEntry]) -> Columns:
        """Set `trace`, from `state`, add it to `totals`, and give the columns for these entries."""
        raise NotImplementedError

    def finish(self) -> None:
        """Do what must wait for the end of the log."""

    def summary(self) -> tuple[Mapping[str, object], list[str]]:
        """The result, for JSON and as lines of text."""
        raise NotImplementedError

    def draw(self, entries: list[LogEntry], path: Path) -> None:
        """Save a picture of `trace`."""
        raise NotImplementedError

    def beside(self) -> dict[str, np.ndarray]:
        """Arrays to save with the detector's state."""
        return {}

    def run(self) -> int:
        """Do it all, and give the exit status."""
        args = self.args
        if self.live and args.plot:
            raise ValueError("--plot needs the whole log. Give it as a file")
        self._protect()
        if args.state and Path(args.state).exists():
            self._restore()
        self._first_step = self.totals.steps
        with output.staged(args.out, args.plot) as (self._table, picture):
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
        self._report()
        if self.totals.failure:
            return output.UNKNOWN
        return output.INTERRUPTED if stopped else output.DONE

    def locate(self, entries: list[LogEntry], index: SupportsIndex) -> Where:
        """Where an entry of the current batch stands."""
        entry, step = entries[index], self.totals.steps + int(index)
        return Where(step=step, time=entry.time or None, line=entry.line or None)

    def check(self, entries: list[LogEntry], failed: Array) -> None:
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
                raise _FailedStep(f"{self.reader.table.lines.name}, {describe(where)}: {cause}")
            return BadStep(**where, status=_STATUS[status[index]], message=cause)

        totals.first_skipped = totals.first_skipped or first(skipped)
        totals.failure = totals.failure or first(failed)
        totals.skipped += int(skipped.sum())

    def explain(self, entry: LogEntry, status: Status) -> str:
        """Why an entry could not be used."""
        return status.message.replace('on_error="skip"', "--on-error skip")

    def _protect(self) -> None:
        args = self.args
        output.protect(
            [*sorted(self.files), args.log], out=args.out, plot=args.plot, state=args.state
        )

    def _restore(self) -> None:
        notes = read_notes(self.args.state)
        if notes.get("settings") != self.settings:
            raise ValueError(
                f"{self.args.state} was not saved by this command with these settings. It has "
                f"{notes.get('settings', 'none')}. Use those, or another file"
            )
        self.totals, self.bookmark = replace(self.totals, **notes["tally"]), notes["place"]
        self.detector = self.build([])
        self.state = load_state(self.args.state, self.detector)

    def _save(self) -> None:
        if self.args.state and self.detector and self.state is not None:
            notes = {"settings": self.settings, "tally": vars(self.totals), "place": self.bookmark}
            write_checkpoint(self.args.state, self.detector, self.state, notes, self.beside())

    def _open(self, lines: Lines) -> LogReader:
        fresh = Bookmark(covered=Covered() if self.args.state else None)
        bookmark = Bookmark.restore(self.bookmark) if self.bookmark else fresh
        self.reader = self.reader_type(lines, self.form, bookmark)
        return self.reader

    def _read_file(self, picture: Path | None) -> None:
        with open_lines(self.args.log) as lines:
            entries = [entry for row in self._open(lines) for entry in row]
        if entries:
            self._answer(entries, asdict(self.reader.bookmark))
            if picture:
                self.draw(entries, picture)

    def _follow(self) -> bool:
        """Answer the rows as they come, and say whether a signal ended them."""
        pending: list[tuple[list[LogEntry], Json]] = []

        def catch_up(last: bool = False) -> None:
            rows, pending[:] = pending[:], []
            if not rows:
                return
            try:
                self._answer([entry for entries, _ in rows for entry in entries], rows[-1][1])
            except NoPeriod:
                if last or len(rows) > 1 or not self.reader.time:
                    raise
                pending[:] = rows  # The second row will show it.
            except _FailedStep:  # The rows above it still get their answers.
                for row in rows:
                    self._answer(*row)
            self._save()  # No more rows may come for hours. Those that wait meanwhile share a save.

        stream = StandardInput(catch_up)
        text = io.TextIOWrapper(stream, encoding="utf-8", newline="")  # type: ignore[type-var]
        try:
            with stream.until_signal():
                try:
                    for entries in self._open(Lines(text, stream.name, live=True)):
                        pending.append((entries, asdict(self.reader.bookmark)))
                        if len(entries) > _LONG_GAP:
                            catch_up()
                finally:
                    catch_up(last=True)
        except (ValueError, OSError):
            self._save()
            raise
        return stream.stopped

    def _answer(self, entries: list[LogEntry], bookmark: Json) -> None:
        start = self.totals.steps
        if self.detector is None:
            self.detector = self.build(entries)
        if start == self._first_step:
            self._protect()  # Building the detector may have read more files.
        self.take(entries)
        self.totals.steps, self.bookmark = start + len(entries), bookmark

    def take(self, entries: list[LogEntry]) -> None:
        """Answer a batch of entries, with a row for each."""
        start, results = self.totals.steps, self.advance(entries)
        self.state = self.trace.state
        columns: Columns = {"step": range(start, start + len(entries))}
        if self.reader.time:
            columns["time"] = (Verbatim(entry.time) for entry in entries)
        last = {name: results.pop(name) for name in [*results] if name.startswith(_AFTER_STATUS)}
        statuses = (_STATUS[code] for code in np.asarray(self.trace.status))
        columns |= results | {"status": statuses} | last
        if self._table or self.live:
            self._write_steps(columns, header=start == self._first_step)

    @property
    def tables(self) -> list[TextIO]:
        """Where the rows of results go as CSV."""
        files = [self._table] if self._table else []
        return [*files, sys.stdout] if self.live and not self.args.json else files

    def _write_steps(self, columns: Columns, *, header: bool) -> None:
        files = self.tables
        for file in files if header else ():
            file.write(format_row(columns))
        for row in zip(*map(_cells, columns.values()), strict=True):
            for file in files:
                file.write(format_row(row))
            if self.live and self.args.json:
                print(output.to_json(dict(zip(columns, row, strict=True))))
        sys.stdout.flush()

    def _report(self) -> None:
        result, lines = self.summary()
        skipped, failure = self.totals.first_skipped, self.totals.failure
        if self.args.json:
            shared = {"skipped": self.totals.skipped, "first_skipped": skipped, "failure": failure}
            print(output.to_json({**result, **shared, "version": output.VERSION}), flush=True)
            return
        if skipped:
            lines.append(
                f"skipped {output.plural(self.totals.skipped, 'unusable reading')} "
                f"({skipped['status']}), the first at {describe(skipped)}"
            )
        if failure:
            lines.append(f"FAILED at {describe(failure)}: {failure['message']}")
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
