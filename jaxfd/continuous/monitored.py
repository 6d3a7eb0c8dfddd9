"""A plant with its monitors, side by side: G^R of Chen and Kumar, section IV-B."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Self, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from jaxfd.continuous.dependence import Depends, Program
from jaxfd.continuous.noise import Sensors
from jaxfd.continuous.system import Plant
from jaxfd.continuous.violations import Violations, violations_of
from jaxfd.core.pytrees import Frozen, derived
from jaxfd.core.types import Array, ByName, GivenInputs, Inputs, PyTree, Shape, T
from jaxfd.logic.monitor import Monitor

Requirement = Monitor | Mapping[str, Monitor] | None
ModelView = Callable[["MonitoredPlant", jax.Array, Inputs], PyTree]
"""Something worked out from a model, at one state and input."""


class Block(NamedTuple):
    """One requirement's locations. Its first row is its initial location.

    Attributes:
        monitor: None if there is no formula.
        rows: its locations among those of all requirements.
        table: the next row, for each mode entered, location and letter.
        fault: the fault's row, if it can fault.
        broken: the row of the broken assumption, if it has one.
        violated: the rows that say how the requirement was violated just now, if it has any.
    """

    monitor: Monitor | None
    rows: range
    table: np.ndarray
    fault: int | None
    broken: int | None
    violated: range = range(0)

    @property
    def faulty(self) -> list[int]:
        """The rows at or after a violation."""
        return [] if self.fault is None else [self.fault, *self.violated]


class MonitoredPlant(Frozen):
    """A plant with its requirements: the model that an engine for continuous plants filters.

    Monitors do not disturb the plant, so several are stacked rather than multiplied: each has
    its own copy of the belief, and the cost is the sum of their sizes. A *row* is one location of
    one monitor, numbered through all of them.

    Attributes:
        monitors: one for each requirement. None is for a plant's fault modes alone.
        names: those of the requirements, if they were given as a dict.
        watching: false if the monitors are switched off, since only a likelihood is wanted.
        violations: the rows of its only monitor, if they are to tell violations apart.
        first_row: the row that such a monitor starts in.
    """

    plant: Plant
    monitors: tuple[Monitor | None, ...]
    names: tuple[str, ...] | None = eqx.field(static=True)
    watching: bool = eqx.field(static=True)
    _plant_reads_input: bool = eqx.field(static=True)
    _monitors_read_input: bool = eqx.field(static=True)
    violations: Violations | None = eqx.field(static=True, default=None)
    first_row: np.ndarray | None = None

    def __init__(self, plant: Plant, requirement: Requirement) -> None:
        if not isinstance(plant, Plant):
            raise ValueError(f"the system must be an fd.System or fd.HybridSystem, not {plant!r}")
        monitors = list(requirement.values()) if isinstance(requirement, Mapping) else [requirement]
        if not monitors or not all(m is None or isinstance(m, Monitor) for m in monitors):
            raise ValueError(
                "the requirement must be a monitor, such as fd.ltl(formula) gives, a dict of them "
                f"by name, or None, not {requirement!r}"
            )
        if len(periods := {m.period for m in monitors if m} - {None}) > 1:
            raise ValueError(
                f"the requirements have the periods {' and '.join(sorted(map(str, periods)))}, and "
                "a plant has one: give them all the period of its steps"
            )
        if plant.after_fault and (len(monitors) > 1 or not (monitors[0] or plant.fault_modes)):
            raise ValueError("a plant with `after_fault` needs exactly one requirement")
        # Built anew, since a variable that the plant's functions read may have been changed.
        self.plant, self.watching = plant.replace(), True
        self.monitors = tuple(monitor and monitor.fixed() for monitor in monitors)
        self.names = tuple(requirement) if isinstance(requirement, Mapping) else None
        self._plant_reads_input = Depends.INPUT in self.program(behaviour).depends
        self._monitors_read_input = Depends.INPUT in self.program(conditions).depends

    def program(self, function: ModelView) -> Program:
        """A function of (this, x, u), traced so that it can be read."""
        parts = self.plant, self.monitors

        def whole(parts: PyTree, x: jax.Array, u: Inputs) -> PyTree:
            return function(self._with(plant=parts[0], monitors=parts[1]), x, u)

        return Program(whole, parts, self.plant.state_shape, self.plant.input_template)

    def unwatched(self) -> Self:
        """The same with the monitors switched off, unless the dynamics depend on them."""
        return self if self.plant.after_fault else self._with(watching=False, names=None)

    def blaming(self, index: int, restarts: bool) -> Self:
        """The plant with one of its monitors, which tells violations apart and may restart."""
        monitor = self.monitors[index]
        blame = monitor.blame(restarts and not self.plant.after_fault) if monitor else None
        own = self._with(monitors=(blame and blame.monitor.fixed(),), names=None)
        (block,) = own.blocks
        assert block.fault is not None
        span = monitor.span if monitor else 0
        found = violations_of(self.plant, block.table, block[3:5], blame, span, restarts)
        return own._with(violations=found, first_row=np.zeros(1, np.int32))

    @derived
    def blocks(self) -> list[Block]:
        """Each requirement's rows."""
        blocks: list[Block] = []
        faults = self.plant.fault_modes if self.watching else ()
        for monitor in self.monitors if self.watching else (None,):
            start = blocks[-1].rows.stop if blocks else 0
            blocks.append(_block(monitor, start, len(self.plant.mode_probabilities), faults))
        if self.violations is None or not self.watching:
            return blocks
        (block,), table = blocks, self.violations.table
        rows = range(table.shape[1])
        return [block._replace(rows=rows, table=table, violated=rows[len(block.rows) :])]

    def monitor(self, index: int) -> Monitor:
        """The monitor of a requirement that has one."""
        return cast(Monitor, self.monitors[index])

    @property
    def rows(self) -> int:
        """The number of rows."""
        return self.blocks[-1].rows.stop

    @property
    def initial_rows(self) -> np.ndarray:
        """Each monitor's first row."""
        if self.first_row is not None and self.watching:
            return np.asarray(self.first_row)
        return np.array([block.rows.start for block in self.blocks], np.int32)

    @property
    def undecided(self) -> np.ndarray:
        """For each row, whether what the state does next can matter to its monitor."""
        ends = [row for block in self.blocks for row in (block.fault, block.broken)]
        if self.violations and not self.violations.restarts:
            ends += self.blocks[0].violated
        return ~np.isin(np.arange(self.rows), [row for row in ends if row is not None])

    def faults(self, rows: jax.Array) -> jax.Array:
        """Each monitor's P(fault), from the probability of each row on the last axis."""
        never = jnp.zeros_like(rows[..., 0])
        return jnp.stack(
            [never if b.fault is None else rows[..., b.fault] for b in self.blocks], -1
        )

    @property
    def period(self) -> pd.Timedelta | None:
        """The length of a step, if a requirement states it."""
        return next((m.period for m in self.monitors if m and m.period is not None), None)

    @property
    def reading_shape(self) -> Shape:
        """The shape of one reading."""
        return self.plant.reading_shape

    @property
    def input_template(self) -> Inputs:
        """One input."""
        return self.plant.input_template

    def read_readings(self, observations: object, strict: bool = True) -> tuple[Array, Shape]:
        """The readings with one flat last axis, and the shape of their leading axes."""
        return self.plant.reading_form.read(observations)

    def read_inputs(self, us: GivenInputs | None) -> tuple[Inputs, Shape]:
        """The inputs and their leading axes. They may be left out if nothing reads them."""
        if us is not None:
            return self.plant.input_form.read(us)
        if self._plant_reads_input or (self.watching and self._monitors_read_input):
            raise ValueError("the model or the requirement depends on the input, and none is given")
        return self.input_template, ()

    def check_detects(self) -> None:
        """Refuse a model that has no fault to detect."""
        if self.by_name(self.monitors) is None and not self.plant.fault_modes:
            raise ValueError(
                "there is no fault to detect: give the filter a requirement, or its plant `faults`"
            )

    def describe(self, reading: Array) -> str:
        """Nothing: the step's number is enough to find a reading by."""
        return ""

    def letters(self, x: Array, u: Inputs, mode: int | Array) -> tuple[list[jax.Array], jax.Array]:
        """What each monitor reads in one state, and whether all of that is defined."""
        letters, defined = [], jnp.array(True)
        for monitor, *_ in self.blocks:
            if monitor is None:
                letters.append(jnp.zeros((), jnp.int32))
            else:
                signals = self.plant.signals_at(x, u, mode)
                letters.append(monitor.letter(signals))
                defined &= monitor.defined(signals) & monitor.valid
        return letters, defined

    def move(
        self, rows: Array, x: Array, u: Inputs, mode: int | Array
    ) -> tuple[jax.Array, jax.Array]:
        """Each monitor's next row along one path, and whether its signals were defined."""
        letters, defined = self.letters(x, u, mode)
        moved = [
            jnp.asarray(block.table)[mode, row - block.rows.start, letter]
            for block, row, letter in zip(self.blocks, rows, letters, strict=True)
        ]
        return jnp.stack(moved), defined

    def sample_next(self, key: Array, x: Array, u: Inputs, branch: Array, rows: Array) -> jax.Array:
        """The next state along one path, which took this branch and reached these rows."""
        draws = [jnp.asarray(f(x, u).sample(key), x.dtype) for f in self.plant.transitions]
        return jax.lax.select_n(self.transition_of(branch, rows), *draws)

    def transition_of(self, branch: Array, rows: Array) -> jax.Array:
        """The index of the transition that follows such a branch and rows."""
        plant = self.plant
        chosen = jnp.array([each.transition for each in plant.branches], jnp.int32)[branch]
        if plant.after_fault is None:
            return chosen
        faulty = (rows[..., :1] == np.array(self.blocks[0].faulty, int)).any(-1)
        return jnp.where(faulty, len(plant.transitions) - 1, chosen)

    def results(self, rows: jax.Array, error: jax.Array) -> dict[str, ByName[Array]]:
        """Equation (10) and the trace's other fields about the monitors.

        Args:
            rows: the probability of each, of shape ([runs,] rows).
            error: that of each monitor's P(fault), of shape ([runs,] monitors).
        """
        # Into [0, 1], leaving the gradient alone at the ends.
        rows = jnp.where(rows < 0, 0.0, jnp.where(rows > 1, 1.0, rows))

        def of(places: Sequence[int | slice | None]) -> ByName[Array]:
            never = jnp.zeros(rows.shape[:-1], rows.dtype)
            return self.by_name([never if at is None else rows[..., at] for at in places])

        errors: list[Array] = list(jnp.moveaxis(error, -1, 0))
        results: dict[str, ByName[Array]] = {
            "p_fault": of([block.fault for block in self.blocks]),
            "error": self.by_name(errors),
            "p_location": of([slice(block.rows.start, block.rows.stop) for block in self.blocks]),
        }
        if any(block.broken is not None for block in self.blocks):
            results["p_assumption_broken"] = of([block.broken for block in self.blocks])
        return results

    def by_name(self, values: Sequence[T]) -> ByName[T]:
        """One value for each requirement: a dict if they were named, or else the only one."""
        return values[0] if self.names is None else dict(zip(self.names, values, strict=True))


