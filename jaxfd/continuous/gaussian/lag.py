"""A first guess at how many past steps the draws must keep, from the gains at one input."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.continuous.dependence import Depends
from jaxfd.continuous.gaussian import kalman
from jaxfd.continuous.gaussian.kalman import Normal
from jaxfd.continuous.gaussian.matrices import moves_at, observed_states, sensors_at, start_of
from jaxfd.continuous.gaussian.watch import Watch
from jaxfd.continuous.monitored import MonitoredPlant, behaviour
from jaxfd.continuous.system import Plant
from jaxfd.core.arrays import full_precision, is_traced

LAGS = 4, 8, 12, 16, 24, 32, 48, 64, 80, 96, 128, 160, 192, 256, 320
"""Those to choose from, so that similar plants share compiled code."""

UNKNOWN = 64
"""The lag for a plant that is traced, or that takes longer than those."""

HEADROOM = 2
"""A plant with `params` gets this many times its lag, for the traced values that may follow."""

SETTLED = 5e-4
"""A feature has settled when later readings could move it by this share of its spread."""


def settling_time(model: MonitoredPlant, watch: Watch) -> int:
    """The steps after which a feature settles, in the first mode and with no reading missing."""
    if is_traced(model.plant) or Depends.TRACED in model.program(behaviour).depends:
        return UNKNOWN
    with jax.core.eval_context():
        movable = np.asarray(_movable(model.plant, watch.features))
    lag = next((lag for lag in LAGS if (movable[lag - 1 :] <= SETTLED).all()), UNKNOWN)
    return HEADROOM * lag if model.plant.params else lag


@jax.jit
@full_precision
def _movable(plant: Plant, features: jax.Array) -> jax.Array:
    """For each age of a step, how far its features could yet be moved, over their spread."""
    moves, sensors = moves_at(plant, plant.input_template), sensors_at(plant, plant.input_template)
    observed, start = observed_states(moves, sensors), start_of(plant)
    move, sensor = jax.tree.map(lambda leaf: leaf[0], (moves, sensors))
    m, n, order = len(sensor.offset), len(observed), jnp.argsort(~observed, stable=True)

    def step(
        carry: tuple[jax.Array, ...], age: jax.Array
    ) -> tuple[tuple[jax.Array, ...], jax.Array]:
        root, loadings, spread = carry
        prior = kalman.predict(Normal(jnp.zeros(n), root, jnp.zeros(n)), move)
        after = kalman.weigh(prior, sensor, jnp.zeros(m), order)
        own = features @ after.belief.root
        loadings = jnp.where(age < 0, own, loadings @ after.rotation[m:, :n].T)
        spread = jnp.where(age < 0, jnp.linalg.norm(own, axis=1), spread)
        reach = jnp.linalg.norm(loadings * (jnp.arange(n) < observed.sum()), axis=1)
        return (after.belief.root, loadings, spread), jnp.where(
            spread > 0, reach / spread, 0.0
        ).max()

    first: tuple[jax.Array, ...] = start.root, jnp.zeros_like(features), jnp.zeros(len(features))
    return jax.lax.scan(step, first, jnp.arange(-LAGS[-1], LAGS[-1]))[1][LAGS[-1] :]
