"""Finding a log's time column, and the time that passes from one row to the next."""

import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import cache
from itertools import cycle
from typing import NamedTuple
from zoneinfo import ZoneInfo, available_timezones

from dateutil import parser

from jaxfd.io.numbers import Numbers, is_missing, meanings
from jaxfd.io.table import Row, Table, column_key, quote

_UNITS = "s|secs?|seconds?|ms|us|ns|mins?|minutes?|h|hrs?|hours?|d|days?|utc|local"
_TIME_NAME = re.compile(
    rf"((elapsed|unix|epoch)?time(stamp)?|datetime|date|elapsed|epoch|zeit)({_UNITS}|[(\[/].*)?"
    r"|t[(\[](s|ms|min|h)[)\]]|seconds|minutes|hours"
)
_LIKELY_NAME = re.compile(r"ts?|secs?|second|minute|hour|days?|(sim|log|rel)[a-z]*time|time[a-z]+")
_COUNTER_NAME = re.compile(r"step|sample|index|unnamed:0|")
_DAY_AND_MONTH = re.compile(r"(?<![\d/.:-])(\d\d?)([/.-])(\d\d?)\2(\d{4}|\d\d)(?!\d)")
_COMPACT = re.compile(r"((?:19|20)\d\d(?:0[1-9]|1[0-2])[0-3]\d)(\d{4}|\d{6})?")
_DURATION = re.compile(r"(?:(\d{1,5}) days?,? )?(\d{1,6}):([0-5]\d)(?::([0-5]\d(?:[.,]\d+)?))?")
_DATED = re.compile(r"\d:\d\d|\d{4}[-/.]\d\d?|[^\W\d]{3}\W+(\d\d?\W+)?\d{4}|\d-[^\W\d]{3}-\d\d")
_EPOCH = datetime(1970, 1, 1)


def find_time(table: Table, first: Row, taken: Collection[int]) -> list[int]:
    """The column that holds the time, or those of the date and the time of day, if any."""
    free = [i for i, name in enumerate(table.header) if i not in taken or name.lower() == "time"]
    named = [i for i in free if table.header[i] == "t" or _has_name(table, i, _TIME_NAME)]
    dated = [i for i in free if not meanings(first.cells[i]) and is_date(first.cells[i])]
    counters = [i for i in free if _has_name(table, i, _COUNTER_NAME) and meanings(first.cells[i])]
    likely = [i for i in free if i == 0 and _has_name(table, i, _LIKELY_NAME)]
    days = [i for i in {*named, *dated} if ":" not in first.cells[i] and is_date(first.cells[i])]
    hours = [i for i in dated if re.match(r"\d\d?:", first.cells[i])]
    if len(days) == len(hours) == 1:
        return days + hours
    found = [i for i in named if i in dated] or named or dated or likely or counters[:1]
    if len(found) > 1:
        raise table.lines.error(
            table.header_line,
            f"{' and '.join(repr(table.header[i]) for i in found)} could each be the time. "
            "Name one, with time_column (the option --time-column)",
        )
    return found


def counts_rows(table: Table, first: Row, place: int) -> bool:
    """Whether a column numbers the rows, as `step` or the index of a frame does."""
    cell = first.cells[place]
    return _has_name(table, place, _COUNTER_NAME) and cell.isdecimal() and not is_date(cell)


def is_date(text: str) -> bool:
    """Whether the text is a date or a time of day."""
    return any(_parse(text, dayfirst) for dayfirst in (True, False))


@dataclass
class Calendar:
    """Turns dates into the seconds between them.

    01/02/2024 is followed both as day first and as month first, until a date rules one out. Only
    intervals matter, so the doubt is an error only once the two disagree on an interval.

    Attributes:
        orders: the values of "day first" that fit every date so far.
        timezone: the zone of times that carry no UTC offset.
        latest: the previous time under each order, in ISO form.
    """

    orders: list[bool]
    timezone: str | None = None
    latest: dict[str, str] = field(default_factory=dict)

    @classmethod
    def stated(cls, dayfirst: bool | None, timezone: str | None) -> "Calendar":
        """Start from the user's word, if any."""
        if timezone is not None and timezone not in available_timezones():
            raise ValueError(f'unknown timezone {timezone!r}. Use a name such as "Europe/Paris"')
        return cls([True, False] if dayfirst is None else [bool(dayfirst)], timezone)

    def learn(self, texts: Iterable[str]) -> None:
        """Rule out an order of day and month by dates such as 13/02/2024."""
        for text in texts:
            if len(self.orders) == 1:
                return
            if match := _DAY_AND_MONTH.search(text):
                fits = {True: int(match[3]) <= 12, False: int(match[1]) <= 12 and match[2] != "."}
                self.orders = [order for order in self.orders if fits[order]] or self.orders

    def advance(self, text: str, strict: bool) -> tuple[datetime, float | None]:
        """The time, and the seconds since any previous one: the most, unless `strict`."""
        orders = self.orders if _DAY_AND_MONTH.search(text) else self.orders[:1]
        moments, intervals = [], set[float]()
        for order in orders:
            if (now := _parse(text, order)) is None:
                raise ValueError(
                    f"{quote(text)} is not a time. Correct it, or delete a row of totals or notes"
                )
            latest = self.latest.get(str(order))
            before = datetime.fromisoformat(latest) if latest else None
            now = self._localise(now, before)
            if before and (now.tzinfo is None) != (before.tzinfo is None):
                raise ValueError(
                    "some times have a UTC offset and others have none. State the zone of the "
                    "others, with timezone (the option --timezone)"
                )
            moments.append(now)
            if before:
                intervals.add((now - before).total_seconds())
        if strict and len(intervals) > 1:
            raise ValueError(
                f"in {quote(text)} the day may come first, or the month. State which, with "
                "dayfirst=True or False (the options --dayfirst and --no-dayfirst)"
            )
        self.latest = {
            str(order): now.isoformat() for order, now in zip(self.orders, cycle(moments))
        }
        return moments[0], max(intervals, default=None)

    def _localise(self, now: datetime, before: datetime | None) -> datetime:
        if now.tzinfo or self.timezone is None:
            return now
        first, second = (now.replace(tzinfo=ZoneInfo(self.timezone), fold=fold) for fold in (0, 1))
        # The hour that is lived twice is in its second round once the first lies behind.
        return second if before and first.timestamp() <= before.timestamp() else first


