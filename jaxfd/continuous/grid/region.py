"""Which part of the state's space a grid covers: a fixed box, or a window that follows the state.

Runs on a fixed box share their tables, which is far quicker. A window serves any drift.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.continuous.grid.belief import GridBelief
from jaxfd.continuous.grid.layout import Layout
from jaxfd.continuous.grid.monitor_moves import MonitorMoves
from jaxfd.continuous.grid.plan import Effort, Plan
from jaxfd.continuous.grid.portable import as_portable
from jaxfd.continuous.grid.survey import Extent, Start
from jaxfd.continuous.monitored import MonitoredPlant
from jaxfd.continuous.outline import centre
from jaxfd.core.arrays import full_precision, total
from jaxfd.detect.inputs import StepInputs, usable
from jaxfd.detect.results import FilterState

ROOMY, ROOMY_FOR_MANY, MANY = 4, 64, 2**15
"""A box may be this many times the size of a window or, in one dimension, this many for a batch of
so many runs × steps, which repays a compilation of its own."""

GROWTH, MOST_GROWTH = 2.5, 16
"""A region that the belief has left grows by this much, up to so many times what was surveyed."""

RUNAWAY = 100
"""A belief that would need this many times the region has run away."""


def for_batch(effort: Effort, extent: Extent, limits: np.ndarray, work: int) -> Effort:
    """The region for logs of this extent, with so many runs × steps."""
    hull, width = np.clip(extent.hull, *limits.T[..., None]), extent.width
    most = ROOMY_FOR_MANY if work >= MANY and len(width) == 1 else ROOMY
    if not np.isfinite(width + np.ptp(hull, axis=1)).all() or not width.all():
        return effort
    if np.prod(np.maximum(np.ptp(hull, axis=1) / width, 1)) > most:
        return following(effort, hull.mean(1), width, limits)
    return _fixed(effort, hull, width, limits)


def following(effort: Effort, middle: np.ndarray, width: np.ndarray, limits: np.ndarray) -> Effort:
    """A window of about this width, which is sized for the noise around a `middle`."""
    width = np.minimum(2 ** (np.ceil(3 * np.log2(width)) / 3), np.ptp(limits, axis=1))
    low = np.clip(
        np.round(middle / width * 4) * width / 4 - width / 2, limits[:, 0], limits[:, 1] - width
    )
    return replace(effort, box=np.stack([low, low + width], 1), follows=True, focus=None)


def _fixed(effort: Effort, hull: np.ndarray, width: np.ndarray, limits: np.ndarray) -> Effort:
    """A box with round ends, so that similar logs share it and its compiled code."""
    unit = 2 ** np.floor(np.log2(np.maximum(width / 2, np.ptp(hull, axis=1) / 4)))
    box = np.stack([np.floor(hull[:, 0] / unit) * unit, np.ceil(hull[:, 1] / unit) * unit], 1)
    box = np.clip(box, *limits.T[..., None])
    box = np.where(
        np.diff(box) > 0, box, np.clip(box + unit[:, None] * [-1, 1], *limits.T[..., None])
    )
    return replace(effort, box=box, follows=False, focus=None)


def enlarged(plan: Plan, extent: Extent, start: Start | None) -> Effort | None:
    """The region to try after a belief has left one, on logs of this extent."""
    effort, limits, box = plan.effort, plan.request.bounds, plan.layout.bounds
    size, middle = np.ptp(box, axis=1), box.mean(1)
    if start is not None and effort.follows:
        middle = start.mean.mean(0)
    grown = middle[:, None] + GROWTH * size[:, None] * [-0.5, 0.5]
    if not (extent.width < RUNAWAY * size).all():  # Only what has not yet failed need be held.
        return replace(_fixed(effort, grown, size, limits), lets_go=True)
    needed = extent.width if effort.follows or start else np.ptp(extent.hull, axis=1)
    if (size > MOST_GROWTH * needed).all():
        return None
    if not (effort.follows or start):
        hull = np.sort(np.hstack([grown, extent.hull]))[:, [0, -1]]
        return _fixed(effort, hull, size, limits)
    if not effort.follows or (needed > size).any():
        return following(effort, middle, np.maximum(1.25 * needed, size * effort.follows), limits)
    if (size >= np.ptp(limits, axis=1)).all():
        return None
    return following(effort, middle, GROWTH * size, limits)


def start_of(state: FilterState) -> Start:
    """What a survey needs of some live states."""
    assert state.input is not None and state.time is not None
    portable = as_portable(state.belief)
    states = portable.states[:, 0].reshape(len(portable.mass), -1, portable.states.shape[-1])
    mass = np.abs(portable.mass[:, 0, :, :-1].sum((1, 2), float)).reshape(*states.shape[:2], 1)
    mass /= np.maximum(mass.sum(1, keepdims=True), 1e-300)
    mean = (mass * states).sum(1)
    root = np.linalg.qr(np.nan_to_num(np.sqrt(mass) * (states - mean[:, None])), "r")
    return Start(mean, np.swapaxes(root, 1, 2), state.input, state.time)


@full_precision
def window_for(
    model: MonitoredPlant,
    layout: Layout,
    moves: MonitorMoves,
    inputs: StepInputs,
    belief: GridBelief,
) -> jax.Array:
    """The lower corner of the window about where one run's belief is going."""
    model, belief, u = jax.lax.stop_gradient((model, belief, usable(inputs.previous)))
    transitions, weights, centres = layout.families.transitions(model.plant), [], []
    for (transition, _), parts in zip(moves.flows, belief.mass, strict=True):
        to = jax.vmap(lambda x, f=transitions[transition]: jnp.ravel(centre(f(x, u))))(
            belief.where[0]
        )  # type: ignore[index]
        weights.append(jnp.abs(parts[0][0].sum(0))[:, None] * jnp.isfinite(to))
        centres.append((weights[-1] * jnp.nan_to_num(to, posinf=0, neginf=0)).sum(0))
    middle = total(centres) / total(each.sum(0) for each in weights)
    middle = jnp.where(inputs.phase == 0, jnp.ravel(centre(model.plant.initial)), middle)
    width, limits = np.ptp(layout.bounds, axis=1), layout.limits
    low = jnp.nan_to_num(middle) - (width / 2).astype(middle.dtype)
    return jnp.clip(low, *np.array([limits[:, 0], limits[:, 1] - width], middle.dtype))
