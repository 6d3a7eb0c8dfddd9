"""Value and gradient of the room's log-likelihood over 400 steps, in its leak and two noises.

Each side builds its kernels from the parameters inside `jit`. The result is the value and the
gradient, each over the Kalman filter's, so the error is relative.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

import jaxfd as fd
from benchmarks import room

TITLE, PEER, PEER_NEEDS = "Log-likelihood and gradient, 400 steps", "dynamax, 350 cells", "dynamax"
AT = np.array([0.11, 0.7, 0.58])
(YS,), US = room.logs(1, 400)


def kalman(leak, process, sensor):
    mean, variance, total = 80.0, 0.0, 0.0
    for y, u in zip(YS.tolist(), US.tolist(), strict=True):
        both = variance + sensor**2
        total -= ((y - mean) ** 2 / both + np.log(2 * np.pi * both)) / 2
        mean, variance = mean + variance / both * (y - mean), variance * sensor**2 / both
        mean, variance = mean + leak * (70 - mean) + 3 * u, (1 - leak) ** 2 * variance + process**2
    return total


def relative(log_likelihood):
    slopes = [(kalman(*AT + d) - kalman(*AT - d)) / 2e-6 for d in 1e-6 * np.eye(3)]
    both, exact = jax.jit(jax.value_and_grad(log_likelihood)), np.append(kalman(*AT), slopes)
    return lambda: np.append(*map(np.asarray, both(AT, YS))) / exact


def ours():
    def log_likelihood(parameters, ys):
        detector = fd.GridFilter(room.system(*parameters), None, (65, 100), points=84)
        return detector.likelihood(ys, US)[0]

    return relative(log_likelihood)


def peer():
    from dynamax.hidden_markov_model import hmm_filter

    def log_likelihood(parameters, ys):
        leak, process, sensor = parameters

        def masses(x, u):
            mean = x + leak * (70 - x) + 3 * u
            return 0.1 * jnp.exp(dist.Normal(mean, process).log_prob(room.CELLS))

        matrices = jnp.stack([masses(room.CELLS[:, None], u) for u in (0, 1)])
        likelihoods = dist.Normal(room.CELLS, sensor).log_prob(ys[1:, None])

        def matrix(k):
            return matrices[(k + US[1]) % 2]

        rest = hmm_filter(masses(80.0, US[0]), None, likelihoods, matrix).marginal_loglik
        return rest + dist.Normal(80.0, sensor).log_prob(ys[0])

    return relative(log_likelihood)


def reference():
    return np.ones(4)
