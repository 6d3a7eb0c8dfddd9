"""Sensors that sometimes give the state with no noise at all, which no filter here can weigh."""

import jax
import numpy as np

from jaxfd.continuous.densities import atoms
from jaxfd.continuous.dependence import Depends
from jaxfd.continuous.monitored import MonitoredPlant
from jaxfd.continuous.noise import has_atoms, has_density, is_elementwise
from jaxfd.continuous.readings import parts
from jaxfd.core.arrays import default_float
from jaxfd.core.types import Inputs


def refuse_exact_readings(model: MonitoredPlant) -> None:
    """Refuse an atom that slides with the state. No node or particle would ever lie on it."""
    places = model.program(_atoms_among_densities)
    if Depends.STATE not in places.depends:
        return
    rng, shape = np.random.default_rng(0), (64, *model.plant.state_shape)
    xs = rng.normal(size=shape) * rng.lognormal(0, 2, shape)
    here, near = (
        places.known_results(x.astype(default_float()), model.input_template)
        for x in (xs, xs * (1 + 1e-5))
    )
    if any((a != b).mean(0).max() > 0.5 for a, b in zip(here, near, strict=True)):
        raise ValueError(
            "a sensor has an atom that moves with the state, so that some readings are exact: give "
            "that part of it a small noise"
        )


def _atoms_among_densities(model: MonitoredPlant, x: jax.Array, u: Inputs) -> list[jax.Array]:
    sensors = [part for each in model.plant.observations for part in parts(each(x, u))]
    return [atoms(s)[1] for s in sensors if has_atoms(s) and has_density(s) and is_elementwise(s)]
