"""One simulated history of a module with every candidate reading, from which all logs are cut."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd

from jaxfd.design.selection.modules import Reading, installed, joint_symbol, sharing
from jaxfd.events.automaton import Automaton
from jaxfd.events.scores import TOLERANCES, Windows
from jaxfd.events.sensor import Platform, Sensor
from jaxfd.events.simulation import readings, walk

BATCHES = 32
"""Standard errors come from leaving out each of this many stretches of the history in turn."""


class Log(NamedTuple):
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
        occurred: how often each of those has happened, up to and including each event.
    """

    def __init__(
        self,
        key: jax.Array,
        plant: Automaton,
        sensors: Sequence[Sensor],
        special: Sequence[str],
        events: int,
    ):
        self.plant, self.sensors = plant, {sensor.name: sensor for sensor in sensors}
        self.special = plant.event_indices(special)
        self.capacity = len(Platform(plant, installed(sensors)).symbols)
        plant_key, sensor_key = jax.random.split(key)
        event = plant.event[np.asarray(walk(plant_key, plant, events))]
        self.occurred = np.cumsum(event == self.special[:, None], axis=1, dtype=np.int32)
        self.readings, self.reading = self._read(sensor_key, event)

    def log(self, platform: Sequence[str], share: float = 1) -> Log:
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
        return Log(placed, symbol_of.take(reading.take(times)), times, origins, len(reading))

    def tally(self, log: Log, counted: np.ndarray, special: int) -> Windows:
        """The windows that close in each stretch of the history, as (stretches, tolerances).

        Bit j of `counted` says whether the count rose at a symbol, under tolerance j. Only their
        sum gives `late_misses` its meaning.
        """
        occurred, width = self.occurred[special], len(TOLERANCES)
        rises = np.flatnonzero(counted != 0)
        tolerance, rise = np.nonzero(counted[rises] >> np.arange(width)[:, None] & 1 != 0)
        time = log.times[rises][rise]
        so_far = occurred[time]
        inside = np.where(np.diff(tolerance, prepend=-1), so_far, np.diff(so_far, prepend=0))
        cell = time * BATCHES // len(occurred) * width + tolerance

        def total(values: np.ndarray | None) -> np.ndarray:
            return np.bincount(cell, values, BATCHES * width).reshape(BATCHES, width)

        ends = np.minimum(-(-np.arange(BATCHES + 1) * len(occurred) // BATCHES), log.events)
        occurrences = np.diff(np.where(ends > 0, occurred[ends - 1], 0))[:, None].repeat(width, 1)
        windows, false_counts, covered = total(None), total(inside == 0), total(inside)
        misses = covered - (windows - false_counts)
        return Windows(windows, false_counts, misses, occurrences - covered, occurrences)

    def _read(self, key: jax.Array, event: np.ndarray) -> tuple[list[Reading], np.ndarray]:
        """Sensors that share no event are drawn together, and the others in further layers."""
        layers: list[list[Sensor]] = []
        for sensor in self.sensors.values():
            free = (x for x in layers if all({*sensor.events}.isdisjoint(s.events) for s in x))
            if (layer := next(free, None)) is None:
                layers.append(layer := [])
            layer.append(sensor)
        outcomes: list[tuple[int, Reading]] = [(e, ()) for e in range(len(self.plant.events))]
        outcome = event.astype(np.int64)
        for number, layer in enumerate(layers):
            placed = Platform(self.plant, layer)
            owner = {e: each.name for each in layer for e in self.plant.event_indices(each.events)}
            symbol = np.asarray(readings(jax.random.fold_in(key, number), placed, event))
            width = len(placed.symbols) + 1
            outcome, pairs = pd.factorize(outcome * width + symbol + 1)
            earlier = [(*outcomes[pair // width], pair % width - 1) for pair in pairs]
            outcomes = [
                (e, reading if y < 0 else (*reading, (owner[e], placed.symbols[y])))
                for e, reading, y in earlier
            ]
        order = {name: i for i, name in enumerate(self.sensors)}
        return [tuple(sorted(each, key=lambda r: order[r[0]])) for _, each in outcomes], outcome
