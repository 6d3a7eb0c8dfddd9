"""Telling from a log's header and its first row which columns hold the time, or name units."""

import re
from itertools import takewhile

from jaxfd.io.dates import COMPACT, is_date
from jaxfd.io.numbers import meanings
from jaxfd.io.table import Row, column_key

_SECONDS = {
    **{"ns": 1e-9, "us|μs": 1e-6, "ms|msecs?|millis(econds)?": 1e-3, "s|secs?|seconds?": 1.0},
    **{"mins?|minutes?": 60.0, "h|hrs?|hours?": 3600.0, "d|days?": 86400.0},
}
_UNIT = rf"({'|'.join(_SECONDS)}|utc|local|[(\[/,].*)?"
TIME_NAME = re.compile(
    r"((elapsed|unix|epoch)?time(stamp)?(start|end)?|date[-&]?time|date|elapsed|epoch|xvalue"
    rf"|(uhr)?zeit(stempel)?|datum|fecha|tiempo|heure|h?ora|tijd){_UNIT}"
    r"|t[(\[](s|ms|min|h)[)\]]|seconds|minutes|hours"
)
_LIKELY_NAME = re.compile(
    r"t(s|ms|sec)?|(secs?|second|minute|hour|days?|year|stamp|millis|temp[so]|time[a-z]+"
    rf"|(sim|log|rel|abs|run|test|total|sample|scan|sys|up)[a-z]*time){_UNIT}"
)
_CYCLE_NAME = re.compile(r"(time,?(in)?)?cycles?")
_ROW_NAME = re.compile(r"index|unnamed:0|")
_COUNTER_NAME = re.compile(rf"step|sample|{_CYCLE_NAME.pattern}|{_ROW_NAME.pattern}")
_DATE_PARTS = ("year", "month", "day", "hour", "minute", "second")
UNIT_NAME = re.compile(
    r"(unit|engine|machine|device|asset|vehicle|turbine|patient|subject|case|station|site)"
    r"(id|no|nr|num|number|name)?|id"
)


def find_time(first: Row, used: list[int], by: list[int]) -> list[int]:
    """The column that holds the time, or the columns that hold its parts, if any."""
    header, keys, cells = first.table.header, first.table.keys, first.cells
    free = [i for i, name in enumerate(header) if i not in used + by or name.lower() == "time"]
    if by:  # The numbers of the rows run across the units.
        free = [i for i in free if not (_ROW_NAME.fullmatch(keys[i]) and meanings(cells[i]))]
    named = [i for i in free if header[i] == "t" or TIME_NAME.fullmatch(keys[i])]
    if xs := [i for i in named if keys[i] == "xvalue"]:  # LabVIEW: before each channel, or empty
        return [i for i in xs if i < used[0] and cells[i]][-1:]
    dated = [i for i in free if not meanings(cells[i]) and is_date(cells[i])]
    hours = [i for i in dated if re.match(r"\d\d?:", cells[i])]
    hours = hours or [i for i in named if re.fullmatch(r"(\d|\d?\d\.\d)\d\.\d\d", cells[i])][-1:]
    days = [i for i in {*named, *dated} - {*hours} if ":" not in cells[i] and is_date(cells[i])]
    if len(days) == len(hours) == 1:
        return days + hours
    by_key = {keys[i]: i for i in free}
    parts = [by_key[name] for name in takewhile(by_key.__contains__, _DATE_PARTS)]
    if len(parts) >= 3 and not dated and is_date(time_label(*(cells[i] for i in parts))):
        return parts
    leading = [i for i, key in enumerate(keys) if i not in by and not _is_label(key)][:1]
    likely = [i for i in leading if i in free and _LIKELY_NAME.fullmatch(keys[i])]
    counters = [i for i in free if _COUNTER_NAME.fullmatch(keys[i]) and meanings(cells[i])]
    counters.sort(key=lambda i: not _CYCLE_NAME.fullmatch(keys[i]))
    found = [i for i in named if i in dated] or named or dated or likely or counters[:1]
    if len(found := [i for i in found if not keys[i].endswith("end")] or found) > 1:
        raise first.table.lines.error(
            f"{' and '.join(repr(header[i]) for i in found)} could each be the time. "
            "Name one, with time_column (the option --time-column)",
            first.table.header_line,
        )
    return found


def _is_label(key: str) -> bool:
    return bool(_ROW_NAME.fullmatch(key) or UNIT_NAME.fullmatch(key) or key.endswith("id"))


def counts_rows(first: Row, index: int) -> bool:
    """Whether a column numbers the rows, as `step` or the index of a frame does."""
    cell, key = first.cells[index], first.table.keys[index]
    return bool(_COUNTER_NAME.fullmatch(key)) and cell.isdecimal() and not is_date(cell)


def holds_dates(first: Row, indices: list[int]) -> bool:
    """Whether the times are dates or times of day, and not plain numbers."""
    label = time_label(*(first.cells[index] for index in indices))
    if COMPACT.fullmatch(label):  # such as 20240131, which is also a number
        return not re.search("unix|epoch", first.table.keys[indices[0]])
    return not meanings(label)


def unit_of(name: str) -> float | None:
    """The seconds in the unit that a name such as `time (min)` or `hours` ends in."""
    pattern = r"(^t?|time|stamp|elapsed|epoch|zeit|[(\[/,])({})[)\]]?$"
    found = (s for unit, s in _SECONDS.items() if re.search(pattern.format(unit), column_key(name)))
    return next(found, None)


def time_label(*cells: str) -> str:
    """A time as written, from the cells of its columns. It is empty if one of them is."""
    if len(cells) < 3 or not all(cells):
        return " ".join(cells) if all(cells) else ""
    date, clock = ([cell.zfill(2) for cell in part] for part in (cells[:3], cells[3:]))
    return f"{'-'.join(date)} {':'.join(clock)}{':00' * (len(clock) == 1)}".strip()
