"""The time that passes from one row of a log to the next, with no guess at what 01/02/24 means."""

import re
from dataclasses import dataclass, field
from datetime import timedelta, timezone

import numpy as np
import pandas as pd

from jaxfd.core.steps import JITTER
from jaxfd.io import dates
from jaxfd.io.dates import DAY, SECOND, Dates
from jaxfd.io.numbers import NumberFormat
from jaxfd.io.steps import Column, Floats, Steps, first, unit_starts
from jaxfd.io.table import quote

_DOTTED = re.compile(r"\d\d?\.\d\d\.\d\d")
_ORDER_SHOWN = {True: r"\d\d?\.\d\d?\.\d", False: r"\d\d/\d\d  \d"}  # by dots; as by EnergyPlus


@dataclass
class Timeline:
    """Follows a time column of numbers or of dates, a block at a time.

    01/02/2024 is followed both as day first and as month first, until a date rules one out. Only
    intervals matter, so the doubt is an error only once the two disagree on an interval.

    Attributes:
        dated: whether the column holds dates.
        orders: the values of "day first" that fit every date so far.
        timezone: the zone of times that carry no UTC offset.
        label, moment: the latest time, as written and as a value.
        offset: the UTC offset in which to show the latest dates, if they have any.
        vague: whether those lack a year, or could be others by the order of day and month.
        dotted: whether 20.00.00 has turned out to be a time of day.
    """

    dated: bool | None = None
    orders: list[bool] = field(default_factory=lambda: [True, False])
    timezone: str | None = None
    label: str = ""
    moment: float | None = None
    offset: float | None = None
    vague: bool = False
    dotted: bool = False

    @property
    def scale(self) -> float:
        """How much the moments grow in an interval of 1."""
        return SECOND if self.dated else 1

    def advance(self, times: Column, numbers: NumberFormat, exact: bool) -> Floats:
        """Set the moments of the next steps, and give the interval above each, or NaN.

        Unless it must be `exact`, an interval that is in doubt is the longest that it could be.
        """
        for row in first(times.cells == ""):
            raise times.error(row, "the time is missing. Fill it in, or delete the row")
        starts = unit_starts(times.steps)
        starts[0] = not self.label
        if self.dated:
            readings = self._dates(times, starts)
        else:
            readings = np.append(self.moment or 0, numbers.convert(times))[None]
            for row in first(np.isnan(readings[0, 1:])):
                raise times.error(row, "the time is missing. Fill it in, or delete the row")
        intervals = np.where(starts, np.nan, np.diff(readings)) / self.scale
        for row in first(exact & (abs(intervals[0] - intervals[-1]) > 0)):
            raise times.error(
                row,
                f"in {quote(times.cells[row])} the day may come first, or the month. State which, "
                "with dayfirst=True or False (the options --dayfirst and --no-dayfirst)",
            )
        times.steps["moment"] = readings[0, 1:]
        self.label, self.moment = times.cells[-1], float(readings[0, -1])
        return intervals.max(0)

    def _dates(self, times: Column, starts: np.ndarray) -> Floats:
        """The moments of the row above and of these, under each order that is left."""
        texts = np.append(np.array(self.label or times.cells[0], object), times.cells)
        if _DOTTED.fullmatch(texts[0]):
            self.dotted = self.dotted or not any(
                dates.parse(texts, o).valid.all() for o in self.orders
            )
            texts = np.array([t.replace(".", ":") for t in texts], object) if self.dotted else texts
        form = dates.format_of(texts[0]) or dates.Format("")
        parsed = {
            order: dates.parse(texts, order) for order in self.orders[: 1 + ("%J" in form.codes)]
        }
        if not (fits := [order for order, own in parsed.items() if own.valid.all()]):
            row = max(max(own.valid.argmin() for own in parsed.values()) - 1, 0)
            raise times.error(
                row,
                f"{quote(times.cells[row])} is not a time. Correct it, or delete a footer or a "
                "row of totals",
            )
        if "%J" in form.codes:
            self.orders = fits = [o for o in fits if re.match(_ORDER_SHOWN[o], texts[0])] or fits
        readings = np.array(
            [
                self._instants(times, parsed[o], starts)
                if form.has_year
                else parsed[o].across_years()
                for o in fits
            ]
        )
        self.vague = not form.has_year or bool((readings[0] != readings[-1]).any())
        if "%J" in form.codes and "%y" in form.codes:
            for row in first(~starts & (abs(np.diff(readings)).min(0) > 360 * DAY)):
                problem = "the year may come first. Write it with four digits"
                raise times.error(row, f"in {quote(times.cells[row])} {problem}")
        return readings

    def _instants(self, times: Column, parsed: Dates, starts: np.ndarray) -> Floats:
        """Dates less their offsets, or those of the time zone."""
        naive, offsets = np.isnan(parsed.offsets), parsed.offsets
        instants = parsed.local - np.nan_to_num(offsets)
        if self.timezone is None:
            for row in first(naive[1:] != naive[:-1]):
                raise times.error(
                    row,
                    "some times have a UTC offset and others have none. State the zone of the "
                    "others, with timezone (the option --timezone)",
                )
            self.offset = None if naive[0] else float(offsets[0] * (offsets == offsets[0]).all())
            return instants
        local, hour = dates.as_index(parsed.local), timedelta(hours=1)
        early, late = (
            dates.microseconds(local.tz_localize(self.timezone, np.full(len(local), summer), hour))
            for summer in (True, False)
        )
        instants = np.where(naive, np.minimum(early, late), instants)
        # The hour that is lived twice is in its second round once the first lies behind.
        for i in np.flatnonzero(naive & (early != late)):
            if (
                not starts[i - 1] and instants[i] <= instants[i - 1]
                if i
                else instants[0] != self.moment
            ):
                instants[i] = max(early[i], late[i])
        return instants

    def check_gaps(self, times: Column, intervals: Floats, counts: np.ndarray) -> None:
        """Refuse a gap that may come from how the times are written, and not from missing rows."""
        zoned = self.timezone or self.offset is not None
        zoned = zoned or re.search("utc|gmt", times.table.keys[times.place])
        local = (
            self.dated and not zoned and (dates.format_of(self.label) or dates.Format("")).has_year
        )
        for row in np.flatnonzero(counts > 1) if local or not self.dated else ():
            end, gap, label = times.steps["moment"][row], intervals[row], times.cells[row]
            period = gap / counts[row]
            rolls_over = round(gap - period) in (40, 4040) and end % 100 < period  # 1259, 1300
            if not local and rolls_over and re.fullmatch(r"\d{3,6}", label):
                raise times.error(
                    row,
                    f"{quote(label)} may be a time of day, or come after a gap. Write times of day "
                    "with colons, or else add a row in the gap",
                )
            # An hour more or less cannot change the number of periods if they are long.
            if local and gap > 3600 > JITTER * period:
                ends = dates.as_index(np.array([end - gap * SECOND, end])).to_pydatetime()
                if dates.clocks_may_change(*ends):
                    raise times.error(
                        row,
                        "the times skip where some countries change their clocks. State the log's "
                        'zone, with timezone="Europe/Paris" or "UTC", say (the option --timezone)',
                    )

    def move(self, steps: Steps, shifts: Floats) -> None:
        """Add intervals to the times of some steps, and write those that change anew."""
        moved = np.flatnonzero(shifts)
        steps["moment"] += shifts * self.scale
        if not self.dated:
            steps["time"][moved] = [f"{moment:.15g}" for moment in steps["moment"][moved]]
        elif self.vague:
            steps["time"][moved] = [
                f"{abs(shift):.15g} s {'before' if shift < 0 else 'after'} {label}"
                for shift, label in zip(shifts[moved], steps["time"][moved], strict=True)
            ]
        else:
            steps["time"][moved] = [str(date) for date in self.index(steps[moved])]

    def index(self, steps: Steps) -> pd.Index:
        """The times as numbers or dates. Where the date is unknown or in doubt, as written."""
        if not self.dated or self.vague:
            return pd.Index(steps["time" if self.dated else "moment"].copy())
        index = dates.as_index(steps["moment"])
        if self.timezone is None and self.offset is None:
            return index
        zone = self.timezone or timezone(timedelta(microseconds=self.offset or 0))
        return index.tz_localize("UTC").tz_convert(zone)
