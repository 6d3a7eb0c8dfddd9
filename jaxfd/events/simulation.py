"""Simulation of an event plant and of its sensors."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfd.core.arrays import is_traced, round_up
from jaxfd.core.devices import chunk_size, map_chunks
from jaxfd.events.automaton import Automaton, in_float64
from jaxfd.events.logs import NOTHING, Alphabet
from jaxfd.events.sensor import Platform, Sensors


@dataclass(frozen=True)
class EventRuns:
    """Simulated runs of an event plant. The arrays hold indices, with axes ([run,] event).

    Attributes:
        plant, platform: what was simulated. `platform.symbols` names the symbols.
        states: the state after each event.
        events: the events.
        symbols: what was reported at each event, or -1.
    """

    plant: Automaton
    platform: Platform
    states: Any
    events: Any
    symbols: Any

    @property
    def log(self) -> jax.Array:
        """What a diagnoser sees: the symbols without the silences, padded with -1."""
        return jax.device_put(self._at_symbols(self.symbols, NOTHING))

    def happened(self, special: str) -> Any:
        """Whether each event is this one."""
        (index,) = self.plant.event_indices([special], "the special event")
        return self.events == index

    def occurrences(self, special: str) -> Any:
        """How often the event happened in each run."""
        return self.happened(special).sum(-1)

    def true_count(self, special: str) -> Any:
        """How often the event had happened by each symbol of `log`. Padding adds nothing."""
        counts = self._at_symbols(self.happened(special).cumsum(-1), 0)
        return (jnp if is_traced(counts) else np).maximum.accumulate(counts, axis=counts.ndim - 1)

    def by_event(self, count: Any) -> np.ndarray:
        """A count that was made along `log`, as it stood after each event."""
        count, seen = np.insert(count, 0, 0, axis=-1), (self.symbols >= 0).cumsum(-1)
        return np.take_along_axis(count, seen[(None,) * (count.ndim - seen.ndim)], axis=-1)

    def seen_by(self, sensors: Sensors) -> "EventRuns":
        """The same runs with only these of the sensors."""
        platform = Platform(self.plant, sensors)
        for event in np.flatnonzero(platform.watched & ~self.platform.watched)[:1]:
            raise ValueError(
                f"these runs had no sensor on {self.plant.events[event]!r}. "
                "Simulate with all the sensors that you will use"
            )
        index = Alphabet(platform.symbols, self.platform.symbols).index
        renamed = np.array([*(index[y] for y in self.platform.symbols), NOTHING], np.int32)
        symbols = np.where(platform.watched[self.events], renamed[self.symbols], NOTHING)
        return replace(self, platform=platform, symbols=symbols)

    def _at_symbols(self, values: Any, padding: int) -> Any:
        """Keep the values at reported events. Under a transformation the length stays."""
        xp = jnp if is_traced(self.symbols) else np
        silent = self.symbols < 0
        order = xp.argsort(silent, axis=-1, stable=True)
        packed = xp.take_along_axis(xp.where(silent, padding, values), order, axis=-1)
        return packed if xp is jnp else packed[..., : (~silent).sum(-1).max()]


def simulate_events(
    key: jax.Array,
    plant: Automaton,
    sensors: Sensors,
    events: int,
    *,
    runs: int | None = None,
    first_run: int = 0,
) -> EventRuns:
    """Run a plant for so many events, and its sensors along with it.

    With one key, the plant does the same whatever the sensors, and a sensor reports the same
    whatever the others. It works under `jit` and `vmap`.

    Args:
        key: a JAX random key.
        plant: the automaton.
        sensors: the sensors in use.
        events: the length of a run, silent events included.
        runs: the number of runs. With None there is one, and no axis for it.
        first_run: the number of the first run, to simulate a large batch in parts.

    Example:
        >>> clock = fd.Automaton([("a", "tick", "b", 1), ("b", "tock", "a", 1)])
        >>> runs = fd.simulate_events(jax.random.key(0), clock, [fd.Sensor("ear", ["tock"])], 5)
        >>> runs.symbols.tolist(), runs.log.tolist(), runs.true_count("tick").tolist()
        ([-1, 0, -1, 0, -1], [0, 0], [1, 2])
    """
    for name, size in ("events", events), ("runs", 1 if runs is None else runs):
        if not isinstance(size, int | np.integer) or size < 1:
            raise ValueError(f"{name} must be a whole number, 1 or more, not {size!r}")
    platform = Platform(plant, sensors)
    tables = *_transition_tables(in_float64(plant)), _reading_tables(platform)
    shared = jax.random.key_data(key), *tables, _padded(plant.event), _padded(plant.target)
    numbers = first_run + np.arange(runs or 1)
    length = round_up(int(events), 2 ** max(int(events).bit_length() - 2, 0))  # Few compilations.
    result = map_chunks(_Runs(length), shared, numbers, chunk_size(len(numbers), 1024))
    return EventRuns(plant, platform, *(x[slice(None) if runs else 0, :events] for x in result))


@dataclass(frozen=True)
class _Runs:
    events: int

    def __call__(self, shared: tuple, numbers: jax.Array) -> tuple:
        key, start, transitions, outputs, event, target = jax.tree.map(jnp.asarray, shared)

        def move(state: jax.Array, uniform: jax.Array) -> tuple:
            row = _draw(transitions, state, uniform)
            return target[row], row

        def run(number: jax.Array) -> tuple:
            own = jax.random.fold_in(jax.random.wrap_key_data(key), number)
            for_plant, for_sensors = _uniform(own, (self.events + 1, 2)).T
            rows: jax.Array = lax.scan(move, _draw(start, 0, for_plant[0]), for_plant[1:])[1]
            return target[rows], event[rows], _draw(outputs, event[rows], for_sensors[1:])

        return jax.vmap(run)(numbers)


def _choices(group: np.ndarray, probability: Any, value: np.ndarray) -> tuple:
    """Tables for drawing one of each group's values: where groups begin, and running sums.

    The rarest come first, where floats are dense, and sums are by doubling within each group.
    """
    xp = jnp if is_traced(probability) else np
    order = xp.lexsort((probability, group))
    sizes = np.bincount(group)
    first = np.append(0, sizes.cumsum())
    place = np.arange(len(group)) - np.repeat(first[:-1], sizes)
    sums, halvings = probability[order], int(sizes.max() - 1).bit_length()
    for reach in 2 ** np.arange(halvings):
        sums = sums + xp.roll(sums, reach) * (place >= reach)
    return _padded(first), _padded(sums), _padded(xp.asarray(value, np.int32)[order]), halvings


def _padded(table: Any) -> Any:
    """Lengthened so that most plants and platforms share their compiled code."""
    size = max(1 << (len(table) - 1).bit_length(), 1024)
    return (jnp if is_traced(table) else np).pad(table, (0, size - len(table)))


def _draw(choices: tuple, group: Any, uniform: jax.Array) -> jax.Array:
    """Invert a group's running sum by bisection."""
    first, sums, value, halvings = choices
    ends = first[group], first[group + 1] - 1
    sums = lax.stop_gradient(sums)
    level = uniform * sums[ends[1]]

    def halve(_: int, ends: tuple) -> tuple:
        low, high = ends
        middle = (low + high) >> 1
        above = (sums[middle] <= level) & (middle < high)
        return jnp.where(above, middle + 1, low), jnp.where(above, high, middle)

    return value[lax.fori_loop(0, halvings, halve, ends)[0]]


def _uniform(key: jax.Array, shape: tuple) -> jax.Array:
    """Uniform numbers from 64 bits, so that events rarer than 1e-7 come at their true rate."""
    bits = lax.optimization_barrier(jax.random.bits(key, (*shape, 2), jnp.uint32)).astype(float)
    return (bits[..., 0] + bits[..., 1] * 2.0**-32) * 2.0**-32


def _transition_tables(plant: Automaton) -> tuple:
    states, rows = np.arange(len(plant.states)), np.arange(len(plant.source))
    start = _choices(0 * states, plant.initial, states)
    return start, _choices(plant.source, plant.probability, rows)


def _reading_tables(platform: Platform) -> tuple:
    """For drawing from b(σ, y) of equation (3), silence included."""
    event, symbol = np.nonzero(platform.possible)
    every = np.arange(len(platform.silent))
    xp = jnp if is_traced(platform.table, platform.silence) else np
    probability = xp.append(platform.table[event, symbol], platform.silence)
    return _choices(np.append(event, every), probability, np.append(symbol, 0 * every + NOTHING))
