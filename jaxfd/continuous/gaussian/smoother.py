"""Exact draws of the whole path of a linear plant, from its last step to its first.

A Kalman step rotates the last w and fresh noise into the innovation and the new w. Given those two,
the last w is what the rotation takes back, plus noise in the directions that it left out. Nothing
is inverted, so noise that is singular is no trouble.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular

from jaxfd.continuous.drawn_paths import PathSmoother, resampled
from jaxfd.continuous.factors import orthogonalise, safe_sqrt
from jaxfd.continuous.gaussian.paths import unit_normals
from jaxfd.continuous.gaussian.step import MISSED, GaussianBelief, Notes, Prepared
from jaxfd.core.arrays import default_float, repeat_leading
from jaxfd.core.keys import as_key
from jaxfd.core.types import PyTree
from jaxfd.detect.smoother import Back, Taped

EVEN_SHARE = 0.2
"""The share of the draws that is dealt evenly to the histories, so that each has at least one."""


class Message(NamedTuple):
    """Each path at one step.

    Attributes:
        history: the history of modes that it is in, among those of all islands: (paths,).
        whitened: its state, as the w of that history's `Normal`: (states, paths).
        weights: (islands, draws).
        mean, root: those of w, exactly, for a plant with no modes.
    """

    history: jax.Array
    whitened: jax.Array
    weights: jax.Array
    mean: jax.Array
    root: jax.Array


class GaussianSmoother(PathSmoother[PyTree]):
    """A path follows its history's parents, and may cross to another that explains its state."""

    def blank(self, engine: PyTree, belief: GaussianBelief) -> Message:
        """Zeros."""
        n, paths = self.model.plant.dimensions, self.islands * self.draws
        shapes = (n, paths), (self.islands, self.draws), n, (n, n)
        one = np.zeros(paths, np.int32), *(np.zeros(shape, default_float()) for shape in shapes)
        return Message._make(repeat_leading(one, belief.ended.shape))

    def _backward(self, prepared: Prepared, step: Taped, message: Message, last: jax.Array) -> Back:
        belief: GaussianBelief = step.after
        starting, crossing, drawing = jax.random.split(jax.random.fold_in(as_key(belief.key), 1), 3)
        message = jax.lax.cond(last, partial(self._start, starting, belief), lambda: message)
        if self.islands > 1:
            message = self._cross(crossing, belief, prepared, message)
        (history, whitened, weights, *_), normals = message, belief.normals

        states = _of(normals.mean, history).T + _times(normals.root, history, whitened)
        branches = _of(belief.branches, history).reshape(weights.shape)
        flat = states.T.reshape(*weights.shape, -1)
        results = self._along(flat, branches, weights, prepared.input)
        if len(normals.mean) == 1:
            mean, root = normals.mean[0] + normals.root[0] @ message.mean, normals.root[0]
            exact = {"mean": mean, "std": safe_sqrt(((root @ message.root) ** 2).sum(1))}
            results |= {k: v.reshape(self.model.plant.state_shape) for k, v in exact.items()}
        dropped = jnp.minimum(belief.thinned / self.islands**2, MISSED / len(normals.mean))
        results["doubt"] = jnp.stack([((weights / self.islands) ** 2).sum(), jnp.sqrt(dropped)])
        return Back(_before(drawing, step.notes, message), results)

    def _start(self, key: jax.Array, belief: GaussianBelief) -> Message:
        """Draws from the filter's last belief. Those of a history share its weight."""
        (choosing, drawing), n = jax.random.split(key), self.model.plant.dimensions
        history = self._chosen(choosing, belief)[0]
        counts = jnp.bincount(history, length=belief.log_weights.size)
        weights = (jnp.exp(belief.log_weights).ravel() / counts)[history].reshape(self.islands, -1)
        whitened = unit_normals(drawing, n, len(history))
        return Message(history, whitened, weights, jnp.zeros(n), jnp.eye(n))

    def _chosen(self, key: jax.Array, belief: GaussianBelief) -> tuple[jax.Array, jax.Array]:
        """A history of its own island for each path, and each one's log weight over its chance."""
        alive = belief.log_weights > -np.inf
        due = (1 - EVEN_SHARE) * jnp.exp(belief.log_weights)
        due += EVEN_SHARE * alive / alive.sum(1, keepdims=True)
        firsts = np.arange(self.islands, dtype=np.int32)[:, None] * alive.shape[1]
        chosen = resampled(key, due, self.draws) + firsts
        return chosen.ravel(), (belief.log_weights - jnp.log(due)).ravel()

    def _cross(
        self, key: jax.Array, belief: GaussianBelief, prepared: Prepared, message: Message
    ) -> Message:
        """One Metropolis step among the histories, which keeps the paths from all merging."""
        (choosing, deciding), normals, own = jax.random.split(key), belief.normals, message.history
        other, logs = self._chosen(choosing, belief)
        order = jnp.argsort(~prepared.observed, stable=True)
        triangles = normals.root[:, order]
        widths = jnp.diagonal(triangles, axis1=1, axis2=2)
        flat, unit = widths == 0, jnp.eye(len(order))
        inverses = jax.vmap(lambda a: solve_triangular(a, unit, lower=True))(
            triangles + unit * flat[:, None]
        )
        offsets = (normals.mean[own] - normals.mean[other]).T
        offsets += _times(normals.root, own, message.whitened)
        whitened = _times(inverses, other, offsets[order])

        # Where a belief has no width, what is left of the offset must be mere rounding.
        slack = 1e-4 * normals.std + 64 * np.finfo(widths.dtype).eps * jnp.abs(normals.mean)
        fits = ~flat[other].T | (jnp.abs(whitened) <= slack[:, order][other].T)
        flows = self._flows(belief.branches)
        possible = (fits & (flat[own] == flat[other]).T).all(0) & (flows[own] == flows[other])
        logs -= jnp.log(jnp.where(flat, 1.0, widths)).sum(1)
        squares = jnp.where(flat[own].T, 0.0, whitened**2 - message.whitened**2).sum(0)
        dice = jnp.log(jax.random.uniform(deciding, own.shape))
        crosses = possible & (dice < logs[other] - logs[own] - squares / 2)
        return message._replace(
            history=jnp.where(crosses, other, own),
            whitened=jnp.where(crosses, whitened, message.whitened),
        )


