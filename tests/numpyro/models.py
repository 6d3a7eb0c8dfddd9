"""Small plants whose likelihoods have a closed form."""

import numpy as np
import numpyro.distributions as dist

import jaxfd as fd

BELOW_TWO = fd.Monitor([("ok", "x < 2", "ok")])


def linear(noise, requirement=None, points=64, **options):
    system = fd.System(
        initial=dist.Normal(0.0, 1.0),
        transition=lambda x, u: dist.Normal(0.5 * x + u, 1.0),
        observation=lambda x, u: dist.Normal(x, noise),
    )
    return fd.GridFilter(system, requirement, bounds=(-9, 9), points=points, **options)


def kalman(noise, readings, inputs):
    """The log-likelihood of one log of `linear`, for each value of the noise."""
    mean, variance, total = 0.0, 1.0, 0.0
    for y, u in zip(np.asarray(readings, float), inputs, strict=False):
        if not np.isnan(y):
            spread = variance + noise**2
            total = total - ((y - mean) ** 2 / spread + np.log(2 * np.pi * spread)) / 2
            mean, variance = mean + variance / spread * (y - mean), variance * noise**2 / spread
        mean, variance = 0.5 * mean + u, 0.25 * variance + 1
    return total


def linear_logs(noise, runs, steps):
    """Readings with gaps, and their inputs."""
    rng = np.random.default_rng(0)
    inputs, states = rng.uniform(-1, 1, steps), rng.normal(size=(runs, steps))
    for k in range(1, steps):
        states[:, k] += 0.5 * states[:, k - 1] + inputs[k - 1]
    readings = states + noise * rng.normal(size=states.shape)
    return np.where(rng.random(states.shape) < 0.1, np.nan, readings), inputs


def clock(miss, stay=0.0):
    """It ticks and tocks in turn, unless it stays and ticks again."""
    rows = [("a", "tick", "b", 0.5), ("a", "tick", "a", 0.5), ("b", "tock", "a", 1.0)]
    plant = fd.Automaton(rows).with_probabilities([1 - stay, stay, 1.0])
    return fd.WindowDiagnoser(plant, [fd.Sensor("ear", ["tick", "tock"], miss=miss)], "tock")


def clock_likelihood(miss, stay, log):
    """The sum over paths, by the number of silent events before each symbol."""
    moves = {"tick": np.array([[stay, 1 - stay], [0, 0]]), "tock": np.array([[0, 0], [1.0, 0]])}
    silent = sum(np.linalg.matrix_power(miss * sum(moves.values()), n) for n in range(200))
    paths = np.array([1.0, 0])
    for symbol in log:
        paths = paths @ silent @ moves[symbol] * (1 - miss)
    return np.log(paths.sum())
