"""The monitor of a requirement: the requirement model R of Chen and Kumar."""

import itertools
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace

import equinox as eqx
import graphviz
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from jaxfd.core.arrays import default_float, is_traced, transforming, violated
from jaxfd.core.durations import Duration, check_period, seconds_in
from jaxfd.core.pytrees import Frozen, derived
from jaxfd.core.steps import check_even
from jaxfd.core.types import Array, Numbers, PathLike, Scalar
from jaxfd.logic import display, measures
from jaxfd.logic.causes import Blame, causes_of
from jaxfd.logic.compile.translate import from_formula, trees_of
from jaxfd.logic.constants import as_constants, is_exact, read_keywords, untraced
from jaxfd.logic.formats.hoa import from_hoa
from jaxfd.logic.formats.storage import behaviour, checksum, write_machine
from jaxfd.logic.groups import Constants
from jaxfd.logic.machine import BROKEN, FAULT, Machine, Source, from_edges
from jaxfd.logic.predicates import Predicate, Signals, Values, read_signals
from jaxfd.logic.syntax import hint
from jaxfd.logic.tree import bounds, names


def build(source: Source, constants: Constants) -> Machine:
    """The machine of a formula, of HOA text or of edges."""
    builder = from_formula if "formula" in source else from_hoa if "hoa" in source else from_edges
    return builder(source, constants)


