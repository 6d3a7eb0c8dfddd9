"""Sorting a model's switches into those that the grid can end its panels at, and the rest."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.continuous.grid.switches import CURVED, INPUT, TRACED, arbitrary, crossings
from jaxfd.continuous.monitored import MonitoredPlant
from jaxfd.continuous.noise import humps
from jaxfd.continuous.readings import parts
from jaxfd.core.arrays import default_float

MAX_BREAKS = 1024
"""The most fixed switches along one axis."""

FIXED_SCAN, MOVING_SCAN = 2**16, 24
"""The places searched for switches: once along an axis, or at each step for each node."""

STEEP = 200
"""A sigmoid whose argument changes by more than this across the bounds counts as a switch."""

MAX_JUMP = 0.02
"""The most that the noise may shift across a slanted switch, in its own widths."""

PROBES = 256


class Boundaries:
    """The switches of the dynamics, the sensors, the guards and the predicates.

    Attributes:
        breaks: for each axis, its bounds and the fixed switches between them.
        slots: for each axis, the edges set aside for switches that move along it, with the input
            or with a traced value.
        slanted: whether a predicate or guard changes across the axes.
        creased: whether the dynamics or the sensors bend across the axes.
    """

    def __init__(self, monitored: MonitoredPlant, bounds: np.ndarray) -> None:
        self._plant, self._bounds = monitored.plant, bounds
        self._input = monitored.plant.input_template
        self._programs = [monitored.noise_program, monitored.gate_program]
        switches = [switch for program in self._programs for switch in program.switches]
        in_gates = np.arange(len(switches)) >= len(self._programs[0].switches)
        moves, traced, curved, jumps, soft = (
            np.array(
                [
                    (INPUT in s.tags, TRACED in s.tags, CURVED in s.tags, s.jumps, s.soft)
                    for s in switches
                ],
                bool,
            )
            .reshape(-1, 5)
            .T
        )
        moves |= traced
        axes, distinct = np.ones((len(switches), len(bounds)), bool), np.ones(len(switches), bool)
        if (moves | soft).any() or (switches and len(bounds) > 1):
            axes, distinct = self._probe(soft, traced)
        aligned, across = axes.sum(1) == 1, axes.sum(1) > 1
        if self._really_jumps(np.flatnonzero(across & jumps & ~in_gates)):
            raise ValueError(
                "the dynamics or the sensors jump at a boundary that depends on several state "
                "variables, which a grid cannot follow: make it a guard between the modes of a "
                "HybridSystem, or use a ParticleFilter"
            )
        self._slanted = np.flatnonzero(across & in_gates)
        self.slanted, self.creased = bool(len(self._slanted)), bool((across & ~in_gates).any())
        self._moving = [np.flatnonzero(on & aligned & moves & distinct) for on in axes.T]
        self.slots = [int(len(m) + curved[m].sum() + curved[m].any()) for m in self._moving]
        self.breaks = [
            self._fixed(axis, np.flatnonzero(on & aligned & ~moves))
            for axis, on in enumerate(axes.T)
        ]

    def _evaluate(self, x: jax.Array, u: Any, constants: Any = (None, None)) -> list[jax.Array]:
        x = x.reshape(self._plant.state_shape)
        found = [p.evaluate(x, u, own) for p, own in zip(self._programs, constants, strict=True)]
        return [jnp.concatenate(part) for part in zip(*found, strict=True)]

    def _probe(self, soft: np.ndarray, traced: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The axes that each switch depends on, and whether it differs from all before it."""
        rng, dimensions = np.random.default_rng(0), len(self._bounds)
        base, other = rng.uniform(
            self._bounds[:, 0], self._bounds[:, 1], (2, PROBES, 1, dimensions)
        )
        xs = np.where(np.eye(dimensions + 1, dimensions, -1), other, base).astype(default_float())
        us = jax.tree.map(lambda like: arbitrary(rng, like, PROBES), self._input)
        constants = [program.stand_ins(rng, PROBES) for program in self._programs]
        with jax.core.eval_context():
            evaluate = jax.jit(jax.vmap(jax.vmap(self._evaluate, (0, None, None))))
            labels, margins = map(np.asarray, evaluate(xs, us, constants))
        values = np.where(np.isnan(margins), labels, np.abs(margins))
        axes = (values[:, 1:] != values[:, :1]).any(0).T | (dimensions == 1)
        steep = (np.abs(margins[:, 1:] - margins[:, :1]) > STEEP).any((0, 1)) & ~traced
        counted = np.flatnonzero(~soft | steep)
        _, firsts = np.unique(values[:, 0, counted], axis=1, return_index=True)
        every = np.arange(len(axes))
        return axes & np.isin(every, counted)[:, None], np.isin(every, counted[firsts])

    def _really_jumps(self, chosen: np.ndarray) -> bool:
        """Whether the noise differs across these switches, as `sign(d) * sqrt(|d|)` does not."""
        plant = self._plant
        if not len(chosen) or TRACED in self._programs[0].tags:
            return bool(len(chosen))
        u = jax.tree.map(lambda like: (like + 1.37).astype(like.dtype), self._input)

        def look(x: jax.Array) -> tuple[jax.Array, jax.Array]:
            x = x.reshape(plant.state_shape)
            noises = [
                p for model in (*plant.transitions, *plant.observations) for p in parts(model(x, u))
            ]
            outline = jnp.concatenate([humps(noise).reshape(2, -1) for noise in noises], 1)
            return self._programs[0].evaluate(x, u)[0][chosen], outline

        ends = np.random.default_rng(0).uniform(
            self._bounds[:, 0], self._bounds[:, 1], (2, PROBES, len(self._bounds))
        )
        with jax.core.eval_context():
            at = jax.jit(jax.vmap(look))
            labels = np.asarray(at(ends[0])[0])
            for _ in range(32):
                middle = ends.mean(0)
                same = (np.asarray(at(middle)[0]) == labels).all(-1, keepdims=True)
                ends = np.where(same, [middle, ends[1]], [ends[0], middle])
            near, far = (np.asarray(at(end)[1]) for end in ends)
        return bool((np.abs(near - far) > MAX_JUMP * near[:, 1:]).any())

    def _line(self, axis: int, chosen: np.ndarray, u: Any, *constants: Any) -> Callable:
        middle = self._bounds.mean(1).astype(default_float())

        def along(place: jax.Array) -> tuple[jax.Array, jax.Array]:
            labels, margins = self._evaluate(jnp.asarray(middle).at[axis].set(place), u, *constants)
            return labels[chosen], margins[chosen]

        return along

    def _fixed(self, axis: int, chosen: np.ndarray) -> np.ndarray:
        """The bounds and the switches between them, by scanning ever finer where labels change."""
        low, high = self._bounds[axis]
        if not len(chosen):
            return np.array([low, high])
        rng = np.random.default_rng(0)
        constants = [[c[0] for c in program.stand_ins(rng, 1)] for program in self._programs]
        along = self._line(axis, chosen, self._input, constants)
        labels_at = jax.jit(jax.vmap(lambda place: along(place)[0]))
        hair = 4 * np.finfo(default_float()).eps * max(abs(low), abs(high))
        gaps = np.array([[low, high]])
        while len(gaps) and np.ptp(gaps, axis=1).max() > hair:
            places = np.linspace(
                gaps[:, 0], gaps[:, 1], FIXED_SCAN // len(gaps), axis=1, dtype=default_float()
            )
            with jax.core.eval_context():
                labels = np.asarray(labels_at(np.resize(places, FIXED_SCAN)))[: places.size]
            run, at = np.nonzero(np.diff(labels.reshape(*places.shape, -1), axis=1).any(-1))
            gaps = np.column_stack([places[run, at], places[run, at + 1]]).astype(float)
            if len(gaps) > MAX_BREAKS:
                raise ValueError(
                    f"the model or the requirement switches more than {MAX_BREAKS} times along "
                    f"axis {axis}, which is too often for a grid: use a ParticleFilter"
                )
        places = np.concatenate([[low], gaps.mean(1), [high]])
        return np.append(places[np.append(True, np.diff(places) > 2 * hair)][:-1], high)

    def moving(self, axis: int, u: Any, nodes: int) -> tuple[jax.Array, jax.Array]:
        """Where the moving switches of an axis lie for this input, and if there are too many."""
        if not self.slots[axis]:
            return jnp.zeros(0), jnp.array(False)
        along = self._line(axis, self._moving[axis], u)
        low, high = self._bounds[axis]
        found, count = crossings(along, low, high, MOVING_SCAN * nodes, self.slots[axis])
        return found, count > self.slots[axis]

    def margins(self, x: jax.Array, u: Any) -> jax.Array:
        """The margins of the slanted predicates and guards."""
        return self._evaluate(x, u)[1][self._slanted]