class Tick(NamedTuple):
    """The time of a row: as written, as a value, and since the row above if there is one."""

    label: str
    moment: datetime | float
    interval: float | None

    def check_gap(self) -> None:
        """Refuse a gap in local times that a change of the clocks could have made or lengthened."""
        end, seconds = self.moment, self.interval or 0
        if isinstance(end, datetime) and not end.tzinfo and end.year > 1970 and seconds > 3600:
            start = end - timedelta(seconds=seconds)
            if any(zone.utcoffset(start) != zone.utcoffset(end) for zone in _zones()):
                raise ValueError(
                    "the times skip where some countries change their clocks. State the log's "
                    'zone, with timezone="Europe/Paris" or "UTC", say (the option --timezone)'
                )

    def earlier(self, share: float) -> str:
        """A label for the time that lies a share of the interval before this one."""
        back = share * (self.interval or 0)
        if not isinstance(self.moment, datetime):
            return f"{self.moment - back:.15g}"
        if _DAY_AND_MONTH.search(self.label) or self.moment.year == _EPOCH.year:
            return f"{back:.15g} s before {self.label}"  # The date may be in doubt, or unknown.
        fixed = datetime.fromisoformat(self.moment.isoformat())
        return str(fixed - timedelta(seconds=back))


@dataclass
class Timeline:
    """Follows a time column of numbers or of dates, which may never run backwards.

    Attributes:
        dated: whether the column holds dates, once that is known.
        label, number: the previous time as written, and its value if it is a number.
    """

    calendar: Calendar
    dated: bool | None = None
    label: str = ""
    number: float | None = None

    def advance(
        self, table: Table, row: Row, places: list[int], numbers: Numbers, *, strict: bool
    ) -> Tick:
        """The time of the next row. If `strict`, the interval must be certain and above 0."""
        label = time_label(row, places)
        if any(is_missing(row.cells[place]) for place in places):
            raise table.error(row, places[0], "the time is missing. Fill it in, or delete the row")
        if self.dated is None:
            self.dated = bool(_COMPACT.fullmatch(label)) or not meanings(label)
        if self.dated:
            try:
                tick = Tick(label, *self.calendar.advance(label, strict))
            except ValueError as error:
                raise table.error(row, places[0], error) from None
        else:
            now = numbers.read(table, row, places[0])
            tick = Tick(label, now, None if self.number is None else now - self.number)
            self.number = now
        if tick.interval is not None and (tick.interval < 0 or (strict and tick.interval == 0)):
            hint = ""
            if not isinstance(tick.moment, datetime):
                hint = ". If this is no time, set time_column (--time-column, --no-time-column)"
            elif tick.moment.year == _EPOCH.year:
                hint = ". If they pass midnight, add the dates"
            elif not tick.moment.tzinfo:
                hint = ". If the clocks went back, state the timezone"
            raise table.error(
                row,
                places[0],
                f"the time {'runs backwards' if tick.interval else 'repeats'}, from "
                f"{quote(self.label)} to {quote(label)}. Sort the rows, and keep each once{hint}",
            )
        self.label = label
        return tick


def time_label(row: Row, places: list[int]) -> str:
    """A row's time as written."""
    return " ".join(row.cells[place] for place in places)


def _has_name(table: Table, place: int, pattern: re.Pattern[str]) -> bool:
    return bool(pattern.fullmatch(column_key(table.header[place])))


@cache
def _zones() -> list[ZoneInfo]:
    return [ZoneInfo(name) for name in available_timezones()]


def _parse(text: str, dayfirst: bool) -> datetime | None:
    """A time, if the text is one. A duration or a time of day is counted from 1970."""
    if len(text) > 64:
        return None
    if match := _DURATION.fullmatch(text):
        days, hours, minutes, seconds = (
            float(part.replace(",", ".")) for part in match.groups("0")
        )
        return _EPOCH + timedelta(days=days, hours=hours, minutes=minutes, seconds=seconds)
    if match := _COMPACT.fullmatch(text):
        text = f"{match[1]}T{match[2] or '00'}"
    elif text.isdigit():
        return None
    elif match := _DAY_AND_MONTH.search(text):
        day, month = (match[1], match[3]) if dayfirst else (match[3], match[1])
        if int(month) > 12:
            return None
        year = match[4] if len(match[4]) == 4 else datetime.strptime(match[4], "%y").year
        text = text.replace(match[0], f"{year}-{month:0>2}-{day:0>2}")
    with suppress(ValueError):
        return datetime.fromisoformat(text)
    if _DATED.search(text):
        # dateutil would take UTC+1 for an hour west, and names such as CET by this machine's zone.
        text = re.sub(r"(UTC|GMT)(?=[+-])", "", text)
        with suppress(ValueError, ArithmeticError):
            moment = parser.parse(text, default=_EPOCH, tzinfos=lambda name, offset: offset)
            if moment.tzinfo:
                moment.astimezone(UTC)  # refuses an offset of a day or more
            return moment
    return None
