"""The room's 5,000 runs of 200 steps. The first three are those whose exact P(fault) is known.

The peer is dynamax's `hmm_filter` on the flat product of 4 locations and 350 cells that end at the
limits. It is compiled and batched, and its two transition matrices are built beforehand.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from scipy.special import ndtr

import jaxfd as fd

TITLE, PEER, PEER_NEEDS = "The room, runs of 200 steps", "dynamax, 4 × 350", "dynamax"
OURS_UNITS = PEER_UNITS = 5000
ROOT = Path(__file__).parent.parent
CASE = np.genfromtxt(ROOT / "tests" / "cases" / "room.csv", delimiter=",", names=True)
NOISE = 0.4**0.5
EDGES = np.linspace(65, 100, 351)
CELLS = (EDGES[1:] + EDGES[:-1]) / 2


def system(leak=0.1, process=NOISE, sensor=NOISE):
    return fd.System(
        initial=80.0,
        transition=lambda x, u: dist.Normal(x + leak * (70 - x) + 3 * u, process),
        observation=lambda x, u: dist.Normal(x, sensor),
        signals=lambda x, u: {"temp": x, "heater": u},
    )


def monitor():
    return fd.load_monitor(ROOT / "examples" / "data" / "room_monitor.json")


def logs(runs, steps=200):
    rng, us = np.random.default_rng(0), (1 + np.arange(steps)) % 2
    xs = np.full((runs, steps), 80.0)
    for k in range(steps - 1):
        xs[:, k + 1] = rng.normal(0.9 * xs[:, k] + 7 + 3 * us[k], NOISE)
    ys = rng.normal(xs, NOISE)
    ys[:3, :200] = CASE["reading"].reshape(3, 200)[:runs, :steps]
    return ys.astype(np.float32), us


def moved(location, x, u):
    """Table I, with the fault as location 3."""
    waiting = np.where((location == 0) & (u == 0), 0, location + 1)
    return np.where((location == 3) | (x <= 70) | (x >= 90), 3, np.where(x > 80, 0, waiting))


def cell_masses(x, u):
    return np.diff(ndtr((EDGES - (0.9 * np.asarray(x)[..., None] + 7 + 3 * u)) / NOISE))


def filter_runs(runs, steps=200, **options):
    ys, us = logs(runs, steps)
    detector = fd.GridFilter(system(), monitor(), (65, 100), **options)
    return lambda: np.asarray(detector.run(ys, us).p_fault)[:3, :200]


def ours():
    return filter_runs(OURS_UNITS)


def peer():
    from dynamax.hidden_markov_model import hmm_filter

    ys, us = logs(PEER_UNITS)

    def enters(u):
        return moved(np.arange(4)[:, None], CELLS, u)[:, None] == np.arange(4)[:, None]

    flat = [np.einsum("ij,abj->aibj", cell_masses(CELLS, u), enters(1 - u)) for u in (0, 1)]
    matrices = jnp.asarray(np.reshape(flat, (2, 1400, 1400)), jnp.float32)
    second = (enters(us[1])[moved(0, 80.0, us[0])] * cell_masses(80.0, us[0])).ravel()

    def one(matrices, y):
        likelihoods = jnp.tile(dist.Normal(CELLS, NOISE).log_prob(y[1:, None]), 4)
        posterior = hmm_filter(second, None, likelihoods, lambda k: matrices[(k + us[1]) % 2])
        return jnp.append(0, posterior.filtered_probs[:, -350:].sum(-1))

    batch = jax.jit(jax.vmap(one, (None, 0)))
    return lambda: np.concatenate([batch(matrices, part) for part in np.split(ys, 10)])[:3]


def reference():
    return CASE["p_fault"].reshape(3, 200)


def flops():
    """Those of the kernel's products: the stored masses of a run, each sent to every node."""
    mass = fd.GridFilter(system(), monitor(), (65, 100)).run(*logs(OURS_UNITS)).state.belief.mass[0]
    return 200 * sum(part.size for part in mass) * mass[0].shape[-1] * 2
