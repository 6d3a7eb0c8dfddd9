"""Whether a command's log fits its model, for the summary."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from jaxfd.core.types import Array, Json
from jaxfd.detect.timed import Times
from jaxfd.evaluate.checking import ModelCheck, check_of
from jaxfd.io.steps import Steps

KEPT, LISTED = 4096, 100
"""The latest steps that a stream or a saved state keeps, and the most stretches in JSON."""

_SAVED = "check_tails", "check_status", "check_times"


class Forecasts:
    """Gathers the `tails` of a log, unit by unit.

    Args:
        live: whether only the latest steps are kept.
        names, symbols: those of the sensors, or the symbols of an event plant.
    """

    def __init__(self, live: bool, names: Sequence[str] | None = None, symbols: Sequence[str] = ()):
        self._live, self._names, self._symbols = live, names, symbols
        self._units: dict[str | None, tuple[np.ndarray, ...]] = {}

    def add(
        self, unit: str | None, first: int, entries: Steps, tails: Array, status: Array
    ) -> None:
        """Take some steps, of which the `first` has that number."""
        steps = (f"step {step}" for step in range(first, first + len(entries)))
        labels = np.array(
            [time or step for time, step in zip(entries["time"], steps, strict=True)], object
        )
        new: tuple[np.ndarray, ...] = np.asarray(tails), np.asarray(status), labels
        if unit in self._units:
            new = tuple(map(np.concatenate, zip(self._units[unit], new, strict=True)))
        self._units[unit] = tuple(each[-KEPT:] for each in new) if self._live else new

    def export(self) -> dict[str, np.ndarray]:
        """The latest steps, for a saved state."""
        if None not in self._units:
            return {}
        tails, status, labels = (each[-KEPT:] for each in self._units[None])
        return dict(zip(_SAVED, (tails, status, np.char.encode(labels.astype(str))), strict=True))

    def restore(self, arrays: dict[str, np.ndarray]) -> None:
        """Take those out of a saved state's arrays. One of version 1 has none."""
        if _SAVED[0] in arrays:
            tails, status, labels = map(arrays.pop, _SAVED)
            self._units[None] = tails, status, np.char.decode(labels).astype(object)

    def check(self, index: pd.Index | None = None) -> ModelCheck | None:
        """That of all the units as one batch, if any step was taken, with other times if given."""
        if not self._units:
            return None
        tails, statuses, labels = zip(*self._units.values(), strict=True)
        lengths = tuple(map(len, tails))
        padded = np.full((len(tails), max(lengths), *tails[0].shape[1:]), np.nan, tails[0].dtype)
        for row, own in zip(padded, tails, strict=True):
            row[: len(own)] = own
        units = tuple(unit for unit in self._units if unit is not None)
        index = pd.Index(np.concatenate(labels)) if index is None else index
        times = Times(index, units, lengths if units else ())
        return check_of(padded, np.concatenate(statuses), self._names, times, symbols=self._symbols)


def as_json(check: ModelCheck) -> Json:
    """The field `model_check` of a summary."""
    assert check.times is not None
    stretches = []
    for row in check.stretches.head(LISTED).itertuples():
        times = check.times.of(row.run)
        assert times is not None
        unit = {"unit": check.times.units[row.run]} if check.times.units else {}
        ends = {"start": times[row.start], "end": times[row.end]}
        stretches.append(unit | {"sensor": row.sensor, **ends, "problem": row.problem})
    readings = int(np.isfinite(check.errors).sum())
    return {
        "fits": check.fits,
        "readings": readings,
        "problems": check.problems,
        "stretches": stretches,
    }
