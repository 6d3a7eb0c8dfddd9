"""One simulated history of a module with every candidate's readings, from which logs are cut.

It is drawn on the host. A single run has no width for a device, it takes NumPy less time than JAX
needs to compile it, and it is then the same on every backend and in both float widths.
"""

from bisect import bisect
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxfd.evaluate.counting import TOLERANCES, Windows
from jaxfd.events.automaton import Automaton
from jaxfd.events.sensor import Platform, Sensor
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
        event = _walk(random, plant, events)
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

    def tally(self, log: Reports, counted: np.ndarray, special: int) -> Windows:
        """The windows by stretch of the history, as (stretches, tolerances).

        Bit j of `counted` says whether the count rose at a symbol, under tolerance j. A window
        belongs to the stretch of the last occurrence before its end.
        """
        happened = self.happened[special]
        happened = happened[: np.searchsorted(happened, log.events)]
        counts = counts_before(log, counted, np.append(happened, log.events))
        edges = np.searchsorted(happened, np.linspace(0, len(self.reading), BATCHES + 1))
        # An occurrence is counted if the count rises before the next one.
        hits = np.zeros_like(counts)
        np.cumsum(counts[:, 1:] > counts[:, :-1], axis=1, out=hits[:, 1:])
        covered = np.minimum(edges, (hits < hits[:, -1:]).sum(axis=1, keepdims=True))
        windows = counts[:, edges] * (np.arange(BATCHES + 1) > 0)
        hits, so_far = hits[:, edges], np.broadcast_to(edges, covered.shape)
        totals = np.array(
            [windows, windows - hits, covered - hits, so_far - covered, so_far], float
        )
        return Windows(*np.diff(totals).swapaxes(1, 2))


def counts_before(log: Reports, counted: np.ndarray, times: np.ndarray) -> np.ndarray:
    """The count just before each of some events, as (tolerances, times)."""
    rises = np.flatnonzero(counted != 0)
    counts = np.zeros((len(TOLERANCES), len(rises) + 1), np.int32)
    counts[:, 1:] = counted[rises] >> np.arange(len(TOLERANCES), dtype=counted.dtype)[:, None] & 1
    return counts.cumsum(axis=1, out=counts).take(np.searchsorted(log.times[rises], times), axis=1)


def _walk(random: np.random.Generator, plant: Automaton, events: int) -> np.ndarray:
    """The events of one run."""
    rows = np.flatnonzero(plant.probability > 0)
    rows = rows[np.argsort(plant.source[rows], kind="stable")]
    first = np.searchsorted(plant.source[rows], np.arange(len(plant.states) + 1)).tolist()
    sums = pd.Series(plant.probability[rows]).groupby(plant.source[rows]).cumsum().tolist()
    target, taken = plant.target[rows].tolist(), np.empty(events, np.int32)
    state = random.choice(len(plant.states), p=plant.initial / plant.initial.sum())
    for start in range(0, events, 2**16):
        uniforms = random.random(min(2**16, events - start)).tolist()
        for t, uniform in enumerate(uniforms, start):
            last = first[state + 1] - 1
            taken[t] = row = bisect(sums, uniform * sums[last], first[state], last)
            state = target[row]
    return plant.event[rows][taken]


def _read(
    random: np.random.Generator, plant: Automaton, sensors: Sequence[Sensor], event: np.ndarray
) -> tuple[list[Reading], np.ndarray]:
    """Draw from each sensor's b(σ, y). Gives the different readings, and each event's index."""
    readings: list[Reading] = [()]
    reading = np.zeros(len(event), np.intp)
    for sensor in sensors:
        row = np.full(len(plant.events), -1)
        row[plant.event_indices(sensor.events)] = np.arange(len(sensor.events))
        times = np.flatnonzero((row >= 0)[event])
        sums = np.column_stack([sensor.table, sensor.silence]).cumsum(axis=1)
        own, width = row[event[times]], len(sensor.symbols)
        level = random.random(len(times)) * sums[own, -1]
        symbol = sum((column[own] <= level for column in sums.T[:width]), np.zeros_like(times))
        times, symbol = times[symbol < width], symbol[symbol < width]
        index, pairs = pd.factorize(reading[times] * width + symbol)
        reading[times] = len(readings) + index
        readings += [
            (*readings[i // width], (sensor.name, sensor.symbols[i % width])) for i in pairs
        ]
    reading, left = pd.factorize(reading)
    return [readings[i] for i in left], reading
