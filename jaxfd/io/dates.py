"""Dates as people write them: one cell shows the format, and pandas converts the column."""

import re
from datetime import datetime
from functools import cache, lru_cache
from typing import NamedTuple
from zoneinfo import ZoneInfo, available_timezones

import numpy as np
import pandas as pd

from jaxfd.io.steps import Floats

SECOND, DAY = 1e6, 86400e6
"""Dates are microseconds since 1970, which floats hold exactly."""

MAX_FORMATS = 30
"""The most ways in which one column may write its dates. Each UTC offset counts as one."""

COMPACT = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d(([01]\d|2[0-4])(\d\d){0,2})?")
_DURATION = re.compile(  # 12:30 is hours and minutes, and 12:30.5 is minutes and seconds.
    r"(?=.*:)(?:(\d{1,5}) days?[,.]? )?(?:(\d{1,6}):(?=\d\d(?:$|:)))?"
    r"([0-5]?\d)(?::([0-5]\d[.,]?\d*))?"
)
_ZONE = re.compile(r"(.*[:.T]\d\d+ ?(?:[AP]M ?)?)(Z|UTC|GMT|(?:UTC|GMT)?([+-])(\d\d?):?(\d\d)?)")
_MONTH = "(?i)(?<![a-z%])(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
_FIELDS = {  # Each is replaced in turn. %J and %K are the day and the month, and %Q is hour 24.
    r"^(19|20)\d{6}": "%Y%m%d",
    r"^\d{4}-W\d\d-\d": "%G-W%V-%u",
    r"^\d{4}-\d{3}(?!\d)": "%Y-%j",
    r"\d{4}([-/.])\d\d?\1\d\d?": r"%Y\1%m\1%d",
    r"^\d{4}([-/])\d\d?$": r"%Y\1%m",
    r"\d\d?([-/.])\d\d?\1\d{4}": r"%J\1%K\1%Y",
    r"^([^%]*?)\d\d?([-/.])\d\d?\2\d\d": r"\1%J\2%K\2%y",
    r"^\d\d(/)\d\d$|^\d\d?([-/])\d\d?(?= +\d)": r"%J\1\2%K",
    r"(?<![\d:.])24(?=[:.]00)|(?<=%d)(T?)24": r"\1%Q",
    r"(?i)^([^Q]*?)(\d\d?(?=[:.h]\d\d| ?[ap]m)|(?:(?<=%d)|(?<=%d[T _]))\d\d)": r"\1%H",
    r"(?<=%[HQ])([:.h]?|-(?=\d\d-))\d\d": r"\1%M",
    r"(?<=%M)([:.]?|min|(?<=-%M)-)\d\d": r"\1%S",
    r"(?<=%S)([.,:])\d+": r"\1%f",
    r"(?i)%H(.*)[ap]m\b": r"%I\1%p",
    r"(?i)^(mon|tue|wed|thu|fri|sat|sun)\b": "%a",
    r"(?i)^[a-z]+day\b": "%A",
    _MONTH + "[a-z]+": "%B",
    _MONTH: "%b",
    r"\d{4}": "%Y",
    r"\d\d?": "%d",
    r"\d\d": "%y",
}
_LITERALS = re.compile(r"(%\w|min|at|st|nd|rd|th|[A-Z]{2,5}\b|[\sTWhs,./:_-])++")
_LEAP_YEAR = "1972"  # stands in for a year that is not written


class Format(NamedTuple):
    """How a date is written: its `strptime` codes, and the zone after them with its offset."""

    codes: str
    zone: str = ""
    offset: float = np.nan

    @property
    def has_year(self) -> bool:
        """Whether it tells the year."""
        return bool(re.search("%[yYG]", self.codes))