class Monitor(Frozen):
    """A deterministic automaton that reads signals and enters `fault` when a requirement breaks.

    `fd.ltl` makes one from a formula. This constructor takes one written by hand, and needs no
    Spot. Guards out of one location may not overlap, and what they leave out goes to "fault".

    Methods take `signals`, a dict of arrays that broadcast together, and are pure JAX.

    A monitor is a frozen pytree whose leaves are the constants that stand only in comparisons. So
    it can be passed to `jit`, `vmap` and `grad`, and those with one table can be stacked.

    Args:
        edges: Rows (source, guard, target). "fault" and "assumption_broken" are absorbing.
        initial: The location to start in. By default the first source.
        exclusive: Whether at most one Boolean signal is true at a step, as with events.
        period: The time that a step takes, such as "5min". A number is a constant of that name.
        constants: Values of names in the guards, here or as keywords.

    Example:
        >>> twice = fd.Monitor([("ok", "temp <= 90", "ok"), ("ok", "temp > 90", "hot"),
        ...                     ("hot", "temp <= 90", "ok")])
        >>> [twice.locations[i] for i in twice.run({"temp": [91, 85, 91, 92]})]
        ['hot', 'ok', 'hot', 'fault']

    Reference:
        Chen and Kumar (2015), section III and Fig. 3.
    """

    _machine: Machine = eqx.field(static=True)
    _fixed: tuple[tuple[str, Scalar], ...] = eqx.field(static=True)
    _leaves: dict[str, Scalar]

    def __init__(
        self,
        edges: Iterable[Sequence[str]],
        initial: str | None = None,
        *,
        exclusive: bool = False,
        period: Duration | Numbers | None = None,
        constants: Mapping[str, Numbers] | None = None,
        **named: Numbers,
    ) -> None:
        if isinstance(edges, str):
            raise ValueError("fd.Monitor takes rows (source, guard, target): for a formula, fd.ltl")
        rows = [list(row) if isinstance(row, tuple | list) else [] for row in edges]
        timing, values = read_keywords(period, constants, named)
        source = {"edges": rows, "initial": initial, "exclusive": bool(exclusive), **timing}
        self._adopt(from_edges(source, untraced(values)), values)

    @classmethod
    def _of(cls, machine: Machine, constants: Values) -> "Monitor":
        monitor = object.__new__(cls)
        monitor._adopt(machine, constants)
        return monitor

    def _adopt(self, machine: Machine, constants: Values) -> None:
        vars(self).update(_machine=machine, **_parted(constants, _in_bounds(machine)))

    def fixed(self) -> "Monitor":
        """The same monitor with its known constants static, so that only traced ones are leaves."""
        known = [name for name, value in self.constants.items() if isinstance(value, float)]
        return self._with(**_parted(self.constants, known))

    @property
    def _stacked(self) -> bool:
        return any(np.ndim(leaf) for leaf in self._leaves.values())

    @property
    def constants(self) -> dict[str, Scalar]:
        """The named constants and their values. `with_constants` changes them."""
        values = dict(self._fixed) | self._leaves
        return {name: _as_float(values[name]) for name in self._machine.constants}

    @property
    def locations(self) -> tuple[str, ...]:
        """The names of the locations."""
        return self._machine.locations

    @property
    def initial(self) -> int:
        """The index of the location to start in."""
        return 0

    @property
    def fault(self) -> int:
        """The index of the location "fault"."""
        return self.locations.index(FAULT)

    @property
    def assumption_broken(self) -> int | None:
        """The index of the location "assumption_broken", or None without an assumption."""
        return self.locations.index(BROKEN) if BROKEN in self.locations else None

    @property
    def exclusive(self) -> bool:
        """Whether at most one Boolean signal is true at a step."""
        return bool(self._machine.source["exclusive"])

    @property
    def period(self) -> pd.Timedelta | None:
        """The time that a step takes, if it was given."""
        text = self._machine.source.get("period")
        return None if text is None else pd.Timedelta(int(seconds_in(text) * 10**9), "ns")

    @property
    def table(self) -> np.ndarray:
        """The next location, for each location and letter."""
        return self._machine.table

    @property
    def predicates(self) -> tuple[Predicate, ...]:
        """The comparisons and Boolean signals, each inequality written with `>`."""
        return self._machine.alphabet.predicates

    @property
    def signals(self) -> tuple[str, ...]:
        """The names of the signals that it reads."""
        return tuple(self._machine.extents)

    def check(self, signals: Signals) -> None:
        """Refuse the signals of one step if any is missing, or is a vector read with no index."""
        values, _ = read_signals(signals, self._machine.extents, self.constants)
        for name, extent in self._machine.extents.items():
            if len(shape := np.shape(values[name])) != len(extent):
                index = [0] * len(shape)
                raise ValueError(
                    f"the signal '{name}' has shape {shape}, and a requirement reads "
                    f"numbers: pick one, as in {name}{index}, or name each in `signals`"
                )

    def _each(
        self, method: Callable[[Predicate, Values], jax.Array], signals: Signals, kind: type
    ) -> jax.Array:
        if self._stacked:
            raise ValueError("this is a stack of monitors: pass it through jax.vmap")
        dtype = default_float() if kind is float else kind
        # float32 cannot tell Unix times a minute apart. A transformation leaves no choice.
        with nullcontext() if transforming() else jax.enable_x64(True):
            values, shape = read_signals(signals, self._machine.extents, self.constants)
            columns = [jnp.broadcast_to(method(p, values), shape) for p in self.predicates]
            return (jnp.stack(columns, -1) if columns else jnp.zeros((*shape, 0))).astype(dtype)

    def truth(self, signals: Signals) -> jax.Array:
        """Whether each predicate holds, on a new last axis."""
        return self._each(Predicate.truth, signals, bool)

    def margins(self, signals: Signals) -> jax.Array:
        """Left minus right side of each predicate, or ±1 for a Boolean signal, on a new last axis.

        An inequality holds where its margin is positive. Differentiable in signals and constants.
        """
        return self._each(Predicate.margin, signals, float)

    def defined(self, signals: Signals) -> jax.Array:
        """False where a signal or margin is NaN, or two exclusive signals are true together."""
        margins = self.margins(signals)
        defined = ~jnp.isnan(margins).any(-1)
        if self.exclusive:
            flags = np.flatnonzero([p.operator == "flag" for p in self.predicates])
            defined &= (margins[..., flags] > 0).sum(-1) <= 1
        return defined

    @property
    def valid(self) -> jax.Array:
        """False if traced constants or changed leaves have values that the table does not fit."""
        if self._stacked:
            return jax.vmap(lambda monitor: monitor.valid)(self)
        return jnp.asarray(is_exact(self._machine.parent or self._machine, self.constants))

    def letter_of(self, truth: Numbers) -> jax.Array:
        """The column of `table` for the truth of the predicates, on the last axis."""
        truth = jnp.asarray(truth, bool)
        if truth.shape[-1:] != (len(self.predicates),):
            raise ValueError(
                f"the last axis of {truth.shape} must be one for each of {self.predicates}"
            )
        return self._machine.alphabet.letter(truth)

    def letter(self, signals: Signals) -> jax.Array:
        """The column of `table` for the signals. It means nothing where they are not `defined`."""
        return self.letter_of(self.truth(signals))

    def step(self, location: int | Array, signals: Signals) -> jax.Array:
        """The next location. What is not `defined` or not `valid` is a fault, never safe."""
        return jnp.asarray(self._machine.guarded_table)[location, self._guarded_letter(signals)]

    def run(self, signals: Signals) -> jax.Array:
        """The location after each step, with time on the last axis.

        Signals that are not `defined` are refused or, under a JAX transformation, are a fault.
        A pandas signal is refused if its index is uneven, or has another period than the monitor.
        """
        letters = self._guarded_letter(signals)
        for name in self.signals:
            check_even(signals[name], f"the signal {name!r}")
            if self.period is not None:
                check_period(signals[name], self.period, f"the signal {name!r}")
        if letters.ndim == 0:
            raise ValueError("run takes signals with time on the last axis: for one step, use step")
        if violated(letters < self.table.shape[1]) and self.valid:
            *run, step = np.argwhere(letters == self.table.shape[1])[0].tolist()
            raise ValueError(
                f"at step {step}{f' of run {run}' if run else ''} a signal or comparison is NaN, "
                "or two exclusive signals are true: for missing readings, use a filter"
            )
        return _follow(self._machine.guarded_table, letters)

    def _guarded_letter(self, signals: Signals) -> jax.Array:
        usable = self.defined(signals) & self.valid & ~self._rounded_away(signals)
        return jnp.where(usable, self.letter(signals), self.table.shape[1])

    def _rounded_away(self, signals: Signals) -> jax.Array:
        """Where a transformation's float32 decides a comparison of numbers such as Unix times."""
        lost, eps = jnp.array(False), np.finfo(np.float32).eps
        if default_float() != np.float32 or not transforming():
            return lost
        values, _ = read_signals(signals, self._machine.extents, self.constants)
        own, truth = {name: values[name] for name in self.signals}, self.truth(signals)
        for name, side in itertools.product(own, (-1, 1)):
            nudge = jnp.where(eps * jnp.abs(own[name]) > 2, side * eps * own[name], 0)
            lost |= (self.truth(own | {name: own[name] + nudge}) != truth).any(-1)
        return lost

    def with_constants(self, **values: Numbers) -> "Monitor":
        """The same requirement with other constants.

        Plain numbers always give the right monitor: it is built again if a bound or the order of
        the thresholds changes. Traced values keep the table, and `valid` says if it still fits.
        """
        for name in values.keys() - self.constants.keys():
            meant = hint(name, self.constants)
            raise ValueError(f"'{name}' is not among the constants {list(self.constants)}{meant}")
        machine, constants = self._machine, as_constants(None, self.constants | values)
        known = untraced(constants)
        fixed = {name: known[name] for name in _in_bounds(machine)}
        stale = any(self.constants[name] != value for name, value in fixed.items())
        if is_traced(constants):
            known = {**machine.constants, **fixed}
        else:
            stale = stale or None in machine.constants.values() or not is_exact(machine, constants)
        if not stale:
            same = known == machine.constants
            return self._of(machine if same else replace(machine, constants=known), constants)
        if machine.parent:
            raise ValueError(
                "these constants need another table: give them to the original monitor"
            )
        return self._of(build(machine.source, known), constants)

    @derived
    def span(self) -> int:
        """The requirement's longest bound, in steps.

        For a formula, the largest sum of bounds along a chain of nested operators. Otherwise one
        less than the most steps that one letter, held, takes to the fault, or else the fewest.
        """
        return measures.span(self._machine.parent or self._machine)

    def limits(self) -> dict[str, list[float]]:
        """For each signal that is compared, alone, with constants, those in rising order."""
        return measures.limits(self._machine, untraced(self.constants))

    def blame(self, restarts: bool = False) -> Blame:
        """The conjuncts or edges that can cause a fault, and a monitor that tells them apart.

        If it `restarts`, that monitor also knows how to go on after a violation.
        """
        found, machine = causes_of(self._machine, restarts), self._machine
        if found.alphabet is not machine.alphabet:
            machine = machine.rewired(found.alphabet, found.locations, found.table)
        return Blame(found.texts, self._with(_machine=machine), *found[-3:])

    @derived
    def fingerprint(self) -> str:
        """A hash of the predicates, constants, period and table. Traced constants count by name."""
        return checksum(behaviour(self._machine, untraced(self.constants)))

    def save(self, path: PathLike) -> None:
        """Write the monitor as JSON, which `fd.load_monitor` reads without Spot."""
        if is_traced(self.constants):
            raise ValueError("a monitor with traced constants cannot be saved: give it numbers")
        if self._machine.parent:
            raise ValueError("this monitor was derived from another: save that one")
        write_machine(path, self.with_constants()._machine)  # changed leaves may need another table

    def edges(self) -> list[tuple[str, str, str]]:
        """Rows (source, guard, target), as the constructor takes them."""
        return list(display.edges(self._machine))

    def draw(self) -> graphviz.Digraph:
        """A picture, which a notebook shows. Of a large monitor, the part nearest its start."""
        return display.picture(self._machine)

    def _repr_svg_(self) -> str | None:
        try:
            return self.draw().pipe(format="svg", encoding="utf-8")
        except graphviz.ExecutableNotFound:
            return None

    def __repr__(self) -> str:
        return display.summary(self._machine, self.constants)


