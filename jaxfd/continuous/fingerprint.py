"""A fingerprint of what a model does, so that a stored state or score meets only its own model.

The model is Python code, whose text and jaxpr change with harmless edits and with JAX. So it is
known by its values: at arbitrary states and inputs, at the round numbers that settings take, and on
both sides of each jump that the numbers in its code point to.

Stored files hold this hash, so whatever changes it needs a migration.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from jaxfd.continuous.densities import log_density
from jaxfd.continuous.dependence import arbitrary
from jaxfd.continuous.functions import known_numbers
from jaxfd.continuous.monitored import MonitoredPlant, behaviour, conditions
from jaxfd.continuous.noise import Noise, bare, drawn, is_discrete
from jaxfd.continuous.outline import centre, outline, spread, typical
from jaxfd.continuous.readings import parts
from jaxfd.core.arrays import default_float, digest, transforming
from jaxfd.core.types import Inputs

PROBES = 512
DIGITS = 18
"""The binary digits that count. They are taken in float64, so that devices agree on them."""

ROUND = np.unique(
    [*np.arange(-32, 256, 0.5), *np.outer([1, 2, 2.5, 5], 10.0 ** np.arange(-3, 7)).ravel()]
)
MAX_NUMBERS, MAX_PAIRED, MAX_COLUMNS = 256, 16, 32
"""The most numbers from the code to try, to add to each other, and variables to try them in."""

_BLOCK = 4096


def fingerprint(model: MonitoredPlant, settings: object) -> str:
    """A hash of a plant, its requirements and a filter's settings."""
    plant = model.plant
    if transforming():
        raise ValueError("a filter has no fingerprint inside a JAX transformation")
    if plant.params:  # Passing through `jit` rounds them, which must make no difference.
        plant = jax.tree.map(lambda leaf: np.asarray(leaf, default_float()).astype(float), plant)
    with jax.enable_x64(True):
        model = model._with(plant=plant)
        rows, values = _arbitrary_rows(model), partial(_values, model)
        found, numbers = [values(rows)], _numbers_in(model)
        for column in range(min(rows.shape[1], MAX_COLUMNS)):
            along = partial(_along, values, rows[:3], column)
            found += [along(ROUND), _jumps(along, numbers)]
    structure = [(b.source, b.target, b.output) for b in plant.branches], plant.fault_modes
    return digest(
        list(map(_rounded, found)),
        repr((structure, model.names, [float(p) for p in plant.mode_probabilities], settings)),
        [monitor.fingerprint for monitor in model.monitors if monitor is not None],
    )


def _arbitrary_rows(model: MonitoredPlant) -> np.ndarray:
    """Each row is a state and then an input. The first has a typical state, and inputs of 1."""
    rng, plant = np.random.RandomState(0), model.plant  # its stream is frozen
    inputs = sum(leaf.size for leaf in jax.tree.leaves(plant.input_template))
    rows = arbitrary(rng, np.zeros(plant.dimensions + inputs), PROBES)
    rows = np.where(rng.rand(*rows.shape) < 0.3, rng.randint(0, 6, rows.shape), rows)
    rows[:2] = [[1.0], [0.0]]
    rows[:, : plant.dimensions] += 0.37 + np.ravel(jax.jit(lambda: centre(plant.initial))())
    return rows


def _along(
    values: Callable[[np.ndarray], np.ndarray], rows: np.ndarray, column: int, places: np.ndarray
) -> np.ndarray:
    """For each place, the values at some rows with that place in one column."""
    changed = np.tile(rows, (len(places), 1, 1))
    changed[..., column] = places[:, None]
    return values(changed.reshape(-1, rows.shape[1])).reshape(len(places), -1)


