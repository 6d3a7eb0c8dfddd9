"""Sorting a model's switches into those that the grid can end its panels at, and the rest."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.continuous.dependence import Depends, Program, arbitrary, with_stand_ins
from jaxfd.continuous.grid.switches import (
    HiddenSwitchError,
    Sides,
    Switch,
    crossings,
    sides,
    switches_in,
)
from jaxfd.continuous.monitored import ModelView, MonitoredPlant, conditions, noises
from jaxfd.continuous.noise import humps
from jaxfd.continuous.readings import parts
from jaxfd.core.arrays import default_float, repeat_leading
from jaxfd.core.pytrees import Structure
from jaxfd.core.types import Inputs

MAX_BREAKS = 1024
"""The most fixed switches along one axis."""

FIXED_SCAN, MOVING_SCAN = 2**16, 24
"""The places searched for switches: once along an axis, or at each step for each node."""

STEEP = 200
"""A sigmoid whose argument changes by more than this across the bounds counts as a switch."""

MAX_JUMP = 0.02
"""The most that the noise may shift across a slanted switch, in its own widths."""

PROBES = 256


@dataclass(frozen=True, eq=False)
class Boundaries(Structure):
    """The switches of the dynamics and the sensors, and then of the guards and the predicates.

    Attributes:
        breaks: for each axis, its bounds and the fixed switches between them.
        moving: for each axis, the switches that move along it, with the input or a parameter.
        spare_edges: for each axis, the edges that are set aside for those.
        slanted: the switches of predicates and guards that lie across the axes.
        sigmoids: those that pass for regular, although a parameter could make them steep.
        creased: whether the dynamics or the sensors bend across the axes.
        parametric: whether any switch depends on a parameter.
        unrolled: for the noises and the conditions, whether loops must be unrolled to see them.
    """

    breaks: list[np.ndarray]
    moving: list[np.ndarray]
    spare_edges: list[int]
    slanted: np.ndarray
    sigmoids: np.ndarray
    creased: bool
    parametric: bool
    unrolled: list[bool]

    def moving_edges(
        self, model: MonitoredPlant, axis: int, u: Inputs, nodes: int
    ) -> tuple[jax.Array, jax.Array]:
        """Where the moving switches of an axis lie for this input, and if there are too many."""
        if not (spare := self.spare_edges[axis]):
            return jnp.zeros(0), jnp.array(False)
        bounds = np.array([line[[0, -1]] for line in self.breaks])
        middle = jnp.asarray(bounds.mean(1), default_float())
        sides_at = self._sides(model, self.moving[axis], u)
        (low, high), scan = bounds[axis], MOVING_SCAN * nodes
        found, count = crossings(lambda t: sides_at(middle.at[axis].set(t)), low, high, scan, spare)
        return found, count > spare

    def margins(self, model: MonitoredPlant, u: Inputs) -> Callable[[jax.Array], jax.Array]:
        """The margins of the slanted predicates and guards, as a function of a flat state."""
        sides_at = self._sides(model, self.slanted, u)
        return lambda x: sides_at(x)[1]

    def steepest(self, model: MonitoredPlant, u: Inputs, states: jax.Array) -> list[jax.Array]:
        """For each axis, the nodes, each moved to the middle of any sigmoid before the next.

        `states` has one axis for each of the grid's, and then the state variables.
        """
        if not len(self.sigmoids):
            return []
        flat = states.reshape(-1, states.shape[-1])
        margins = jax.vmap(self._sides(model, self.sigmoids, u))(flat)[1]
        here, found = margins.reshape(*states.shape[:-1], -1), []
        for axis, size in enumerate(states.shape[:-1]):
            onward = np.minimum(np.arange(size) + 1, size - 1)
            there = here.take(onward, axis)
            change = jnp.where(here * there <= 0, jnp.abs(here - there), 0)
            share = jnp.where(change > 0, jnp.abs(here) / change, 0)
            share = jnp.take_along_axis(share, change.argmax(-1, keepdims=True), -1)
            found.append(states + share * (states.take(onward, axis) - states))
        return jax.lax.stop_gradient(found)

    def _sides(
        self, model: MonitoredPlant, chosen: np.ndarray, u: Inputs
    ) -> Callable[[jax.Array], Sides]:
        programs = list(map(partial(_program, model), (noises, conditions), self.unrolled))

        def sides_at(x: jax.Array) -> Sides:
            labels, margins = sides(programs, x.reshape(model.plant.state_shape), u)
            return labels[chosen], margins[chosen]

        return sides_at


def _program(model: MonitoredPlant, function: ModelView, unrolled: bool) -> Program:
    with jax.disable_jit(unrolled):  # which unrolls loops of a fixed length
        return model.program(function)


def boundaries_of(model: MonitoredPlant, bounds: np.ndarray) -> Boundaries:
    """Find a model's switches within some bounds, and refuse those that a grid cannot follow."""
    programs, lists, unrolled = zip(*(_read(model, f) for f in (noises, conditions)), strict=True)
    switches = [switch for own in lists for switch in own]
    in_noise = np.arange(len(switches)) < len(lists[0])
    jumps = np.array([switch.jumps for switch in switches], bool)
    soft = np.array([switch.soft for switch in switches], bool)

    def depend_on(what: Depends) -> np.ndarray:
        return np.array([bool(switch.depends & what) for switch in switches], bool)

    search = _Scanner(model, list(programs), bounds)
    moves, curved = depend_on(Depends.INPUT | Depends.PARAMETER), depend_on(Depends.CURVED)
    axes, distinct = np.ones((len(switches), len(bounds)), bool), np.ones(len(switches), bool)
    if (moves | soft).any() or (switches and len(bounds) > 1):
        axes, distinct = search.probe(soft, depend_on(Depends.TRACED))
    aligned, across = axes.sum(1) == 1, axes.sum(1) > 1
    if search.really_jumps(np.flatnonzero(across & jumps & in_noise)):
        raise ValueError(
            "the dynamics or the sensors jump at a boundary that depends on several state "
            "variables, which a grid cannot follow: make it a guard between the modes of a "
            "HybridSystem, or use a ParticleFilter"
        )
    moving = [np.flatnonzero(on & aligned & moves & distinct) for on in axes.T]
    spare = [int(len(own) + curved[own].sum() + curved[own].any()) for own in moving]
    for axis, own in enumerate(moving):
        if model.plant.params and curved[own].any():  # A quantiser, say, switches many times.
            count = len(search.breaks(axis, np.isin(np.arange(len(switches)), own))) - 2
            spare[axis] = spare[axis] if count <= spare[axis] else 1 << count.bit_length()
    return Boundaries(
        [search.breaks(axis, on & aligned & ~moves) for axis, on in enumerate(axes.T)],
        moving,
        spare,
        slanted=np.flatnonzero(across & ~in_noise),
        sigmoids=np.flatnonzero(soft & depend_on(Depends.PARAMETER) & ~axes.any(1)),
        creased=bool((across & in_noise).any()),
        parametric=bool(depend_on(Depends.PARAMETER).any()),
        unrolled=list(unrolled),
    )


