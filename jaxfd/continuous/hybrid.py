"""The input-output stochastic hybrid automaton: Definition 2 of Chen and Kumar."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.continuous.functions import Function
from jaxfd.continuous.linear import LinearSystem
from jaxfd.continuous.noise import Noise
from jaxfd.continuous.system import Plant
from jaxfd.core.arrays import as_numbers, default_float, violated
from jaxfd.core.types import Array, GivenInputs, Inputs, Numbers, Scalar

COMMAND = "command"
"""The key of the symbolic input, in a dict of inputs."""


class Mode(NamedTuple):
    """A location of a hybrid plant, with its own dynamics f_l and sensors h_l, as in `System`."""

    transition: Function
    observation: Function


class Edge(NamedTuple):
    """A switch between two modes of a hybrid plant.

    Attributes:
        source: the mode that it leaves.
        target: the mode that it enters.
        guard: the probability that it is taken in a step: a number, or a function of (x, u),
            which may give a Boolean.
        reset: the distribution of the next state. By default the target's transition.
        observation: the distribution of this step's reading. By default the source's.
        on: the symbolic input that it waits for. Such edges go first, and the others share the
            probability that is left.
        emit: the symbolic output that it gives.
    """

    source: str
    target: str
    guard: Scalar | Function = 1.0
    reset: Function | None = None
    observation: Function | None = None
    on: str | None = None
    emit: str | None = None


jax.tree_util.register_pytree_node(
    Edge,
    lambda e: ((e.guard, e.reset, e.observation), (e.source, e.target, e.on, e.emit)),
    lambda names, parts: Edge._make((*names[:2], *parts, *names[2:])),
)


class HybridSystem(Plant):
    """A plant that switches between modes. It goes wherever a `System` does.

    In each step the plant takes one edge out of its mode, or else stays. That choice gives the
    distributions of the reading and of the next state. The mode of a step is the one that it
    ends in, and each mode's name is a Boolean signal that requirements can use.

    Args:
        initial: the first continuous state, as in `System`.
        modes: each `Mode` or `LinearSystem`, by name.
        edges: the `Edge`s. The guards out of one mode may sum to 1 at most.
        initial_mode: a name, or a probability for each name. By default the first mode.
        faults: modes that count as a fault once entered, with a requirement or without one.
        signals: as in `System`.
        example_input: as in `System`. With symbolic inputs it is a dict with the key "command".
        after_fault: as in `System`, for every mode.
        params: as in `System`. Guards that are functions take them too.

    Attributes:
        commands: the symbolic inputs, which `encode_commands` turns into numbers.
        outputs: the symbolic outputs. If there are any, a reading has one more component, which
            `encode_readings` adds.

    Example:
        >>> sensor = lambda x, u: dist.Normal(x, 0.5)
        >>> pump = fd.HybridSystem(
        ...     initial=0.0,
        ...     modes={"sound": fd.Mode(lambda x, u: dist.Normal(0.8 * x, 0.3), sensor),
        ...            "leaking": fd.Mode(lambda x, u: dist.Normal(0.8 * x - 1, 0.3), sensor)},
        ...     edges=[fd.Edge("sound", "leaking", 0.01)],
        ...     faults=["leaking"],
        ... )
        >>> trace = fd.GridFilter(pump, None, bounds=(-9, 4)).run([0.1, -0.2, -1.2, -2.1, -2.6])
        >>> bool(trace.p_fault[1] < 0.05 < 0.95 < trace.p_fault[4])
        True

    Reference:
        Chen and Kumar (2015), Definition 2 and Remarks 6 and 7.
    """

    modes: Mapping[str, Mode]
    edges: list[Edge]
    initial_mode: dict[str, Scalar]
    commands: tuple[str, ...] = eqx.field(static=True, default=())

    def __init__(
        self,
        initial: Noise | Numbers,
        modes: Mapping[str, Mode | LinearSystem],
        edges: Sequence[Edge] = (),
        initial_mode: str | Mapping[str, Scalar] | None = None,
        faults: Sequence[str] = (),
        signals: Function | None = None,
        example_input: GivenInputs | None = 0.0,
        after_fault: Function | None = None,
        params: Mapping[str, Numbers] | None = None,
    ) -> None:
        if not modes or not all(isinstance(mode, Mode | LinearSystem) for mode in modes.values()):
            raise ValueError(
                "`modes` must map each name to fd.Mode(transition, observation) or a LinearSystem"
            )
        linear = [mode for mode in modes.values() if isinstance(mode, LinearSystem)]
        if linear and isinstance(example_input, float):
            example_input = linear[0].example_input
        own = {name: Mode(mode.transition, mode.observation) for name, mode in modes.items()}
        self.mode_names = tuple(modes)
        self.fault_modes = tuple(map(self._index, [faults] if isinstance(faults, str) else faults))
        self.initial_mode = self._read_start(initial_mode)
        edges = [_read_edge(Edge(*edge)) for edge in edges]
        self.commands = tuple(dict.fromkeys(e.on for e in edges if e.on is not None))
        self.outputs = tuple(dict.fromkeys(e.emit for e in edges if e.emit is not None))
        if self.commands and not (isinstance(example_input, Mapping) and COMMAND in example_input):
            raise ValueError(f'edges with `on` need example_input={{"{COMMAND}": 0, ...}}')
        moves = [(i, i, 0) for i in range(len(modes))] + [
            (self._index(e.source), self._index(e.target), (None, *self.outputs).index(e.emit))
            for e in edges
        ]
        given = OrderedDict(own), edges, signals, after_fault  # JAX would sort a plain dict.
        self.modes, self.edges, self.signals, self.after_fault = given
        record = self._build(initial, moves, example_input, params)
        self.modes, self.edges, self.signals, self.after_fault = record(given)

    @property
    def faults(self) -> tuple[str, ...]:
        """The modes that count as a fault."""
        return tuple(self.mode_names[i] for i in self.fault_modes)

    @property
    def mode_probabilities(self) -> tuple[Scalar, ...]:
        """The probability of starting in each mode."""
        return tuple(self.initial_mode.get(name, 0.0) for name in self.mode_names)

    def _by_branch(self) -> list[tuple[Function, Function]]:
        modes = self.modes
        return [*modes.values()] + [
            (e.reset or modes[e.target].transition, e.observation or modes[e.source].observation)
            for e in self.edges
        ]

    def _index(self, name: str) -> int:
        if name not in self.mode_names:
            raise ValueError(f"{name!r} is not among the modes {list(self.mode_names)}")
        return self.mode_names.index(name)

    def _read_start(self, start: str | Mapping[str, Scalar] | None) -> dict[str, Scalar]:
        named = start if isinstance(start, Mapping) else {start or self.mode_names[0]: 1.0}
        shares = as_numbers(list(named.values()), "`initial_mode`")
        if violated((shares >= 0) & (abs(shares.sum() - 1) < 1e-5)):
            raise ValueError(f"the probabilities in `initial_mode` must sum to 1, not {start}")
        return {self.mode_names[self._index(name)]: shares[i] for i, name in enumerate(named)}

    def guards(self, x: Array, u: Inputs) -> jax.Array:
        """G_l for each mode, then G_e for each edge: NaN for a mode that breaks Remark 3."""
        chances = [self._chance(edge, x, u) for edge in self.edges]
        stays = []
        for name in self.modes:
            left = jnp.ones((), default_float())
            for commanded in (True, False):
                group = [
                    i
                    for i, edge in enumerate(self.edges)
                    if edge.source == name and (edge.on is not None) == commanded
                ]
                rest = 1 - sum(chances[i] for i in group)
                valid = _nan_below(rest) + sum(_nan_below(chances[i]) for i in group)
                for i in group:
                    chances[i] = chances[i] * left
                left = left * rest + valid
            stays.append(left)
        return jnp.stack(stays + chances)

    def _chance(self, edge: Edge, x: Array, u: Inputs) -> jax.Array:
        guard = self.call(edge.guard, x, u) if callable(edge.guard) else edge.guard
        chance = jnp.asarray(guard, default_float())
        if chance.shape != ():
            raise ValueError(f"the guard from {edge.source!r} to {edge.target!r} is not one number")
        if edge.on is None:
            return chance
        assert isinstance(u, dict)
        return jnp.where(u[COMMAND] == 1 + self.commands.index(edge.on), chance, 0.0)

    def encode_commands(self, commands: Iterable[str | None]) -> np.ndarray:
        """Symbolic inputs as the numbers for `us["command"]`. None or "" is no command."""
        return _encode(commands, self.commands)

    def encode_readings(self, readings: Numbers, outputs: Iterable[str | None]) -> np.ndarray:
        """One log's readings with its symbolic outputs as a last column. None or "" is silence.

        Set that column to NaN where the output was not watched.
        """
        return np.column_stack([np.asarray(readings, float), _encode(outputs, self.outputs)])


def _read_edge(edge: Edge) -> Edge:
    if callable(edge.guard):
        return edge
    guard = as_numbers(edge.guard, "a guard").astype(float)
    if violated((guard >= 0) & (guard <= 1)):
        raise ValueError(f"the guard from {edge.source!r} to {edge.target!r} is not in [0, 1]")
    return edge._replace(guard=guard[()])


@jax.custom_jvp
def _nan_below(value: jax.Array) -> jax.Array:
    """Zero, or NaN for a negative probability."""
    return 0 * jnp.sqrt(value + 1e-6)


_nan_below.defjvps(lambda tangent, out, value: 0 * tangent)


def _encode(symbols: Iterable[str | None], known: tuple[str, ...]) -> np.ndarray:
    codes = {None: 0, "": 0} | {name: 1 + i for i, name in enumerate(known)}
    try:
        return np.array([codes[symbol] for symbol in symbols], np.int32)
    except KeyError as error:
        raise ValueError(f"{error.args[0]!r} is not among the symbols {list(known)}") from None
