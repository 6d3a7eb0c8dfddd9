"""Slow, plain float64 answers that share no code with the filters."""

from typing import NamedTuple

import numpy as np
from scipy import linalg, stats


class Linear(NamedTuple):
    """x' = a x + drive + N(0, q) and y = c x + N(0, r), from N(mean, covariance).

    `a`, `drive` and `q` may differ from step to step, on a leading axis.
    """

    a: np.ndarray
    drive: np.ndarray
    q: np.ndarray
    c: np.ndarray
    r: np.ndarray
    mean: np.ndarray
    covariance: np.ndarray

    def path(self, ys):
        """The mean and covariance of all states given `ys`, and the log-likelihood."""
        steps, n = len(ys), np.size(self.mean)
        a, q = (np.broadcast_to(m, (steps, n, n)) for m in (self.a, self.q))
        mixing, means = np.eye(steps * n), [np.atleast_1d(self.mean)]
        for k in range(steps - 1):
            means.append(a[k] @ means[-1] + self.drive[k])
            mixing[(k + 1) * n : (k + 2) * n] += a[k] @ mixing[k * n : (k + 1) * n]
        mean = np.concatenate(means)
        covariance = mixing @ linalg.block_diag(self.covariance, *q[:-1]) @ mixing.T
        seen = ~np.isnan(np.ravel(ys))
        if not seen.any():
            return mean, covariance, 0.0
        c, y = np.kron(np.eye(steps), self.c)[seen], np.ravel(ys)[seen]
        total = c @ covariance @ c.T + np.kron(np.eye(steps), self.r)[np.ix_(seen, seen)]
        gain = np.linalg.solve(total, c @ covariance).T
        log_likelihood = stats.multivariate_normal(c @ mean, total).logpdf(y)
        return mean + gain @ (y - c @ mean), covariance - gain @ c @ covariance, log_likelihood

    def upto(self, steps):
        per_step = {k: v[:steps] for k in ("a", "q") if np.ndim(v := getattr(self, k)) == 3}
        return self._replace(**per_step)

    def p_fault(self, ys, direction, low, high):
        """For each step, the probability that direction . x has left (low, high)."""
        result = []
        for steps in range(1, len(ys) + 1):
            mean, covariance, _ = self.upto(steps).path(ys[:steps])
            pick = np.kron(np.eye(steps), direction)
            spread = pick @ covariance @ pick.T + 1e-8 * np.eye(steps)
            lows, highs = (np.broadcast_to(end, len(ys))[:steps] for end in (low, high))
            normal = stats.multivariate_normal(pick @ mean, spread, True, seed=0, abseps=2e-5)
            result.append(1 - normal.cdf(highs, lower_limit=lows))
        return np.array(result)


def fine_grid(edges, start, move_cdf, likelihood, safe, ys):
    """P(the state has been unsafe) and the log-likelihood, on many small cells.

    `start` and `move_cdf(edges, x)` are distribution functions, and `safe` changes at edges only.
    """
    x = (edges[1:] + edges[:-1]) / 2
    kernel = np.diff(move_cdf(edges, x[:, None]))
    inside = x + np.linspace(-0.48, 0.48, 25)[:, None] * np.diff(edges)
    sound, faulty, p_fault, log_likelihood = np.diff(start(edges)), np.zeros_like(x), [], 0.0
    for y in ys:
        weight = np.ones_like(x) if np.isnan(y).all() else likelihood(y, inside).mean(0)
        evidence = (sound + faulty) @ weight
        sound, faulty = sound * weight / evidence, faulty * weight / evidence
        sound, faulty = sound * safe(x), faulty + sound * ~safe(x)
        p_fault.append(faulty.sum())
        log_likelihood += np.log(evidence)
        sound, faulty = sound @ kernel, faulty @ kernel
    return np.array(p_fault), log_likelihood


def by_sampling(start, move, likelihood, safe, ys):
    """The same P(fault), from weighted paths that start at the states `start`."""
    x, weights, faulty, p_fault = start, 1.0, False, []
    for y in ys:
        weights, faulty = weights * likelihood(y, x), faulty | ~safe(x)
        p_fault.append(weights @ faulty / weights.sum())
        x = move(x)
    return np.array(p_fault)