def _read(model: MonitoredPlant, function: ModelView) -> tuple[Program, list[Switch], bool]:
    """A program, its switches, and whether its loops had to be unrolled."""
    example = model.plant.state_shape, model.input_template
    try:
        program = _program(model, function, False)
        return program, switches_in(program, *example), False
    except HiddenSwitchError:
        program = _program(model, function, True)
        return program, switches_in(program, *example), True


class _Scanner:
    """Looks at the switches at many states, on the host. Traced values have stand-ins."""

    def __init__(self, model: MonitoredPlant, programs: list[Program], bounds: np.ndarray) -> None:
        self._model, self._programs, self._bounds = model, programs, bounds

    def _states(self, flat: np.ndarray) -> np.ndarray:
        return flat.reshape(flat.shape[:-1] + self._model.plant.state_shape).astype(default_float())

    def _pairs(self, rng: np.random.Generator) -> np.ndarray:
        """Two random states for each probe."""
        return rng.uniform(self._bounds[:, 0], self._bounds[:, 1], (2, PROBES, len(self._bounds)))

    def _labels(self, xs: np.ndarray, u: Inputs) -> np.ndarray:
        with jax.core.eval_context():
            return np.asarray(_labels(with_stand_ins(self._programs), self._states(xs), u))

    def probe(self, soft: np.ndarray, traced: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The axes that each switch depends on, and whether it differs from all before it."""
        rng, dimensions = np.random.default_rng(0), len(self._bounds)
        pairs = self._pairs(rng)[:, :, None]
        xs = self._states(np.where(np.eye(dimensions + 1, dimensions, -1), pairs[1], pairs[0]))
        us = jax.tree.map(lambda like: arbitrary(rng, like, PROBES), self._model.input_template)

        def look(varied: Depends) -> tuple[np.ndarray, np.ndarray]:
            """The margins and values, with arbitrary numbers for the constants that are such."""
            rows = [_vary(rng, program, varied) for program in self._programs]
            with jax.core.eval_context():
                labels, margins = jax.device_get(_sides_at_probes(rows, xs, us))
            return margins, np.where(np.isnan(margins), labels, np.abs(margins))

        margins, _ = look(Depends.TRACED)
        steep = (np.abs(margins[:, 1:] - margins[:, :1]) > STEEP).any((0, 1)) & ~traced
        _, values = look(Depends.PARAMETER)  # Two limits that are equal now may part later.
        axes = (values[:, 1:] != values[:, :1]).any(0).T | (dimensions == 1)
        counted = np.flatnonzero(~soft | steep)
        _, firsts = np.unique(values[:, 0, counted], axis=1, return_index=True)
        every = np.arange(len(axes))
        return axes & np.isin(every, counted)[:, None], np.isin(every, counted[firsts])

    def really_jumps(self, chosen: np.ndarray) -> bool:
        """Whether the noise differs across these switches, as `sign(d) * sqrt(|d|)` does not."""
        if not len(chosen) or Depends.TRACED in self._programs[0].depends:
            return bool(len(chosen))
        template = self._model.input_template
        u = jax.tree.map(lambda like: (like + 1.37).astype(like.dtype), template)
        ends = self._pairs(np.random.default_rng(0))
        labels = self._labels(ends[0], u)[:, chosen]
        for _ in range(32):
            middle = ends.mean(0)
            same = (self._labels(middle, u)[:, chosen] == labels).all(-1, keepdims=True)
            ends = np.where(same, [middle, ends[1]], [ends[0], middle])
        outline = self._model.program(_outline)
        near, far = (outline.known_results(self._states(end), u)[0] for end in ends)
        return bool((np.abs(near - far) > MAX_JUMP * near[:, 1:]).any())

    def breaks(self, axis: int, chosen: np.ndarray) -> np.ndarray:
        """The bounds and the switches between them, by scanning ever finer where labels change."""
        low, high = self._bounds[axis]
        if not chosen.any():
            return np.array([low, high])
        hair = 4 * np.finfo(default_float()).eps * max(abs(low), abs(high))
        gaps, xs = np.array([[low, high]]), np.tile(self._bounds.mean(1), (FIXED_SCAN, 1))
        while len(gaps) and np.ptp(gaps, axis=1).max() > hair:
            count = FIXED_SCAN // len(gaps)
            places = np.linspace(gaps[:, 0], gaps[:, 1], count, axis=1, dtype=default_float())
            xs[:, axis] = np.resize(places, FIXED_SCAN)
            labels = self._labels(xs, self._model.input_template)[: places.size, chosen]
            run, at = np.nonzero(np.diff(labels.reshape(*places.shape, -1), axis=1).any(-1))
            gaps = np.column_stack([places[run, at], places[run, at + 1]]).astype(float)
            if len(gaps) > MAX_BREAKS:
                raise ValueError(
                    f"the model or the requirement switches more than {MAX_BREAKS} times along "
                    f"axis {axis}, which is too often for a grid: use a ParticleFilter"
                )
        places = np.concatenate([[low], gaps.mean(1), [high]])
        return np.append(places[np.append(True, np.diff(places) > 2 * hair)][:-1], high)


def _vary(rng: np.random.Generator, program: Program, varied: Depends) -> Program:
    """A stack of programs, one for each probe."""
    constants = [
        arbitrary(rng, value, PROBES) if varied in depends else repeat_leading(value, (PROBES,))
        for value, depends in zip(program.constants, program.code.given, strict=False)
    ]
    return program._with(constants=constants)


def _outline(model: MonitoredPlant, x: jax.Array, u: Inputs) -> jax.Array:
    """The centres of all the noises, above their widths."""
    found = [humps(part) for noise in noises(model, x, u) for part in parts(noise)]
    return jnp.concatenate([each.reshape(2, -1) for each in found], 1)


_labels = jax.jit(jax.vmap(lambda *at: sides(*at)[0], (None, 0, None)))
_sides_at_probes = jax.jit(jax.vmap(jax.vmap(sides, (None, 0, None))))
