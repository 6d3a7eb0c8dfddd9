"""The rows that a saved state has covered, so that none counts again when a log repeats it."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import NamedTuple

from jaxfd.io.table import Row

REMEMBERED = 64
"""The rows that are known one by one: at the end, and at the start of each part of the log."""

PARTS = 8
"""The latest files or streams whose starts are known, beside the first."""

_WIDTH = 8  # characters in the mark of one row

Cells = Callable[[Row], Sequence[str]]


class End(NamedTuple):
    """Of the last row that is covered: whether another has its time, and why one cannot follow."""

    has_time: Callable[[Row], bool]
    lateness: Callable[[Row], ValueError | None]


class _Start(NamedTuple):
    """A place from which covered rows might come again, and the marks of the first of them."""

    rows: int
    chain: str | None
    marks: list[str]


@dataclass
class Covered:
    """Short hashes of rows, in plain strings so that a copy for each row is cheap.

    Attributes:
        rows: how many there have been.
        chain: a hash of them all.
        last: the marks of the latest.
        parts: for each part, the `rows` and the `chain` before it and the marks of its first rows.
        repeats: how many of the latest have had one time.
    """

    rows: int = 0
    chain: str = ""
    last: str = ""
    parts: list[str] = field(default_factory=list)
    repeats: int = 0

    def begin_part(self) -> None:
        """Note that the next row is the first of a file or a stream."""
        self.parts = [*self.parts[:1], *self.parts[1:][-PARTS:], f"{self.rows},{self.chain},"]

    def add(self, cells: Sequence[str], same_time: bool) -> None:
        """Note a row."""
        own = mark(cells)
        for index, part in enumerate(self.parts):
            if len(part) - part.rindex(",") <= REMEMBERED * _WIDTH:
                self.parts[index] += own
        self.rows, self.chain = self.rows + 1, _chained(self.chain, own)
        self.last = (self.last + own)[-REMEMBERED * _WIDTH :]
        self.repeats = 1 + self.repeats * same_time

    def ends_with(self, cells: Sequence[str]) -> bool:
        """Whether this may be the latest row. A state of version 1 does not know."""
        return not self.last or self.last.endswith(mark(cells))

    def new_rows(
        self, rows: Iterator[Row], cells: Cells, end: End | None, symbols: bool
    ) -> Iterator[Row]:
        """The rows of a log that have yet to be covered. A log with no times has no `end`."""
        rows, again = self._pass_over(rows, cells, end is not None, symbols)
        if not again:
            self.begin_part()
        if again or end is None or not (first := next(rows, None)):
            return rows
        if not (error := end.lateness(first)):
            return chain([first], rows)
        self.parts.pop()
        repeats = 0
        for row in chain([first], rows) if self.repeats or not symbols else ():
            if end.has_time(row):
                repeats += 1
                if repeats >= self.repeats and self.ends_with(cells(row)):
                    return rows
            elif not end.lateness(row):
                break
        raise ValueError(
            f"{error}. A log may go back before the end of the saved state only if it holds the "
            "state's last row again"
        )

    def _pass_over(
        self, rows: Iterator[Row], cells: Cells, timed: bool, symbols: bool
    ) -> tuple[Iterator[Row], bool]:
        """The rows that follow any which repeat a part or the end, and whether there were such.

        Args:
            rows: those of a log.
            cells: gives the cells of a row that are read.
            timed, symbols: whether those hold a time, and whether they hold a symbol.
        """
        starts, seen = self._starts(timed, symbols), []
        for row in rows if starts else ():
            seen.append(row)
            count, own = len(seen), mark(cells(row))
            starts = [start for start in starts if start.marks[count - 1 : count] in ([own], [])]
            if all(len(start.marks) <= count for start in starts):
                break
        if not starts or not seen:
            return chain(seen, rows), False
        start = starts[0]
        known = self._identifies(start, [mark(cells(row)) for row in seen], timed, symbols)
        if len(start.marks) > len(seen) and not known:  # It ended while it looked alike by chance.
            return iter(seen), False
        if not known:
            raise seen[0].error(
                "this log begins with rows like those that the saved state has covered, and "
                "nothing shows whether they are the same ones. Give every row a time or a `step` "
                "of its own, or start afresh"
            )
        rows, hashed, left = chain(seen, rows), start.chain or "", self.rows - start.rows
        for row in islice(rows, left):
            hashed, left = _chained(hashed, mark(cells(row))), left - 1
        if left or (start.chain is not None and hashed != self.chain):
            raise seen[0].error(
                "this log begins with rows that the saved state has covered, but "
                f"{'ends before' if left else 'differs from'} the rest of them. Give the whole "
                "log or only its new rows, or start afresh"
            )
        return rows, True

    def _starts(self, timed: bool, symbols: bool) -> list[_Start]:
        """The earliest first. Without times, only varied readings show an overlap at the end."""
        parts = (part.split(",") for part in self.parts)
        starts = [
            _Start(int(rows), before, _marks(first)) for rows, before, first in parts if first
        ]
        last = _marks(self.last)
        ends = [_Start(self.rows - n, None, last[-n:]) for n in range(len(last), 0, -1)]
        ends = [end for end in ends if timed or (not symbols and len(set(end.marks)) > 3)]
        return sorted(starts + ends, key=lambda start: start.rows)

    def _identifies(self, start: _Start, marks: list[str], timed: bool, symbols: bool) -> bool:
        """Whether new rows could not well be these by chance."""
        if timed:  # Symbols may share a time.
            return not symbols or start.chain is not None or len(start.marks) > self.repeats
        if symbols:
            return len(set(marks)) > 1 and len(marks) == REMEMBERED
        return len(set(marks)) > 2


def mark(cells: Sequence[str]) -> str:
    """A short hash of a row."""
    return hashlib.blake2b("\n".join(cells).encode(errors="replace"), digest_size=4).hexdigest()


def _chained(before: str, own: str) -> str:
    return hashlib.blake2b((before + own).encode(), digest_size=12).hexdigest()


def _marks(text: str) -> list[str]:
    return [text[i : i + _WIDTH] for i in range(0, len(text), _WIDTH)]
