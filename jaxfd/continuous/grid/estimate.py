"""The error of a grid's P(fault), from the gap between its twins and from what both may share."""

from enum import IntFlag
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.continuous.grid.checks import Verdict, blended, gap
from jaxfd.continuous.grid.layout import Layout
from jaxfd.continuous.monitored import MonitoredPlant
from jaxfd.core.arrays import default_float, namespace
from jaxfd.core.status import Status, first_of
from jaxfd.core.types import Array

FADING = 0.8
"""The gap passes through zero by chance, so this much of the last step's still counts."""

LEAST, RELATIVE = 1e-12, 20
"""In one dimension, down to this P(fault), a gap of so many accuracies of it asks for nodes."""

OTHER_ROWS = 3
"""The accuracies by which the other locations and the modes may be off."""

EARLY = 0.25
"""A live run cannot be done again, so it takes more nodes once this much of its room is used."""

UNSEEN = {"edges": 0.01, "lines": 0.1, "cells": 0.6}
"""The accuracies of p (1 - p) × depth that both twins may be off by. They share their edges, both
interpolate the prior on lines with edges of their own, and both average over cells."""

DRIFT = 1 / 16
"""The share of one rounding by which the odds of a fault may drift at every step."""


class Wish(IntFlag):
    """What a run has called for, short of failing."""

    FINER = 1
    FINER_IF_LIVE = 2
    FLOAT64 = 4


class Doubt(NamedTuple):
    """What is known of the error of some runs. The first four have a column for each monitor.

    Attributes:
        gap: the error that the twins show.
        scale: p (1 - p), which such an error is in proportion to.
        unjudged: the mass that has been beyond the bounds without a fault.
        age: the steps since the monitor started.
        suspected: a bound on the chance that the plant has jumped far beyond the bounds.
        escaped: the mass that has left the grid after failing, while there was no reading.
        wishes: every `Wish` so far.
        rough: the most rough places that a step has left, as in `Roughness.places`.
    """

    gap: Array
    scale: Array
    unjudged: Array
    age: Array
    suspected: Array
    escaped: Array
    wishes: Array
    rough: Array

    @classmethod
    def none(cls, model: MonitoredPlant) -> "Doubt":
        """That of one run, before its first step."""
        zeros = np.zeros(len(model.blocks), default_float())
        rough = np.zeros(model.plant.dimensions + 1, np.int32)
        return cls(zeros, zeros, zeros, zeros, zeros[0, ...], zeros[0, ...], rough[0, ...], rough)

    def restarted(self, which: jax.Array) -> "Doubt":
        """With some monitors, of shape (runs, monitors), back at their start."""
        fresh = 0.0, 0.0, self.escaped[:, None], 0.0
        cleared = (jnp.where(which, new, old) for new, old in zip(fresh, self, strict=False))
        return self._replace(**dict(zip(self._fields, cleared, strict=False)))


class Estimate(NamedTuple):
    """The new doubt, each monitor's error, and the status of a run whose error is too large."""

    doubt: Doubt
    error: jax.Array
    status: jax.Array


def shared_errors(layout: Layout, p: Array, rounding: Array, age: Array) -> tuple[Array, Array]:
    """The errors that the twins share, by their edges and by rounding.

    A probability deep in a tail is the more sensitive to both.
    """
    xp, scale, eps = namespace(p), p * (1 - p), np.finfo(rounding.dtype).eps
    depth = xp.sqrt(1 - 2 * xp.log(xp.maximum(scale, 1e-30)))
    kind = "cells" if layout.families.cells else "lines" if layout.cuts else "edges"
    rounded = scale * (2 * depth * rounding + DRIFT * eps * age) + 4 * eps * p
    return UNSEEN[kind] * layout.accuracy * scale * depth, rounded


def estimate(
    model: MonitoredPlant,
    layout: Layout,
    doubt: Doubt,
    verdict: Verdict,
    rows: jax.Array,
    others: jax.Array,
    beyond: jax.Array,
) -> Estimate:
    """The error after one step.

    Args:
        model, layout: the plant and its grid.
        doubt: that before the step.
        verdict: on the step.
        rows: each twin's probability of each row, of shape (twins, runs, rows).
        others: the same for all else that is reported, such as the modes.
        beyond: each monitor's mass beyond the bounds without a fault, as (runs, monitors).
    """
    rows, others, beyond = jax.lax.stop_gradient((rows, others, beyond))
    faults, accuracy = model.faults(rows), layout.accuracy
    p, now = jnp.clip(blended(layout, faults), 0, 1), gap(layout, faults)
    scale = p * (1 - p)
    shown = jnp.maximum(
        now, FADING * doubt.gap * jnp.where(scale < doubt.scale, scale / doubt.scale, 1)
    )

    shared = shared_errors(layout, p, verdict.rounding[:, None], doubt.age)
    unseen, rounded = jnp.asarray(shared[0]), jnp.asarray(shared[1])
    unjudged = doubt.unjudged + jnp.abs(beyond)
    outside = unjudged + verdict.outside[:, None]
    watched = np.array([block.fault is not None for block in model.blocks])
    error = watched * (shown + unseen + rounded + outside + layout.floor * layout.size)

    other = jnp.maximum(gap(layout, rows).max(-1), gap(layout, others).max(-1, initial=0.0))
    over = error > accuracy
    status = first_of(
        ((over & (outside > jnp.maximum(shown, rounded))).any(-1), Status.OUT_OF_BOUNDS),
        ((over & (rounded > shown)).any(-1), Status.IMPRECISE),
        (over.any(-1) | (other > OTHER_ROWS * accuracy), Status.GRID_TOO_COARSE),
    )
    relative = (now > RELATIVE * accuracy * jnp.maximum(p, LEAST)).any(-1) & (len(layout.axes) == 1)
    early = (shown > EARLY * accuracy).any(-1) | (other > EARLY * OTHER_ROWS * accuracy)
    lossy = (rounded > EARLY * accuracy).any(-1) & (rows.dtype != np.float64)
    new = relative * int(Wish.FINER) + early * int(Wish.FINER_IF_LIVE) + lossy * int(Wish.FLOAT64)
    wishes = doubt.wishes | jnp.asarray(new, jnp.int32)
    escaped = jnp.maximum(doubt.escaped, verdict.escaped)
    doubt = Doubt(
        shown, scale, unjudged, doubt.age + 1, doubt.suspected, escaped, wishes, doubt.rough
    )
    return Estimate(doubt, jnp.asarray(error), status)
