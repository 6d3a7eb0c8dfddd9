"""Choosing a grid for a model: its rule, its panels and how its kernel is applied."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from scipy.stats import qmc

from jaxfd.continuous import noise as shapes
from jaxfd.continuous.boundaries import Boundaries
from jaxfd.continuous.grid import Axis, Nodes, mesh
from jaxfd.continuous.kernels import Model, Tiling
from jaxfd.continuous.logs import as_inputs
from jaxfd.continuous.quadrature import Rule
from jaxfd.continuous.readings import parts
from jaxfd.continuous.refinement import Refinement
from jaxfd.continuous.sharpness import bulk, sharpness, value_sharpness
from jaxfd.continuous.switches import TRACED, Program
from jaxfd.continuous.system import Transition
from jaxfd.core.arrays import default_float, is_traced

MAX_DIMENSIONS = 3
MAX_CHOSEN = 2**15
"""The most nodes chosen for a single state variable. Past that, steps report a coarse grid."""

MAX_DENSE = 512
"""The most nodes for which a kernel is formed whole."""

BLIND_POINTS = {False: (192, 72, 36), True: (1024, 256, 96)}
"""Nodes on each axis when the model is traced, by roughness and number of dimensions."""

ORDERS = (4, 6, 8, 10, 12, 14, 16)
SLANT = 0.85
"""A panel that a boundary cuts must interpolate, not only integrate, so it is narrower."""

BINS, PROBES = 64, 2**12
OFFSETS = (-2.0, -1.0, -0.5, 0.0, 0.5, 1.0, 2.0)


class Layout:
    """The grid of one filter.

    Attributes:
        axes: the panels along each state variable.
        cells: whether some noise has an edge or a kink, so that plain cells replace panels.
        floor: the mass under which the belief is no longer accurate.
        tiling: how the kernel is cut up, or None if it is formed whole.
    """

    def __init__(self, refinement: Refinement, bounds: Any, points: Any, inputs: Any) -> None:
        self.plant = plant = refinement.plant
        self.bounds = _read_bounds(bounds, plant.dimensions)
        self._classify_noise()
        self.boundaries = Boundaries(refinement, self.bounds)
        traced = TRACED in refinement.noise_program.tags | refinement.guard_program.tags
        wide = plant.dimensions == 1 and default_float() == np.float64
        self.floor = 1e-280 if wide else 1e-30 if plant.dimensions == 1 else 1e-16
        self._start_floor, self._inputs = self.floor, _probe_inputs(plant, inputs)

        if points is None and traced:
            points = BLIND_POINTS[self.cells][plant.dimensions - 1]
        if points is None:
            self.axes = [self._fitted(*axis) for axis in enumerate(self._densities())]
        else:
            self.axes = [
                self._counted(*axis) for axis in enumerate(_read_points(points, self.bounds))
            ]
        self.shape = tuple(axis.size for axis in self.axes)
        self.size = math.prod(self.shape)
        self.tiling: Tiling | None = None
        if self.size > MAX_DENSE:
            self.floor = max(self.floor, 1e-30)
            side = (64, 16, 8)[plant.dimensions - 1] * (1 + self.cells)
            self.tiling = Tiling(tuple(min(side, size) for size in self.shape), self.shape)
        self._can_look = not traced

    def _classify_noise(self) -> None:
        plant, x = self.plant, np.zeros(self.plant.state_shape, default_float())
        u, rough = plant.input_template, []
        self._atoms: list[Transition] = []
        self._diagonal: list[Transition] = []
        self.joint = False
        for transition in plant.transitions:
            noise = jax.eval_shape(lambda x, u, f=transition: _Static(shapes.bare(f(x, u))), x, u)
            if noise.delta and Program(transition, x, u).tags <= {TRACED}:
                self._atoms.append(transition)
            elif noise.atom:
                raise ValueError(
                    "a transition has no density, since part of the state moves without noise or "
                    "in whole steps: use a ParticleFilter"
                )
            else:
                rough.append(not noise.smooth)
            if noise.normal and _has_diagonal_covariance(transition, x, u):
                self._diagonal.append(transition)
            else:
                self.joint |= not noise.elementwise
        sensors = jax.eval_shape(
            lambda x, u: [_Static(p) for h in plant.observations for p in parts(h(x, u))], x, u
        )
        self.rough_sensor = not all(sensor.smooth_in_parameters for sensor in sensors)
        self.point_start = isinstance(shapes.bare(plant.initial), dist.Delta)
        if not self.point_start and shapes.has_atom(plant.initial):
            raise ValueError("`initial` must be one point or have a density: use a ParticleFilter")
        kinked = not (self.point_start or shapes.is_smooth_inside(plant.initial))
        self.cells = any(rough) or self.rough_sensor or kinked

    def model(self, transition: Transition, u: Any) -> Model:
        """A transition as a function of a flat state, in the form that is quickest to apply."""

        def model(x: jax.Array) -> Any:
            noise = transition(x.reshape(self.plant.state_shape), u)
            if transition not in self._diagonal:
                return noise
            return dist.Normal(shapes.centre(noise), shapes.spread(noise))

        return model

    def nodes(self, u: Any, first: Any) -> tuple[list[Nodes], jax.Array]:
        """Each axis at a step with this input, and whether a moving switch found no slot."""
        lows, highs = self._start()
        middle = jnp.asarray(self.bounds.mean(1), default_float())
        atoms = [jnp.ravel(shapes.centre(self.model(f, u)(middle))) for f in self._atoms]
        nodes, crowded = [], jnp.array(False)
        for i, axis in enumerate(self.axes):
            moving, overflow = self.boundaries.moving(i, u)
            # A point that a reset leads to gets a panel of no width.
            extra = jnp.concatenate([moving, *(jnp.full(2, atom[i]) for atom in atoms)])
            nodes.append(axis.nodes(extra, first, lows[i], highs[i]))
            crowded |= overflow
        return nodes, crowded

    def _start(self) -> Any:
        """The box that the first step's grid covers."""
        box = bulk(self.plant.initial, self._start_floor)
        limits = self.bounds.T.astype(default_float())
        return box if self.point_start else [jnp.clip(end, *limits) for end in box]

    def limits(self) -> np.ndarray:
        """The widest panel on each axis that is accurate, in standard deviations."""
        return np.array([axis.rule.limit * self._narrowing for axis in self.axes], default_float())

    @property
    def _narrowing(self) -> float:
        if self.cells:
            return 1.0
        return 0.5 if self.boundaries.creased else SLANT if self.boundaries.slanted else 1.0

    def _rules(self, digits: float) -> list[Rule]:
        if self.cells:
            return [Rule(1)]
        if self.boundaries.slanted:
            return [Rule(order) for order in ORDERS if order <= 10]
        return [Rule(order, digits) for order in ORDERS]

    def _extra(self, axis: int) -> int:
        return self.boundaries.slots[axis] + 2 * len(self._atoms)

    def _densities(self) -> np.ndarray:
        """The standard deviations to a unit of length that each bin of each axis must resolve."""
        plant, dimensions = self.plant, self.plant.dimensions
        unit = qmc.Sobol(dimensions, seed=0).random(PROBES)
        xs = qmc.scale(unit, *self.bounds.T).reshape(PROBES, *plant.state_shape)

        def look(x: jax.Array, u: Any) -> tuple[jax.Array, ...]:
            _, sharp, valid = sharpness(plant, x, u, OFFSETS)
            moves = [
                (shapes.centre(f(x, u)), value_sharpness(f(x, u), OFFSETS))
                for f in plant.transitions
            ]
            targets, own = (jnp.stack([jnp.ravel(m[i]) for m in moves]) for i in (0, 1))
            return jnp.where(valid.any(), sharp, 0.0), targets, own

        with jax.core.eval_context():
            everywhere = jax.jit(jax.vmap(jax.vmap(look, (0, None)), (None, 0)))
            sharp, targets, own = map(
                np.asarray, everywhere(xs.astype(default_float()), self._inputs)
            )
        needed = np.zeros((dimensions, BINS))
        for axis, (low, high) in enumerate(self.bounds):
            sources = np.broadcast_to((unit[:, axis] * BINS).astype(int), sharp.shape[:2])
            np.maximum.at(needed[axis], sources, sharp[..., axis])
            # A narrow transition also needs nodes where it lands.
            bins = (targets[..., axis] - low) / (high - low) * BINS
            lands = (bins >= 0) & (bins < BINS)
            np.maximum.at(needed[axis], bins[lands].astype(int), 2 * own[..., axis][lands])
        return np.sqrt(
            np.clip(np.nan_to_num(needed), (8 / np.ptp(self.bounds, axis=1)[:, None]) ** 2, 1e30)
        )

    def _start_needs(self, axis: int) -> np.ndarray:
        """The standard deviations of the initial density between each two breaks."""
        breaks, initial = self.boundaries.breaks[axis], self.plant.initial
        if self.point_start:
            return np.zeros(len(breaks) - 1)
        if is_traced(initial):
            return np.full(len(breaks) - 1, 2 * math.sqrt(-2 * math.log(self._start_floor)))
        with jax.core.eval_context():
            look = jax.jit(lambda: (*self._start(), value_sharpness(initial, OFFSETS)))
            low, high, sharp = (np.asarray(part)[axis] for part in look())
        doubt = 1 if self.cells or shapes.is_smooth(initial) else 3
        return np.diff(np.clip(breaks, low, high)) * np.sqrt(sharp) * doubt

    def _fitted(self, axis: int, density: np.ndarray) -> Axis:
        """The fewest nodes that resolve the density, in panels that each need as much."""
        breaks, places = self.boundaries.breaks[axis], np.linspace(*self.bounds[axis], BINS + 1)
        resolved = np.append(0, np.cumsum(density * np.diff(places)))
        at_breaks = np.interp(breaks, places, resolved)
        needs = np.maximum(np.diff(at_breaks), self._start_needs(axis) * 1.25)
        most = MAX_CHOSEN if len(self.bounds) == 1 else 2**20

        def panels(rule: Rule) -> np.ndarray:
            counts = needs / (rule.planned * self._narrowing)
            return np.ceil(counts * min(1, most / rule.order / counts.sum())).astype(int)

        rule = min(self._rules(5.0), key=lambda r: (panels(r).sum() + self._extra(axis)) * r.order)
        edges = np.interp(_divide(at_breaks, panels(rule)), resolved, places)
        edges[np.append(0, np.cumsum(panels(rule)))] = breaks
        return Axis(edges, breaks, rule, self._extra(axis))

    def _counted(self, axis: int, points: int) -> Axis:
        """About `points` nodes, in the panels that resolve the most."""
        breaks = self.boundaries.breaks[axis]
        lengths = np.diff(breaks)

        def panels(rule: Rule) -> np.ndarray:
            total = max(round(points / rule.order) - self._extra(axis), len(lengths))
            counts = np.maximum((lengths / lengths.sum() * (total - len(lengths))).astype(int), 1)
            for _ in range(total - counts.sum()):
                counts[np.argmax(lengths / counts)] += 1
            return counts

        def coarseness(rule: Rule) -> tuple[bool, float]:
            size = (panels(rule).sum() + self._extra(axis)) * rule.order
            return size > 1.1 * points, (lengths / panels(rule)).max() / rule.planned

        rule = min(self._rules(4.5 * math.sqrt(max(points / 64, 1))), key=coarseness)
        return Axis(_divide(breaks, panels(rule)), breaks, rule, self._extra(axis))

    def fit_windows(self) -> None:
        """Shrink the tiling's window to what a tile can reach, if the model can be looked at."""
        if self.tiling is None or not self._can_look:
            return
        tile = self.tiling.tile
        lines = [_fixed_nodes(axis) for axis in self.axes]
        padded = [
            np.pad(line, (0, -len(line) % n), "edge") for line, n in zip(lines, tile, strict=True)
        ]
        split = np.ravel([[len(line) // n, n] for line, n in zip(padded, tile, strict=True)])
        within = tuple(range(1, 2 * len(tile), 2))

        def span(u: Any) -> jax.Array:
            spans = []
            for transition in self.plant.transitions:
                model = self.model(transition, u)
                ends = jax.vmap(lambda x, model=model: bulk(model(x), self.floor))(mesh(padded))
                lows, highs = (end.reshape(*split, -1) for end in ends)
                spans.append(jnp.nanmax(highs, within) - jnp.nanmin(lows, within))
            return jnp.nanmax(jnp.stack(spans).reshape(-1, len(tile)), 0)

        with jax.core.eval_context():
            spans = np.nanmax(jax.jit(lambda us: jax.lax.map(span, us))(self._inputs), 0)
        window = []
        for axis, line, length in zip(self.axes, lines, spans, strict=True):
            held = (np.searchsorted(line, line + length, "right") - np.arange(len(line))).max()
            window.append(min(int(held) + axis.extra * axis.rule.order + 2, axis.size))
        self.tiling = Tiling(tile, tuple(window))


@jax.tree_util.register_static
class _Static:
    """What a distribution's family says, which holds for traced parameters too."""

    def __init__(self, noise: Any) -> None:
        self.delta, self.atom = isinstance(noise, dist.Delta), shapes.has_atom(noise)
        self.normal = isinstance(noise, dist.MultivariateNormal)
        self.elementwise, self.smooth = shapes.is_elementwise(noise), shapes.is_smooth(noise)
        self.smooth_in_parameters = shapes.is_smooth_in_parameters(noise)


def _has_diagonal_covariance(transition: Transition, x: np.ndarray, u: Any) -> bool:
    def factor(x: jax.Array, u: Any) -> jax.Array:
        return shapes.bare(transition(x, u)).scale_tril

    program = Program(factor, x, u)
    return not (program.tags or np.tril(program.constant_results(x, u)[0], -1).any())


def _fixed_nodes(axis: Axis) -> np.ndarray:
    inner = axis.edges[:-1, None] + np.diff(axis.edges)[:, None] * axis.rule.points[0]
    return np.pad(inner.ravel(), 1, "edge").astype(default_float())


def _divide(ends: np.ndarray, counts: Sequence[int] | np.ndarray) -> np.ndarray:
    return np.interp(np.arange(np.sum(counts) + 1), np.append(0, np.cumsum(counts)), ends)


def _probe_inputs(plant: Any, inputs: Any) -> Any:
    """Up to 32 inputs to size the grid for: some of those given, or else the example and near it."""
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
        raise ValueError("`bounds` must be plain numbers, not traced values")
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