def noises(model: MonitoredPlant, x: jax.Array, u: Inputs) -> list[Sensors]:
    """The distributions of the next state and of the reading."""
    return [each(x, u) for each in (*model.plant.transitions, *model.plant.observations)]


def behaviour(model: MonitoredPlant, x: jax.Array, u: Inputs) -> PyTree:
    """All that the plant does by itself: its noises and its guards."""
    return noises(model, x, u), model.plant.guards(x, u)


def conditions(model: MonitoredPlant, x: jax.Array, u: Inputs) -> list[jax.Array]:
    """The guards and the truth of each predicate, having checked that its signals exist."""
    found, signals = [model.plant.guards(x, u)], model.plant.signals_at(x, u)
    for monitor in filter(None, model.monitors):
        monitor.check(signals)
        found.append(monitor.truth(signals))
    return found


def _block(monitor: Monitor | None, start: int, modes: int, fault_modes: tuple[int, ...]) -> Block:
    fault: int | None
    if monitor is not None:
        table, fault, broken = monitor.table, monitor.fault, monitor.assumption_broken
    elif fault_modes:
        table, fault, broken = np.array([[0], [1]]), 1, None
    else:
        table, fault, broken = np.array([[0]]), None, None
    tables = np.repeat(table[None], modes, 0).astype(np.int32)
    for mode in fault_modes:
        tables[mode, np.arange(len(table)) != broken] = np.asarray(fault)
    fault, broken = (None if row is None else start + row for row in (fault, broken))
    return Block(monitor, range(start, start + len(table)), start + tables, fault, broken)
