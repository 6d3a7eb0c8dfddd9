"""The input-output stochastic hybrid automaton: Definition 2 of Chen and Kumar."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.continuous.system import Branch, Observation, Plant, Signals, Transition
from jaxfd.core.arrays import default_float, is_traced

COMMAND = "command"
"""The key of the symbolic input, in a dict of inputs."""


class Mode(NamedTuple):
    """A location of a hybrid plant, with its own dynamics f_l and sensors h_l, as in `System`."""

    transition: Transition
    observation: Observation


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
    guard: Any = 1.0
    reset: Transition | None = None
    observation: Observation | None = None
    on: str | None = None
    emit: str | None = None


@jax.tree_util.register_static
@dataclass(eq=False)
class HybridSystem(Plant):
    """A plant that switches between modes. It goes wherever a `System` does.

    In each step the plant takes one edge out of its mode, or else stays. That choice gives the
    distributions of the reading and of the next state. The mode of a step is the one that it
    ends in, and each mode's name is a Boolean signal that requirements can use.

    Args:
        initial: the first continuous state, as in `System`.
        modes: each `Mode`, by name.
        edges: the `Edge`s. The guards out of one mode may sum to 1 at most.
        initial_mode: a name, or a probability for each name. By default the first mode.
        faults: modes that count as a fault once entered, with a requirement or without one.
        signals: as in `System`.
        example_input: as in `System`. With symbolic inputs it is a dict with the key "command".
        after_fault: as in `System`, for every mode.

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

    initial: Any
    modes: Mapping[str, Mode]
    edges: Sequence[Edge] = ()
    initial_mode: str | Mapping[str, Any] | None = None
    faults: Sequence[str] = ()
    signals: Signals | None = None
    example_input: Any = 0.0
    after_fault: Transition | None = None

    def __post_init__(self) -> None:
        if not self.modes or not all(isinstance(mode, Mode) for mode in self.modes.values()):
            raise ValueError("`modes` must map each name to fd.Mode(transition, observation)")
        self.edges = [Edge(*edge) for edge in self.edges]
        self.mode_names = tuple(self.modes)
        faults = [self.faults] if isinstance(self.faults, str) else self.faults
        self.fault_modes = tuple(map(self._index, faults))
        self.commands = tuple(dict.fromkeys(e.on for e in self.edges if e.on is not None))
        self.outputs = tuple(dict.fromkeys(e.emit for e in self.edges if e.emit is not None))
        if self.commands and not (
            isinstance(self.example_input, Mapping) and COMMAND in self.example_input
        ):
            raise ValueError(f'edges with `on` need example_input={{"{COMMAND}": 0, ...}}')
        self.mode_probabilities = self._initial_modes()
        stays = [Branch(i, i, *mode) for i, mode in enumerate(self.modes.values())]
        self.branches = (*stays, *map(self._branch, self.edges))
        self._inspect()

    def _index(self, name: str) -> int:
        if name not in self.modes:
            raise ValueError(f"{name!r} is not among the modes {list(self.modes)}")
        return self.mode_names.index(name)

    def _initial_modes(self) -> tuple[Any, ...]:
        start = self.mode_names[0] if self.initial_mode is None else self.initial_mode
        named = {start: 1.0} if isinstance(start, str) else start
        given = {self._index(name): probability for name, probability in named.items()}
        shares = tuple(given.get(i, 0.0) for i in range(len(self.modes)))
        if not is_traced(shares) and not (np.min(shares) >= 0 and abs(np.sum(shares) - 1) < 1e-5):
            raise ValueError(f"the probabilities in `initial_mode` must sum to 1, not {start}")
        return shares

    def _branch(self, edge: Edge) -> Branch:
        source, target = self._index(edge.source), self._index(edge.target)
        if not (callable(edge.guard) or is_traced(edge.guard) or 0 <= edge.guard <= 1):
            raise ValueError(f"the guard from {edge.source!r} to {edge.target!r} is not in [0, 1]")
        return Branch(
            source,
            target,
            edge.reset or self.modes[edge.target].transition,
            edge.observation or self.modes[edge.source].observation,
            0 if edge.emit is None else 1 + self.outputs.index(edge.emit),
        )

    def guards(self, x: jax.Array, u: Any) -> jax.Array:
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

    def _chance(self, edge: Edge, x: jax.Array, u: Any) -> jax.Array:
        guard: Callable = edge.guard if callable(edge.guard) else lambda x, u: edge.guard
        chance = jnp.asarray(guard(x, u), default_float())
        if chance.shape != ():
            raise ValueError(f"the guard from {edge.source!r} to {edge.target!r} is not one number")
        if edge.on is None:
            return chance
        return jnp.where(u[COMMAND] == 1 + self.commands.index(edge.on), chance, 0.0)

    def encode_commands(self, commands: Iterable[str | None]) -> np.ndarray:
        """Symbolic inputs as the numbers for `us["command"]`. None or "" is no command."""
        return _encode(commands, self.commands)

    def encode_readings(self, readings: Any, outputs: Iterable[str | None]) -> np.ndarray:
        """One log's readings with its symbolic outputs as a last column. None or "" is silence.

        Set that column to NaN where the output was not watched.
        """
        return np.column_stack([np.asarray(readings, float), _encode(outputs, self.outputs)])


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
