"""Dates as people write them, with no guess at what 01/02/2024 means."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import cache
from itertools import cycle
from zoneinfo import ZoneInfo, available_timezones

from dateutil import parser

from jaxfd.io.table import quote

DAY_AND_MONTH = re.compile(r"(?<![\d/.:-])(\d\d?)([/.-])(\d\d?)\2(\d{4}|\d\d)(?!\d)")
COMPACT = re.compile(r"((?:19|20)\d\d(?:0[1-9]|1[0-2])[0-3]\d)((?:[01]\d|2[0-4])(?:\d\d){0,2})?")
_DURATION = re.compile(r"(?:(\d{1,5}) days?,? )?(\d{1,6}):([0-5]\d)(?::([0-5]\d(?:[.,]\d+)?))?")
_DATED = re.compile(r"\d:\d\d|\d{4}[-/.]\d\d?|[^\W\d]{3}\W+(\d\d?\W+)?\d{4}|\d-[^\W\d]{3}-\d\d")
_MINUTES = re.compile(r"\d\d?:[0-5]\d[.,]\d+")  # how a spreadsheet shows fractions of a second
_END_OF_DAY = re.compile(r"(?<=[ T])24(?=:00)|(?<=T)24")
_NEARLY_A_YEAR = 360 * 86400
EPOCH = datetime(1970, 1, 1)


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

    orders: list[bool] = field(default_factory=lambda: [True, False])
    timezone: str | None = None
    latest: dict[str, str] = field(default_factory=dict)

    @property
    def in_doubt(self) -> bool:
        """Whether the last date could be another, by the order of its day and month."""
        return len(set(self.latest.values())) > 1

    def state(self, dayfirst: bool | None, timezone: str | None) -> None:
        """Take the user's word, if any."""
        if timezone is not None and timezone not in _zones():
            raise ValueError(f'unknown timezone {timezone!r}. Use a name such as "Europe/Paris"')
        self.orders = self.orders if dayfirst is None else [bool(dayfirst)]
        self.timezone = timezone

    def learn(self, texts: Iterable[str]) -> None:
        """Rule out an order of day and month by dates such as 13/02/2024."""
        for text in texts:
            if len(self.orders) == 1:
                return
            if match := DAY_AND_MONTH.search(text):
                fits = {True: int(match[3]) <= 12, False: int(match[1]) <= 12 and match[2] != "."}
                self.orders = [order for order in self.orders if fits[order]] or self.orders

    def advance(self, text: str, strict: bool) -> tuple[datetime, float | None]:
        """The time, and the seconds since any previous one: the most, unless `strict`."""
        match = DAY_AND_MONTH.search(text)
        orders = self.orders if match else self.orders[:1]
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
        if match and len(match[4]) == 2 and min(map(abs, intervals), default=0) > _NEARLY_A_YEAR:
            raise ValueError(f"in {quote(text)} the year may come first. Write it with four digits")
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


def clocks_may_change(start: datetime, end: datetime) -> bool:
    """Whether any country changed its clocks between two local times."""
    return any(zone.utcoffset(start) != zone.utcoffset(end) for zone in _zones().values())


@cache
def _zones() -> dict[str, ZoneInfo]:
    return {name: ZoneInfo(name) for name in available_timezones()}


def _parse(text: str, dayfirst: bool) -> datetime | None:
    """A time, if the text is one. A duration or a time of day is counted from 1970."""
    if len(text) > 64:
        return None
    if match := _DURATION.fullmatch(
        "0:" + "0" * (text[1] == ":") + text if _MINUTES.fullmatch(text) else text
    ):
        days, hours, minutes, seconds = (
            float(part.replace(",", ".")) for part in match.groups("0")
        )
        return EPOCH + timedelta(days=days, hours=hours, minutes=minutes, seconds=seconds)
    if match := COMPACT.fullmatch(text):
        text = f"{match[1]}T{match[2] or '00'}"
    elif text.isdigit():
        return None
    elif match := DAY_AND_MONTH.search(text):
        day, month = (match[1], match[3]) if dayfirst else (match[3], match[1])
        if int(month) > 12:
            return None
        year = match[4] if len(match[4]) == 4 else datetime.strptime(match[4], "%y").year
        text = text.replace(match[0], f"{year}-{month:0>2}-{day:0>2}")
    text, late = _END_OF_DAY.subn("00", text, count=1)
    with suppress(ValueError, ArithmeticError):
        return datetime.fromisoformat(text) + timedelta(days=late)
    if _DATED.search(text):
        # dateutil would take UTC+1 for an hour west, and names such as CET by this machine's zone.
        text = re.sub(r"(UTC|GMT)(?=[+-])", "", text)
        with suppress(ValueError, ArithmeticError):
            moment = parser.parse(text, default=EPOCH, tzinfos=lambda name, offset: offset)
            if moment.tzinfo:
                moment.astimezone(UTC)  # refuses an offset of a day or more
            return moment + timedelta(days=late)
    return None
