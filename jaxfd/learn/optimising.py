"""The minimum of a negative log-likelihood by optax's L-BFGS, and how sharp that minimum is.

The loop runs on the host, so the likelihood is compiled once, and may be NaN where a model is not
valid.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
import optax

Loss = Callable[[np.ndarray], tuple[float, np.ndarray]]
"""From a point to the value there and its gradient."""

TOLERANCE = 1e-5
"""A step that gains less log-likelihood than this is slow. With 100 times this left to gain, a
search has converged."""

ROUNDS, TRIALS, WALLS = 6, 25, 3
"""How often a search starts again with the curvature that it found, the points that are tried along
one line, and how many steps in a row may be cut short by NaN."""

NUDGE = 1e-6
"""The step of the differences that give the curvature, in units of the `scales`."""

WEAK, VAGUE, MISFIT = 0.3, 10.0, 4.0
"""Standard errors, in the same units. A direction is weak past the first. Past the second it is
flat, if the loss at that distance is off by the third as a factor."""

PROBES = (1, -1, 4, -4)
"""The distances at which a flat direction is tried, in the same units."""

_lbfgs = optax.scale_by_lbfgs(memory_size=20)
_begin, _turn = jax.jit(_lbfgs.init), jax.jit(_lbfgs.update)


class Descent(NamedTuple):
    """Where a search has got to.

    Attributes:
        point, value, slope: the best point, with the loss and its gradient.
        steps: those taken so far.
        wall: a point further on at which the loss was NaN, if that stopped the last step.
    """

    point: np.ndarray
    value: float
    slope: np.ndarray
    steps: int = 0
    wall: np.ndarray | None = None


class Minimum(NamedTuple):
    """The end of a search.

    Attributes:
        descent: where it ended.
        covariance: the inverse of the curvature, without its flat directions.
        flat: the coordinates that take part in those.
        converged: whether next to nothing is left to gain.
        weak: whether some other direction is nearly flat.
        basis: directions along which the curvature is even.
    """

    descent: Descent
    covariance: np.ndarray
    flat: np.ndarray
    converged: bool
    weak: bool
    basis: np.ndarray


def starting(loss: Loss, point: np.ndarray) -> Descent:
    """A search that has taken no step."""
    return Descent(point, *loss(point))


def minimise(
    loss: Loss,
    at: Descent,
    home: np.ndarray,
    scales: np.ndarray,
    most_steps: int,
    tolerance: float = TOLERANCE,
) -> Minimum:
    """Look at the curvature where a descent ended, and go on in its light until nothing is left.

    `home` is where it began, and `scales` are the rough size of a large change in each coordinate.
    One of 0 holds it fixed.
    """
    found = _inspect(loss, at, home, scales, tolerance)
    for _ in range(ROUNDS):
        if found.converged or at.steps >= most_steps:
            break
        before, at = at, descend(loss, found.descent, found.basis, tolerance, most_steps)
        found = _inspect(loss, at, home, scales, tolerance)
        if before.value - at.value < tolerance:
            break
    return found


def descend(
    loss: Loss, at: Descent, basis: np.ndarray, tolerance: float, most_steps: int
) -> Descent:
    """L-BFGS along the columns of a square `basis`, until two steps in a row gain too little."""
    with jax.enable_x64(True):
        place, slow, walls = np.zeros(len(basis)), 0, 0
        memory = _begin(place)
        while at.steps < most_steps and slow < 2 and walls < WALLS:
            turned, memory = _turn(basis.T @ at.slope, memory, place)
            way = -np.asarray(turned)
            before, (length, at) = at, _along(loss, at, basis @ way, tolerance)
            if not length:
                break
            place = place + length * way
            slow = (slow + 1) * (before.value - at.value < tolerance)
            walls = (walls + 1) * (at.wall is not None)
    return at


def _along(loss: Loss, at: Descent, way: np.ndarray, tolerance: float) -> tuple[float, Descent]:
    """A step that meets Wolfe's conditions or else the longest that gains, and its length."""
    fall, length, low, high, best, wall = at.slope @ way, 1.0, 0.0, np.inf, at, None
    for _ in range(TRIALS if fall < -1e-3 * tolerance else 0):
        value, slope = loss(point := at.point + length * way)
        if not np.isfinite([value, *slope]).all():
            high, wall = length, point if wall is None else wall
        elif value > at.value + 1e-4 * length * fall:
            high = length
        elif slope @ way >= 0.9 * fall:
            return length, Descent(point, value, slope, at.steps + 1)
        else:
            low, best = length, Descent(point, value, slope, at.steps + 1)
        if high < 1.2 * low or (low and wall is not None):
            break
        length = 4 * low if high == np.inf else (low + high) / 2 if low else high / 4
    return low, best._replace(wall=wall)


