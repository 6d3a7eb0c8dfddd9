"""A leaner grid for a large batch: its nodes go where the readings say that the runs have been.

It is only a guess. If the error that the runs measure is too large, the whole grid takes over.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.continuous.grid.panels import Need
from jaxfd.continuous.monitored import MonitoredPlant
from jaxfd.continuous.readings import reading_log_density
from jaxfd.core.arrays import in_default_float
from jaxfd.core.types import Array, Inputs
from jaxfd.detect.logs import Batch

LARGE = 2**18
"""The runs × steps from which a batch is worth a grid of its own."""

LEAN = 0.86
"""The share of the usual nodes that it gets there. Those leave room for use under `jit`."""

BINS, DROP = 64, 4.5
"""The focus is the bins in which the log-likelihood of an extreme reading is this near its peak."""


def focus_of(model: MonitoredPlant, breaks: np.ndarray, batch: Batch) -> tuple[int, int] | None:
    """The first bin and the one past the last, for a plant with one state variable."""
    readings, steps = np.asarray(batch.readings), batch.readings.shape[1]
    flat = readings.reshape(-1, readings.shape[-1])
    if len(flat) < LARGE or model.plant.outputs or not np.isfinite(flat.sum()):
        return None
    runs, times = np.divmod([*flat.argmin(0), *flat.argmax(0)], steps)
    us = jax.tree.map(lambda u: u[np.minimum(runs, len(u) - 1), times], batch.inputs)
    ends = np.linspace(breaks[0], breaks[-1], BINS + 1)
    states = ends.reshape(-1, *model.plant.state_shape)
    logs = np.asarray(_logs(model, *in_default_float((states, us, readings[runs, times]))))
    logs = np.nan_to_num(logs, nan=-np.inf)
    near = np.flatnonzero((logs >= logs.max(-1, keepdims=True) - DROP).any((0, 1)))
    first, last = max(int(near[0]) - 1, 0), min(int(near[-1]) + 1, BINS)
    # With no limit among the runs, P(fault) lies wholly in the tails beyond them.
    limited = ((breaks > ends[first]) & (breaks < ends[last])).any()
    return (first, last) if limited else (0, BINS)


@jax.jit
def _logs(model: MonitoredPlant, states: Array, us: Inputs, readings: Array) -> jax.Array:
    """Of shape (readings, observations, states)."""

    def one(u: Inputs, y: Array, x: Array) -> jax.Array:
        return jnp.stack(
            [reading_log_density(h(x, u), jnp.asarray(y)) for h in model.plant.observations]
        )

    return jax.vmap(jax.vmap(one, (None, None, 0), 1), (0, 0, None))(us, readings, states)


def focused(need: Need, focus: tuple[int, int]) -> Need:
    """A need with hardly any nodes outside a focus."""
    low, high = need.bins[np.array(focus) * len(need.density) // BINS]
    middles = (need.bins[1:] + need.bins[:-1]) / 2
    density = np.where(
        (middles > low) & (middles < high), LEAN * need.density, 1 / np.ptp(need.breaks)
    )
    return need._replace(breaks=np.union1d(need.breaks, [low, high]), density=density)
