"""Running a detector over a log, from a file or a stream: what `monitor` and `count` share."""

import argparse
import io
import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import numpy as np

from jaxfd.cli.output import (
    DONE,
    INTERRUPTED,
    UNKNOWN,
    VERSION,
    plural,
    printable,
    protect,
    staged,
    to_json,
)
from jaxfd.cli.stream import StandardInput
from jaxfd.core.status import OnError, Status
from jaxfd.io.checkpoint import load_state, read_notes, write_checkpoint
from jaxfd.io.form import LogFormat
from jaxfd.io.readers import Entry, Place, Reader
from jaxfd.io.table import Lines, Verbatim, format_row, open_lines

SAVE_EVERY = 1.0
"""The least seconds between two saves of a stream's state."""

_LONG_GAP = 100  # steps; a longer one is answered at once, so that gaps cannot pile up in memory

Columns = dict[str, Any]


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

    Attributes:
        tally: what the summary needs of the steps so far. It is saved with the state.
    """

    reader_type: type[Reader]
    on_error: str = "raise"

    def __init__(self, args: argparse.Namespace, form: LogFormat, settings: dict[str, Any]):
        self.args, self.live = args, args.log == "-"
        options = ("time_column", "decimal", "dayfirst", "timezone", "period", "hold")
        given = {name: getattr(args, name, None) for name in options}
        self.form = replace(form, **{name: v for name, v in given.items() if v is not None})
        self.settings = settings
        self.tally: dict[str, Any] = {
            "steps": 0,
            "skipped": 0,
            "first_skipped": None,
            "failure": None,
        }
        self.place: dict[str, Any] | None = None
        self.detector: Any = None
        self.state: Any = None

    @property
    def policy(self) -> OnError:
        """The detector's `on_error`. Raising is left to `check`, which knows the line."""
        return "skip" if self.on_error == "skip" else "nan"

    def build(self) -> Any:
        """Make the detector, once there is a first batch or a saved tally."""
        raise NotImplementedError

    def inputs(self) -> Iterable[str]:
        """The files that have been read, apart from the log."""
        raise NotImplementedError

    def begin(self, entries: list[Entry]) -> None:
        """Take note of the very first batch."""

    def advance(self, entries: list[Entry]) -> Columns:
        """Move `state` and `tally` on, and give the table's columns for these entries."""
        raise NotImplementedError

    def summary(self) -> tuple[dict[str, Any], list[str]]:
        """The result, for JSON and as lines of text."""
        raise NotImplementedError

    def figure(self, entries: list[Entry]) -> Any:
        """The picture of the latest batch."""
        raise NotImplementedError

    def run(self) -> int:
        """Do it all, and give the exit status."""
        args = self.args
        if self.live and args.plot:
            raise ValueError("--plot needs the whole log. Give it as a file")
        self._protect()
        if args.state and Path(args.state).exists():
            self._restore()
        self._first_step = self.tally["steps"]
        with staged(args.out, args.plot) as (self._table, picture):
            stopped = self.live and self._follow()
            if not self.live:
                self._read_file(picture)
            if self.tally["steps"] == self._first_step:
                if stopped:
                    raise KeyboardInterrupt
                raise ValueError(f"{self.reader.table.lines.name} has a header but no rows")
        self._save()
        self._report()
        return UNKNOWN if self.tally["failure"] else INTERRUPTED if stopped else DONE

    def locate(self, entries: list[Entry], index: int | np.integer) -> dict[str, Any]:
        """Where an entry of the current batch stands."""
        line, label, _ = entries[index]
        return {
            "step": self.tally["steps"] + int(index),
            "time": label or None,
            "line": line or None,
        }

    def check(self, entries: list[Entry], status: np.ndarray, failed: np.ndarray) -> None:
        """Stop at the first step that could not be computed, or tally it, by `on_error`."""
        for kind, steps in ("first_skipped", (status != 0) & ~failed), ("failure", failed):
            if steps.any() and self.tally[kind] is None:
                index = int(steps.argmax())
                where = self.locate(entries, index)
                cause = self.explain(entries[index], Status(status[index] or Status.INVALID_MODEL))
                if self.on_error == "raise":
                    raise _FailedStep(f"{self.reader.table.lines.name}, {describe(where)}: {cause}")
                self.tally[kind] = where | {"status": _STATUS[status[index]], "message": cause}
        self.tally["skipped"] += int(((status != 0) & ~failed).sum())
        self._status = status

    def explain(self, entry: Entry, status: Status) -> str:
        """Why an entry could not be used."""
        return status.message.replace('on_error="skip"', "--on-error skip")

    def _protect(self) -> None:
        args = self.args
        protect([*self.inputs(), args.log], out=args.out, plot=args.plot, state=args.state)

    def _restore(self) -> None:
        notes = read_notes(self.args.state)
        if notes.get("settings") != self.settings:
            raise ValueError(
                f"{self.args.state} was not saved by this command with these settings. It has "
                f"{notes.get('settings', 'none')}. Use those, or another file"
            )
        self.tally, self.place = notes["tally"], notes["place"]
        self.detector = self.build()
        self.state = load_state(self.args.state, self.detector)

    def _save(self) -> None:
        if self.args.state and self.state is not None:
            notes = {"settings": self.settings, "tally": self.tally, "place": self.place}
            write_checkpoint(self.args.state, self.detector, self.state, notes)

    def _open(self, lines: Lines) -> Reader:
        place = Place.restore(self.place) if self.place else None
        self.reader = self.reader_type(lines, self.form, live=self.live, place=place)
        return self.reader

    def _read_file(self, picture: Path | None) -> None:
        with open_lines(self.args.log) as lines:
            entries = [entry for row in self._open(lines) for entry in row]
        if entries:
            self._answer(entries, self.reader.place.save())
            if picture:
                self.figure(entries).savefig(picture)

    def _follow(self) -> bool:
        """Answer the rows as they come, and say whether a signal ended them."""
        pending: list[tuple[list[Entry], dict[str, Any]]] = []
        due = 0.0

        def catch_up() -> None:
            nonlocal due
            rows, pending[:] = pending[:], []
            if not rows:
                return
            try:
                self._answer([entry for entries, _ in rows for entry in entries], rows[-1][1])
            except _FailedStep:  # The rows above it still get their answers.
                for row in rows:
                    self._answer(*row)
            if time.monotonic() > due:
                self._save()
                due = time.monotonic() + SAVE_EVERY

        stream = StandardInput(catch_up)
        text = io.TextIOWrapper(stream, encoding="utf-8", newline="")  # type: ignore[type-var]
        try:
            with stream.until_signal():
                try:
                    for entries in self._open(Lines(text, stream.name)):
                        pending.append((entries, self.reader.place.save()))
                        if len(entries) > _LONG_GAP:
                            catch_up()
                finally:
                    catch_up()
        except (ValueError, OSError):
            self._save()
            raise
        return stream.stopped

    def _answer(self, entries: list[Entry], place: dict[str, Any]) -> None:
        start = self.tally["steps"]
        if self.detector is None:
            self.begin(entries)
            self.detector = self.build()
        if start == self._first_step:
            self._protect()  # Building the detector may have read more files.
        results = self.advance(entries)
        self.tally["steps"], self.place = start + len(entries), place
        columns: Columns = {"step": range(start, self.tally["steps"])}
        if self.reader.time:
            columns["time"] = (Verbatim(entry.time) for entry in entries)
        columns |= results | {"status": (_STATUS[code] for code in self._status)}
        if self._table or self.live:
            self._write(columns, header=start == self._first_step)

    def _write(self, columns: Columns, *, header: bool) -> None:
        files = [self._table] if self._table else []
        if self.live and not self.args.json:
            files.append(sys.stdout)
        for file in files if header else ():
            file.write(format_row(columns))
        for row in zip(*map(_cells, columns.values()), strict=True):
            for file in files:
                file.write(format_row(row))
            if self.live and self.args.json:
                print(to_json(dict(zip(columns, row, strict=True))))
        sys.stdout.flush()

    def _report(self) -> None:
        result, lines = self.summary()
        skipped, failure = self.tally["first_skipped"], self.tally["failure"]
        if self.args.json:
            shared = {name: self.tally[name] for name in ("skipped", "first_skipped", "failure")}
            print(to_json({**result, **shared, "version": VERSION}), flush=True)
            return
        if skipped:
            lines.append(
                f"skipped {plural(self.tally['skipped'], 'unusable reading')} "
                f"({skipped['status']}), the first at {describe(skipped)}"
            )
        if failure:
            lines.append(f"FAILED at {describe(failure)}: {failure['message']}")
        print(printable("\n".join(lines)), file=sys.stderr if self.live else sys.stdout, flush=True)


def describe(where: dict[str, Any]) -> str:
    """A place in the log, in words."""
    details = [f"time {where['time']}"] if where["time"] else []
    details.append(f"line {where['line']}" if where["line"] else "in a gap")
    return f"step {where['step']} ({', '.join(details)})"


def shortest(value: Any) -> float:
    """A NumPy float as the Python float with the fewest digits that stand for it."""
    return float(str(value))


def _cells(column: Any) -> Iterator[Any]:
    if isinstance(column, np.ndarray):
        return map(shortest if column.dtype.kind == "f" else int, column)
    return iter(column)


_STATUS = {int(status): status.name.lower() for status in Status}
