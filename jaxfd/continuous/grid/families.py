"""What the families of a plant's noise mean for a grid. None of it depends on a parameter."""

from functools import partial
from itertools import starmap
from typing import NamedTuple

import jax
import numpy as np
import numpyro.distributions as dist

from jaxfd.continuous import noise as shapes
from jaxfd.continuous.dependence import Depends, Program
from jaxfd.continuous.monitored import MonitoredPlant, noises
from jaxfd.continuous.noise import Noise
from jaxfd.continuous.readings import parts
from jaxfd.continuous.system import Plant, Transition
from jaxfd.core.arrays import default_float
from jaxfd.core.types import Array, Inputs


class Families(NamedTuple):
    """The kinds of noise in a plant.

    Attributes:
        atoms: the indices of the transitions that go to one fixed point, as a reset may.
        diagonal: those of the jointly normal ones whose components are independent after all.
        joint: whether another transition has dependent components.
        long_jumps: whether mass can leave the bounds in one step from well inside them.
        rough_sensor: whether a likelihood has an edge or a kink.
        rough: whether any density has one, so that plain cells must replace panels.
        point_start: whether the first state is known.
        linear_gaussian: whether one state is seen by one sensor, with means that are linear in
            it and normal noise of a fixed size.
    """

    atoms: tuple[int, ...]
    diagonal: tuple[int, ...]
    joint: bool
    long_jumps: bool
    rough_sensor: bool
    rough: bool
    point_start: bool
    linear_gaussian: bool

    def transitions(self, plant: Plant) -> list[Transition]:
        """The plant's transitions as functions of a flat state, in their quickest form."""

        def flat(index: int, x: Array, u: Inputs) -> Noise:
            noise = plant.transitions[index](x.reshape(plant.state_shape), u)
            if index not in self.diagonal:
                return noise
            return dist.Normal(shapes.centre(noise), shapes.spread(noise))

        return [partial(flat, index) for index in range(len(plant.transitions))]


def families_of(model: MonitoredPlant) -> Families:
    """Look at a plant's distributions, and refuse those that a grid cannot hold."""
    plant, found = model.plant, []
    x = np.zeros(plant.state_shape, default_float())
    jax.eval_shape(lambda x, u: found.append(_look(model, x, u)), x, plant.input_template)
    return found[0]


def _look(model: MonitoredPlant, x: jax.Array, u: Inputs) -> Families:
    def program(index: int, parameter: str) -> Program:
        return model.program(lambda *at: getattr(shapes.bare(noises(*at)[index]), parameter))

    def is_atom(index: int, noise: Noise) -> bool:
        point = isinstance(shapes.bare(noise), dist.Delta)
        return point and not program(index, "v").depends & (Depends.STATE | Depends.INPUT)

    def is_diagonal(index: int, noise: Noise) -> bool:
        if not isinstance(shapes.bare(noise), dist.MultivariateNormal):
            return False
        factor, xs = program(index, "scale_tril"), np.zeros((1, *x.shape), x.dtype)
        return not (factor.depends or np.tril(factor.known_results(xs, template)[0], -1).any())

    def is_linear(index: int, noise: shapes.Sensors) -> bool:
        return type(noise) is dist.Normal and not (
            Depends.CURVED in program(index, "loc").depends or program(index, "scale").depends
        )

    plant, initial, template = model.plant, model.plant.initial, model.input_template
    moves = [transition(x, u) for transition in plant.transitions]
    sensors = [observation(x, u) for observation in plant.observations]
    atoms = tuple(i for i, noise in enumerate(moves) if is_atom(i, noise))
    spread = {i: noise for i, noise in enumerate(moves) if i not in atoms}
    if any(map(shapes.has_atom, spread.values())):
        raise ValueError(
            "a transition has no density, since the state moves without noise or in whole "
            "steps: use a ParticleFilter"
        )
    point_start = isinstance(shapes.bare(initial), dist.Delta)
    if not point_start and shapes.has_atom(initial):
        raise ValueError("`initial` must be one point or have a density: use a ParticleFilter")

    diagonal = tuple(i for i, noise in spread.items() if is_diagonal(i, noise))
    rough_sensor = not all(shapes.is_regular_in_parameters(p) for s in sensors for p in parts(s))
    rough_start = not (point_start or shapes.is_regular_inside(initial))
    scalar = plant.state_shape == plant.reading_shape == ()
    simple = scalar and not (plant.mode_names or plant.after_fault)
    return Families(
        atoms,
        diagonal,
        joint=not all(i in diagonal or shapes.is_elementwise(n) for i, n in spread.items()),
        long_jumps=bool(plant.mode_names) or not all(map(shapes.is_gaussian, moves)),
        rough_sensor=rough_sensor,
        rough=rough_sensor or rough_start or not all(map(shapes.is_regular, spread.values())),
        point_start=point_start,
        linear_gaussian=simple and all(starmap(is_linear, enumerate([*moves, *sensors]))),
    )
