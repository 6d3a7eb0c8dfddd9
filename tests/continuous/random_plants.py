"""Seeded random plants in one and two dimensions, each with a log and a plain float64 answer.

A plant is drawn in standard units z, and handed to jaxfd as x = offset + scale * z. The reference
is told where the plant jumps, which jaxfd has to find out. To try many:

    python -m tests.continuous.random_plants 0 300
"""

import itertools
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from scipy import stats

import jaxfd as fd
from tests.continuous.families import shifted

# Each: NumPyro's form, SciPy's at 0 with a unit scale, and where that has an edge or a kink.
FAMILIES = {
    "normal": (dist.Normal, stats.norm(), ()),
    "logistic": (lambda m, s: dist.Logistic(m, 0.6 * s), stats.logistic(0, 0.6), ()),
    "student": (lambda m, s: dist.StudentT(7.0, m, s), stats.t(7), ()),
    "laplace": (lambda m, s: dist.Laplace(m, 0.7 * s), stats.laplace(0, 0.7), (0,)),
    "uniform": (lambda m, s: dist.Uniform(m - 2 * s, m + 2 * s), stats.uniform(-2, 4), (-2, 2)),
    "one-sided": (lambda m, s: shifted(dist.Exponential(1 / s), m - s), stats.expon(-1), (-1,)),
}

# SciPy's own methods spend most of their time on checks. A cell needs the distribution function.
QUICK = {
    "normal": lambda z: np.exp(-z * z / 2),
    "logistic": lambda z: np.cosh(z / 1.2) ** -2,
    "student": lambda z: (1 + z * z / 7) ** -4,
    "laplace": lambda z: 0.5 - np.sign(z) * np.expm1(-np.abs(z) / 0.7) / 2,
    "uniform": lambda z: np.clip((z + 2) / 4, 0, 1),
    "one-sided": lambda z: -np.expm1(-np.maximum(z + 1, 0)),
}

# Ways to write 1 where d > 0, and 0 elsewhere.
STEPS = {
    "where": lambda d: jnp.where(d > 0, 1.0, 0.0),
    "copysign": lambda d: 0.5 + jnp.copysign(0.5, d),
    "heaviside": lambda d: jnp.heaviside(d, 0.5),
    "quotient": lambda d: 0.5 + 0.5 * d / jnp.sqrt(d * d + 1e-20),
    "loop": lambda d: jax.lax.while_loop(lambda n: (n < 1) & (d > 0), lambda n: n + 1, 0 * d),
}


def draw(seed):
    """The numbers of a plant, with its log."""
    rng = np.random.default_rng(seed)
    p = SimpleNamespace(n=1 + (rng.random() < 0.35))
    p.move = rng.choice([*FAMILIES], p=[0.55, 0.1, 0.1, 0.1, 0.1, 0.05])
    if p.n == 2:
        p.move = rng.choice(["normal", "logistic", "uniform"], p=[0.8, 0.12, 0.08])
    p.rough = bool(FAMILIES[p.move][2])
    p.sensor = rng.choice([*FAMILIES, "switch"], p=[0.4, 0.05, 0.1, 0.1, 0.1, 0.1, 0.15])
    p.a = np.diag(rng.uniform(0.2, 0.85 if p.n == 1 else 0.55, p.n))
    p.a += rng.uniform(-0.2, 0.2, (p.n, p.n)) * (1 - np.eye(p.n)) * (not p.rough)
    p.drive, p.wave = rng.uniform(-0.15, 0.15), rng.choice([0, 0.25])
    p.step, p.jump = rng.choice([*STEPS]), rng.choice([0, 1]) * rng.uniform(-0.8, 0.8)
    p.at, p.at_drift = rng.uniform(-1, 1), rng.choice([0, 0.17])
    p.noise, p.blur = rng.uniform(0.3 if p.n == 1 else 0.5, 0.7), rng.uniform(0.25 * p.n, 1.0)
    p.calming, p.focusing = rng.choice([0, 0, 0.6 / p.n**2], 2)
    p.sharpness = rng.choice([0.3, 0.02, 0.001])
    p.shape = "level" if p.n == 1 or p.rough else rng.choice(["level", "slanted", "disc"])
    p.limit, p.slope, p.radius = rng.uniform(0.3, 1.9), rng.uniform(-2, 2), rng.uniform(0.05, 0.9)
    p.limit_by = rng.choice(["nothing", "equality", "slope"])
    p.patience = rng.choice([0, 0, 2])
    p.scale = 10.0 ** rng.integers(-3, 4)
    p.offset = p.scale * rng.choice([0, 0, 20, 300, 5e4, 3e7])
    steps = 14 if p.n == 1 else 6
    p.us = rng.integers(0, 4, steps) + rng.choice([0, 0.5]) * rng.random(steps).round(2)

    z, p.ys = rng.normal(0, 0.6, p.n), []
    for u in p.us:
        if p.sensor == "switch":
            p.ys.append(1.0 * (rng.random(p.n) < switched(p, z, u, np)))
        else:
            p.ys.append(z + blur(p, u) * FAMILIES[p.sensor][1].rvs(p.n, rng))
        z = mean(p, z, u) + noise(p, u) * FAMILIES[p.move][1].rvs(p.n, rng)
    p.ys = np.where(rng.random((steps, p.n)) < 0.15, np.nan, p.ys)
    return p


