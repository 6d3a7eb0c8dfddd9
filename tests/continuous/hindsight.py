"""What the whole log says, by plain NumPy in float64: on fine cells, or from exact draws."""

import itertools
from functools import cache

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from scipy import stats

import jaxfd as fd

FLOOR, DEADLINE = "x > -1", "x > 1 -> F[0..2] x <= 1"
FORMULA = f"G({FLOOR} & ({DEADLINE}))"


def watched(x, restarts=False):
    """Whether the floor and the deadline break at each step of some paths: (2, paths, time)."""
    broken, hot = np.zeros((2, *x.shape), bool), np.zeros(len(x), int)
    for k, now in enumerate(x.T):
        hot = (hot + 1) * (now > 1)
        broken[:, :, k] = now <= -1, hot == 3
        hot %= 3
    return broken if restarts else broken & (broken.any(0).cumsum(1).cumsum(1) == 1)


def _posterior(moves, C, R, ys, start):
    """The mean and the root of a whole path, whose moves are (A, b, root)."""
    n, steps = len(start[0]), len(ys)
    means, roots = [start[0]], [np.pad(start[1], [(0, 0), (0, n * (steps - 1))])]
    for k, (A, b, noise) in enumerate(moves, 1):
        means.append(A @ means[-1] + b)
        roots.append(A @ roots[-1] + np.pad(noise, [(0, 0), (n * k, n * (steps - 1 - k))]))
    mean, root, seen = np.concatenate(means), np.vstack(roots), ~np.isnan(ys)
    H = np.kron(np.eye(steps), C)[seen]
    heard = H @ root
    total = heard @ heard.T + R * np.eye(seen.sum())
    gain = np.linalg.solve(total, heard).T
    values, vectors = np.linalg.eigh(np.eye(n * steps) - gain @ heard)
    return mean + root @ gain @ (ys[seen] - H @ mean), root @ vectors * values.clip(0) ** 0.5


TRACKER = np.array([[0.9, 0.5, 0.0], [0.0, 0.8, 0.1], [0.0, 0.0, 1.0]]), np.diag([0.0, 0.3, 0.0])
TRACKER_LOG = np.array([0.1, 0.5, 1.2, 1.0, 1.3, np.nan, np.nan, -0.2, -1.1, -0.8, 0.3, 1.4] * 2)


def tracker():
    """Only the second variable has noise, and the third is a constant."""
    A, root = TRACKER
    return fd.LinearSystem(
        A=A,
        C=[1.0, 0.0, 0.0],
        Q=root**2,
        R=0.16,
        initial=dist.Normal(jnp.zeros(3), 0.5),
        signals=lambda x, u: {"x": x[0]},
    )


def tracker_paths(ys, draws=100_000):
    """Draws of the first variable, and the mean and sd of all."""
    moves = [(TRACKER[0], 0, TRACKER[1])] * (len(ys) - 1)
    mean, root = _posterior(moves, np.eye(1, 3), 0.16, ys, (np.zeros(3), 0.5 * np.eye(3)))
    states = mean + np.random.default_rng(0).normal(size=(draws, len(mean))) @ root.T
    exact = mean.reshape(-1, 3), np.linalg.norm(root, axis=1).reshape(-1, 3)
    return states[:, ::3], *exact


SWITCHING = np.array([[0.8, 0.2], [0.3, 0.7]]), (-0.3, 0.6)
SWITCHING_LOG = np.array([0.2, 0.9, 1.3, np.nan, 1.0, 0.1, -0.9])


def switching(faults=()):
    """A heater that comes on and goes off by itself."""
    (chances, pushes), sensor = SWITCHING, lambda x, u: dist.Normal(x, 0.4)
    modes = {
        name: fd.Mode(lambda x, u, push=push: dist.Normal(0.6 * x + push, 0.4), sensor)
        for name, push in zip(["off", "on"], pushes, strict=True)
    }
    edges = [fd.Edge("off", "on", chances[0, 1]), fd.Edge("on", "off", chances[1, 0])]
    return fd.HybridSystem(dist.Normal(0.0, 0.5), modes, edges, faults=faults)