def _jumps(along: Callable[[np.ndarray], np.ndarray], places: np.ndarray) -> np.ndarray:
    """The values around those places at which they jump, which no way of writing it can change."""
    far, left, at, right = (along(places * (1 + step)) for step in (-3e-9, -1e-9, 0, 1e-9))

    def differ(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return (np.abs(a - b) > 1e-6 * np.abs(a) + 1e3 * np.abs(far - left) + 1e-12).any(1)

    step = differ(left, right)
    spike = differ(left, at) & ~step
    return np.column_stack([places, left, np.where(spike[:, None], at, right)])[step | spike]


def _numbers_in(model: MonitoredPlant) -> np.ndarray:
    """The numbers in a model's code, and sums of two, as the ends of a narrow band are."""
    program = model.program(lambda *at: (behaviour(*at), conditions(*at)))
    arrays = known_numbers(program.code.jaxpr, program.constants)
    found = np.abs(
        np.concatenate([[0.0], *(np.ravel(a)[:MAX_NUMBERS].astype(float) for a in arrays)])
    )
    found = found[np.sort(np.unique(found, return_index=True)[1])]
    found = found[found < 1e30][:MAX_NUMBERS]
    few = found[:MAX_PAIRED]
    sums = [float(f"{a + b:.12g}") for a in few for b in (*few, *-few)]
    places = np.setdiff1d(np.outer([1, -1], [*found, *sums, np.e]), ROUND)
    return places[np.append(True, np.diff(places) > 1e-11 * np.abs(places[1:]))]


def _values(model: MonitoredPlant, rows: np.ndarray) -> np.ndarray:
    blocks = np.resize(rows, (-(-len(rows) // _BLOCK), _BLOCK, rows.shape[1]))
    found = np.concatenate([_behaviour(model, block) for block in blocks])[: len(rows)]
    return np.nan_to_num(found, nan=np.pi, posinf=np.e, neginf=-np.e)


@jax.jit
@partial(jax.vmap, in_axes=(None, 0))
def _behaviour(model: MonitoredPlant, row: jax.Array) -> jax.Array:
    plant = model.plant
    x, u = (
        row[: plant.dimensions].reshape(plant.state_shape),
        _input(plant.input_template, row[plant.dimensions :]),
    )
    noises = [plant.transitions[branch.transition](x, u) for branch in plant.branches]
    for branch in plant.branches:
        noises += parts(plant.observations[branch.observation](x, u))
    noises += [plant.initial, *([plant.transitions[-1](x, u)] if plant.after_fault else [])]
    margins = [m.margins(plant.signals_at(x, u)) for m in model.monitors if m is not None]
    leaves = jax.tree.leaves([list(map(_shape_of, noises)), plant.guards(x, u), margins])
    return jnp.concatenate([jnp.ravel(leaf).astype(float) for leaf in leaves])


def _input(template: Inputs, flat: jax.Array) -> Inputs:
    leaves, structure = jax.tree.flatten(template)
    pieces = jnp.split(flat, np.cumsum([like.size for like in leaves])[:-1])
    return jax.tree.unflatten(
        structure, [a.reshape(b.shape).astype(b.dtype) for a, b in zip(pieces, leaves, strict=True)]
    )


def _shape_of(noise: Noise) -> list[jax.Array]:
    plain = drawn(noise)
    slant = np.cos(np.arange(np.prod(plain.shape(), dtype=int))).reshape(plain.shape())
    values = [typical(plain) + offset * slant * spread(plain) for offset in (-2.7, 0.6)]
    whole = noise if noise.shape() == plain.shape() else plain
    values = [jnp.round(value) if is_discrete(plain) else value for value in values]
    found = [outline(plain, False).values, *(jnp.exp(log_density(whole, v)) for v in values)]
    if isinstance(joint := bare(plain), dist.MultivariateNormal):  # which may have no density
        found.append((jnp.asarray(joint.covariance_matrix) * slant[..., None]).sum(-2))
    return found


def _rounded(values: np.ndarray) -> np.ndarray:
    mantissas, exponents = np.frexp(values)
    rounded = np.ldexp(np.round(mantissas * 2**DIGITS), exponents - DIGITS)
    return np.where(np.abs(values) < 1e-11, 0.0, rounded)
