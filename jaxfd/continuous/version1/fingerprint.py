"""The fingerprint that version 1 gave a model: a hash of its values at fixed states and inputs."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.continuous.dependence import arbitrary
from jaxfd.continuous.monitored import MonitoredPlant
from jaxfd.continuous.readings import parts
from jaxfd.continuous.version1 import noise as shapes
from jaxfd.core.arrays import digest
from jaxfd.core.types import Inputs, PyTree

PROBES = 512
DIGITS = 18
"""The binary digits that count. They are taken in float64, so that devices agree on them."""


def _outline(noise: shapes.Noise) -> list[jax.Array]:
    slant = np.cos(np.arange(np.prod(noise.shape(), dtype=int))).reshape(noise.shape())
    values = [shapes.typical(noise, offset * slant) for offset in (-2.7, 0.6)]
    densities = [jnp.exp(shapes.log_density(noise, value)) for value in values]
    return [shapes.centre(noise), shapes.spread(noise), *densities]


def fingerprint(monitored: MonitoredPlant, settings: object) -> str:
    """A hash of a plant, its requirements and a filter's settings."""
    plant, monitors = monitored.plant, monitored.monitors

    def behaviour(offset: jax.Array, u: Inputs) -> PyTree:
        x = shapes.centre(plant.initial) + offset
        noises = [plant.transitions[branch.transition](x, u) for branch in plant.branches]
        for branch in plant.branches:
            noises += parts(plant.observations[branch.observation](x, u))
        noises += [plant.initial, *([plant.transitions[-1](x, u)] if plant.after_fault else [])]
        margins = [m.margins(plant.signals_at(x, u)) for m in monitors if m is not None]
        return [list(map(_outline, noises)), plant.guards(x, u), margins]

    rng = np.random.RandomState(0)  # its stream is frozen, unlike that of `default_rng`
    with jax.enable_x64(True):
        offsets = arbitrary(rng, np.zeros(plant.state_shape), PROBES)
        us = jax.tree.map(lambda like: _inputs(rng, like), plant.input_template)
        leaves = jax.tree.leaves(jax.jit(jax.vmap(behaviour))(offsets, us))
    values = np.concatenate([np.ravel(np.asarray(leaf, float)) for leaf in leaves])
    mantissas, exponents = np.frexp(np.nan_to_num(values, nan=np.pi, posinf=np.e, neginf=-np.e))
    rounded = np.ldexp(np.round(mantissas * 2**DIGITS), exponents - DIGITS)
    structure = [(b.source, b.target, b.output) for b in plant.branches], plant.fault_modes
    return digest(
        np.where(np.abs(values) < 1e-30, 0.0, rounded),
        repr((structure, monitored.names, [float(p) for p in plant.mode_probabilities], settings)),
        [monitor.fingerprint for monitor in monitors if monitor is not None],
    )


def _inputs(rng: np.random.RandomState, like: np.ndarray) -> np.ndarray:
    """Small whole numbers, as switches and settings are, and numbers of every size."""
    whole = rng.randint(0, 2 if like.dtype == bool else 6, (PROBES, *like.shape))
    if like.dtype.kind != "f":
        return whole.astype(like.dtype)
    return np.where(rng.rand(*whole.shape) < 0.3, whole, arbitrary(rng, like.astype(float), PROBES))
