"""A plant's monitors, side by side: the refinement G^R of Chen and Kumar, section IV-B."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.continuous.grid.switches import INPUT, Program
from jaxfd.continuous.system import Plant
from jaxfd.core.arrays import default_float
from jaxfd.logic.monitor import Monitor

Requirement = Monitor | Mapping[str, Monitor] | None


class Block(NamedTuple):
    """One requirement's locations. Its first row is its initial location.

    Attributes:
        monitor: None if there is no formula.
        rows: its locations among those of all requirements.
        table: the next row, for each mode entered, location and letter.
        fault: the fault's row, if it can fault.
        broken: the row of the broken assumption, if it has one.
    """

    monitor: Monitor | None
    rows: range
    table: np.ndarray
    fault: int | None
    broken: int | None


class MonitoredPlant:
    """The locations of each requirement on a plant.

    Monitors do not disturb the plant, so several are stacked rather than multiplied: each has
    its own copy of the belief, and the cost is the sum of their sizes.
    """

    def __init__(self, plant: Plant, requirement: Requirement, *, faults: bool = True) -> None:
        if not isinstance(plant, Plant):
            raise ValueError(f"the system must be an fd.System or fd.HybridSystem, not {plant!r}")
        self.plant = plant
        self.names = tuple(requirement) if isinstance(requirement, Mapping) else None
        monitors = list(requirement.values()) if isinstance(requirement, Mapping) else [requirement]
        if not monitors or not all(m is None or isinstance(m, Monitor) for m in monitors):
            raise ValueError(
                "the requirement must be a monitor, such as fd.ltl(formula) gives, a dict of them "
                f"by name, or None, not {requirement!r}"
            )
        fault_modes = plant.fault_modes if faults else ()
        self.blocks: list[Block] = []
        self.rows = 0
        for monitor in monitors:
            self.blocks.append(
                _block(monitor, self.rows, len(plant.mode_probabilities), fault_modes)
            )
            self.rows = self.blocks[-1].rows.stop
        if plant.after_fault is not None and (len(monitors) > 1 or self.blocks[0].fault is None):
            raise ValueError("a plant with `after_fault` needs exactly one requirement")
        example = np.zeros(plant.state_shape, default_float()), plant.input_template
        models = [*plant.transitions, *plant.observations]
        self.noise_program = Program(lambda x, u: [model(x, u) for model in models], *example)
        self.guard_program = Program(plant.guards, *example)
        self.gate_program = Program(self._gates, *example)

    def _gates(self, x: jax.Array, u: Any) -> list[jax.Array]:
        """The guards and the truth of each predicate, having checked that its signals exist."""
        gates, signals = [self.plant.guards(x, u)], self.plant.signals_at(x, u)
        for block in self.blocks:
            if block.monitor is not None:
                block.monitor.check(signals)
                gates.append(block.monitor.truth(signals))
        return gates

    def check_no_inputs(self) -> None:
        """Refuse to go without inputs if the plant or a requirement reads them."""
        if INPUT in self.noise_program.tags | self.gate_program.tags:
            raise ValueError("the model or the requirement depends on the input, and none is given")

    def letters(self, x: jax.Array, u: Any, mode: Any) -> tuple[list[jax.Array], jax.Array]:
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

    def move(self, rows: jax.Array, x: jax.Array, u: Any, mode: Any) -> tuple[jax.Array, jax.Array]:
        """Each monitor's next row along one path, and whether its signals were defined."""
        letters, defined = self.letters(x, u, mode)
        moved = [
            jnp.asarray(block.table)[mode, row - block.rows.start, letter]
            for block, row, letter in zip(self.blocks, rows, letters, strict=True)
        ]
        return jnp.stack(moved), defined

    def sample_next(
        self, key: jax.Array, x: jax.Array, u: Any, branch: jax.Array, rows: jax.Array
    ) -> jax.Array:
        """The next state along one path, which took this branch and reached these rows."""
        plant = self.plant
        draws = jnp.stack([jnp.asarray(f(x, u).sample(key), x.dtype) for f in plant.transitions])
        chosen = jnp.array([plant.transitions.index(b.transition) for b in plant.branches])[branch]
        if plant.after_fault is not None:
            faulty = rows[0] == self.blocks[0].fault
            chosen = jnp.where(faulty, plant.transitions.index(plant.after_fault), chosen)
        return draws[0] if len(draws) == 1 else draws[chosen]

    @property
    def initial_rows(self) -> np.ndarray:
        """Each monitor's first row."""
        return np.array([block.rows.start for block in self.blocks], np.int32)

    def by_name(self, values: list[Any]) -> Any:
        """One value for each requirement: a dict if they were named, or else the only one."""
        return values[0] if self.names is None else dict(zip(self.names, values, strict=True))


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
