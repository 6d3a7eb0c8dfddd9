"""Finding a plant again once it has been lost: a new start where its readings say that it is."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from jaxfd.continuous.outline import centre, spread
from jaxfd.continuous.readings import parts
from jaxfd.continuous.system import Plant
from jaxfd.core.arrays import full_precision, in_default_float, in_floats
from jaxfd.core.scan import cut_block
from jaxfd.core.types import Array, Inputs
from jaxfd.detect.logs import Batch
from jaxfd.detect.smoother import Results

WIDER = 3.0
"""The new start is so many times as wide as what was last known, and as one reading shows."""

EXPLAINED, INSIDE = 5.0, 5.0
"""The standard deviations within which a state must explain a reading, and lie from any bound."""

TRIED, ROUNDS = 256, 24
"""The readings that are tried at once, and the Gauss-Newton steps toward each."""


def started_again(
    plant: Plant, limits: np.ndarray, known: Results, batch: Batch
) -> tuple[int, Plant | None]:
    """The first step of a log whose reading some state explains, and the plant that starts there.

    Args:
        plant: that which was lost.
        limits: a row (low, high) for each state variable.
        known: its last "mean", "std" and "p_mode", as far as there are any.
        batch: the rest of the log.
    """
    modes = np.asarray(known.get("p_mode", plant.mode_probabilities), float)
    steps, sensor = batch.readings.shape[1], plant.branches[int(modes.argmax())].observation
    for first in range(0, steps, TRIED):
        some = jax.tree.map(lambda a: a[0], cut_block(batch[1:3], 1, first, TRIED))
        with in_floats(np.float64):
            given = in_default_float((known.get("mean"), known.get("std"), *some))
            means, stds, explained = jax.device_get(_fit_each(plant, sensor, *given))
        above, below = means - limits[:, 0], limits[:, 1] - means
        room = np.minimum(above, below) / INSIDE
        usable = explained & (room > stds / WIDER**2).all(1)
        for step in np.flatnonzero(usable[: steps - first])[:1].tolist():
            std = np.minimum(stds[step], room[step]).reshape(plant.state_shape)
            changes = {"initial": dist.Normal(means[step].reshape(std.shape), std)}
            if plant.mode_names:
                changes["initial_mode"] = dict(
                    zip(plant.mode_names, modes / modes.sum(), strict=True)
                )
            return first + step, plant.replace(**changes)
    return steps, None


@partial(jax.jit, static_argnums=1)
@full_precision
def _fit_each(
    plant: Plant, sensor: int, mean: Array | None, std: Array | None, ys: jax.Array, us: Inputs
) -> tuple[jax.Array, jax.Array, jax.Array]:
    if mean is None or std is None:
        mean, std = centre(plant.initial), spread(plant.initial)
    fit = partial(_fit, plant, sensor, jnp.ravel(mean), jnp.ravel(std))
    return jax.vmap(fit)(ys[:, :-1] if plant.outputs else ys, us)


def _fit(
    plant: Plant, sensor: int, mean: jax.Array, std: jax.Array, y: jax.Array, u: Inputs
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The state nearest the mean that explains one reading, its spread, and whether it does."""
    seen, scale = ~jnp.isnan(y), jnp.where((std > 0).any(), std, 1e-3 * (1 + jnp.abs(mean)))

    def misfit(x: jax.Array) -> jax.Array:
        sensors = parts(plant.observations[sensor](x.reshape(plant.state_shape), u))
        middle, width = (jnp.hstack([jnp.ravel(f(s)) for s in sensors]) for f in (centre, spread))
        return jnp.where(seen, (middle - y) / width, 0.0)

    def inverse(x: jax.Array) -> jax.Array:
        """By differences, since a sensor need not have a derivative."""
        slopes = jax.vmap(lambda way: misfit(x + way / 2) - misfit(x - way / 2))(jnp.diag(scale))
        return scale[:, None] * jnp.linalg.pinv(jnp.nan_to_num(slopes.T))

    def nearer(_: int, x: jax.Array) -> jax.Array:
        tries = x - np.append(0.25 ** np.arange(6), 0)[:, None] * (inverse(x) @ misfit(x))
        return tries[jnp.nanargmin(jax.vmap(lambda each: (misfit(each) ** 2).sum())(tries))]

    x = jax.lax.fori_loop(0, ROUNDS, nearer, mean)
    # What no reading narrows again must not grow from one new start to the next.
    vague = jnp.minimum(WIDER * std, jnp.maximum(std, jnp.ravel(spread(plant.initial))))
    width = jnp.sqrt(vague**2 + WIDER**2 * (inverse(x) ** 2).sum(1))
    finite = jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(u)]).all()
    explained = seen.any() & finite & (jnp.abs(misfit(x)) < EXPLAINED).all()
    return x, jnp.maximum(width, 1e-6 * jnp.abs(x) + 1e-12), explained
