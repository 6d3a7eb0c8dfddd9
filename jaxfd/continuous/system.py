"""Continuous plants: equations (1)-(3) of Chen and Kumar."""

import inspect
import math
import re
from abc import abstractmethod
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from jaxfd.continuous.functions import Function, ModelFunction, classes_in, is_standard, original
from jaxfd.continuous.logs import InputForm, ReadingForm, as_example
from jaxfd.continuous.noise import Noise, Sensors, is_discrete
from jaxfd.continuous.readings import inseparable, parts, reading_shape
from jaxfd.core.arrays import as_numbers, default_float
from jaxfd.core.names import suggest
from jaxfd.core.pytrees import Frozen
from jaxfd.core.types import Array, GivenInputs, Inputs, Numbers, PyTree, Scalar, Shape, T

Transition = Callable[[Array, Inputs], Noise]
Observation = Callable[[Array, Inputs], Sensors]


class Branch(NamedTuple):
    """One thing that a plant can do in a step: stay in its mode, or take an edge.

    The fields are indices: of the plant's modes, `transitions`, `observations` and `outputs`, where
    output 0 is silence.
    """

    source: int
    target: int
    transition: int
    observation: int
    output: int = 0


class Plant(Frozen):
    """What the filters and the simulation know of a plant. A `System` has one mode.

    Its leaves are its `params`, the numbers in `initial`, in guards and in `initial_mode`, and any
    traced values that its functions close over.

    Attributes:
        state_shape: `()` or `(dimensions,)`.
        branches: what it can do in a step, staying in each mode first.
    """

    _params: dict[str, PyTree] | None
    signals: Function | None
    after_fault: Function | None
    _initial: Noise | ModelFunction
    state_shape: Shape = eqx.field(static=True)
    branches: tuple[Branch, ...] = eqx.field(static=True)
    input_form: InputForm = eqx.field(static=True)
    reading_form: ReadingForm = eqx.field(static=True)
    mode_names: tuple[str, ...] = eqx.field(static=True, default=(), kw_only=True)
    fault_modes: tuple[int, ...] = eqx.field(static=True, default=(), kw_only=True)
    outputs: tuple[str, ...] = eqx.field(static=True, default=(), kw_only=True)

    @abstractmethod
    def _by_branch(self) -> list[tuple[Function, Function]]:
        """The transition and the observation of each branch."""

    @property
    def params(self) -> dict[str, PyTree] | None:
        """A copy of its parameters. `with_params` changes them."""
        return jax.tree.map(_itself, self._params)

    @property
    def initial(self) -> Noise:
        """The distribution of the first state."""
        if isinstance(self._initial, Noise):  # A copy, since NumPyro keeps what it works out.
            return jax.tree.map(_itself, self._initial)
        return self._initial()

    @property
    def mode_probabilities(self) -> tuple[Scalar, ...]:
        """The probability of starting in each mode."""
        return (1.0,)

    @property
    def switches(self) -> bool:
        """Whether a change of mode or a fault can change how it moves."""
        return bool(self.mode_names) or self.after_fault is not None

    @property
    def transitions(self) -> list[Transition]:
        """Each distinct transition as a function of (x, u), and last any `after_fault`."""
        pairs = zip(self.branches, self._by_branch(), strict=True)
        distinct = [*{branch.transition: own[0] for branch, own in pairs}.values()]
        return [partial(self.call, each) for each in (*distinct, self.after_fault) if each]

    @property
    def observations(self) -> list[Observation]:
        """Each distinct sensor model as a function of (x, u)."""
        pairs = zip(self.branches, self._by_branch(), strict=True)
        distinct = {branch.observation: own[1] for branch, own in pairs}
        return [partial(self.call, each) for each in distinct.values()]

    def call(self, function: Function, x: Array, u: Inputs) -> PyTree:
        """One of its functions at a state and an input, with the parameters if there are any."""
        return function(x, u) if self.params is None else function(x, u, self.params)

    def guards(self, x: Array, u: Inputs) -> jax.Array:
        """The probability of each branch, given its source mode."""
        return jnp.ones(1, default_float())

    def signals_at(self, x: Array, u: Inputs, mode: int | Array = 0) -> dict[str, Array]:
        """The requirement variables r = g(x, u) of equation (2), and each mode as a Boolean."""
        if self.signals is not None:
            signals = self.call(self.signals, x, u)
        else:
            signals = {"x": x, **(u if isinstance(u, Mapping) else {"u": u})}
        if not isinstance(signals, Mapping):
            raise ValueError('`signals` must return a dict, such as {"temp": x}')
        if shared := set(signals) & set(self.mode_names):
            raise ValueError(f"{sorted(shared)} names both a mode and a signal: rename one")
        return {**signals, **{name: mode == i for i, name in enumerate(self.mode_names)}}

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self.dimensions} state variables, params={self.params}>"

    def replace(self, **fields: PyTree) -> Self:
        """A copy with some of its arguments changed, such as another `observation`."""
        given = {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}
        return type(self)(**given | fields)

    def with_params(self, **values: Numbers) -> Self:
        """A copy with other values, which may be traced, for some of its `params`."""
        return (
            self._with(_params=_updated(self.params or {}, _as_params(values))) if values else self
        )

    @property
    def example_input(self) -> Inputs:
        """One input, as it was given."""
        return self.input_form.example

    @property
    def input_template(self) -> Inputs:
        """One input, with the shapes and types that the model is given."""
        return self.input_form.template

    @property
    def reading_shape(self) -> Shape:
        """The shape of one reading."""
        return self.reading_form.shape

    @property
    def dimensions(self) -> int:
        """The number of state variables."""
        return math.prod(self.state_shape)

    def _build(
        self,
        initial: Noise | Numbers,
        moves: list[tuple[int, int, int]],
        example_input: GivenInputs | None,
        params: Mapping[str, Numbers] | None,
    ) -> Callable[[PyTree], PyTree]:
        """Set all that follows from the user's functions, and refuse those that do not fit.

        Args:
            initial, example_input, params: as in `System`.
            moves: the source, the target and the output of each branch.

        Returns:
            What turns each function in a pytree into a `ModelFunction`.
        """
        self._params = None if params is None else _as_params(params)
        self._initial = _as_initial(initial)
        self.state_shape = self.initial.shape()
        if len(self.state_shape) > 1:
            raise ValueError(f"the state must be a number or a vector, not {self.state_shape}")
        transitions, observations = map(_numbered, zip(*self._by_branch(), strict=True))
        self.branches = tuple(
            Branch(source, target, transitions[i], observations[i], output)
            for i, (source, target, output) in enumerate(moves)
        )
        x = jax.ShapeDtypeStruct(self.state_shape, default_float())
        self._find_forms(x, example_input)
        example = (x, self.input_template) + (() if params is None else (self.params,))
        record = cache(lambda function: ModelFunction(function, *example))
        return lambda tree: jax.tree.map(
            lambda leaf: record(original(leaf)) if callable(leaf) else leaf, tree, is_leaf=callable
        )

    def _find_forms(self, x: jax.ShapeDtypeStruct, example_input: GivenInputs | None) -> None:
        """An input is a float, whatever its example is, unless the model needs an integer."""
        failures = []
        for whole in ("", "i", "if"):
            self.input_form = InputForm(as_example(example_input), whole)
            try:
                jax.eval_shape(self._check, x, self.input_template, self.params)
                return
            except (TypeError, IndexError, KeyError) as error:
                failures.append(error)
            except ValueError as error:
                if re.search("got invalid (scale|covariance)", str(error)):
                    raise ValueError(
                        f"{error} If some state variable is to have no noise, give that "
                        "distribution validate_args=False and a scale or a `scale_tril` with zeros"
                    ) from error
                raise
        first = failures[0]
        remedy = "Check `initial`, and give the shape of one input as `example_input`"
        if isinstance(first, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
            remedy = "Use jnp.where in place of `if`, and jax.numpy in place of math or NumPy"
        elif "positional argument" in str(first):
            remedy = "Each function takes (x, u) or, with `params`, (x, u, params)"
        elif self.params:
            remedy = f"The parameters are {list(self.params)}, and arrive as floats. {remedy}"
        raise ValueError(
            f"the model fails on a state of shape {self.state_shape} and the input "
            f"{example_input!r}, with {type(first).__name__}: {str(first).splitlines()[0]}. "
            f"{remedy}"
        ) from first

    def _check(self, x: jax.Array, u: Inputs, params: PyTree) -> None:
        plant = self._with(_params=params)  # The functions must take them traced.
        noises = [transition(x, u) for transition in plant.transitions]
        sensors = [observation(x, u) for observation in plant.observations]
        plant.signals_at(x, u)
        plant.guards(x, u)
        for noise in noises:
            if not isinstance(noise, Noise):
                raise ValueError(f"a transition must return a NumPyro distribution, not {noise!r}")
            if noise.shape() != self.state_shape:
                raise ValueError(
                    f"a transition gives a state of shape {noise.shape()}, and `initial` one of "
                    f"shape {self.state_shape}: they must be the same"
                )
        if not all(parts(s) and all(isinstance(p, Noise) for p in parts(s)) for s in sensors):
            raise ValueError("an observation must return a NumPyro distribution, or a list of them")
        shapes = {reading_shape(sensor) for sensor in sensors}
        if len(shapes) > 1:
            raise ValueError(f"all observations must have one shape, not {sorted(shapes)}")
        shape = (math.prod(*shapes) + 1,) if self.outputs else shapes.pop()
        self.reading_form = ReadingForm(shape, [g for each in sensors for g in inseparable(each)])


def _numbered(functions: tuple[Function, ...]) -> list[int]:
    """For each function, its place among the distinct ones."""
    distinct = list(dict.fromkeys(map(original, functions)))
    return [distinct.index(original(function)) for function in functions]


def _as_params(params: Mapping[str, Numbers]) -> dict[str, PyTree]:
    """Floats of their own, by name. A dict among them stays one."""
    if not isinstance(params, Mapping):
        raise ValueError(f'`params` must be a dict, such as {{"leak": 0.1}}, not {params!r}')
    return {name: _as_param(name, value) for name, value in params.items()}


def _as_param(name: str, value: Numbers) -> PyTree:
    if isinstance(value, Mapping):
        return _as_params(value)
    numbers = as_numbers(value, f"the parameter {name!r}").astype(float)
    if value is None:
        raise ValueError(f"the parameter {name!r} must be a number or an array, not None")
    if isinstance(numbers, np.ndarray):
        numbers.flags.writeable = False
    return numbers


def _updated(params: dict[str, PyTree], changes: dict[str, PyTree]) -> dict[str, PyTree]:
    for name, value in changes.items():
        if name not in params:
            hint = suggest(name, list(params)) if params else "Give the system `params=`"
            raise ValueError(f"{name!r} is not among the parameters. {hint}")
        if isinstance(value, dict) and isinstance(params[name], dict):
            value = _updated(params[name], value)
        new, old = (jax.tree.map(jnp.shape, each) for each in (value, params[name]))
        if new != old:
            raise ValueError(
                f"the parameter {name!r} has the shape {old}, not {new}: for many values, use "
                "jax.vmap"
            )
        params = params | {name: value}
    return params


def _as_initial(initial: Noise | Numbers) -> Noise | ModelFunction:
    """Its numbers become leaves, unless they are a transform's, whose sign sets the support."""
    if not isinstance(initial, Noise):
        if callable(initial):
            raise ValueError(
                "`initial` must be a NumPyro distribution or a point, with no `params`"
            )
        return dist.Delta(as_numbers(initial, "`initial`").astype(float))
    kinds = list(classes_in(jax.tree.structure(initial)))
    if all(is_standard(kind) and not issubclass(kind, dist.transforms.Transform) for kind in kinds):
        return jax.tree.map(_itself if is_discrete(initial) else as_numbers, initial)
    return ModelFunction(partial(_itself, initial))


def _itself(value: T) -> T:
    return value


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
        params: numbers or arrays by name. Each function then takes them as a third argument, and
            `with_params` changes them with nothing to compile.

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

    transition: Function
    observation: Function

    def __init__(
        self,
        initial: Noise | Numbers,
        transition: Function,
        observation: Function,
        signals: Function | None = None,
        example_input: GivenInputs | None = 0.0,
        after_fault: Function | None = None,
        params: Mapping[str, Numbers] | None = None,
    ) -> None:
        for name, function in ("transition", transition), ("observation", observation):
            if isinstance(function, Noise) or not callable(function):
                raise ValueError(f"`{name}` must be a function of (x, u) that gives a distribution")
        given = transition, observation, signals, after_fault
        self.transition, self.observation, self.signals, self.after_fault = given
        record = self._build(initial, [(0, 0, 0)], example_input, params)
        self.transition, self.observation, self.signals, self.after_fault = record(given)

    def _by_branch(self) -> list[tuple[Function, Function]]:
        return [(self.transition, self.observation)]
