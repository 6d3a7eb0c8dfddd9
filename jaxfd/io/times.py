"""Finding a log's time column, and the time that passes from one row to the next."""

import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import cache
from zoneinfo import ZoneInfo, available_timezones

from dateutil import parser

from jaxfd.io.numbers import is_missing, meanings
from jaxfd.io.table import Row, Table, column_key, quote

_UNITS = "s|secs?|seconds?|ms|us|ns|mins?|minutes?|h|hrs?|hours?|d|days?|utc|local"
_TIME_NAME = re.compile(
    rf"((elapsed|unix|epoch)?time(stamp)?|datetime|date|elapsed|epoch|zeit)({_UNITS}|[(\[/].*)?"
    r"|t[(\[](s|ms|min|h)[)\]]|seconds|minutes|hours"
)
_COUNTER_NAME = re.compile(r"step|sample|index|unnamed:0|")
_DAY_AND_MONTH = re.compile(r"(?<![\d/.:-])(\d\d?)([/.-])(\d\d?)\2(\d{4}|\d\d)(?!\d)")
_COMPACT = re.compile(r"((?:19|20)\d\d(?:0[1-9]|1[0-2])[0-3]\d)(\d{4}|\d{6})?")
_DURATION = re.compile(r"(?:(\d{1,5}) days?,? )?(\d{1,6}):([0-5]\d)(?::([0-5]\d(?:[.,]\d+)?))?")
_DATED = re.compile(r"\d:\d\d|\d{4}[-/.]\d\d?|[^\W\d]{3}\W+(\d\d?\W+)?\d{4}|\d-[^\W\d]{3}-\d\d")
_EPOCH = datetime(1970, 1, 1)


def find_time(table: Table, first: Row, taken: Collection[int]) -> list[int]:
    """The column that holds the time, or those of the date and the time of day, if any."""
    free = [i for i in range(len(table.header)) if i not in taken]
    named = [i for i in free if table.header[i] == "t" or _has_name(table, i, _TIME_NAME)]
    dated = [i for i in free if not meanings(first.cells[i]) and is_date(first.cells[i])]
    counters = [i for i in free if _has_name(table, i, _COUNTER_NAME) and meanings(first.cells[i])]
    days = [i for i in {*named, *dated} if ":" not in first.cells[i] and is_date(first.cells[i])]
    hours = [i for i in dated if re.match(r"\d\d?:", first.cells[i])]
    if len(days) == len(hours) == 1:
        return days + hours
    found = [i for i in named if i in dated] or named or dated or counters[:1]
    if len(found) > 1:
        raise table.lines.error(
            table.header_line,
            f"{' and '.join(repr(table.header[i]) for i in found)} could each be the time. "
            "Name one, with time_column (the option --time-column)",
        )
    return found


def is_counter(table: Table, place: int) -> bool:
    """Whether a column's name says that it numbers the rows."""
    return _has_name(table, place, _COUNTER_NAME)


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

    def advance(self, text: str) -> float | None:
        """The seconds since the previous time, or None for the first."""
        self.learn([text])
        intervals = set()
        for order in self.orders:
            now, before = _parse(text, order), self.previous(order)
            if now is None:
                raise ValueError(
                    "the time is missing. Fill it in, or delete the row"
                    if is_missing(text)
                    else f"{quote(text)} is not a time like those above it. Correct it, or "
                    "delete a row of totals or notes"
                )
            now = self._localise(now, before)
            if before and (now.tzinfo is None) != (before.tzinfo is None):
                raise ValueError(
                    "some times have a UTC offset and others have none. State the zone of the "
                    "others, with timezone (the option --timezone)"
                )
            intervals.add((now - before).total_seconds() if before else None)
            self.latest[str(order)] = now.isoformat()
        if len(intervals) > 1:
            raise ValueError(
                f"in {quote(text)} the day may come first, or the month. State which, with "
                "dayfirst=True or False (the options --dayfirst and --no-dayfirst)"
            )
        return intervals.pop()

    def previous(self, order: bool | None = None) -> datetime | None:
        """The latest time."""
        text = self.latest.get(str(self.orders[0] if order is None else order))
        return datetime.fromisoformat(text) if text else None

    def check_gap(self, seconds: float) -> None:
        """Refuse a gap in local times that a change of the clocks could have made or lengthened."""
        end = self.previous()
        if end is None or end.tzinfo or end.year == _EPOCH.year or seconds <= 3600:
            return
        start = end - timedelta(seconds=seconds)
        if any(zone.utcoffset(start) != zone.utcoffset(end) for zone in _zones()):
            raise ValueError(
                "the times skip where some countries change their clocks. State the log's zone, "
                'with timezone="Europe/Paris" or "UTC", say (the option --timezone)'
            )

    def _localise(self, now: datetime, before: datetime | None) -> datetime:
        if now.tzinfo or self.timezone is None:
            return now
        first, second = (now.replace(tzinfo=ZoneInfo(self.timezone), fold=fold) for fold in (0, 1))
        # The hour that is lived twice is in its second round once the first lies behind.
        return second if before and first.timestamp() <= before.timestamp() else first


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
