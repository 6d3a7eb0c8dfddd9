"""Choosing a grid for a model: its panels, and how its kernel is applied."""

import math
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from jaxfd.continuous import noise as shapes
from jaxfd.continuous.grid import panels
from jaxfd.continuous.grid.boundaries import Boundaries
from jaxfd.continuous.grid.families import Families
from jaxfd.continuous.grid.kernels import Model, Tiling
from jaxfd.continuous.grid.nodes import Axis, Nodes, mesh
from jaxfd.continuous.grid.sharpness import bulk, sharpness, value_sharpness
from jaxfd.continuous.grid.switches import TRACED
from jaxfd.continuous.logs import as_inputs
from jaxfd.continuous.monitored import MonitoredPlant
from jaxfd.continuous.system import Transition
from jaxfd.core.arrays import default_float, is_traced

MAX_DIMENSIONS = 3
MAX_CHOSEN = 2**15
"""The most nodes chosen for one axis. If the noise needs more, steps report a coarse grid."""

MAX_DENSE = 512
"""The most nodes for which a kernel is formed whole."""

BLIND_POINTS = {False: (192, 72, 36), True: (1024, 256, 96)}
"""Nodes on each axis when the model is traced, by roughness and number of dimensions."""

SLANTED, CREASED = 0.85, 0.5
"""How much narrower panels are where a predicate cuts them, or a kink of the dynamics does."""

PROBES = 2**12
OFFSETS = (-2.0, -1.0, -0.5, 0.0, 0.5, 1.0, 2.0)


