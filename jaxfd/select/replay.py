"""The window diagnoser, equations (7)-(13), made for replaying one history on many platforms.

After a symbol the belief lives on the few states that the symbol's events can enter: its *slots*.
So each platform's Φ(y) become a table of small blocks, one for each set of slots and next symbol,
and its log becomes a list of rows of that table. Tables and logs are data of one shape, and the
loop takes as many steps as the log has symbols.

The history comes from the model itself, so no symbol is impossible, and the true state is never so
unlikely that it underflows. That spares the loop the guards that a `WindowDiagnoser` needs.
"""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial, reduce
from itertools import islice
from operator import add, or_
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import ArrayLike

from jaxfd.core.arrays import default_float, matmul, round_up
from jaxfd.core.devices import chunk_size, map_chunks
from jaxfd.evaluate.counting import TOLERANCES, Windows
from jaxfd.events.filtering.belief import exponent_of, power_of_two, strict
from jaxfd.events.filtering.diagnoser import WindowDiagnoser
from jaxfd.select.blocks import Halves
from jaxfd.select.recording import Recording, Reports

MAX_TABLE = 2**24
"""A module whose tables would have more entries is run by a `WindowDiagnoser`, which is sparse."""

_BATCH_LANES, _BATCH_BYTES = 8, 2**26
"""The tables and logs that are prepared at a time, unless the devices take more at once."""

_WRITTEN_OUT = 40
"""Up to this many slots, a product is faster as a sum of rows than as a call to a library."""

_HEIGHT = 60
"""A belief is rescaled to a sum of 2 to this power, and may then fall as far as 1."""


class Lane(NamedTuple):
    """One platform's diagnoser of one special event, with its log.

    Attributes:
        table: (rows, 2, slots, width): blocks of Φᶠᶠ(y) = Φᴺᴺ(y) + Φᴺᶠ(y) and of Φᴺᴺ(y). The
            column after the last slot holds the sum of those before it.
        rows: the table's row for each symbol, and then padding.
        length: the number of symbols.
    """

    table: np.ndarray
    rows: np.ndarray
    length: np.ndarray


def count_lanes(tolerances: jax.Array, lanes: Lane) -> tuple[jax.Array, jax.Array]:
    """For each lane, where its counts rise (bit j for tolerance j), and whether all went well."""
    steps = lanes.length.max()
    if len(lanes.length) > 1:
        return jax.vmap(partial(_count, tolerances, steps, False))(lanes)
    counted, sound = _count(tolerances, steps, True, jax.tree.map(lambda leaf: leaf[0], lanes))
    return counted[None], sound[None]


def _count(
    tolerances: jax.Array, steps: jax.Array, alone: bool, lane: Lane
) -> tuple[jax.Array, jax.Array]:
    """Equations (10)-(13) on pᴺ + pᶠ, which all tolerances share, and on each one's pᴺ.

    A lane that runs `alone` only multiplies, until a count rises or the belief needs rescaling.
    Scales are powers of two, so it gives the same as one that keeps step with others.

    The barriers keep XLA from fusing the products into their users, which would undo their
    vectorisation.
    """
    slots, width = lane.table.shape[-2:]

    def multiply(now: tuple) -> tuple:
        t, *beliefs = now
        block = lane.table[lane.rows[t]]
        return t + 1, *(
            lax.optimization_barrier(_times(x, block[i])) for i, x in enumerate(beliefs)
        )

    def rising(total: jax.Array, normal: jax.Array) -> jax.Array:
        return normal[:, slots] < tolerances * total[slots]

    def quiet(now: tuple) -> jax.Array:
        t, total, normal = now
        return ~reduce(or_, rising(total, normal)) & (total[slots] >= 1) & (t < steps)

    def settle(carry: tuple) -> tuple:
        now, counted = carry
        t, total, normal = lax.while_loop(quiet, multiply, now) if alone else multiply(now)
        rises = rising(total, normal)
        bits = reduce(add, (rise.astype(counted.dtype) << j for j, rise in enumerate(rises)))
        scale = lax.optimization_barrier(power_of_two(_HEIGHT - exponent_of(total[slots])))
        now = t, total * scale, jnp.where(rises[:, None], total, normal) * scale
        return now, lax.dynamic_update_index_in_dim(counted, bits, t - 1, 0)

    def sound(now: tuple) -> jax.Array:
        return now[1][slots] >= 1

    def going(carry: tuple) -> jax.Array:
        return (carry[0][0] < steps) & (sound(carry[0]) if alone else True)

    first = (jnp.arange(width) % slots == 0).astype(lane.table.dtype) * 2.0**_HEIGHT
    start = jnp.uint32(0), first, jnp.tile(first, (len(tolerances), 1))
    now, counted = lax.while_loop(going, settle, (start, jnp.zeros(len(lane.rows), jnp.uint16)))
    return counted, sound(now)


