"""One level on a fine lattice in float64, under `G(x > 0 -> F[0..deadline] x <= 0)`."""

import numpy as np
from scipy.stats import norm


def density(offsets, scale, rate, size):
    parts = zip([1 - rate, 0.97 * rate, 0.029 * rate, 0.001 * rate], [0, 1, 5, 40], strict=True)
    return sum(share * norm.pdf(offsets, 0, np.hypot(scale, size * k)) for share, k in parts)


def exact(level, ys, deadline, reach=40, nodes=1600):
    """P(fault) at each step given the readings so far and given all, and the log-likelihood."""
    width = 2 * reach / nodes
    x = width * (np.arange(nodes) + 0.5) - reach
    offsets = x - (x + level.pull * (level.mean - x))[:, None]
    kernel = width * density(offsets, level.step, level.jump_rate, level.jump_size)
    fits = density(ys[:, None] - x, level.noise, level.spike_rate, level.spike_size)
    fits = np.where(np.isnan(fits), 1, fits)

    prior, beliefs, total = np.zeros((deadline + 2, nodes)), [], 0.0
    prior[0] = width * norm.pdf(x, level.start, level.spread)
    for fit in fits:
        total += np.log(evidence := (prior * fit).sum())
        seen = prior * fit / evidence
        belief = np.vstack([seen[:-1].sum(0) * (x <= 0), seen[:-1] * (x > 0)])
        belief[-1] += seen[-1]
        beliefs.append(belief)
        prior = belief @ kernel
    later, smoothed = np.ones(nodes), []
    for belief, fit in zip(beliefs[::-1], fits[::-1], strict=True):
        smoothed.append(belief[-1] @ later / (belief.sum(0) @ later))
        later = kernel @ (later * fit)
        later /= later.max()
    return np.array([belief[-1].sum() for belief in beliefs]), np.array(smoothed[::-1]), total
