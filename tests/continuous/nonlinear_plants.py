"""Plants of four and eight states that no grid can hold."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

import jaxfd as fd


def pendulums():
    """Two that are joined by a spring, with noise on their speeds alone and a camera on each."""

    def swing(x, u):
        angles, speeds = x[:2], x[2:]
        speeds += 0.1 * (0.5 * (angles[::-1] - angles) - 2 * jnp.sin(angles) - 0.1 * speeds)
        return dist.Normal(
            jnp.concatenate([angles + 0.1 * speeds, speeds]), jnp.array([0, 0, 0.05, 0.05])
        )

    start = dist.Normal(np.array([1.0, 0, 0, 0]), 0.3)
    return fd.System(start, swing, lambda x, u: dist.Normal(jnp.sin(x[:2]), 0.08))


def weather():
    """Lorenz's chaotic ring of 1996, with every other site observed."""

    def rates(x):
        return (jnp.roll(x, -1) - jnp.roll(x, 2)) * jnp.roll(x, 1) - x + 8

    def step(x, u):
        return dist.Normal(x + 0.04 * rates(x + 0.02 * rates(x)), 0.1)

    return fd.System(dist.Normal(np.full(8, 2.0), 2.0), step, lambda x, u: dist.Normal(x[::2], 1.0))


def cascade():
    """Eight tanks that drain into each other, with gauges that are sometimes far out."""

    def step(x, u):
        out = 0.2 * jnp.sqrt(jnp.maximum(x, 0))
        return dist.Normal(x - out + jnp.append(0.4, out[:-1]), 0.05)

    return fd.System(
        dist.Normal(np.full(8, 4.0), 0.5), step, lambda x, u: dist.StudentT(4.0, x[1::2], 0.1)
    )


def crack():
    """Paris's law with two unknown constants, beside a slow drift of the gauge."""

    def step(x, u):
        return dist.Normal(
            x.at[0].add(jnp.exp(x[1]) * x[0] ** x[2]), jnp.array([0.01, 0, 0, 0.002])
        )

    start = dist.Normal(np.array([3.0, -6, 1.2, 0]), np.array([0.2, 0.5, 0.2, 0.02]))
    return fd.System(start, step, lambda x, u: dist.Normal(x[0] + x[3], 0.05))
