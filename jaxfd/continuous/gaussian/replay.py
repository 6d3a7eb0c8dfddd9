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

from jaxfd.continuous.gaussian.paths import Paths
from jaxfd.continuous.gaussian.watch import Watch
from jaxfd.continuous.monitored import MonitoredPlant
from jaxfd.core.types import Inputs

REACH = 3.0
"""A past step is tried this many times as far off as all later readings could move it."""

MOST_AT_RISK = 1e-3
"""The share of the draws whose location that may change when a step is folded."""

Locations = list[jax.Array]
"""For each monitor, each draw's location in each case of `Watch`: (cases, draws)."""


class Replay(NamedTuple):
    """The monitors, and the past steps as all histories share them.

    Attributes:
        inputs: that of each step.
        counted: whether each monitor had started by each step: (steps, monitors).
        observed: which components of w can show in a reading.
    """

    model: MonitoredPlant
    watch: Watch
    inputs: Inputs
    counted: jax.Array
    observed: jax.Array

    def fold(self, start: Locations, paths: Paths) -> Locations:
        """The locations after the oldest step."""
        return self._move(start, jax.tree.map(itemgetter(0), self._steps(paths)))

    def finish(self, folded: Locations, paths: Paths) -> Locations:
        """From those, the locations after the newest."""
        later = jax.tree.map(itemgetter(slice(1, None)), self._steps(paths))
        return jax.lax.scan(lambda at, step: (self._move(at, step), None), folded, later)[0]

    def at_risk(self, start: Locations, folded: Locations, paths: Paths) -> Locations:
        """Which draws later readings could give another location after the oldest step."""
        others = jax.vmap(lambda nudge: self.fold(start, self._nudged(paths, nudge)))(self._nudges)
        return [(other != own).any(0) for other, own in zip(others, folded, strict=True)]

    def doomed(self, start: Locations, paths: Paths) -> Locations:
        """Which draws end in the fault however later readings move their paths."""

        def faulty(nudge: jax.Array) -> Locations:
            moved = self._nudged(paths, nudge)
            ends = zip(self.model.blocks, self.finish(self.fold(start, moved), moved), strict=True)
            return [end + block.rows.start == (block.fault or -1) for block, end in ends]

        return [each.all(0) for each in jax.lax.map(faulty, self._nudges)]

    def present(self, ends: Locations, states: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Each draw's row under each monitor, and whether the signals of all draws are defined.

        Args:
            ends: as `finish` gives them.
            states: each draw's flat state now, as (states, draws).
        """
        plant, u = self.model.plant, jax.tree.map(itemgetter(-1), self.inputs)
        states, rows = states.reshape(*plant.state_shape, -1), []
        for index, (block, end) in enumerate(zip(self.model.blocks, ends, strict=True)):
            if len(lasting := self.watch.cases(index)[0]):
                truth = jax.vmap(partial(self._truth, index, u, 0), -1)(states)[:, lasting]
                end = jnp.take_along_axis(end, (truth << np.arange(len(lasting))).sum(1)[None], 0)
            rows.append(block.rows.start + end[0])
        defined = jax.vmap(lambda x: self.model.letters(x, u, 0)[1], -1)(states)
        return jnp.stack(rows), defined.all()

    @property
    def _nudges(self) -> jax.Array:
        each = jnp.eye(len(self.watch.pivots))
        return REACH * jnp.vstack([each, -each])

    def _nudged(self, paths: Paths, nudge: jax.Array) -> Paths:
        """Later readings see a past step only through the present state, which bounds its move."""
        reach = jnp.linalg.norm(paths.loadings * self.observed, axis=-1)
        return paths._replace(means=paths.means + nudge * reach)

    def _steps(self, paths: Paths) -> tuple[jax.Array, jax.Array, jax.Array, Inputs, jax.Array]:
        return paths.means, paths.deviations, paths.modes, self.inputs, self.counted

    def _truth(self, index: int, u: Inputs, mode: int | jax.Array, x: jax.Array) -> jax.Array:
        plant = self.model.plant
        return self.model.monitor(index).truth(
            plant.signals_at(x.reshape(plant.state_shape), u, mode)
        )

    def _move(
        self, locations: Locations, step: tuple[jax.Array, jax.Array, jax.Array, Inputs, jax.Array]
    ) -> Locations:
        """Equation (8) of Chen and Kumar, for each draw."""
        means, deviations, mode, u, counted = step

        def letters(index: int, deviation: jax.Array) -> jax.Array:
            if (monitor := self.model.blocks[index].monitor) is None:
                return jnp.zeros(1, jnp.int32)
            truth = list(self._truth(index, u, mode, self.watch.state(means + deviation)))
            lasting, cases = self.watch.cases(index)
            given = [dict(zip(lasting, case, strict=True)) for case in cases]
            rows = [[case.get(i, own) for i, own in enumerate(truth)] for case in given]
            return jnp.stack([monitor.letter_of(jnp.array(row, bool)) for row in rows])

        moved = []
        for index, (block, at) in enumerate(zip(self.model.blocks, locations, strict=True)):
            _, size, width = block.table.shape
            entry = (mode * size + at) * width + jax.vmap(partial(letters, index), 1, 1)(deviations)
            after = jnp.asarray(block.table.ravel() - block.rows.start).at[entry]
            moved.append(jnp.where(counted[index], after.get(mode="promise_in_bounds"), at))
        return moved
