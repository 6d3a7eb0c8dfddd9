"""A plant given by its matrices."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Protocol, Self, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from jaxfd.continuous.discretising import discretise
from jaxfd.continuous.factors import root_of, safe_sqrt
from jaxfd.continuous.functions import Function, ModelFunction
from jaxfd.continuous.noise import Noise
from jaxfd.continuous.system import Plant, System
from jaxfd.core.arrays import as_numbers, in_float64, is_traced, matmul, namespace, violated
from jaxfd.core.types import Array, GivenInputs, Inputs, Numbers, PyTree, Shape

Matrix: TypeAlias = Numbers | Callable[..., Numbers]
"""Numbers, or a function of (u) or, with `params`, of (u, params)."""

_Held: TypeAlias = Array | Function | None
"""The same as a plant holds it. A function then takes the state first, as all of a plant's do."""


class StateSpace(Protocol):
    """What SciPy's and python-control's state-space objects have in common."""

    A: Numbers
    B: Numbers
    C: Numbers
    D: Numbers
    dt: float | None


class LinearSystem(Plant):
    """A plant with x' = A x + B u + b + N(0, Q), and readings y = C x + D u + d + N(0, R).

    It goes wherever a `System` does, and can be a mode of a `HybridSystem`. Each matrix is numbers,
    or a function of (u) or, with `params`, of (u, params).

    Args:
        A, C: a number for A is a multiple of the identity, and a vector for C gives one number.
        Q, R: covariances, which may be singular. A number or a vector gives the diagonal.
        initial: the distribution of the first state, or that state itself.
        B, D: a column for each input, or a vector for an input that is one number. A dict of
            inputs is taken in the order of `example_input`.
        b, d: offsets.
        example_input: as in `System`. By default it follows from B or D.
        signals, params: as in `System`.

    Example:
        >>> cart = fd.LinearSystem(
        ...     A=[[1, 1], [0, 1]], B=[0.5, 1], C=[1, 0], Q=[0, 0.01], R=0.25, initial=[0.0, 0.0],
        ...     signals=lambda x, u: {"speed": x[1]},
        ... )
        >>> fd.simulate(jax.random.key(0), cart, None, np.ones(5)).states.shape
        (5, 2)
    """

    A: _Held
    B: _Held
    b: _Held
    C: _Held
    D: _Held
    d: _Held
    _roots: dict[str, _Held]
    _input_names: tuple[str, ...] = eqx.field(static=True)

    def __init__(
        self,
        *,
        A: Matrix,
        C: Matrix,
        Q: Matrix,
        R: Matrix,
        initial: Noise | Numbers,
        B: Matrix | None = None,
        D: Matrix | None = None,
        b: Matrix | None = None,
        d: Matrix | None = None,
        signals: Function | None = None,
        example_input: GivenInputs | None = None,
        params: Mapping[str, Numbers] | None = None,
    ) -> None:
        plain = tuple(map(_held, "ABbCDd", (A, B, b, C, D, d)))
        given = plain, {"Q": _held_root("Q", Q), "R": _held_root("R", R)}, signals
        (self.A, self.B, self.b, self.C, self.D, self.d), self._roots, self.signals = given
        self.after_fault = None
        if example_input is None:
            example_input = _example_input(self.B, self.D)
        self._input_names = tuple(example_input) if isinstance(example_input, Mapping) else ()
        record = self._build(_spread_over(initial, self.A), [(0, 0, 0)], example_input, params)
        (self.A, self.B, self.b, self.C, self.D, self.d), self._roots, self.signals = record(given)

    @classmethod
    def from_continuous(
        cls,
        *,
        A: Matrix,
        Q: Matrix,
        period: Matrix,
        B: Matrix | None = None,
        b: Matrix | None = None,
        **rest: PyTree,
    ) -> Self:
        """The plant dx/dt = A x + B u + b + white noise, read once a `period`.

        The step is exact for an input that is held. `Q` is the covariance that the noise adds in a
        unit of time, and `R` that of one reading. `period` may be a function, as a matrix may.
        """
        names = ["A", "Q", "period", "B", "b"]
        given = dict(zip(names, map(_held, names, (A, Q, period, B, b)), strict=True))
        if not callable(period) and violated(as_numbers(period, "`period`") > 0):
            raise ValueError(f"`period` must be a positive number, not {period}")
        if rest.get("example_input") is None:
            rest["example_input"] = _example_input(given["B"], _held("D", rest.get("D")))
        initial = rest.get("initial", 0.0)
        states = np.prod(initial.shape() if isinstance(initial, Noise) else np.shape(initial))

        def stepped(name: str) -> Matrix | None:
            own = {key: given[key] for key in ("A", "Q", "period", name)}
            if given[name] is None:
                return None
            if any(map(callable, own.values())):
                return partial(_stepped, name, int(states), own)
            return in_float64(partial(_stepped, name, int(states)), own)

        return cls(**{name: stepped(name) for name in "ABbQ"}, **rest)  # type: ignore[arg-type]

    @classmethod
    def from_state_space(
        cls, model: StateSpace, *, period: float | None = None, **rest: PyTree
    ) -> Self:
        """The plant of a SciPy or python-control state-space object, with `Q`, `R` and `initial`.

        One in continuous time needs a `period`, and is taken as by `from_continuous`.
        """
        if not all(hasattr(model, name) for name in ("A", "B", "C", "D", "dt")):
            raise ValueError(
                f"a {type(model).__name__} has no states to speak of: convert it to state space"
            )
        matrices: PyTree = {name: np.asarray(getattr(model, name), float) for name in "ABCD"}
        if not (matrices["B"].any() or matrices["D"].any()):  # SciPy insists on an input.
            del matrices["B"], matrices["D"]
        if not model.dt:
            if period is None:
                raise ValueError("this model is in continuous time: give the `period` of its log")
            return cls.from_continuous(period=period, **matrices | rest)
        if period is not None and model.dt is not True and not np.isclose(period, model.dt):
            raise ValueError(f"this model already takes steps of {model.dt}, not of {period}")
        return cls(**matrices | rest)

    @property
    def Q(self) -> _Held:
        """The covariance of the state's noise, or its diagonal."""
        return _covariance(self._roots["Q"])

    @property
    def R(self) -> _Held:
        """The same for the readings."""
        return _covariance(self._roots["R"])

    @property
    def example_input(self) -> Inputs:
        """One input, as it was given."""
        example = self.input_form.example
        return {name: example[name] for name in self._input_names} if self._input_names else example

    def transition(self, x: Array, u: Inputs, params: PyTree = None) -> Noise:
        """The distribution of the next state."""
        return self._normal("ABbQ", x, u, params)

    def observation(self, x: Array, u: Inputs, params: PyTree = None) -> Noise:
        """The distribution of a reading."""
        return self._normal("CDdR", x, u, params)

    def replace(self, **fields: PyTree) -> Plant:  # type: ignore[override]
        """A copy with some arguments changed. It is a `System` if they are that class's own."""
        if not fields.keys() & {"transition", "observation", "after_fault"}:
            return super().replace(**fields)
        names = "initial", "transition", "observation", "signals", "example_input", "params"
        return System(**{name: getattr(self, name) for name in names} | fields)

    def _by_branch(self) -> list[tuple[Function, Function]]:
        return [(self.transition, self.observation)]

    def _normal(self, names: str, x: Array, u: Inputs, params: PyTree) -> Noise:
        """The one equation or the other, by the names of its four matrices."""
        own = () if self.params is None else (self.params | (params or {}),)
        held = *(getattr(self, name) for name in names[:3]), self._roots[names[3]]
        slope, gain, offset, root = (_at(each, x, u, *own) for each in held)
        assert slope is not None and root is not None
        flat = jnp.ravel(x)
        if names[0] == "A":
            shape, slope = jnp.shape(x), _as_square("A", slope, len(flat))
        else:
            shape = slope.shape[:-1] if slope.ndim else jnp.shape(x)
            slope = jnp.atleast_2d(slope) if slope.ndim else slope * jnp.eye(len(flat))
        rows = len(slope)
        mean = matmul(_checked(names[0], slope, (rows, len(flat))), flat)
        if gain is not None:
            pieces = [u[name] for name in self._input_names] if isinstance(u, dict) else [u]
            inputs = jnp.concatenate(list(map(jnp.ravel, pieces)), dtype=mean.dtype)
            if gain.ndim < 2 and 1 in (rows, len(inputs)):
                gain = gain.reshape((1, -1) if rows == 1 else (-1, 1))
            mean += matmul(_checked(names[1], gain, (rows, len(inputs))), inputs)
        if offset is not None:
            mean += _checked(names[2], offset, (rows,) * bool(offset.ndim))
        if root.ndim == 2 and rows > 1:
            root = _checked(names[3], root, (rows, rows))
            return dist.MultivariateNormal(mean, scale_tril=root, validate_args=False)
        scale = _checked(names[3], root.ravel(), (1,) if root.size == 1 else (rows,))
        scale = jnp.broadcast_to(scale, mean.shape).reshape(shape)
        return dist.Normal(mean.reshape(shape), scale, validate_args=False)


