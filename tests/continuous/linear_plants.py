"""Linear plants of several sizes, and plain float64 answers that share no filter's code."""

from typing import NamedTuple

import numpy as np
import numpyro.distributions as dist
from scipy import stats

import jaxfd as fd


class Matrices(NamedTuple):
    """x' = a x + N(0, q) and y = c x + N(0, r), from N(mean, covariance)."""

    a: np.ndarray
    q: np.ndarray
    c: np.ndarray
    r: np.ndarray
    mean: np.ndarray
    covariance: np.ndarray

    def system(self, **more):
        initial = dist.MultivariateNormal(self.mean, self.covariance)
        return fd.LinearSystem(A=self.a, Q=self.q, C=self.c, R=self.r, initial=initial, **more)

    def simulate(self, rng, steps, draws=1):
        """States and readings, of shape (steps, draws, ...)."""
        states = [self.mean + normal(rng, self.covariance, (draws,))]
        for noise in normal(rng, self.q, (steps - 1, draws)):
            states.append(states[-1] @ self.a.T + noise)
        return np.array(states), np.array(states) @ self.c.T + normal(rng, self.r, (steps, draws))

    def kalman(self, ys):
        """The means, the standard deviations and the log-likelihood."""
        mean, covariance, means, stds, total = self.mean, self.covariance, [], [], 0.0
        for y in ys:
            if (seen := ~np.isnan(y)).any():
                c, r = self.c[seen], self.r[np.ix_(seen, seen)]
                both = c @ covariance @ c.T + r
                total += stats.multivariate_normal(c @ mean, both).logpdf(y[seen])
                gain = np.linalg.solve(both, c @ covariance).T
                mean, keep = mean + gain @ (y[seen] - c @ mean), np.eye(len(mean)) - gain @ c
                covariance = keep @ covariance @ keep.T + gain @ r @ gain.T
            means.append(mean)
            stds.append(np.sqrt(np.abs(np.diag(covariance))))
            mean, covariance = self.a @ mean, self.a @ covariance @ self.a.T + self.q
        return np.array(means), np.array(stds), total

    def draws(self, ys, watched, count=20_000):
        """Exact draws of some state variables given all of `ys`: (draws, steps, variables)."""
        steps, rows = len(ys), np.vstack([np.eye(len(self.a))[watched], self.c])
        joint, means = np.zeros((steps, len(rows), steps, len(rows))), []
        mean, covariance, later = self.mean, self.covariance, [rows]
        for _ in range(steps):
            later.append(later[-1] @ self.a)
        for k in range(steps):
            joint[k:, :, k] = np.array(later[: steps - k]) @ (covariance @ rows.T)
            joint[k, :, k:] = np.moveaxis(joint[k:, :, k], 2, 0)
            joint[k, len(watched) :, k, len(watched) :] += self.r
            means.append(rows @ mean)
            mean, covariance = self.a @ mean, self.a @ covariance @ self.a.T + self.q
        values = np.hstack([np.full((steps, len(watched)), np.nan), ys]).ravel()
        joint, means, seen = joint.reshape(len(values), -1), np.ravel(means), ~np.isnan(values)
        own = np.tile(np.arange(len(rows)) < len(watched), steps)
        gain = np.linalg.solve(joint[np.ix_(seen, seen)], joint[np.ix_(seen, own)]).T
        spread = joint[np.ix_(own, own)] - gain @ joint[np.ix_(seen, own)]
        middle = means[own] + gain @ (values - means)[seen]
        return (middle + normal(np.random.default_rng(0), spread, (count,))).reshape(
            count, steps, -1
        )


def normal(rng, covariance, shape):
    values, vectors = np.linalg.eigh(covariance)
    return rng.standard_normal((*shape, len(values))) @ (vectors * np.sqrt(np.abs(values))).T


def wear(noise=0.01):
    """A level that rises at an unknown constant rate."""
    a, c = np.array([[1.0, 1], [0, 1]]), np.eye(1, 2)
    start = np.array([0, 0.01]), np.diag([0.2, 0.01]) ** 2
    return Matrices(a, np.diag([noise**2, 0]), c, np.full((1, 1), 0.01), *start)


def tracker():
    a = np.kron(np.eye(2), [[1, 1.0], [0, 1]])
    q = np.kron(np.eye(2), 0.01 * np.array([[1 / 3, 0.5], [0.5, 1]]))
    return Matrices(a, q, np.eye(4)[::2], 9 * np.eye(2), np.zeros(4), np.diag([9, 0.25] * 2))


def rod(n=10, leak=0.02, sources=None):
    """Heat along a rod with a sensor near each end. Few `sources` make its noise singular."""
    a = (0.6 - leak) * np.eye(n) + 0.2 * (np.eye(n, k=1) + np.eye(n, k=-1))
    a[0, 0] = a[-1, -1] = 0.8 - leak
    heat = np.eye(n) if sources is None else np.random.default_rng(0).random((n, sources)) / 2
    r = np.array([[0.04, 0.01], [0.01, 0.09]])
    return Matrices(a, 0.01 * heat @ heat.T, np.eye(n)[[1, -2]], r, np.zeros(n), 0.25 * np.eye(n))


def deadline(high, steps):
    """The monitor for which `high` may not hold for more than so many steps in a row."""
    waits = [(f"w{k}", high, f"w{k + 1}") for k in range(steps)]
    return fd.Monitor(waits + [(f"w{k}", f"!({high})", "w0") for k in range(steps + 1)])


def too_long(high, steps):
    """The share of the draws that it faults, given where `high` holds: (draws, steps)."""
    count, worst = np.zeros(len(high)), 0
    for now in high.T:
        worst = np.maximum(worst, count := (count + 1) * now)
    return (worst > steps).mean()