def _in_bounds(machine: Machine) -> list[str]:
    """The constants that shape the table whatever the thresholds' order, and cannot be traced."""
    return names(*bounds(*trees_of(machine.source)))


def _parted(constants: Values, static: Container[str]) -> dict[str, object]:
    """The fields of a monitor that hold its constants."""
    return {
        "_fixed": tuple((name, constants[name]) for name in sorted(constants) if name in static),
        "_leaves": {name: value for name, value in constants.items() if name not in static},
    }


def _as_float(leaf: Scalar) -> Scalar:
    """A known number as a float. By way of its digits, 0.1 comes back from float32 as 0.1."""
    if isinstance(leaf, jax.core.Tracer) or not eqx.is_array_like(leaf) or np.ndim(leaf):
        return leaf
    number = np.asarray(leaf)[()]
    return float(str(number) if isinstance(number, np.float32) else number)


@jax.jit
def _follow(table: jax.Array, letters: jax.Array) -> jax.Array:
    def move(location: jax.Array, letter: jax.Array) -> tuple[jax.Array, jax.Array]:
        return (table[location, letter],) * 2

    start = jnp.zeros(letters.shape[:-1], table.dtype)
    return jnp.moveaxis(jax.lax.scan(move, start, jnp.moveaxis(letters, -1, 0))[1], 0, -1)
