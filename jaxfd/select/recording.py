"""One simulated history of a module with every candidate's readings, from which logs are cut.

It is drawn on the host, and so is the same on every backend and in both float widths.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxfd.evaluate.counting import TOLERANCES, Windows, tally_windows
from jaxfd.events.automaton import Automaton
from jaxfd.events.sensor import Platform, Sensor
from jaxfd.events.simulation import draw, plant_choices, report_choices, walk
from jaxfd.select.modules import Reading, installed, joint_symbol, sharing
from jaxfd.select.study import BATCHES


class Reports(NamedTuple):
    """What one platform reports.

    Attributes:
        placed: its sensors on the plant.
        symbols: indices of `placed.symbols`.
        times: the index of the event behind each symbol.
        origins: for each of `placed.symbols` that the history holds, a symbol of one candidate
            sensor that is reported with it.
        events: how much of the history the log covers.
    """

    placed: Platform
    symbols: np.ndarray
    times: np.ndarray
    origins: dict[int, str]
    events: int


class Recording:
    """The events of a module, and what each candidate sensor makes of each.

    Attributes:
        readings: the different things that one event set off in the whole pool.
        reading: for each event, an index of those.
        special: the indices of the module's special events.
        happened: for each of those, the indices of the events at which it happens.
    """

    def __init__(
        self,
        random: np.random.Generator,
        plant: Automaton,
        sensors: Sequence[Sensor],
        special: Sequence[str],
        events: int,
    ):
        self.plant, self.sensors = plant, {sensor.name: sensor for sensor in sensors}
        self.special = plant.event_indices(special)
        Platform(plant, installed(sensors))  # refuses sensors that do not fit the plant
        rows = walk(plant_choices(plant, rarest_first=False), random.random(events + 1))
        event = plant.event[rows]
        self.happened = [np.flatnonzero(event == each) for each in self.special]
        self.readings, self.reading = _read(random, plant, sensors, event)

    def log(self, platform: Sequence[str], share: float = 1) -> Reports:
        """The symbols that a platform reports over the first part of the history."""
        sensors = [self.sensors[name] for name in platform]
        placed = Platform(self.plant, installed(sensors))
        joined = {each.name for group in sharing(sensors) if len(group) > 1 for each in group}
        index = {symbol: i for i, symbol in enumerate(placed.symbols)}
        symbol_of, origins = np.full(len(self.readings), -1), {}
        for i, whole in enumerate(self.readings):
            if seen := tuple(report for report in whole if report[0] in platform):
                sensor, origin = seen[0]
                symbol_of[i] = symbol = index[joint_symbol(seen) if sensor in joined else origin]
                origins[symbol] = origin
        reading = self.reading[: int(share * len(self.reading))]
        times = np.flatnonzero((symbol_of >= 0).take(reading))
        return Reports(placed, symbol_of.take(reading.take(times)), times, origins, len(reading))

    def windows(self, log: Reports, counted: np.ndarray, special: int) -> Windows:
        """The windows by stretch of the history, as (tolerances, stretches).

        Bit j of `counted` says whether the count rose at a symbol, under tolerance j.
        """
        happened = self.happened[special]
        happened = happened[: np.searchsorted(happened, log.events)]
        edges = np.searchsorted(happened, np.linspace(0, len(self.reading), BATCHES + 1))
        return tally_windows(counts_before(log, counted, np.append(happened, log.events)), edges)


def counts_before(log: Reports, counted: np.ndarray, times: np.ndarray) -> np.ndarray:
    """The count just before each of some events, as (tolerances, times)."""
    rises = np.flatnonzero(counted != 0)
    counts = np.zeros((len(TOLERANCES), len(rises) + 1), np.int32)
    counts[:, 1:] = counted[rises] >> np.arange(len(TOLERANCES), dtype=counted.dtype)[:, None] & 1
    return counts.cumsum(axis=1, out=counts).take(np.searchsorted(log.times[rises], times), axis=1)


def _read(
    random: np.random.Generator, plant: Automaton, sensors: Sequence[Sensor], event: np.ndarray
) -> tuple[list[Reading], np.ndarray]:
    """Draw from each sensor's b(σ, y). Gives the different readings, and each event's index."""
    readings: list[Reading] = [()]
    reading = np.zeros(len(event), np.intp)
    for sensor in sensors:
        placed, width = Platform(plant, sensor), len(sensor.symbols)
        times = np.flatnonzero(placed.watched[event])
        choices = report_choices(placed, rarest_first=False)
        symbol = draw(choices, event[times], random.random(len(times)))
        times, symbol = times[symbol >= 0], symbol[symbol >= 0]
        index, pairs = pd.factorize(reading[times] * width + symbol)
        reading[times] = len(readings) + index
        readings += [
            (*readings[i // width], (sensor.name, sensor.symbols[i % width])) for i in pairs
        ]
    reading, left = pd.factorize(reading)
    return [readings[i] for i in left], reading