def mean(p, z, u, xp=np, step=lambda d: d > 0):
    jump = p.jump * step(z[..., 0] - p.at - p.at_drift * u)[..., None] * (np.arange(p.n) == 0)
    return z @ p.a.T + p.drive * u + p.wave * xp.sin(2 * z) + (jump if p.jump else 0)


def noise(p, u):
    return p.noise / (1 + p.calming * u)


def blur(p, u):
    return p.blur / (1 + p.focusing * u)


def switched(p, z, u, xp):
    return 0.5 + 0.48 * xp.tanh((z - 0.4 * u + 0.3) / p.sharpness)


def level(p, u, xp=np):
    return (
        p.limit
        - {"nothing": 0, "equality": xp.where(u == 2, 0.45, 0), "slope": 0.2 * u}[p.limit_by]
    )


def margin(p, z, u, xp=np):
    """It is positive where the plant is safe."""
    if p.shape == "disc":
        return xp.hypot(z[..., 0] - level(p, u, xp) / 2, z[..., 1] - 0.2) - p.radius
    return level(p, u, xp) - z[..., 0] - (p.slope * z[..., 1] if p.shape == "slanted" else 0)


def run(p):
    """jaxfd's trace."""

    def standard(x):
        return (x - p.offset) / p.scale

    def transition(x, u):
        middle = p.offset + p.scale * mean(p, standard(x), u, jnp, STEPS[p.step])
        return FAMILIES[p.move][0](middle, p.scale * noise(p, u))

    def observation(x, u):
        if p.sensor == "switch":
            return dist.Bernoulli(switched(p, standard(x), u, jnp))
        return FAMILIES[p.sensor][0](x, p.scale * blur(p, u))

    plant = fd.System(
        dist.Normal(np.full(p.n, p.offset), 0.6 * p.scale),
        transition,
        observation,
        lambda x, u: {"margin": margin(p, standard(x), u, jnp)},
    )
    waits = [(f"w{k}", "margin > 0", "w0") for k in range(p.patience + 1)]
    waits += [(f"w{k}", "margin <= 0", f"w{k + 1}") for k in range(p.patience)]
    bounds = [p.offset + p.scale * reach(p) * np.array([-1, 1])] * p.n
    ys = p.ys if p.sensor == "switch" else p.offset + p.scale * p.ys
    return fd.GridFilter(plant, fd.Monitor(waits), bounds, on_error="nan").run(ys, p.us)


def reach(p):
    return 14.0 if p.n == 1 else 5.0 if p.move == "uniform" else 6.5


def breaks(p, axis, u, y):
    """Where the integrand jumps, bends or is steep along an axis."""
    found = [p.at + p.at_drift * u] * bool(axis == 0 and p.jump)
    if axis == 0 and p.shape != "slanted":
        found += (
            [level(p, u)]
            if p.shape == "level"
            else [*level(p, u) / 2 + p.radius * np.array([-1, 1])]
        )
    if p.sensor == "switch":
        found += [*0.4 * u - 0.3 + p.sharpness * np.array([-7, 0, 7])]
    elif not np.isnan(y[axis]):
        found += [y[axis] - blur(p, u) * edge for edge in FAMILIES[p.sensor][2]]
    return found


def rule(p, ends, density, cells):
    """Nodes and weights between some places: small cells, or Gauss's with the ends drawn out."""
    ends, found = np.unique(np.clip([-reach(p), *ends, reach(p)], -reach(p), reach(p))), []
    for low, high in itertools.pairwise(ends):
        if cells:
            count = cells * int(np.ceil((high - low) * density))
            t, w = (np.arange(count) + 0.5) / count, np.full(count, 1 / count)
        else:
            t, w = np.polynomial.legendre.leggauss(7 + int((high - low) * density))
            t, w = (t + 1) / 2, w / 2
            if p.shape == "disc" and np.isclose(high - low, 2 * p.radius, 0, 2 * p.radius):
                t, w = (1 - np.cos(np.pi * t)) / 2, w * np.pi / 2 * np.sin(np.pi * t)
        found.append([low + (high - low) * t, (high - low) * w])
    return np.hstack(found)


def likelihood(p, z, u, y):
    if p.sensor == "switch":
        each = np.where(y == 1, switched(p, z, u, np), 1 - switched(p, z, u, np))
    else:
        each = FAMILIES[p.sensor][1].pdf((y - z) / blur(p, u))
    return np.where(np.isnan(y), 1, each).prod(-1)


