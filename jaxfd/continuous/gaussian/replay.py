"""Running the monitors over each draw's recent path, which every reading changes.

The oldest step is *folded* into the location that the replay starts from. That is right only if
no later reading could change what a monitor made of it, so each step checks that.
"""

from functools import partial
from operator import itemgetter
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.continuous.gaussian.kalman import Weighed
from jaxfd.continuous.gaussian.paths import Path, extend, joined, parted, unit_normals
from jaxfd.continuous.gaussian.watch import Watch
from jaxfd.continuous.monitored import MonitoredPlant
from jaxfd.core.types import Inputs

REACH = 3.0
"""A past step is tried this many times as far off as all later readings could move it."""

MOST_AT_RISK = 3e-3
"""The share of the draws whose location that may change when a step is folded. P(fault) then moves
by about a sixth as much, and as often up as down."""

STRAYED, UNSETTLED = 5.0, 0.01
"""A step may be folded just for being far from every limit, while readings could still move it by
more than the second of these of its spread. It was folded too soon if they then move it the first
of these times as far as the model expects."""

Locations = list[jax.Array]
"""For each monitor, each draw's location in each case of `Watch`: (cases, draws)."""


class Occasion(NamedTuple):
    """What all histories share of a past step or, with a first axis, of several.

    Attributes:
        input: its own.
        counted: whether each monitor had started by then.
    """

    input: Inputs
    counted: jax.Array


class Past(NamedTuple):
    """What the monitors need of the steps so far. The first four are for each history.

    Attributes:
        whitened: each draw's present state, as the w of `Normal`: (states, draws).
        path, occasions: the steps that are kept.
        locations: the draws' before the oldest of those.
        strayed: how far readings have moved the folded steps, over how far they could have.
        settled: false once a step has been folded too soon.
    """

    whitened: jax.Array
    path: Path
    locations: Locations
    strayed: jax.Array
    occasions: Occasion
    settled: jax.Array


