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
from jaxfd.io.steps import Column, Floats, Steps, unit_starts

_MISSING = "the time is missing. Fill it in, or delete the row"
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
        has_year, in_doubt: whether those tell the year, and whether the orders disagree on them.
        dotted: whether 20.00.00 has turned out to be a time of day.
    """

    dated: bool | None = None
    orders: list[bool] = field(default_factory=lambda: [True, False])
    timezone: str | None = None
    label: str = ""
    moment: float | None = None
    offset: float | None = None
    has_year: bool = False
    in_doubt: bool = False
    dotted: bool = False

    @property
    def scale(self) -> float:
        """How much the moments grow in an interval of 1."""
        return SECOND if self.dated else 1

    def advance(self, times: Column, numbers: NumberFormat, exact: bool) -> Floats:
        """Set the moments of the next steps, and give the interval above each, or NaN.

        Unless it must be `exact`, an interval that is in doubt is the longest that it could be.
        """
        times.refuse(times.cells == "", _MISSING)
        starts = unit_starts(times.steps)
        starts[0] = not self.label
        if self.dated:
            moments = self._dates(times, starts)
        else:
            moments = np.append(self.moment or 0, numbers.convert(times))[None]
            times.refuse(np.isnan(moments[0, 1:]), _MISSING)
        intervals = np.where(starts, np.nan, np.diff(moments)) / self.scale
        times.refuse(
            exact & (intervals.max(0) > intervals.min(0)),
            "in {cell} the day may come first, or the month. State which, with dayfirst=True or "
            "False (the options --dayfirst and --no-dayfirst)",
        )
        times.steps["moment"] = moments[0, 1:]
        self.label, self.moment = times.cells[-1], float(moments[0, -1])
        return intervals.max(0)

    def _dates(self, times: Column, starts: np.ndarray) -> Floats:
        """The moments of the row above and of these, under each order that is left."""
        texts = np.append(np.array(self.label or times.cells[0], object), times.cells)
        if _DOTTED.fullmatch(texts[0]) and not self.dotted:
            self.dotted = not any(dates.parse(texts, order).valid.all() for order in (True, False))
        if self.dotted:
            texts = np.array([text.replace(".", ":") for text in texts], object)
        form = dates.format_of(texts[0]) or dates.Format("")
        ordered = "%J" in form.codes
        parsed = {order: dates.parse(texts, order) for order in self.orders[: 1 + ordered]}
        wrong = max((~own.valid[1:] for own in parsed.values()), key=_first)
        times.refuse(wrong, "{cell} is not a time. Correct it, or delete a footer or a total")
        fits = [order for order, own in parsed.items() if own.valid.all()] or [*parsed]
        if ordered:
            self.orders = fits = [o for o in fits if re.match(_ORDER_SHOWN[o], texts[0])] or fits
        if form.has_year:
            moments = np.array([self._instants(times, parsed[order], starts) for order in fits])
        else:
            moments = np.array([parsed[order].across_years() for order in fits])
        self.has_year, self.in_doubt = form.has_year, bool((moments[0] != moments[-1]).any())
        if ordered and "%y" in form.codes:
            leaps = ~starts & (abs(np.diff(moments)).min(0) > 360 * DAY)
            times.refuse(leaps, "in {cell} the year may come first. Write it with four digits")
        return moments

    def _instants(self, times: Column, parsed: Dates, starts: np.ndarray) -> Floats:
        """Dates less their offsets, or those of the time zone."""
        naive, offsets = np.isnan(parsed.offsets), parsed.offsets
        instants = parsed.local - np.nan_to_num(offsets)
        if self.timezone is None:
            times.refuse(
                naive[1:] != naive[:-1],
                "some times have a UTC offset and others have none. State the zone of the others, "
                "with timezone (the option --timezone)",
            )
            self.offset = None if naive[0] else float(offsets[0] * (offsets == offsets[0]).all())
            return instants
        local, hour = dates.as_index(parsed.local), timedelta(hours=1)
        rounds = (
            local.tz_localize(self.timezone, naive ^ summer, hour) for summer in (False, True)
        )
        early, late = np.sort([dates.microseconds(each) for each in rounds], axis=0)
        instants = np.append(self.moment or early[0], np.where(naive, early, instants)[1:])
        # The hour that is lived twice is in its second round once the first lies behind.
        for i in np.flatnonzero((naive & (early < late))[1:] & ~starts) + 1:
            instants[i] = late[i] if early[i] <= instants[i - 1] else early[i]
        return instants

    def check_gaps(self, times: Column, intervals: Floats, counts: np.ndarray) -> None:
        """Refuse a gap that may come from how the times are written, and not from missing rows."""
        ends, periods = times.steps["moment"], intervals / counts
        if not self.dated:  # 1259, and then 1300
            rolls = np.isin((intervals - periods).round(), (40, 4040)) & (ends % 100 < periods)
            months = (intervals - periods == 88) & (ends % 100 == 1) & (ends // 10_000 - 19 < 2)
            times.refuse(
                months & (ends > 190_000),
                "{cell} looks like a month, and months are uneven. To take each as one step, set "
                "time_column=False (--no-time-column)",
            )
            rolls[rolls] = [bool(re.fullmatch(r"\d{3,6}", cell)) for cell in times.cells[rolls]]
            times.refuse(
                rolls,
                "{cell} may be a time of day, or come after a gap. Write times of day with colons, "
                "or else add a row in the gap",
            )
        zone = self.timezone or re.search("utc|gmt", times.table.keys[times.place])
        if self.has_year and self.offset is None and not zone:
            # An hour more or less cannot change the number of periods if they are long.
            skips = (counts > 1) & (intervals > 3600) & (JITTER * periods < 3600)
            spans = ends[skips] - intervals[skips] * SECOND, ends[skips]
            starts, stops = (dates.as_index(each).to_pydatetime() for each in spans)
            skips[skips] = [*map(dates.clocks_may_change, starts, stops)]
            times.refuse(
                skips,
                "the times skip where some countries change their clocks. State the log's zone, "
                'with timezone="Europe/Paris" or "UTC", say (the option --timezone)',
            )

    def move(self, steps: Steps, shifts: Floats) -> None:
        """Add intervals to the times of some steps, and write those that change anew."""
        moved = np.flatnonzero(shifts)
        steps["moment"] += shifts * self.scale
        if not self.dated:
            steps["time"][moved] = [f"{moment:.15g}" for moment in steps["moment"][moved]]
        elif self.in_doubt or not self.has_year:
            steps["time"][moved] = [
                f"{abs(shift):.15g} s {'before' if shift < 0 else 'after'} {label}"
                for shift, label in zip(shifts[moved], steps["time"][moved], strict=True)
            ]
        else:
            steps["time"][moved] = [str(date) for date in self.index(steps[moved])]

    def index(self, steps: Steps) -> pd.Index:
        """The times as numbers or dates. Where the date is unknown or in doubt, as written."""
        if self.in_doubt or not self.has_year:
            return pd.Index(steps["time" if self.dated else "moment"].copy())
        index = dates.as_index(steps["moment"])
        if self.timezone is None and self.offset is None:
            return index
        zone = self.timezone or timezone(timedelta(microseconds=self.offset or 0))
        return index.tz_localize("UTC").tz_convert(zone)


def _first(wrong: np.ndarray) -> int:
    return int(np.append(wrong, True).argmax())