def smooth_nodes(p, u, y, density):
    """In two dimensions each line of nodes has its own ends, where it crosses the limit."""
    if p.n == 1:
        z, w = rule(p, breaks(p, 0, u, y), density, 0)
        return z[:, None], w
    outer, lines = int(p.shape == "slanted"), []
    ends = breaks(p, outer, u, y)
    if p.shape == "slanted":  # the corners where the limit meets a jump
        ends += [(level(p, u) - at) / p.slope for at in breaks(p, 0, u, y)]
    if p.shape == "disc":
        for half in np.sqrt(np.maximum(p.radius**2 - (np.array(breaks(p, 1, u, y)) - 0.2) ** 2, 0)):
            ends += [*level(p, u) / 2 + half * np.array([-1, 1])] * bool(half)
    for at, weight in rule(p, ends, density * max(abs(p.slope) * outer, 1), 0).T:
        cuts = [level(p, u) - p.slope * at] * outer
        if p.shape == "disc" and (square := p.radius**2 - (at - level(p, u) / 2) ** 2) > 0:
            cuts = [0.2 - square**0.5, 0.2 + square**0.5]
        z, w = rule(p, breaks(p, 1 - outer, u, y) + cuts, density, 0)
        lines.append(np.column_stack([*[np.full_like(z, at), z][:: 1 - 2 * outer], weight * w]))
    return np.split(np.vstack(lines), [2], 1)[0], np.vstack(lines)[:, 2]


def reference(p, finer):
    """P(fault) at each step."""
    law, mass, before, found = QUICK[p.move], None, None, []
    for k, (u, y) in enumerate(zip(p.us, p.ys, strict=True)):
        last = p.us[k - 1]
        if p.rough:
            axes = [rule(p, breaks(p, i, u, y), 40 / p.n, 2**finer) for i in range(p.n)]
            z, w = (
                np.stack(np.meshgrid(*part, indexing="ij"), -1) for part in zip(*axes, strict=True)
            )
            z, w = z.reshape(-1, p.n), w.prod(-1).ravel()
        else:
            z, w = smooth_nodes(p, u, y, (16 if p.n == 1 else 3.6) * 1.25**finer)
        if mass is None:
            mass = np.outer(np.arange(p.patience + 2) == 0, w * stats.norm.pdf(z, 0, 0.6).prod(-1))
        elif p.rough:  # Each axis moves by itself.
            mass = mass.reshape(-1, *(len(old) for old, _ in before))
            for i, ((old, _), (new, width)) in enumerate(zip(before, axes, strict=True)):
                middle = mean(p, np.outer(old, np.ones(p.n)), last)[:, i, None]
                ends = np.append(new - width / 2, reach(p))
                mass = np.tensordot(mass, np.diff(law((ends - middle) / noise(p, last))), (1, 0))
            mass = mass.reshape(len(mass), -1)
        else:
            held = mass.sum(0) > (1e-20 if p.n == 1 else 1e-11)
            middles, mass = mean(p, before[held], last), mass[:, held]
            kernel = w
            for i in range(p.n):
                places, index = np.unique(z[:, i], return_inverse=True)
                kernel = kernel * law((places - middles[:, i, None]) / noise(p, last))[:, index]
            mass = mass @ kernel
        mass = mass * likelihood(p, z, u, y)
        mass, safe = mass / mass.sum(), margin(p, z, u) > 0
        fault, waiting = mass[-1] + mass[-2] * ~safe, mass[:-2] * ~safe
        mass, before = np.vstack([mass[:-1].sum(0) * safe, waiting, fault]), axes if p.rough else z
        found.append(fault.sum())
    return np.array(found)


def judge(seed):
    """Whether a plant is refused, its worst error, and the share of steps that `error` covers."""
    p = draw(seed)
    trace, exact, slack = run(p), reference(p, 0), np.array(1e-7)
    if p.rough or p.n == 1:
        coarse, exact = exact, reference(p, 1)
        slack = np.abs(exact - coarse) / (1 + 2 * p.rough)
        exact += (exact - coarse) / 3 * p.rough
    fine = np.asarray(trace.status) == 0
    off = (np.abs(np.asarray(trace.p_fault) - exact) - slack)[fine]
    return SimpleNamespace(
        refused=not fine.all(),
        wrong=bool((off > 1e-3).any()),
        worst=off.max(initial=0),
        steps=fine.sum(),
        covered=(off <= np.asarray(trace.error)[fine] + 1e-12).sum(),
        slack=slack.max(),
        trace=trace,
    )


if __name__ == "__main__":
    results = []
    for seed in range(*map(int, sys.argv[1:])):
        results.append(result := judge(seed))
        print(seed, {name: value for name, value in vars(result).items() if name != "trace"})
        jax.clear_caches()
    for name in "refused", "wrong", "covered", "steps":
        print(name, sum(getattr(result, name) for result in results))