def _at(held: _Held, *arguments: PyTree) -> jax.Array | None:
    value = held(*arguments) if callable(held) else held
    return None if value is None else jnp.asarray(value, float)


def _checked(name: str, matrix: jax.Array, shape: Shape) -> jax.Array:
    if matrix.shape != shape:
        raise ValueError(
            f"{name} has the shape {matrix.shape}, and the plant's states, inputs and readings "
            f"need {shape}"
        )
    return matrix


def _as_square(name: str, matrix: jax.Array, states: int) -> jax.Array:
    return _checked(name, matrix if matrix.ndim else matrix * jnp.eye(states), (states, states))


def _held(name: str, given: Matrix | None) -> _Held:
    if given is None or isinstance(given, ModelFunction):
        return given
    if callable(given):
        return partial(_of_input, name, given)
    numbers = as_numbers(given, name).astype(float)
    if violated(namespace(numbers).isfinite(numbers)):
        raise ValueError(f"{name} must hold finite numbers")
    return numbers


def _of_input(name: str, function: Function, x: Array, *arguments: PyTree) -> jax.Array:
    try:
        return jnp.asarray(function(*arguments), float)
    except TypeError as error:
        if "positional argument" not in str(error):
            raise
        raise ValueError(f"{name} must take (u) or, with `params`, (u, params): {error}") from None


