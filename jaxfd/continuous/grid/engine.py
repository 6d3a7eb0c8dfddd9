"""The engine that holds the belief as masses on quadrature nodes."""

import math
from dataclasses import replace
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.continuous.filter import PlantEngine
from jaxfd.continuous.grid.cache import FEW, TableCache
from jaxfd.continuous.grid.kernels import TiledKernel
from jaxfd.continuous.grid.layout import Layout
from jaxfd.continuous.grid.likelihood import MAX_MASSES, log_likelihood
from jaxfd.continuous.grid.monitor_moves import MonitorMoves
from jaxfd.continuous.grid.planning import Plan, fit_window, plan_grid, suits
from jaxfd.continuous.grid.request import Request
from jaxfd.continuous.grid.step import SUBSAMPLES, GridStep
from jaxfd.continuous.grid.storage import GridBelief, RowGroup, row_groups
from jaxfd.continuous.grid.tables import StepTable, step_table
from jaxfd.continuous.monitored import MonitoredPlant
from jaxfd.core.arrays import default_float, is_traced, namespace, repeat_leading
from jaxfd.core.pytrees import derived
from jaxfd.core.types import Array
from jaxfd.detect.engine import Batching, Update
from jaxfd.detect.inputs import StepInputs, along_log
from jaxfd.detect.logs import Batch


