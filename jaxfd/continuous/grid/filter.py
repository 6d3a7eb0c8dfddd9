"""The filter of Chen and Kumar, section IV-C, by quadrature on a grid."""

import math
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.continuous.grid.engine import SUBSAMPLES, Belief, GridStep
from jaxfd.continuous.grid.likelihood import log_likelihood
from jaxfd.continuous.grid.monitor_moves import MonitorMoves
from jaxfd.continuous.grid.planning import Layout
from jaxfd.continuous.grid.storage import bands
from jaxfd.continuous.grid.tables import Table, Tables
from jaxfd.continuous.logs import Batch, library, no_inputs
from jaxfd.continuous.monitored import Requirement
from jaxfd.continuous.system import Plant
from jaxfd.core.arrays import default_float, is_traced
from jaxfd.core.status import OnError
from jaxfd.detect.driver import Filter
from jaxfd.detect.inputs import StepInputs, cues
from jaxfd.detect.results import Update

MAX_BYTES = 2**31
"""The most working memory that one run may need, unless `max_bytes` says otherwise."""


MAX_UNROLLED_MASSES = 2**22
"""Up to this many runs × steps × nodes, a traced likelihood takes all its steps at once."""


@jax.tree_util.register_static
class GridFilter(Filter):
    """The probability that a plant has violated a requirement, for up to three state variables.

    It carries the joint distribution of the state and the monitor's location on quadrature nodes.
    Panels end where a predicate, a guard or the dynamics switch, and are as narrow as the noise
    needs for an error in P(fault) under 1e-3. Each step checks that they still are.

    Args:
        system: a `System` or a `HybridSystem`.
        requirement: a `Monitor`, a dict of them by name, or None for a plain filter.
        bounds: a pair (low, high) that the state stays within, or one for each state variable.
        points: about how many nodes to put on each axis, in place of choosing. Give it when the
            model's parameters are traced, since the filter then cannot look at them.
        inputs: some typical inputs, if the size of the noise depends on them.
        on_error: what a step that cannot be computed does: "raise", "nan" or "skip".
        max_bytes: the most working memory for one run. A larger grid is refused.

    Example:
        >>> walk = fd.System(0.0, lambda x, u: dist.Normal(x), lambda x, u: dist.Normal(x, 0.5))
        >>> detector = fd.GridFilter(walk, fd.Monitor([("ok", "x < 2", "ok")]), bounds=(-8, 8))
        >>> print(np.round(detector.run([0.0, 0.8, 2.1, 1.0]).p_fault, 2))
        [0.   0.   0.37 0.28]

    Reference:
        Chen and Kumar (2015), equations (5)-(10), with the exact posterior in place of (7)-(9).
    """

    def __init__(
        self,
        system: Plant,
        requirement: Requirement,
        bounds: Any,
        *,
        points: Any = None,
        inputs: Any = None,
        on_error: OnError = "raise",
        max_bytes: float = MAX_BYTES,
    ) -> None:
        super().__init__(system, requirement, on_error)
        self._layout = layout = Layout(self._monitored, bounds, points, inputs)
        self._check_memory(2 * self._bytes_per_run(True) + self._tables.bytes, max_bytes)
        layout.fit_windows()
        if layout.tiling is not None:
            tile, window = layout.tiling
            reached = math.prod(
                window if layout.families.joint else (self._monitored.rows + 1, *window[1:])
            )
            self._check_memory(3 * default_float().itemsize * math.prod(tile) * reached, max_bytes)

    def _check_memory(self, needed: float, max_bytes: float) -> None:
        if needed > max_bytes:
            raise ValueError(
                f"a grid of {' × '.join(map(str, self.points))} nodes for {self._monitored.rows} "
                f"locations needs {needed / 2**30:.3g} GiB, and the limit is "
                f"{max_bytes / 2**30:.3g} GiB: use a ParticleFilter, narrow `bounds`, or raise "
                "`max_bytes`"
            )

    @property
    def points(self) -> tuple[int, ...]:
        """The number of nodes on each axis, within the bounds."""
        return tuple(size - 2 for size in self._layout.shape)

    @property
    def bounds(self) -> np.ndarray:
        """A row (low, high) for each state variable."""
        return self._layout.bounds

    @cached_property
    def _arcs(self) -> MonitorMoves:
        return MonitorMoves(self._monitored, bands(self._monitored, self._layout))

    @cached_property
    def _tables(self) -> Tables:
        return Tables(self._layout, self._arcs)

    def _settings(self) -> Any:
        orders = [axis.rule.order for axis in self._layout.axes]
        return "grid", self.bounds.tolist(), self.points, orders

    def _bytes_per_run(self, shared_inputs: bool) -> float:
        layout, arcs = self._layout, self._arcs
        rows = len(arcs.flows) * (self._monitored.rows + 1)
        lines = 2 * rows + arcs.count / 8 + SUBSAMPLES * layout.families.rough_sensor
        own = lines * layout.size * default_float().itemsize
        return own + (0 if shared_inputs else self._tables.bytes)

    def _start(self, runs: np.ndarray) -> Belief:
        """Equation (5). The mass sits on one node until the first step spreads it."""
        dtype, bands = default_float(), self._arcs.bands
        shapes = [(len(band.rows), band.nodes.stop - band.nodes.start) for band in bands]
        parts = [np.zeros(shape, dtype) for shape in shapes]
        for band, part in zip(bands, parts, strict=True):
            part[0, 0] = band.rows.start in self._monitored.initial_rows
        parts += [np.zeros((1, self._layout.size), dtype)] * (not self._layout.forgets)
        # The first flows are those of staying in each mode.
        chances = self.system.mode_probabilities
        chances = [*chances, *[0.0] * (len(self._arcs.flows) - len(chances))]
        xp = library(chances)
        mass = [
            [
                xp.broadcast_to(xp.asarray(chance, dtype) * part, (len(runs), *part.shape))
                for part in parts
            ]
            for chance in chances
        ]
        unjudged = np.zeros((len(runs), len(self._monitored.blocks)), dtype)
        return Belief(mass, unjudged, unjudged[:, 0])  # type: ignore[arg-type]

    def _table(self, cue: StepInputs) -> Table:
        return self._tables.build(cue)

    def _kept_table(self, cue: StepInputs) -> Table | None:
        return self._tables.kept(cue) if self._tables.reusable else None

    def _tabulate(self, cue: StepInputs) -> tuple[Table, np.ndarray] | None:
        return self._tables.for_log(cue)

    def _map_runs(self, function: Any, *batched: Any) -> Any:
        if self._layout.tiling is None:
            return jax.vmap(function)(*batched)
        return jax.lax.map(lambda run: function(*run), batched)  # `vmap` would skip no tiles

    def _update(
        self, table: Table, belief: Belief, readings: jax.Array, differentiable: bool
    ) -> Update:
        step = GridStep(self._monitored, self._layout, self._arcs, differentiable)
        return step(table, belief, readings)

    def _abandon(self, belief: Belief, failed: jax.Array) -> Belief:
        if self._layout.tiling is None:
            return belief
        mass = jax.tree.map(lambda part: jnp.where(failed[:, None, None], 0.0, part), belief.mass)
        return belief._replace(mass=mass)  # empty tiles are passed over

    def _likelihood(self, log: Batch) -> tuple[jax.Array, jax.Array] | None:
        plant = self.system
        plain = not (self._layout.families.leaps or plant.after_fault or self._layout.tiling)
        few = 0 < math.prod(log.readings.shape[:2]) * self._layout.size <= MAX_UNROLLED_MASSES
        if not (plain and few) or self.on_error == "skip" or is_traced(log.inputs):
            return None
        if not all(len(u) == 1 and np.isfinite(u).all() for u in jax.tree.leaves(log.inputs)):
            return None
        found = self._tabulate(cues(log.inputs, no_inputs(plant, (1,)), np.zeros(1, np.int32)))
        step = GridStep(self._monitored, self._layout, self._arcs, True)
        return found and log_likelihood(step, found[0], jnp.asarray(found[1][0]), log)

    def _restart(self, belief: Belief, which: jax.Array) -> Belief:
        mass = [list(parts) for parts in belief.mass]
        for block, restarted in zip(self._monitored.blocks, which.T, strict=True):
            own = [(i, b) for i, b in enumerate(self._arcs.bands) if b.rows.start in block.rows]
            for parts in mass:
                total = jnp.zeros((len(which), self._layout.size))
                for i, band in own:
                    moved = jnp.where(restarted[:, None, None], parts[i], 0.0)
                    total, parts[i] = total.at[:, band.nodes].add(moved.sum(1)), parts[i] - moved
                parts[own[0][0]] = parts[own[0][0]].at[:, 0].add(total)
        return Belief(mass, jnp.where(which, 0.0, belief.unjudged), belief.suspected)