def _held_root(name: str, given: Matrix) -> _Held:
    """A root of a covariance: a triangle, or the standard deviations of independent noise."""
    held = _held(name, given)
    if isinstance(held, ModelFunction):
        return held
    if callable(held):
        return partial(_root_at, name, held)
    if held is None:
        raise ValueError(f"{name} must be a covariance. For no noise, give 0")
    if not is_traced(held) and held.ndim == 2 and np.array_equal(held, np.diag(np.diag(held))):
        held = np.diag(held)
    root = in_float64(partial(_root_at, name), held)
    if violated(root == root):
        raise ValueError(f"{name} is not a covariance: it must be symmetric, and never negative")
    return root


def _root_at(name: str, held: _Held, *arguments: PyTree) -> jax.Array:
    covariance = _at(held, *arguments)
    assert covariance is not None
    if covariance.ndim < 2:
        return jax.jit(safe_sqrt)(covariance)
    return jax.jit(root_of)(_as_square(name, covariance, len(covariance)))


def _covariance(root: _Held) -> _Held:
    if root is None or callable(root):
        return root
    if root.ndim < 2:
        return root**2
    return matmul(root, root.T) if is_traced(root) else np.asarray(root) @ np.asarray(root).T


def _example_input(*gains: _Held) -> Numbers:
    """Zeros, one for each column."""
    known = [gain for gain in gains if gain is not None and not callable(gain)]
    return np.zeros(known[0].shape[1:]) if known else 0.0


def _spread_over(initial: Noise | Numbers, flow: _Held) -> Noise | Numbers:
    """One number, or its distribution, stands for each state variable alike."""
    states = () if flow is None or callable(flow) else flow.shape[:1]
    if isinstance(initial, Noise):
        return initial.expand(states) if initial.shape() == () and states else initial
    return initial * np.ones(states) if np.isscalar(initial) else initial  # type: ignore[operator]


def _stepped(name: str, states: int, given: dict[str, _Held], *arguments: PyTree) -> jax.Array:
    """One matrix of a plant in continuous time, over a period."""
    at: PyTree = {key: _at(each, None, *arguments) for key, each in given.items()}
    states = len(at["A"]) if at["A"].ndim else states
    noise = at["Q"] if at["Q"].ndim != 1 else jnp.diag(at["Q"])
    step = discretise(
        _as_square("A", at["A"], states), _as_square("Q", noise, states), at["period"]
    )
    if name in "AQ":
        return step.flow if name == "A" else step.covariance
    rates = at[name] if at[name].ndim else jnp.full(states, at[name])
    rates = rates[None] if states == 1 and rates.ndim == 1 < len(rates) else rates
    return matmul(step.hold, _checked(name, rates, (states, *rates.shape[1:])))
