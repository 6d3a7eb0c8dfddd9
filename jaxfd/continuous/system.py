"""Continuous plants: equations (1)-(3) of Chen and Kumar."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from jaxfd.continuous.noise import Noise, Sensors
from jaxfd.continuous.readings import inseparable, parts, reading_shape
from jaxfd.core.arrays import default_float, is_traced

Transition = Callable[[jax.Array, Any], Noise]
Observation = Callable[[jax.Array, Any], Sensors]
Signals = Callable[[jax.Array, Any], Mapping[str, Any]]


class Branch(NamedTuple):
    """One thing that a plant can do in a step: stay in its mode, or take an edge."""

    source: int
    target: int
    transition: Transition
    observation: Observation
    output: int = 0


class Plant:
    """What the filters and the simulation know of a plant. A `System` has one mode.

    Attributes:
        state_shape: `()` or `(dimensions,)`.
        reading_shape: the shape of one reading.
    """

    initial: Any
    signals: Signals | None
    example_input: Any
    after_fault: Transition | None

    mode_names: tuple[str, ...] = ()
    mode_probabilities: Any = (1.0,)
    fault_modes: tuple[int, ...] = ()
    outputs: tuple[str, ...] = ()
    branches: tuple[Branch, ...]

    def guards(self, x: jax.Array, u: Any) -> jax.Array:
        """The probability of each branch, given its source mode."""
        return jnp.ones(1, default_float())

    def signals_at(self, x: jax.Array, u: Any, mode: Any = 0) -> dict[str, Any]:
        """The requirement variables r = g(x, u) of equation (2), and each mode as a Boolean."""
        if self.signals is not None:
            signals = self.signals(x, u)
        else:
            signals = {"x": x, **(u if isinstance(u, Mapping) else {"u": u})}
        if not isinstance(signals, Mapping):
            raise ValueError('`signals` must return a dict, such as {"temp": x}')
        if shared := set(signals) & set(self.mode_names):
            raise ValueError(f"{sorted(shared)} names both a mode and a signal: rename one")
        return {**signals, **{name: mode == i for i, name in enumerate(self.mode_names)}}

    def replace(self, **fields: Any) -> Self:
        """A copy with some fields changed, such as another `observation`."""
        return replace(self, **fields)  # type: ignore[type-var]

    @property
    def input_template(self) -> Any:
        """One input, with the shapes and types that the model is given."""
        return self._templates[default_float()]

    @property
    def dimensions(self) -> int:
        """The number of state variables."""
        return math.prod(self.state_shape)

    @property
    def transitions(self) -> list[Transition]:
        """Each distinct transition, with the one after a fault."""
        used = [branch.transition for branch in self.branches] + [self.after_fault]
        return [transition for transition in dict.fromkeys(used) if transition is not None]

    @property
    def observations(self) -> list[Observation]:
        """Each distinct sensor model."""
        return list(dict.fromkeys(branch.observation for branch in self.branches))

    def _inspect(self) -> None:
        """Find the shapes and types, and refuse a model whose parts do not fit together."""
        if not isinstance(self.initial, Noise):
            if callable(self.initial):
                raise ValueError("`initial` must be a NumPyro distribution or a point")
            self.initial = dist.Delta(
                (jnp if is_traced(self.initial) else np).asarray(self.initial, float)
            )
        self.state_shape: tuple[int, ...] = self.initial.shape()
        if len(self.state_shape) > 1:
            raise ValueError(f"the state must be a number or a vector, not {self.state_shape}")
        state = jax.ShapeDtypeStruct(self.state_shape, default_float())

        # An input is a float, whatever its example is, unless the model needs an integer.
        failures = []
        for whole in (None, "i", "if"):
            self._templates = {
                real: _template(self.example_input, whole, real) for real in map(np.dtype, "fd")
            }
            try:
                jax.eval_shape(self._check, state, self.input_template)
                return
            except (TypeError, IndexError, KeyError) as error:
                failures.append(error)
        first = failures[0]
        remedy = (
            "Use jnp.where in place of `if`, and jax.numpy in place of math or NumPy"
            if isinstance(first, jax.errors.JAXTypeError | jax.errors.JAXIndexError)
            else "Check `initial`, and give the shape of one input as `example_input`"
        )
        raise ValueError(
            f"the model fails on a state of shape {self.state_shape} and the input "
            f"{self.example_input!r}, with {type(first).__name__}: {str(first).splitlines()[0]}. "
            f"{remedy}"
        ) from first

    def _check(self, x: jax.Array, u: Any) -> None:
        for transition in self.transitions:
            noise = transition(x, u)
            if not isinstance(noise, Noise):
                raise ValueError(f"a transition must return a NumPyro distribution, not {noise!r}")
            if noise.shape() != self.state_shape:
                raise ValueError(
                    f"a transition gives a state of shape {noise.shape()}, and `initial` one of "
                    f"shape {self.state_shape}: they must be the same"
                )
        sensors = [observation(x, u) for observation in self.observations]
        if not all(parts(s) and all(isinstance(p, Noise) for p in parts(s)) for s in sensors):
            raise ValueError("an observation must return a NumPyro distribution, or a list of them")
        shapes = {reading_shape(sensor) for sensor in sensors}
        if len(shapes) > 1:
            raise ValueError(f"all observations must have one shape, not {sorted(shapes)}")
        shape = shapes.pop()
        self.reading_shape: tuple[int, ...] = (math.prod(shape) + 1,) if self.outputs else shape
        self.inseparable = [group for sensor in sensors for group in inseparable(sensor)]
        self.signals_at(x, u)
        self.guards(x, u)


def _template(example: Any, whole: str | None, real: np.dtype) -> Any:
    """The example as NumPy arrays, where the kinds of number in `whole` are integers."""

    def convert(leaf: Any) -> np.ndarray:
        if isinstance(leaf, jax.core.Tracer):
            leaf = np.zeros(leaf.shape, leaf.dtype)
        leaf = np.asarray(leaf)
        if leaf.dtype.kind not in "biuf":
            raise ValueError(f"`example_input` must hold numbers, not {example!r}")
        integer = whole is not None and leaf.dtype.kind.replace("u", "i") in whole
        return leaf if leaf.dtype == bool else leaf.astype(np.int32 if integer else real)

    if isinstance(example, Mapping):
        return {name: convert(leaf) for name, leaf in example.items()}
    return convert(0.0 if example is None else example)


@jax.tree_util.register_static
@dataclass(eq=False)
class System(Plant):
    """A plant with a continuous state, driven by inputs and seen through noisy sensors.

    With x_0 ~ initial, at each step y_k ~ observation(x_k, u_k), r_k = signals(x_k, u_k) and
    x_{k+1} ~ transition(x_k, u_k). Each function takes one state and one input, is written with
    `jax.numpy`, and may close over traced values.

    Args:
        initial: the distribution of the first state, a number or a vector, or that state itself.
        transition: the distribution of the next state.
        observation: the distribution of a reading. A list of distributions stands for
            independent sensors, whose readings are joined in one vector.
        signals: the named quantities that requirements speak of. By default `x` and `u`.
        example_input: one input, an array or a dict of them, to give its shape.
        after_fault: the transition once the requirement is violated, if that changes the plant.

    Example:
        >>> tank = fd.System(
        ...     initial=dist.Normal(5.0, 0.5),
        ...     transition=lambda x, u: dist.Normal(0.9 * x + u, 0.2),
        ...     observation=lambda x, u: [dist.Normal(x, 0.3), dist.StudentT(4.0, x, 0.5)],
        ...     signals=lambda x, u: {"level": x},
        ... )
        >>> tank.reading_shape
        (2,)

    Reference:
        Chen and Kumar (2015), equations (1)-(3) and Remark 7.
    """

    initial: Any
    transition: Transition
    observation: Observation
    signals: Signals | None = None
    example_input: Any = 0.0
    after_fault: Transition | None = None

    def __post_init__(self) -> None:
        for name in ("transition", "observation"):
            if isinstance(getattr(self, name), Noise) or not callable(getattr(self, name)):
                raise ValueError(f"`{name}` must be a function of (x, u) that gives a distribution")
        self.branches = (Branch(0, 0, self.transition, self.observation),)
        self._inspect()
