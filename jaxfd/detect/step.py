"""A filter's step with the failure policy applied, and its results by name."""

import weakref
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.continuous.logs import reshape_leading
from jaxfd.core.arrays import full_precision
from jaxfd.core.status import Status, track_failures
from jaxfd.detect.inputs import StepInputs
from jaxfd.detect.results import FilterState, Trace

if TYPE_CHECKING:
    from jaxfd.detect.driver import Filter

RECORD = ("p_location", "p_mode", "mean", "std")


@dataclass(frozen=True)
class Step:
    """A filter's step in the form that `scan_runs` takes."""

    owner: "weakref.ref[Filter]"  # weak, or JAX's caches would keep every filter alive
    record: tuple[str, ...]
    differentiable: bool = False

    @property
    def filter(self) -> "Filter":
        """The filter whose step this is."""
        return cast("Filter", self.owner())

    @full_precision
    def __call__(self, shared: Any, state: FilterState, common: Any, each: Any) -> Any:
        """One step of a chunk, whose inputs are either in `common` or in `each`."""
        tables, skip, thresholds = shared
        readings, active, own = each

        def advance(state: FilterState, readings: jax.Array, cue: StepInputs, index: Any) -> Any:
            if index is None:
                table = self.filter._table(cue)
            else:
                table = jax.tree.map(lambda leaf: leaf[index], tables)
            # Fused into the loops over nodes, the lookups would stop XLA from vectorising them.
            table, readings = jax.lax.optimization_barrier((table, readings))
            return self.advance(table, skip, thresholds, state, readings, cue.input)

        def alone(state: FilterState, reading: jax.Array, series: Any) -> Any:
            result = advance(*reshape_leading((state, reading), (), (1,)), *series)
            return reshape_leading(result, (1,), ())

        if own is None:
            whole = partial(advance, state, readings, *common)
        else:
            whole = partial(self.filter._map_runs, alone, state, readings, own)
        # Without this, `grad` would keep a kernel for each step.
        new, trace = jax.checkpoint(whole, prevent_cse=False)() if self.differentiable else whole()
        if active is not None:
            new = jax.tree.map(lambda a, b: jnp.where(_column(active, a), a, b), new, state)
        return new, trace

    def advance(
        self,
        table: Any,
        skip: Any,
        thresholds: Any,
        state: FilterState,
        readings: jax.Array,
        u: Any,
    ) -> tuple[FilterState, Trace]:
        """One step for runs that share their inputs, with the failure policy applied."""
        monitored = self.filter._monitored
        update = self.filter._update(table, state.belief, readings, self.differentiable)
        finite = jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(u)]).all()
        fatal = jnp.where(finite, update.fatal, int(Status.INVALID_MODEL))
        # With no reading to blame, or none that may be skipped, the first cause is the one to name.
        cause = jnp.where(skip | (update.unusable == 0) | (fatal == Status.INVALID_MODEL), fatal, 0)
        failure = jnp.where(state.failure != 0, state.failure, cause).astype(jnp.int32)
        status, streak, failure = track_failures(
            update.unusable.astype(jnp.int32),
            jnp.isnan(readings).all(-1),
            state.streak,
            failure,
            skip,
        )

        def probability(rows: Any) -> jax.Array:
            if rows is None:
                return jnp.zeros(len(readings), update.rows.dtype)
            return _clip(update.rows[:, rows])

        blocks = monitored.blocks
        p_fault = [probability(block.fault) for block in blocks]
        fields = {"p_fault": monitored.by_name(p_fault), "log_likelihood": update.log_likelihood}
        if any(block.broken is not None for block in blocks):
            fields["p_assumption_broken"] = monitored.by_name(
                [probability(b.broken) for b in blocks]
            )
        if "p_location" in self.record:
            located = [probability(slice(b.rows.start, b.rows.stop)) for b in blocks]
            fields["p_location"] = monitored.by_name(located)
        fields |= {k: v for k, v in update.summaries.items() if k in self.record or k not in RECORD}
        fields = jax.tree.map(lambda leaf: jnp.where(_column(failure, leaf), jnp.nan, leaf), fields)

        belief = self.filter._abandon(update.belief, failure != 0)
        if thresholds is not None:
            belief = self.filter._restart(belief, jnp.stack(p_fault, -1) > thresholds)
        inputs = jax.tree.map(lambda new, old: jnp.broadcast_to(new, old.shape), u, state.input)
        time = jnp.minimum(state.time, np.iinfo(np.int32).max - 2**24) + 1
        return FilterState(belief, inputs, time, streak, failure), Trace(status=status, **fields)


def _column(values: jax.Array, like: jax.Array) -> jax.Array:
    return values.reshape(-1, *[1] * (like.ndim - 1))


def _clip(probability: jax.Array) -> jax.Array:
    """Into [0, 1], leaving the gradient alone at the ends."""
    return jnp.where(probability < 0, 0.0, jnp.where(probability > 1, 1.0, probability))