@lru_cache(64)
def format_of(text: str) -> Format | None:
    """That of a date or a time of day, if the text looks like one. A duration has no codes."""
    if len(text) > 64 or "%" in text or (text.isdigit() and not COMPACT.fullmatch(text)):
        return None
    if _DURATION.fullmatch(text):
        return Format("")
    zone, offset = "", np.nan
    if match := _ZONE.fullmatch(text):
        text, zone, sign, hours, minutes = match.groups("0")
        offset = (-60 if sign == "-" else 60) * (60 * int(hours) + int(minutes)) * SECOND
    for field, code in _FIELDS.items():
        text = re.sub(field, code, text, count=1)
    codes = re.findall("%(.)", text)
    is_day, is_clock = (
        re.search("%[mKbBVj]", text),
        re.search("%[HQ]:|%I", text) and "d" not in codes,
    )
    if not (is_day or is_clock) or not _LITERALS.fullmatch(text) or abs(offset) >= DAY:
        return None
    return Format(text, zone, offset) if 1 < len(codes) == len(set(codes)) else None


def is_date(text: str) -> bool:
    """Whether the text is a date or a time of day."""
    if not format_of(text):
        return False
    return any(parse(np.array([text], object), order).valid[0] for order in (True, False))


class Dates(NamedTuple):
    """What a column's cells say: the local time, its offset or NaN, and whether it was 24:00."""

    local: Floats
    offsets: Floats
    late: np.ndarray

    @property
    def valid(self) -> np.ndarray:
        """Whether each is a date."""
        return ~np.isnan(self.local)

    def across_years(self) -> Floats:
        """For dates with no year: January follows December, and February 29 must be written."""
        day = (self.local - self.late * DAY) // DAY - 730  # from 0, in the leap year
        new_year, no_leap_day = (day[:-1] >= 335) & (day[1:] < 31), (day[:-1] < 59) & (day[1:] > 59)
        return self.local + DAY * np.append(0, np.cumsum(366 * new_year - no_leap_day))


def parse(texts: np.ndarray, dayfirst: bool) -> Dates:
    """Convert all that is written like the first cell, and so on until a cell is no date."""
    local, offsets = np.full((2, len(texts)), np.nan)
    late, left = np.zeros(len(texts), bool), np.arange(len(texts))
    for _ in range(MAX_FORMATS):
        if not (left.size and (form := format_of(texts[left[0]]))):
            break
        local[left] = values = _convert(texts[left], form, dayfirst)
        offsets[left], late[left] = form.offset, "%Q" in form.codes
        if np.isnan(values[0]):
            break
        left = left[np.isnan(values)]
    return Dates(local + late * DAY, offsets, late)


def _convert(texts: np.ndarray, form: Format, dayfirst: bool) -> Floats:
    if not form.codes:
        matches = (_DURATION.fullmatch(text.replace(",", ".")) for text in texts)
        parts = np.array([match.groups("0") if match else ["nan"] * 4 for match in matches], float)
        return (parts @ [86400, 3600, 60, 1] * SECOND).round()
    one, other = ("%d", "%m") if dayfirst else ("%m", "%d")
    codes = form.codes.replace("%J", one).replace("%K", other).replace("%Q", "24") + form.zone
    if not form.has_year:
        texts, codes = f"{_LEAP_YEAR} " + texts, f"%Y {codes}"
    return microseconds(pd.to_datetime(texts, format=codes, errors="coerce", cache=False))


def microseconds(dates: pd.DatetimeIndex) -> Floats:
    """Dates as this module holds them."""
    return (dates.to_numpy("datetime64[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "us")


def as_index(moments: Floats) -> pd.DatetimeIndex:
    """The inverse of `microseconds`."""
    return pd.DatetimeIndex(moments.round().astype("datetime64[us]"))


def clocks_may_change(start: datetime, end: datetime) -> bool:
    """Whether any country changed its clocks between two local times."""
    return any(zone.utcoffset(start) != zone.utcoffset(end) for zone in zones().values())


@cache
def zones() -> dict[str, ZoneInfo]:
    """All time zones, by name."""
    return {name: ZoneInfo(name) for name in available_timezones()}