def _before(key: jax.Array, notes: Notes, message: Message) -> Message:
    """The paths one step earlier."""
    (n, paths), m, history = message.whitened.shape, notes.innovation.shape[1], message.history

    def law(innovation: jax.Array, rotation: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        back = rotation[:, :n].T
        left_out = jnp.eye(n, rotation.shape[1]) - back @ rotation
        return back[:, :m] @ innovation, back[:, m:], orthogonalise(left_out)[0]

    offset, gain, root = jax.vmap(law)(notes.innovation, notes.rotation)
    whitened = _of(offset, history).T + _times(gain, history, message.whitened)
    whitened += _times(root, history, unit_normals(key, n, paths))
    return Message(
        _of(notes.parents, history).astype(jnp.int32),
        whitened,
        message.weights,
        offset[0] + gain[0] @ message.mean,
        orthogonalise(jnp.hstack([gain[0] @ message.root, root[0]]))[0],
    )


def _of(values: jax.Array, history: jax.Array) -> jax.Array:
    """Each path's entry. Of just one there is nothing to look up."""
    if len(values) > 1:
        return values[history]
    return jnp.broadcast_to(values, history.shape + values.shape[1:])


def _times(matrices: jax.Array, history: jax.Array, columns: jax.Array) -> jax.Array:
    """Each path's column, times its history's matrix."""
    if len(matrices) == 1:
        return matrices[0] @ columns
    return (matrices[history] * columns.T[:, None]).sum(-1).T
