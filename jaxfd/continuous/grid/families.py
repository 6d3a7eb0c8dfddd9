"""What the families of a plant's noise mean for a grid. All of it holds for traced models too."""

from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist

from jaxfd.continuous import noise as shapes
from jaxfd.continuous.grid.switches import CURVED, TRACED, Program
from jaxfd.continuous.readings import parts
from jaxfd.continuous.system import Plant, Transition
from jaxfd.core.arrays import default_float


class Families:
    """The kinds of noise in a plant.

    Attributes:
        atoms: the transitions that go to one fixed point, as a reset may.
        diagonal: the jointly normal transitions whose components are independent after all.
        joint: whether another transition has dependent components.
        leaps: whether some of the mass can leave the bounds in one step from well inside them.
        rough_sensor: whether a likelihood has an edge or a kink.
        rough: whether any density has one.
        point_start: whether the first state is known.
        linear_gaussian: whether one state is seen by one sensor, with means that are linear in
            it and normal noise of a fixed size.
    """

    def __init__(self, plant: Plant) -> None:
        self._example = np.zeros(plant.state_shape, default_float()), plant.input_template
        self.atoms: list[Transition] = []
        self.diagonal: list[Transition] = []
        self.joint = self.rough = self.rough_sensor = False
        self.leaps = bool(plant.mode_names)
        self.linear_gaussian = plant.state_shape == plant.reading_shape == () and not (
            plant.mode_names or plant.after_fault
        )
        for transition in plant.transitions:
            jax.eval_shape(lambda x, u, f=transition: self._transition(f, f(x, u)), *self._example)
        for sensor in plant.observations:
            jax.eval_shape(lambda x, u, h=sensor: self._sensor(h, h(x, u)), *self._example)

        self.point_start = isinstance(shapes.bare(plant.initial), dist.Delta)
        if not self.point_start and shapes.has_atom(plant.initial):
            raise ValueError("`initial` must be one point or have a density: use a ParticleFilter")
        self.rough |= self.rough_sensor
        self.rough |= not (self.point_start or shapes.is_regular_inside(plant.initial))

    def _program(self, model: Any, parameter: str) -> Program:
        return Program(lambda x, u: getattr(shapes.bare(model(x, u)), parameter), *self._example)

    def _transition(self, transition: Transition, noise: shapes.Noise) -> None:
        self._note_linearity(transition, noise)
        plain = shapes.bare(noise)
        self.leaps |= not shapes.is_gaussian(noise)
        if isinstance(plain, dist.Delta) and self._program(transition, "v").tags <= {TRACED}:
            self.atoms.append(transition)
            return
        if shapes.has_atom(noise):
            raise ValueError(
                "a transition has no density, since the state moves without noise or in whole "
                "steps: use a ParticleFilter"
            )
        self.rough |= not shapes.is_regular(noise)
        if isinstance(plain, dist.MultivariateNormal):
            factor = self._program(transition, "scale_tril")
            if not (factor.tags or np.tril(factor.untraced_results(*self._example)[0], -1).any()):
                self.diagonal.append(transition)
                return
        self.joint |= not shapes.is_elementwise(noise)

    def _sensor(self, observation: Any, sensors: shapes.Sensors) -> None:
        self._note_linearity(observation, sensors)
        self.rough_sensor |= not all(map(shapes.is_regular_in_parameters, parts(sensors)))

    def _note_linearity(self, model: Any, noise: Any) -> None:
        self.linear_gaussian = (
            self.linear_gaussian
            and type(noise) is dist.Normal
            and CURVED not in self._program(model, "loc").tags
            and not self._program(model, "scale").tags
        )