def _times(belief: jax.Array, block: jax.Array) -> jax.Array:
    """The product over slots. Two running sums hide the latency of an addition."""
    if len(block) > _WRITTEN_OUT:
        return matmul(belief[..., : len(block)], block)
    terms = [belief[..., i, None] * block[i] for i in range(len(block))]
    return reduce(add, terms[::2]) + reduce(add, terms[1::2])


class Replay:
    """Runs the diagnosers of any platforms over a recording.

    Attributes:
        supports: the different sets of slots, as states. A short one is filled up with -1.
        support_of: for each candidate's symbol, an index of those.
        shape: that of every table.
    """

    def __init__(self, recording: Recording):
        self.recording, plant = recording, recording.plant
        causes: dict[str, list[int]] = {}
        for sensor in recording.sensors.values():
            events = plant.event_indices(sensor.events)
            for symbol, column in zip(sensor.symbols, sensor.table.T, strict=True):
                causes.setdefault(symbol, []).extend(events[column > 0])
        distinct: dict[tuple[int, ...], int] = {}
        self.support_of = {}
        for symbol, behind in causes.items():
            entered = plant.target[np.isin(plant.event, behind) & (plant.probability > 0)]
            self.support_of[symbol] = distinct.setdefault(tuple(np.unique(entered)), len(distinct))
        slots = round_up(max([1, *map(len, distinct)]), 4)
        self.supports = np.full((len(distinct), slots), -1)
        for row, states in zip(self.supports, distinct, strict=True):
            row[: len(states)] = states
        rows = (len(distinct) + 1) * len(recording.readings) + 1
        rows = round_up(rows, 128 if slots <= _WRITTEN_OUT else 1)
        self.shape = (rows, 2, slots, round_up(slots + 1, 8))
        self._halves = Halves(plant, recording.special)

    def counts(
        self, platforms: Sequence[Sequence[str]], shares: ArrayLike = 1
    ) -> Iterator[tuple[Reports, np.ndarray]]:
        """Each platform's log over its share of the history, and where its counts rise.

        The latter are bits, one for each tolerance, as (special events, symbols).
        """
        logs = map(self.recording.log, platforms, np.broadcast_to(shares, len(platforms)))
        solved = self._halves.states * self.supports.size
        if max(math.prod(self.shape) * len(self.recording.special), solved) > MAX_TABLE:
            return map(self._diagnose, logs)
        return self._run(logs)

    def windows(
        self, platforms: Sequence[Sequence[str]], shares: ArrayLike = 1
    ) -> Iterator[list[Windows]]:
        """Each platform's windows for each special event, as (tolerances, stretches)."""
        for log, counted in self.counts(platforms, shares):
            yield [self.recording.windows(log, bits, i) for i, bits in enumerate(counted)]

    @property
    def lanes(self) -> int:
        """How many a device takes at once. A CPU's core is fastest on one, held in its cache."""
        if jax.default_backend() == "cpu":
            return 1
        return chunk_size(2 ** min(len(self.recording.sensors), 10), self._lane_bytes)

    @property
    def _lane_bytes(self) -> int:
        return math.prod(self.shape) * default_float().itemsize + 6 * len(self.recording.reading)

    def _run(self, logs: Iterator[Reports]) -> Iterator[tuple[Reports, np.ndarray]]:
        """While the devices run one batch, the host prepares the next."""
        special = len(self.recording.special)
        tolerances = strict(np.array(TOLERANCES, default_float()))
        lanes = min(_BATCH_LANES, _BATCH_BYTES // self._lane_bytes)
        size = max(max(lanes, self.lanes * jax.device_count()) // special, 1)

        def prepare() -> tuple[list[Reports], Lane]:
            batch = list(islice(logs, size))
            return batch, self._lanes(batch, tolerances.dtype)

        with ThreadPoolExecutor(1) as host:
            batch, prepared = prepare()
            while batch:
                coming = host.submit(prepare)
                counted, sound = map_chunks(count_lanes, tolerances, prepared, self.lanes)
                if not sound.all():
                    raise ValueError(
                        "a diagnoser's belief underflowed, because the model has probabilities "
                        "too small for float32: switch on jax_enable_x64"
                    )
                for log, bits in zip(batch, counted.reshape(len(batch), special, -1), strict=True):
                    yield log, bits[:, : len(log.symbols)]
                batch, prepared = coming.result()

    def _lanes(self, logs: list[Reports], dtype: np.dtype) -> Lane:
        axes = len(logs), len(self.recording.special)
        rows = np.zeros((*axes, len(self.recording.reading)), np.min_scalar_type(self.shape[0]))
        batch = Lane(np.zeros((*axes, *self.shape), dtype), rows, np.zeros(axes, np.uint32))
        for log, *lanes in zip(logs, *batch, strict=True):
            self._fill(log, Lane(*lanes))
        return Lane(*(each.reshape(-1, *each.shape[2:]) for each in batch))

    def _fill(self, log: Reports, lanes: Lane) -> None:
        """Write one platform's lanes. Row 0, for the padding, leaves the belief as it is."""
        slots = self.supports.shape[1]
        lanes.table[:, 0, :, :, :slots], lanes.table[:, 0, :, :, slots] = np.eye(slots), 1
        if not len(log.symbols):
            return
        symbols = np.array(list(log.origins))
        support = [self.support_of[origin] for origin in log.origins.values()]
        used, before = np.unique(support, return_inverse=True)
        blocks = self._halves.blocks(
            log.placed, symbols, self.supports[used], self.supports[support]
        )
        for special, table in enumerate(lanes.table, 1):
            written = table[1 : 1 + math.prod(blocks.shape[:2])]
            written = written.reshape(*blocks.shape[:2], *self.shape[1:])
            written[..., : slots + 1] = blocks[:, :, : special + 1 : special]
        column, after = np.zeros((2, len(log.placed.symbols)), lanes.rows.dtype)
        column[symbols], after[symbols] = 1 + np.arange(len(symbols)), (1 + before) * len(symbols)
        rows = column.take(log.symbols)
        rows[1:] += after.take(log.symbols[:-1])
        lanes.rows[:, : len(rows)], lanes.length[:] = rows, len(rows)

    def _diagnose(self, log: Reports) -> tuple[Reports, np.ndarray]:
        plant, special = self.recording.plant, self.recording.special
        if not len(log.symbols):
            return log, np.zeros((len(special), 0), np.uint16)
        names = [plant.events[event] for event in special]
        counter = WindowDiagnoser(plant, log.placed.sensors, names, TOLERANCES)
        rises = (
            np.diff(counter.run(jax.device_put(log.symbols.astype(np.int32))).count, prepend=0) > 0
        )
        return log, (rises << np.arange(len(TOLERANCES))[:, None]).sum(axis=1)