@cache
def switching_enumerated():
    """Over every sequence of modes: the first violation by step and cause, its mode, the mean and
    the probability of being on."""
    (chances, pushes), found = SWITCHING, []

    def move(x, mode):
        return stats.norm(0.6 * x + pushes[mode], 0.4)

    sequences = np.array([*itertools.product([0, 1], repeat=len(SWITCHING_LOG))])
    for modes in sequences:
        cells = Cells(stats.norm(0, 0.5), move, normal_sensor, SWITCHING_LOG, modes, reach=3.5)
        found.append((*cells.first(), cells.evidence * chances[[0, *modes[:-1]], modes].prod()))
    first, means, weights = map(np.array, zip(*found, strict=True))
    weights /= weights.sum()
    when_on = weights @ (first.sum(2) * sequences).sum(1)
    return np.tensordot(weights, first, 1), when_on, weights @ means, weights @ sequences


def normal_sensor(x):
    return stats.norm(x, 0.4)


@cache
def _kernel(move, u, edges):
    edges = np.array(edges)
    return np.diff(move((edges[1:, None] + edges[:-1, None]) / 2, u).cdf(edges))


class Cells:
    """A plant of one variable, on cells that end at the limits. `move(x, u)` is a SciPy law.

    A belief is of shape (hot steps or 3 once faulty, cells).
    """

    def __init__(self, start, move, sensor, ys, us=None, after_fault=None, reach=6, per_unit=60):
        edges = np.arange(-reach * per_unit, reach * per_unit + 1) / per_unit
        self.x = x = (edges[1:] + edges[:-1]) / 2
        us = np.zeros(len(ys)) if us is None else us
        laws = move, after_fault or move
        kernels = {u: [_kernel(f, u, tuple(edges)) for f in laws] for u in set(us)}
        self._kernels, self._start = [kernels[u] for u in us], np.diff(start.cdf(edges))
        self._fits = [np.ones_like(x) if np.isnan(y) else sensor(x).pdf(y) for y in ys]

    def _step(self, k, mass, restarts):
        """The next belief but for new violations, and those by each cause."""
        if k:
            usual, changed = self._kernels[k - 1]
            mass = np.vstack([mass[:3] @ usual, mass[3:] @ changed]) * self._fits[k]
        else:
            mass = np.outer([1, 0, 0, 0], self._start * self._fits[0])
        hot, low, live = self.x > 1, self.x <= -1, mass[:3].sum(0)
        kept = np.array([live * ~(hot | low), mass[0] * hot, mass[1] * hot, mass[3]])
        return kept, np.array([live * low, mass[2] * hot]), 0 if restarts else 3

    def first(self, start=0, restarts=False):
        """P(the first violation from `start` on is at each step, by each cause), and the mean."""
        whole, spared, found, beliefs, self.evidence = None, None, [], [], 1.0
        for k in range(len(self._fits)):
            kept, _, row = self._step(k, whole, restarts)
            spared, new, _ = self._step(k, whole if k <= start else spared, restarts)
            kept[row] += self._step(k, whole, restarts)[1].sum(0)
            whole, spared = kept / kept.sum(), spared / kept.sum()
            found.append(new / kept.sum())
            self.evidence *= kept.sum()
            beliefs.append(whole)
        later, tally, means = np.ones_like(whole), [], []
        for k in reversed(range(len(found))):
            later /= (beliefs[k] * later).sum()
            tally.append(found[k] @ later[row] * (k >= start))
            means.append((beliefs[k] * later).sum(0) @ self.x)
            hot, low = self.x > 1, self.x <= -1
            calm = np.where(low, later[row], later[0])
            onward = [np.where(hot, later[to], calm) for to in (1, 2, row)]
            usual, changed = self._kernels[k - 1]
            fit = self._fits[k]
            later = np.vstack([(onward * fit) @ usual.T, (later[3:] * fit) @ changed.T])
        return np.array(tally[::-1]), np.array(means[::-1])
