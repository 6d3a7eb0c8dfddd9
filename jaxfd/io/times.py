"""Finding a log's time column, and the time that passes from one row to the next."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from itertools import takewhile
from typing import NamedTuple

import pandas as pd

from jaxfd.io.clock import JITTER
from jaxfd.io.dates import COMPACT, DAY_AND_MONTH, EPOCH, Calendar, clocks_may_change, is_date
from jaxfd.io.numbers import NumberFormat, is_missing, meanings
from jaxfd.io.table import Row, column_key, quote

_SECONDS = {
    **{"ns": 1e-9, "us|μs": 1e-6, "ms|msecs?|millis(econds)?": 1e-3, "s|secs?|seconds?": 1.0},
    **{"mins?|minutes?": 60.0, "h|hrs?|hours?": 3600.0, "d|days?": 86400.0},
}
_UNITS = "|".join([*_SECONDS, "utc", "local"])
_TIME_NAME = re.compile(
    rf"((elapsed|unix|epoch)?time(stamp)?|datetime|date|elapsed|epoch|zeit)({_UNITS}|[(\[/].*)?"
    r"|t[(\[](s|ms|min|h)[)\]]|seconds|minutes|hours"
)
_LIKELY_NAME = re.compile(
    r"t(s|ms|sec)?|secs?|second|minute|hour|days?|year|stamp|(sim|log|rel)[a-z]*time|time[a-z]+"
)
_COUNTER_NAME = re.compile(r"step|sample|index|unnamed:0|")
_DATE_PARTS = ("year", "month", "day", "hour", "minute", "second")


def find_time(first: Row, taken: Collection[int]) -> list[int]:
    """The column that holds the time, or the columns that hold its parts, if any."""
    table, keys = first.table, first.table.keys
    free = [i for i, name in enumerate(table.header) if i not in taken or name.lower() == "time"]
    named = [i for i in free if table.header[i] == "t" or _TIME_NAME.fullmatch(keys[i])]
    dated = [i for i in free if not meanings(first.cells[i]) and is_date(first.cells[i])]
    counters = [i for i in free if _COUNTER_NAME.fullmatch(keys[i]) and meanings(first.cells[i])]
    likely = [i for i in free if i == 0 and _LIKELY_NAME.fullmatch(keys[i])]
    days = [i for i in {*named, *dated} if ":" not in first.cells[i] and is_date(first.cells[i])]
    hours = [i for i in dated if re.match(r"\d\d?:", first.cells[i])]
    if len(days) == len(hours) == 1:
        return days + hours
    by_key = {keys[i]: i for i in free}
    parts = [by_key[name] for name in takewhile(by_key.__contains__, _DATE_PARTS)]
    if len(parts) >= 3 and not dated and is_date(time_label(first, parts)):
        return parts
    found = [i for i in named if i in dated] or named or dated or likely or counters[:1]
    if len(found) > 1:
        raise table.lines.error(
            f"{' and '.join(repr(table.header[i]) for i in found)} could each be the time. "
            "Name one, with time_column (the option --time-column)",
            table.header_line,
        )
    return found


def counts_rows(first: Row, index: int) -> bool:
    """Whether a column numbers the rows, as `step` or the index of a frame does."""
    cell, key = first.cells[index], first.table.keys[index]
    return bool(_COUNTER_NAME.fullmatch(key)) and cell.isdecimal() and not is_date(cell)


def holds_dates(first: Row, indices: list[int]) -> bool:
    """Whether the times are dates or times of day, and not plain numbers."""
    label = time_label(first, indices)
    if COMPACT.fullmatch(label):  # such as 20240131, which is also a number
        return not re.search("unix|epoch", first.table.keys[indices[0]])
    return not meanings(label)


def unit_of(name: str) -> float | None:
    """The seconds in the unit that a name such as `time (min)` or `hours` ends in."""
    key = column_key(name)
    for unit, seconds in _SECONDS.items():
        if re.search(rf"(^t?|time|stamp|elapsed|epoch|zeit|[(\[/])({unit})[)\]]?$", key):
            return seconds
    return None


class OutOfOrder(ValueError):
    """A time that runs backwards, or repeats where it may not."""


class RowTime(NamedTuple):
    """The time of a row: as written, as a value, and since the row above if there is one."""

    label: str
    moment: datetime | float
    interval: float | None

    def check_gap(self, period: float) -> None:
        """Refuse a gap that may come from how the times are written, and not from missing rows."""
        end, gap = self.moment, self.interval or 0
        if not isinstance(end, datetime):
            rolls_over = round(gap - period) in (40, 4040) and end % 100 < period  # 1259, 1300
            if rolls_over and re.fullmatch(r"\d{3,6}", self.label):
                raise ValueError(
                    f"{quote(self.label)} may be a time of day, or come after a gap. Write times "
                    "of day with colons, or else add a row in the gap"
                )
        # An hour more or less cannot change the number of periods if they are long.
        elif (
            not end.tzinfo
            and end.year > 1970
            and gap > 3600 > JITTER * period
            and clocks_may_change(end - timedelta(seconds=gap), end)
        ):
            raise ValueError(
                "the times skip where some countries change their clocks. State the log's "
                'zone, with timezone="Europe/Paris" or "UTC", say (the option --timezone)'
            )

    def before(self, share: float) -> tuple[str, datetime | float]:
        """The label and the value of the time that lies a share of the interval before this one."""
        back = share * (self.interval or 0)
        if not isinstance(self.moment, datetime):
            return f"{self.moment - back:.15g}", self.moment - back
        moment = datetime.fromisoformat(self.moment.isoformat()) - timedelta(seconds=back)
        if DAY_AND_MONTH.search(self.label) or self.moment.year == EPOCH.year:
            return f"{back:.15g} s before {self.label}", moment  # The date is in doubt, or unknown.
        return str(moment), moment


@dataclass
class Timeline:
    """Follows a time column of numbers or of dates, which may never run backwards.

    Attributes:
        dated: whether the column holds dates, once that is known.
        label, number: the previous time as written, and its value if it is a number.
    """

    calendar: Calendar = field(default_factory=Calendar)
    dated: bool | None = None
    label: str = ""
    number: float | None = None

    def advance(self, row: Row, indices: list[int], numbers: NumberFormat, strict: bool) -> RowTime:
        """The time of the next row. If `strict`, the interval must be certain and above 0."""
        label = time_label(row, indices)
        if any(is_missing(row.cells[index]) for index in indices):
            raise row.cell_error(indices[0], "the time is missing. Fill it in, or delete the row")
        if self.dated is None:
            self.dated = holds_dates(row, indices)
        if self.dated:
            try:
                time = RowTime(label, *self.calendar.advance(label, strict))
            except ValueError as error:
                raise row.cell_error(indices[0], error) from None
        else:
            now = numbers.read(row, indices[0])
            time = RowTime(label, now, None if self.number is None else now - self.number)
            self.number = now
        if time.interval is not None and (time.interval < 0 or (strict and time.interval == 0)):
            hint = ""
            if not isinstance(time.moment, datetime):
                hint = ". If this is no time, set time_column (--time-column, --no-time-column)"
            elif time.moment.year == EPOCH.year:
                hint = ". If they pass midnight, add the dates"
            elif not time.moment.tzinfo:
                hint = ". If the clocks went back, state the timezone"
            refusal = row.cell_error(
                indices[0],
                f"the time {'runs backwards' if time.interval else 'repeats'}, from "
                f"{quote(self.label)} to {quote(label)}. Sort the rows, and keep each once{hint}",
            )
            raise OutOfOrder(*refusal.args)
        self.label = label
        return time

    def index(self, labels: list[str], moments: list[datetime | float | None]) -> pd.Index:
        """The times as numbers or dates. Where the date is unknown or in doubt, as written."""
        first, last = moments[0], moments[-1]
        if not isinstance(first, datetime) or not isinstance(last, datetime):
            return pd.Index(moments)
        if first.year == EPOCH.year or self.calendar.in_doubt:
            return pd.Index(labels)
        if first.tzinfo is None:
            return pd.DatetimeIndex(moments)
        zone = self.calendar.timezone or (last.tzinfo if first.tzinfo == last.tzinfo else "UTC")
        return pd.to_datetime(moments, utc=True).tz_convert(zone)


def time_label(row: Row, indices: list[int]) -> str:
    """A row's time as written."""
    cells = [row.cells[index] for index in indices]
    if len(cells) < 3:
        return " ".join(cells)
    date, clock = ([cell.zfill(2) for cell in part] for part in (cells[:3], cells[3:]))
    return f"{'-'.join(date)} {':'.join(clock)}{':00' * (len(clock) == 1)}".strip()
