"""Moving a grid's window, at each step, to where one run's belief is going."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.continuous.grid.belief import GridBelief
from jaxfd.continuous.grid.layout import Layout
from jaxfd.continuous.grid.monitor_moves import MonitorMoves
from jaxfd.continuous.monitored import MonitoredPlant
from jaxfd.continuous.outline import centre
from jaxfd.core.arrays import full_precision, total
from jaxfd.detect.inputs import StepInputs, usable


@full_precision
def window_for(
    model: MonitoredPlant,
    layout: Layout,
    moves: MonitorMoves,
    inputs: StepInputs,
    belief: GridBelief,
) -> jax.Array:
    """The window's lower corner. It lies about the mean of the next state, within the limits."""
    model, belief, u = jax.lax.stop_gradient((model, belief, usable(inputs.previous)))
    transitions, states = layout.families.transitions(model.plant), jnp.asarray(belief.where)[0]

    def target(transition: int, x: jax.Array) -> jax.Array:
        return jnp.ravel(centre(transitions[transition](x, u)))

    masses, sums = [], []
    for (transition, _), parts in zip(moves.flows, belief.mass, strict=True):
        targets = jax.vmap(partial(target, transition))(states)
        mass = jnp.abs(parts[0][0].sum(0))[:, None] * jnp.isfinite(targets)
        masses.append(mass.sum(0))
        sums.append(jnp.where(mass > 0, mass * targets, 0.0).sum(0))
    first = jnp.ravel(centre(model.plant.initial))
    middle = jnp.nan_to_num(jnp.where(inputs.phase == 0, first, total(sums) / total(masses)))
    width, (lowest, highest) = np.ptp(layout.bounds, axis=1), layout.limits.T
    half, *room = np.array([width / 2, lowest, highest - width], middle.dtype)
    return jnp.clip(middle - half, *room)