def _inspect(
    loss: Loss, at: Descent, home: np.ndarray, scales: np.ndarray, tolerance: float
) -> Minimum:
    """Judge a point by its curvature."""
    units = np.diag(scales)[:, scales > 0]
    curvature = np.array([_bend(loss, at, unit) @ units for unit in units.T])
    curvature = np.nan_to_num(curvature + curvature.T) / 2
    widths = np.maximum(np.abs(np.diag(curvature)), 1e-12) ** -0.5

    # A coordinate that is flat by itself would be mixed into every other direction.
    alone = np.array([_is_flat(loss, at, units, way) for way in np.diag(widths)])
    rest = np.ix_(~alone, ~alone)
    values, vectors = np.ones(len(alone)), np.eye(len(alone))
    values[~alone], vectors[rest] = np.linalg.eigh((curvature * widths * widths[:, None])[rest])
    axes = widths[:, None] * vectors / np.sqrt(np.maximum(np.abs(values), 1e-12))
    level = alone | (values <= 0)
    level[~level] = [_is_flat(loss, at, units, way) for way in axes.T[~level]]

    reach, gains = np.abs(axes).max(0), (at.slope @ units @ axes) ** 2 / 2
    sharp, flat = units @ axes[:, ~level], np.zeros(len(scales), bool)
    flat[scales > 0] = np.linalg.norm(vectors[:, level], axis=1) > 0.1
    tamed = axes / np.where(level, np.maximum(reach, 1), 1)
    # What is flat may be a saddle, or a logarithm that has run so far that its slope has vanished.
    tries = [at.point + length * way for way in (units @ tamed[:, level]).T for length in PROBES]
    for own in np.eye(len(flat), dtype=bool)[flat]:
        tries += [np.where(own, home + length * scales, at.point) for length in (0, -3, 3)]
    others = (starting(loss, point)._replace(steps=at.steps + 1) for point in tries)
    best = next((other for other in others if other.value < at.value - 10 * tolerance), at)
    left = gains[~level].sum() + (np.inf if best is not at else 0)
    basis = np.zeros((len(scales), len(scales)))
    basis[:, : len(values)] = units @ tamed
    weak = bool((reach[~level] > WEAK).any())
    return Minimum(best, sharp @ sharp.T, flat, bool(left < 100 * tolerance), weak, basis)


def _is_flat(loss: Loss, at: Descent, units: np.ndarray, way: np.ndarray) -> bool:
    """Whether a direction, which is one standard error long, is too vague for that to be true."""
    if np.abs(way).max() <= VAGUE:
        return False
    rises = [loss(at.point + side * units @ way)[0] - at.value for side in (-1, 1)]
    return not all(1 / MISFIT < 2 * rise < MISFIT for rise in rises)


def _bend(loss: Loss, at: Descent, unit: np.ndarray, nudge: float = NUDGE) -> np.ndarray:
    """How the gradient changes along a direction, over a small part of a standard error."""
    for step in nudge, -nudge:
        if np.isfinite(change := (loss(at.point + step * unit)[1] - at.slope) / step).all():
            break
    errors = nudge * np.abs(change @ unit) ** 0.5
    if errors > 3e-3 and nudge == NUDGE:
        return _bend(loss, at, unit, nudge * 1e-4 / errors)
    return change


def standard_errors(values: Callable[[np.ndarray], np.ndarray], found: Minimum) -> np.ndarray:
    """Those of a function of the point, by the delta method. They are infinite where it is flat."""
    point = found.descent.point
    nudges = np.diag(NUDGE * (1 + np.abs(point)))
    slopes = np.array([(values(point + h) - values(point - h)) / (2 * h.sum()) for h in nudges])
    errors = np.sqrt(np.einsum("iv,ij,jv->v", slopes, found.covariance, slopes))
    return np.where((slopes[found.flat] != 0).any(0), np.inf, errors)