class Layout:
    """The grid of one filter.

    Attributes:
        axes: the panels along each state variable.
        cells: whether some noise has an edge or a kink, so that plain cells replace panels.
        floor: the mass under which the belief is no longer accurate.
        forgets: whether the plant renews its tails so fast that one reading at a time shows if
            they matter. Otherwise the mass under the floor must be followed.
        tiling: how the kernel is cut up, or None if it is formed whole.
    """

    def __init__(self, monitored: MonitoredPlant, bounds: Any, points: Any, inputs: Any) -> None:
        self.plant = plant = monitored.plant
        self.bounds = _read_bounds(bounds, plant.dimensions)
        self.families = Families(plant)
        self.boundaries = Boundaries(monitored, self.bounds)
        self.cells, self.forgets = self.families.rough, False
        self._traced = TRACED in monitored.noise_program.tags | monitored.guard_program.tags
        self._inputs = _probe_inputs(
            plant, None if points is not None and is_traced(inputs) else inputs
        )
        wide = default_float() == np.float64
        self.floor = 1e-16 if plant.dimensions > 1 else 1e-280 if wide else 1e-30
        self._start_floor = self.floor
        slant = CREASED if self.boundaries.creased else SLANTED if self.boundaries.slanted else 1.0
        self._narrowing = 1.0 if self.cells else slant

        if points is None and self._traced:
            points = BLIND_POINTS[self.cells][plant.dimensions - 1]
        self.axes = self._fitted() if points is None else self._counted(points)
        self.shape = tuple(axis.size for axis in self.axes)
        self.size = math.prod(self.shape)
        self.tiling: Tiling | None = None
        if self.size > MAX_DENSE:
            self.floor = max(self.floor, 1e-30)
            side = (64, 16, 8)[plant.dimensions - 1] * (1 + self.cells)
            self.tiling = Tiling(tuple(min(side, size) for size in self.shape), self.shape)
        self.cutoff = self.floor * 1e-3

    def model(self, transition: Transition, u: Any) -> Model:
        """A transition as a function of a flat state, in the form that is quickest to apply."""

        def model(x: jax.Array) -> Any:
            noise = transition(x.reshape(self.plant.state_shape), u)
            if transition not in self.families.diagonal:
                return noise
            return dist.Normal(shapes.centre(noise), shapes.spread(noise))

        return model

    def nodes(self, u: Any, first: Any) -> tuple[list[Nodes], jax.Array]:
        """Each axis at a step with this input, and whether a moving switch found no slot."""
        lows, highs = self._start()
        middle = jnp.asarray(self.bounds.mean(1), default_float())
        atoms = [jnp.ravel(shapes.centre(self.model(f, u)(middle))) for f in self.families.atoms]
        nodes, crowded = [], jnp.array(False)
        for i, axis in enumerate(self.axes):
            moving, overflow = self.boundaries.moving(i, u, axis.size)
            # A point that a reset leads to gets a panel of no width.
            extra = jnp.concatenate([moving, *(jnp.full(2, atom[i]) for atom in atoms)])
            nodes.append(axis.nodes(extra, first, lows[i], highs[i]))
            crowded |= overflow
        return nodes, crowded

    @cached_property
    def fixed_nodes(self) -> list[np.ndarray]:
        """The places of each axis's nodes, leaving out the panels that move."""
        return [axis.fixed_places() for axis in self.axes]

    def limits(self) -> np.ndarray:
        """The widest panel on each axis that is accurate, in standard deviations."""
        return np.array([axis.rule.limit * self._narrowing for axis in self.axes], default_float())

    def _start(self) -> Any:
        """The box that the first step's grid covers."""
        box = bulk(self.plant.initial, self._start_floor)
        limits = self.bounds.T.astype(default_float())
        return box if self.families.point_start else [jnp.clip(end, *limits) for end in box]

    def _extra(self, axis: int) -> int:
        return self.boundaries.slots[axis] + 2 * len(self.families.atoms)

    def _counted(self, points: Any) -> list[Axis]:
        axes = []
        for i, count in enumerate(_read_points(points, self.bounds)):
            # The map's own error shrinks as the nodes grow, so that refining converges.
            digits = 4.5 * math.sqrt(max(count / 64, 1))
            choices = panels.rules(self.cells, self.boundaries.slanted, digits)
            axes.append(panels.counted(self.boundaries.breaks[i], count, self._extra(i), choices))
        return axes

    def _fitted(self) -> list[Axis]:
        choices = panels.rules(self.cells, self.boundaries.slanted, 5.0)
        lines = zip(self.boundaries.breaks, self._densities(), self._starts(), strict=True)
        return [
            panels.fitted(
                breaks,
                density / self._narrowing,
                start._replace(deviations=start.deviations / self._narrowing),
                self._extra(i),
                MAX_CHOSEN,
                choices,
            )
            for i, (breaks, density, start) in enumerate(lines)
        ]

    def _densities(self) -> np.ndarray:
        """The standard deviations to a unit of length that each bin of each axis must resolve."""
        plant, lengths = self.plant, np.ptp(self.bounds, axis=1)
        count = 256 if plant.dimensions == 1 else 64
        # An additive recurrence covers the box evenly, in every projection.
        unit = (np.arange(0.5, PROBES)[:, None] * np.sqrt([2, 3, 5])[: plant.dimensions]) % 1
        xs = (self.bounds[:, 0] + unit * lengths).reshape(PROBES, *plant.state_shape)

        atoms = np.array([transition in self.families.atoms for transition in plant.transitions])

        def look(x: jax.Array, u: Any) -> tuple[jax.Array, ...]:
            blind, sharp, valid = sharpness(plant, x, u, OFFSETS)
            moves = [transition(x, u) for transition in plant.transitions]
            targets = [shapes.humps(move)[0].reshape(-1, plant.dimensions) for move in moves]
            own = [
                jnp.broadcast_to(value_sharpness(move, OFFSETS), target.shape)
                for move, target in zip(moves, targets, strict=True)
            ]
            # An input for which a noise vanishes, as 0 may be, says nothing about the others.
            noisy = jnp.stack([(shapes.spread(move) > 0).all() for move in moves])
            usable = valid.any() & (noisy | atoms).all()
            sharp, most = (jnp.where(usable, part, 0.0) for part in (sharp, jnp.vstack(own)))
            return blind, sharp, jnp.vstack(targets), most

        with jax.core.eval_context():
            everywhere = jax.jit(jax.vmap(jax.vmap(look, (0, None)), (None, 0)))
            found = everywhere(xs.astype(default_float()), self._inputs)
        blind, sharp, targets, own = (np.asarray(part, float) for part in found)
        self.forgets = self.families.linear_gaussian and bool((sharp >= 1.25 * blind).all())
        needed = np.tile((8 / lengths[:, None]) ** 2, count)
        for axis, low in enumerate(self.bounds[:, 0]):
            sources = np.broadcast_to((unit[:, axis] * count).astype(int), sharp.shape[:2])
            np.fmax.at(needed[axis], sources, sharp[..., axis])
            # A narrow transition also needs nodes where it lands.
            bins = (targets[..., axis] - low) / lengths[axis] * count
            lands = (bins >= 0) & (bins < count)
            np.fmax.at(needed[axis], bins[lands].astype(int), 2 * own[..., axis][lands])
        return np.sqrt(np.minimum(needed, 1e30))

    def _starts(self) -> list[panels.Start]:
        initial, dimensions = self.plant.initial, self.plant.dimensions
        if self.families.point_start or is_traced(initial):
            across = 0 if self.families.point_start else math.sqrt(-8 * math.log(self._start_floor))
            return [panels.Start(math.nan, math.nan, across)] * dimensions
        with jax.core.eval_context():
            found = jax.jit(lambda: (*self._start(), value_sharpness(initial, OFFSETS)))()
        margin = 1.25 if self.cells or shapes.is_regular(initial) else 3.0
        return [
            panels.Start(low, high, (high - low) * np.sqrt(sharp) * margin)
            for low, high, sharp in np.array(found, float).T
        ]

    def fit_windows(self) -> None:
        """Shrink the tiling's window to what a tile can reach, if the model can be looked at."""
        if self.tiling is None or self._traced:
            return
        tile, padded, split = self.tiling.tile, [], []
        for line, side in zip(self.fixed_nodes, tile, strict=True):
            padded.append(np.pad(line, (0, -len(line) % side), "edge"))
            split += [len(padded[-1]) // side, side]
        within = tuple(range(1, 2 * len(tile), 2))

        def span(u: Any, lines: list[jax.Array]) -> jax.Array:
            spans = []
            for transition in self.plant.transitions:
                model = self.model(transition, u)
                ends = jax.vmap(lambda x, model=model: bulk(model(x), self.cutoff))(mesh(lines))
                lows, highs = (end.reshape(*split, -1) for end in ends)
                spans.append(jnp.nanmax(highs, within) - jnp.nanmin(lows, within))
            return jnp.nanmax(jnp.stack(spans).reshape(-1, len(tile)), 0)

        with jax.core.eval_context():
            each = jax.jit(lambda us, lines: jax.lax.map(lambda u: span(u, lines), us))
            spans = np.fmax.reduce(np.asarray(each(self._inputs, padded)))
        window = []
        for axis, line, length in zip(self.axes, self.fixed_nodes, spans, strict=True):
            held = (np.searchsorted(line, line + length, "right") - np.arange(len(line))).max()
            window.append(min(int(held) + axis.extra * axis.rule.order + 2, axis.size))
        self.tiling = Tiling(tile, tuple(window))


def _probe_inputs(plant: Any, inputs: Any) -> Any:
    """Up to 32 of the inputs given, to size the grid for. By default the example, and it plus 1."""
    if inputs is None:
        return jax.tree.map(
            lambda like: np.stack([like, (like + 1).astype(like.dtype)]), plant.input_template
        )
    if is_traced(inputs):
        raise ValueError("`inputs` are for sizing the grid, and cannot be traced: give `points`")
    given, lead = as_inputs(plant, inputs)
    given = jax.tree.map(
        lambda leaf: leaf.reshape(math.prod(lead), *leaf.shape[len(lead) :]), given
    )
    flat = np.nan_to_num(np.column_stack([u.reshape(len(u), -1) for u in jax.tree.leaves(given)]))
    distinct = np.unique(flat, axis=0, return_index=True)[1]
    some = distinct[np.linspace(0, len(distinct) - 1, 16).astype(int)]
    chosen = np.unique(np.concatenate([some, flat.argmin(0)[:8], flat.argmax(0)[:8]]))
    return jax.tree.map(lambda leaf: leaf[chosen], given)


def _read_bounds(bounds: Any, dimensions: int) -> np.ndarray:
    if dimensions > MAX_DIMENSIONS:
        raise ValueError(
            f"a grid takes up to {MAX_DIMENSIONS} state variables, not {dimensions}: use a "
            "ParticleFilter"
        )
    if is_traced(bounds):
        raise ValueError(
            "`bounds` must be plain numbers: inside jit, use a tuple or NumPy, not jax.numpy"
        )
    pairs = np.atleast_2d(np.asarray(bounds, float))
    if pairs.shape != (dimensions, 2) or not (
        np.isfinite(pairs).all() and (np.diff(pairs) > 0).all()
    ):
        raise ValueError(
            f"`bounds` must be a finite pair (low, high) for each of the {dimensions} state "
            f"variables, not {bounds}. An unbounded state needs a ParticleFilter"
        )
    return pairs


def _read_points(points: Any, bounds: np.ndarray) -> list[int]:
    counts = np.atleast_1d(points)
    if (
        counts.shape not in ((1,), (len(bounds),))
        or counts.dtype.kind not in "iu"
        or counts.min() < 4
    ):
        raise ValueError(
            f"`points` must be a whole number from 4 up, or one for each axis: {points}"
        )
    if counts.max() > 2**24:
        raise ValueError(f"{points} points are more than a grid can hold: use a ParticleFilter")
    return np.broadcast_to(counts, len(bounds)).tolist()
