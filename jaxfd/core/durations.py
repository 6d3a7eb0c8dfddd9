"""Lengths of time, such as "5min", in exact arithmetic."""

import math
import re
from datetime import timedelta
from fractions import Fraction
from typing import TypeAlias

import numpy as np
import pandas as pd

Duration: TypeAlias = str | timedelta | np.timedelta64
"""A length of time as users pass it. A `pandas.Timedelta` is a `timedelta`."""

NUMBER = r"(?>(?:[0-9]+(?:\.(?!\.)[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)"
UNITS = {
    "ns|nanos?|nanoseconds?": Fraction(1, 10**9),
    "us|μs|µs|micros?|microseconds?": Fraction(1, 10**6),
    "ms|msecs?|millis?|milliseconds?": Fraction(1, 10**3),
    "s|secs?|seconds?": Fraction(1),
    "min|mins|minutes?": Fraction(60),
    "h|hrs?|hours?": Fraction(3600),
    "d|days?": Fraction(86400),
    "w|wks?|weeks?": Fraction(604800),
}
"""The seconds in each unit, by a pattern of its spellings with the usual one first."""

_PART = re.compile(rf"\s*({NUMBER})\s*([^\W\d]++)\s*")
_CALENDAR = re.compile(r"M[SE]|(?i:mos?|mons?|months?|y|yrs?|years?)")


def is_duration(value: object) -> bool:
    """Whether a value is meant as a length of time, and not as a number."""
    return isinstance(value, str | timedelta | np.timedelta64 | pd.offsets.BaseOffset)


def seconds_in(text: str) -> Fraction:
    """The length of numbers with their units, such as "1.5h" or "1h 30min"."""
    total = Fraction(0)
    for digits, unit in _PART.findall(text):
        if len(digits) > 40 or re.search(r"[eE][-+]?[0-9]{3}", digits):
            raise ValueError(f"the number in the time '{text[:50]}' is out of range")
        total += Fraction(digits) * _unit(unit)
    return total


def _unit(name: str) -> Fraction:
    if name in ("m", "M"):
        raise ValueError(f"'{name}' could mean minutes or months: write min, or count in days")
    if _CALENDAR.fullmatch(name):
        raise ValueError(f"'{name}' is ambiguous, as months and years vary in length: use days")
    for spellings, seconds in UNITS.items():
        if re.fullmatch(spellings, name.lower()):
            return seconds
    raise ValueError(f"'{name}' is no unit of time: use ms, s, min, h, d or w")


def duration_text(seconds: Fraction) -> str:
    """A whole number of nanoseconds, in the largest unit up to a day that divides it."""
    units = [(spellings.split("|")[0], size) for spellings, size in UNITS.items() if size <= 86400]
    name, size = next(unit for unit in reversed(units) if seconds % unit[1] == 0)
    return f"{seconds // size}{name}"


def as_period(value: object) -> Fraction:
    """The seconds in a step, to the nanosecond. Text may also be as "00:05:00" or "PT5M"."""
    seconds = Fraction(0)
    if isinstance(value, str) and re.fullmatch(f"(?:{_PART.pattern})+", value):
        seconds = Fraction(round(seconds_in(value) * 10**9), 10**9)
    elif _has_unit(value):
        try:
            nanoseconds = value.nanos if hasattr(value, "nanos") else pd.Timedelta(value).value
        except (ValueError, OverflowError):
            nanoseconds = 0
        seconds = Fraction(nanoseconds, 10**9)
    if not 0 < seconds * 10**9 <= pd.Timedelta.max.value:
        raise ValueError(f'period must be a positive time with its unit, as "5min", not {value!r}')
    return seconds


def _has_unit(value: object) -> bool:
    """Whether pandas would read it as a time without taking nanoseconds for its unit."""
    if isinstance(value, str):
        return ":" in value or value.startswith("P")
    if isinstance(value, np.timedelta64):
        return np.datetime_data(value.dtype)[0] != "generic"
    return is_duration(value)


def check_period(values: object, period: pd.Timedelta, what: str) -> None:
    """Refuse a column or a frame, or a list of them, whose index of times has another period."""
    if isinstance(values, list | tuple) and values and hasattr(values[0], "iloc"):
        for run in values:
            check_period(run, period, what)
    if not isinstance(values, pd.Series | pd.DataFrame) or len(index := values.index) < 2:
        return
    if isinstance(index, pd.PeriodIndex):
        index = index.to_timestamp()
    if index.dtype.kind not in "mM":
        return
    intervals = index[1:] - index[:-1]
    jitter = (intervals.max() - intervals.min()) / math.sqrt(len(intervals))
    if abs(intervals.mean() - period) > jitter + period / 1000:
        raise other_period(what, intervals.median(), period)


def other_period(what: str, interval: pd.Timedelta, period: pd.Timedelta) -> ValueError:
    """The refusal of rows that are not the steps in which a requirement counts its bounds."""
    return ValueError(
        f"the rows of {what} are {in_words(interval)} apart, and the requirement's period is "
        f"{in_words(period)}: resample them, or make the requirement for their period"
    )


def in_words(interval: pd.Timedelta) -> str:
    """Such as "5min"."""
    return duration_text(Fraction(interval.value, 10**9))