class Replay(NamedTuple):
    """The monitors at one step.

    Attributes:
        input: the step's.
        observed: how many components of w can ever show in a reading. They come first.
    """

    model: MonitoredPlant
    watch: Watch
    input: Inputs
    observed: jax.Array

    def __call__(
        self, key: jax.Array, past: Past, step: Weighed, modes: jax.Array, alive: jax.Array
    ) -> tuple[Past, jax.Array, jax.Array]:
        """The new past, each history's share of each row, and whether all signals are defined.

        Args:
            key: for the draws' noise, which the histories of one island share.
            past: that of each history's parent.
            step, modes: each history's.
            alive: whether each has any weight, as (islands, histories of one).
        """
        (islands, places), (_, n, draws) = alive.shape, past.whitened.shape
        noise = jnp.zeros((islands, n + step.innovation.shape[1], draws))
        if self.watch.reads_state:
            noise = unit_normals(key, islands * noise.shape[1], draws).reshape(noise.shape)
        each = past.path, past.whitened, jnp.repeat(noise, places, 0), step, modes
        features = jnp.asarray(self.watch.features.tolist(), float).reshape(-1, n)
        oldest, path, whitened = jax.vmap(partial(extend, features=features))(*each)
        path = jax.lax.optimization_barrier(path)  # or XLA works it out again for each use
        first, later = parted(past.occasions)
        later = joined(later, Occasion(self.input, jnp.ones(len(self.model.blocks), bool)))

        folded = jax.vmap(partial(self._move, first))(past.locations, oldest)
        ends = jax.vmap(partial(self._finish, later))(folded, path)
        states = step.belief.mean[..., None] + step.belief.root @ whitened
        rows, defined = jax.vmap(self._present)(ends, states)
        counts = jax.vmap(partial(jnp.bincount, length=self.model.rows))(
            rows.reshape(len(rows), -1)
        )

        def few(at_risk: Locations) -> jax.Array:
            most = jnp.stack([own.sum(-1).max(-1) for own in at_risk]).max(0)
            return ((most <= MOST_AT_RISK * draws + 1) | ~alive.ravel()).all()

        def few_with_hope() -> jax.Array:
            doomed = jax.vmap(partial(self._doomed, first, later))(past.locations, oldest, path)
            return few([own & ~sure for own, sure in zip(at_risk, doomed, strict=True)])

        settled, strayed = past.settled, past.strayed
        if self.watch.pivots:
            at_risk = jax.vmap(partial(self._at_risk, first))(past.locations, oldest, folded)
            settled = jax.lax.cond(few(at_risk) | ~settled, lambda: past.settled, few_with_hope)
            strayed = jax.vmap(self._strayed)(strayed, past.path, oldest) * first.counted.any()
            strayed = jnp.where(past.settled, strayed, past.strayed)
            settled &= ((jnp.abs(strayed) < STRAYED).all(1) & alive.ravel()).any()
        return Past(whitened, path, folded, strayed, later, settled), counts / draws, defined.all()

    def _move(self, occasion: Occasion, locations: Locations, step: Path) -> Locations:
        """Equation (8) of Chen and Kumar, for each draw."""

        def letters(index: int, deviation: jax.Array) -> jax.Array:
            if (monitor := self.model.blocks[index].monitor) is None:
                return jnp.zeros(1, jnp.int32)
            x = self.watch.state(step.means + deviation)
            truth, (lasting, cases) = (
                self._truth(index, occasion.input, step.mode, x),
                self.watch.cases(index),
            )
            given = [dict(zip(lasting, case, strict=True)) for case in cases]
            rows = [[case.get(i, own) for i, own in enumerate(truth)] for case in given]
            return jnp.stack([monitor.letter_of(jnp.array(row, bool)) for row in rows])

        moved = []
        for index, (block, at) in enumerate(zip(self.model.blocks, locations, strict=True)):
            _, size, width = block.table.shape
            entry = (step.mode * size + at) * width + jax.vmap(partial(letters, index), 1, 1)(
                step.deviations
            )
            after = jnp.asarray(block.table.ravel() - block.rows.start).at[entry]
            moved.append(
                jnp.where(occasion.counted[index], after.get(mode="promise_in_bounds"), at)
            )
        return moved

    def _finish(self, occasions: Occasion, start: Locations, path: Path) -> Locations:
        def one(index: jax.Array, at: Locations) -> Locations:
            occasion, step = jax.tree.map(itemgetter(index), (occasions, path))
            return self._move(occasion, at, step)

        return jax.lax.fori_loop(0, len(path.mode), one, start)

    def _present(self, ends: Locations, states: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Each draw's row under each monitor, in its own case, and whether all is defined."""
        states, rows = states.reshape(*self.model.plant.state_shape, -1), []
        for index, (block, end) in enumerate(zip(self.model.blocks, ends, strict=True)):
            if len(lasting := self.watch.cases(index)[0]):
                truth = jax.vmap(partial(self._truth, index, self.input, 0), -1)(states)[:, lasting]
                end = jnp.take_along_axis(end, (truth << np.arange(len(lasting))).sum(1)[None], 0)
            rows.append(block.rows.start + end[0])
        defined = jax.vmap(lambda x: self.model.letters(x, self.input, 0)[1], -1)(states)
        return jnp.stack(rows), defined.all()

    def _at_risk(
        self, first: Occasion, start: Locations, oldest: Path, folded: Locations
    ) -> Locations:
        """Which draws later readings could give another location after the oldest step."""
        others = jax.vmap(lambda way: self._move(first, start, self._nudged(oldest, way)))(
            self._ways
        )
        return [(other != own).any(0) for other, own in zip(others, folded, strict=True)]

    def _doomed(
        self, first: Occasion, later: Occasion, start: Locations, oldest: Path, path: Path
    ) -> Locations:
        """Which draws end in the fault however later readings move their paths."""

        def faulty(way: jax.Array) -> Locations:
            folded = self._move(first, start, self._nudged(oldest, way))
            ends = zip(
                self.model.blocks, self._finish(later, folded, self._nudged(path, way)), strict=True
            )
            return [
                jnp.equal(end + block.rows.start, -1 if block.fault is None else block.fault)
                for block, end in ends
            ]

        return [each.all(0) for each in jax.lax.map(faulty, self._ways)]

    @property
    def _ways(self) -> jax.Array:
        each = jnp.eye(len(self.watch.pivots))
        return jnp.vstack([each, -each])

    def _reach(self, path: Path) -> jax.Array:
        """Later readings see a past step only through the present state, which bounds its move."""
        seen = jnp.arange(path.loadings.shape[-1]) < self.observed
        return jnp.linalg.norm(path.loadings * seen, axis=-1)

    def _nudged(self, path: Path, way: jax.Array) -> Path:
        return path._replace(means=path.means + REACH * way * self._reach(path))

    def _strayed(self, so_far: jax.Array, path: Path, oldest: Path) -> jax.Array:
        """The oldest step that is kept stands for those that were folded before it."""
        reach = self._reach(before := parted(path)[0])
        moved = (so_far * self._reach(oldest) + oldest.means - before.means) / reach
        return jnp.where(reach > UNSETTLED * before.deviations.std(-1), moved, 0.0)

    def _truth(self, index: int, u: Inputs, mode: int | jax.Array, x: jax.Array) -> jax.Array:
        plant = self.model.plant
        signals = plant.signals_at(x.reshape(plant.state_shape), u, mode)
        return self.model.monitor(index).truth(signals)