class GridEngine(PlantEngine[GridBelief]):
    """Equations (5)-(10) of Chen and Kumar by quadrature, on a grid that is planned for a model."""

    plan: Plan = eqx.field(static=True)
    groups: tuple[RowGroup, ...] = eqx.field(static=True)

    def __init__(self, model: MonitoredPlant, request: Request) -> None:
        self.model, self.plan = model, plan_grid(model, request)
        self.groups = row_groups(model, self.plan.layout)
        self._check_memory(2 * self._bytes_per_run + self._table_bytes)
        self.plan = fit_window(self.plan, model)
        size = self.layout.kernel.working_size(model.rows + 1, self.layout.families.joint)
        self._check_memory(size * default_float().itemsize)

    def _check_memory(self, needed: float) -> None:
        if needed > (limit := self.plan.request.max_bytes):
            raise ValueError(
                f"a grid of {' × '.join(map(str, self.points))} nodes for {self.model.rows} "
                f"locations needs {needed / 2**30:.3g} GiB, and the limit is {limit / 2**30:.3g} "
                "GiB: use a ParticleFilter, narrow `bounds`, or raise `max_bytes`"
            )

    def with_model(self, model: MonitoredPlant) -> Self:
        """The engine on the same nodes if they suit the new parameters, or else on others."""
        if not suits(self.plan, model):
            return type(self)(model, self.plan.request)
        return self._with(model=model, plan=fit_window(self.plan, model, keep=True))

    @property
    def layout(self) -> Layout:
        """The grid, with a kernel that can be differentiated if that may be needed."""
        layout = self.plan.layout
        if self.transformed and isinstance(layout.kernel, TiledKernel):
            return replace(layout, kernel=replace(layout.kernel, differentiable=True))
        return layout

    @property
    def points(self) -> tuple[int, ...]:
        """The number of nodes on each axis, within the bounds."""
        return tuple(size - 2 for size in self.layout.shape)

    @property
    def settings(self) -> object:
        """The grid."""
        orders = [axis.rule.order for axis in self.layout.axes]
        return "grid", self.layout.bounds.tolist(), self.points, orders

    @derived
    def _moves(self) -> MonitorMoves:
        unwatched = (RowGroup(range(1), range(self.layout.size)),)
        return MonitorMoves(self.model, self.groups if self.model.watching else unwatched)

    @property
    def _step(self) -> GridStep:
        return GridStep(self.model, self.layout, self._moves)

    def start(self, runs: np.ndarray) -> GridBelief:
        """Equation (5). The mass sits on one node until the first step spreads it."""
        dtype, groups, flows = default_float(), self._moves.groups, self._moves.flows
        parts = [np.zeros((len(group.rows), len(group.held)), dtype) for group in groups]
        for group, part in zip(groups, parts, strict=True):
            part[0, 0] = group.rows.start in self.model.initial_rows
        parts += [np.zeros((1, self.layout.size), dtype)] * (not self.layout.forgets)
        # The first flows are those of staying in each mode.
        modes = self.model.plant.mode_probabilities
        chances = namespace(modes).asarray([*modes, *[0.0] * (len(flows) - len(modes))], dtype)
        mass = [[chance * part for part in parts] for chance in chances]
        unjudged = np.zeros(len(self.model.blocks), dtype)
        ends = sum(len(axis.edges) + axis.extra for axis in self.layout.axes)
        edges = np.zeros(ends, dtype) if self.model.plant.params else None
        return GridBelief._make(repeat_leading((mass, unjudged, unjudged[0], edges), runs.shape))

    def prepare(self, inputs: StepInputs) -> StepTable:
        """The model at the nodes."""
        return step_table(self.model, self.layout, self._moves, inputs)

    def update(
        self, prepared: StepTable, belief: GridBelief, readings: jax.Array
    ) -> Update[GridBelief]:
        """One step."""
        # Fused into the loops over nodes, a table's lookup would stop XLA from vectorising them.
        prepared, readings = jax.lax.optimization_barrier((prepared, readings))
        return self._step(prepared, belief, readings)

    def restart(self, belief: GridBelief, which: jax.Array) -> GridBelief:
        """Gather the mass of some monitors in their first rows."""
        mass, groups = [list(parts) for parts in belief.mass], self._moves.groups
        for block, restarted in zip(self.model.blocks, which.T, strict=True):
            own = [(i, group) for i, group in enumerate(groups) if group.rows.start in block.rows]
            for parts in mass:
                total = jnp.zeros((len(which), self.layout.size))
                for i, group in own:
                    moved = jnp.where(restarted[:, None, None], parts[i], 0.0)
                    total, parts[i] = total.at[:, group.nodes].add(moved.sum(1)), parts[i] - moved
                parts[own[0][0]] = parts[own[0][0]].at[:, 0].add(total)
        return belief._replace(mass=mass, unjudged=jnp.where(which, 0.0, belief.unjudged))

    def abandon(self, belief: GridBelief, failed: jax.Array) -> GridBelief:
        """Empty a failed run, where empty tiles are passed over."""
        if self.layout.kernel.whole:
            return belief
        mass = jax.tree.map(lambda part: jnp.where(failed[:, None, None], 0.0, part), belief.mass)
        return belief._replace(mass=mass)

    def batching(self, runs: int, shared_inputs: bool) -> Batching:
        """Under `vmap` no tile would be passed over."""
        tables = 0 if shared_inputs else self._table_bytes
        return Batching(self._bytes_per_run + tables, vectorise=self.layout.kernel.whole)

    @property
    def _bytes_per_run(self) -> float:
        layout, moves = self.layout, self._moves
        rows = len(moves.flows) * (self.model.rows + 1)
        lines = 2 * rows + moves.count / 8 + SUBSAMPLES * layout.families.rough_sensor
        return lines * layout.size * default_float().itemsize

    @property
    def _table_bytes(self) -> int:
        layout, moves, plant = self.layout, self._moves, self.model.plant
        kernel_rows = len(plant.transitions) * layout.size * layout.kernel.whole
        lines = moves.count + (moves.width + 5) * len(plant.branches) + kernel_rows
        return lines * layout.size * default_float().itemsize

    @derived
    def cache(self) -> TableCache | None:
        """The tables of the inputs that were seen last, if they are small enough to keep."""
        cache = TableCache(self._with(), self._table_bytes)
        return cache if cache.room >= FEW else None

    def quick_likelihood(self, batch: Batch) -> tuple[Array, Array] | None:
        """All steps at once, for a plain plant and one short series of known inputs."""
        layout, inputs = self.layout, batch.inputs
        plain = layout.kernel.whole and not (layout.families.long_jumps or self.model.watching)
        few = 0 < math.prod(batch.readings.shape[:2]) * layout.size <= MAX_MASSES
        if not (plain and few and self.cache and inputs is not None) or is_traced(inputs):
            return None
        if not all(len(u) == 1 and np.isfinite(u).all() for u in jax.tree.leaves(inputs)):
            return None
        before = repeat_leading(self.model.input_template, (1,))
        found = self.cache.for_log(along_log(inputs, before, np.zeros(1, np.int32)))
        return found and _log_likelihood(self, *found, batch.readings, batch.active)


_log_likelihood = jax.jit(lambda engine, *rest: log_likelihood(engine._step, *rest))
