"""Placing the edges of a grid's panels for one step, from the model at that step's own input."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.continuous.densities import ends
from jaxfd.continuous.grid.bending import cut_edges, from_lines
from jaxfd.continuous.grid.crossings import crossings, following, islands
from jaxfd.continuous.grid.families import pins
from jaxfd.continuous.grid.layout import Layout, start_box
from jaxfd.continuous.grid.nodes import mesh, pieces, squeezed
from jaxfd.continuous.grid.quadrature import TWINS
from jaxfd.continuous.grid.roughness import Profile, rough_places, roughness
from jaxfd.continuous.grid.sharpness import plant_outline
from jaxfd.continuous.monitored import MonitoredPlant, conditions
from jaxfd.continuous.noise import Sensors
from jaxfd.continuous.outline import Outline, join
from jaxfd.continuous.readings import best_log_densities, log_densities, parts, split
from jaxfd.core.arrays import default_float
from jaxfd.core.types import Array, Inputs, T

AXIS_SCAN, LINE_SCAN = 24, 4
"""The places searched for switches for each node: along an axis, and along each line of nodes."""


class Edges(NamedTuple):
    """The ends of the panels at one step.

    Attributes:
        axes: those along each axis, which the twins share.
        cuts: those that each line of nodes adds, of shape (twins, lines, cuts), if any.
    """

    axes: list[jax.Array]
    cuts: jax.Array | None


class Roughness(NamedTuple):
    """What the panels of one step fail to resolve.

    Attributes:
        nodes: the roughness near each node.
        places: the number of rough places on each axis, along a line through the middle of the
            bounds, and then the most on any line of nodes along the inner axis.
    """

    nodes: jax.Array
    places: jax.Array


class Placer:
    """Looks at a model along lines through a grid, at one input and, if it matters, one reading."""

    def __init__(
        self,
        model: MonitoredPlant,
        layout: Layout,
        u: Inputs,
        reading: jax.Array | None = None,
        corner: jax.Array | None = None,
    ) -> None:
        """A grid that follows the state has its lower `corner` given."""
        self._model, self._layout, self._u, self._reading = model, layout, u, reading
        self._corner = corner
        self._box = jnp.stack([self._at(i, own) for i, own in enumerate(layout.bounds)])
        self._middle = jnp.stack([self._at(i, own.mean()) for i, own in enumerate(layout.bounds)])
        self._follow = layout.differentiable and not layout.boundaries.opaque
        self._islands = self._islands_of(layout.boundaries.across, np.ptp(layout.bounds, axis=1))

    def _at(self, axis: int, places: np.ndarray) -> Array:
        """Where some places of the layout's axis lie at this step."""
        if self._corner is None:
            return np.asarray(places, default_float())
        return self._corner[axis] + (places - self._layout.bounds[axis, 0]).astype(default_float())

    def edges(self, first: Array) -> Edges:
        """The edges. At the `first` step they are drawn in around the initial distribution."""
        layout, plant, point = self._layout, self._model.plant, self._layout.families.point_start
        lows, highs = start_box(plant.initial, self._box, point)
        points = pins(plant, self._middle.reshape(plant.state_shape), self._u)
        found, moving = [], [self._moving(i) for i in range(len(layout.axes))]
        for i, (axis, spare) in enumerate(zip(layout.axes, layout.spare, strict=True)):
            ends = [self._at(i, own) for own in pieces(axis.breaks, axis.edges)]
            start = squeezed(ends, axis.shares, lows[i], highs[i])
            fixed = jnp.where(first, start, self._at(i, axis.edges))
            added = jnp.concatenate(
                [moving[i], self._corners(i, moving[layout.inner]), jnp.repeat(points[i], 2)]
            )
            edges = _with(fixed, added)
            if spare.rough:
                rough = rough_places(self._profile(i), axis, edges, spare.rough)
                edges = _with(edges, self._with_the_reading(self._middle, i, rough))
            unused = spare.cuts + spare.rough_cuts + spare.idle
            found.append(jnp.pad(edges, (0, unused), "edge"))
        if not layout.cuts:
            return Edges(found, None)
        cuts = jax.vmap(jax.vmap(partial(self._cuts, found[layout.inner])))
        return Edges(found, cuts(jnp.stack([self._lines(found, twin) for twin in range(TWINS)])))

    def roughness(self, edges: Edges) -> Roughness:
        """What is left between these edges. The first twin's lines stand for both."""
        layout, inner = self._layout, self._layout.inner
        if layout.families.linear and not any(axis.extra for axis in layout.axes):
            return Roughness(jnp.zeros(layout.size), jnp.zeros(len(layout.axes) + 1, jnp.int32))

        def along_line(point: jax.Array, cuts: jax.Array | None) -> tuple[jax.Array, jax.Array]:
            own = edges.axes[inner] if cuts is None else cut_edges(edges.axes[inner], cuts)
            return roughness(_along(self._outline, point, inner), layout.axes[inner], own)

        cuts = None if edges.cuts is None else edges.cuts[0]
        by_line, counts = jax.vmap(along_line)(self._lines(edges.axes, 0), cuts)
        nodes, axes = from_lines(by_line, layout.shape, inner), [counts.max()] * len(layout.axes)
        for i, axis in enumerate(layout.axes if len(layout.axes) > 1 else ()):
            rough, axes[i] = roughness(self._profile(i), axis, edges.axes[i])
            if i != inner:
                rough = rough.reshape([-1 if j == i else 1 for j in range(len(axes))])
                nodes = jnp.maximum(nodes.reshape(layout.shape), rough).ravel()
        return Roughness(nodes, jnp.stack([*axes, counts.max()], dtype=jnp.int32))

    def _lines(self, edges: list[jax.Array], twin: int) -> jax.Array:
        """A state on each line of nodes along the inner axis."""
        axes, inner = self._layout.axes, self._layout.inner
        places = [axis.nodes(own, twin).places for axis, own in zip(axes, edges, strict=True)]
        return mesh([*places[:inner], self._middle[inner, None], *places[inner + 1 :]])

    def _crossings(
        self,
        chosen: np.ndarray,
        point: jax.Array,
        axis: int,
        most: int,
        hints: jax.Array,
        scan: int,
    ) -> jax.Array:
        """Where some switches cross the line through a point."""
        layout = self._layout
        sides = layout.boundaries.sides(self._model, chosen, self._u)
        low, high = layout.bounds[axis]
        even = self._at(axis, np.linspace(low, high, scan * min(layout.axes[axis].size, 1024)))
        return crossings(_along(sides, point, axis), even, hints, most, self._follow)[0]

    def _moving(self, axis: int) -> jax.Array:
        """Where the switches that move along an axis lie."""
        if not (most := self._layout.spare[axis].moving):
            return jnp.zeros(0, default_float())
        chosen, box = self._layout.boundaries.moving[axis], self._layout.bounds
        lengths = np.ptp(box, axis=1) * (np.arange(len(box)) == axis)
        hints = self._islands_of(chosen, lengths)[:, axis]
        return self._crossings(chosen, self._middle, axis, most, hints, AXIS_SCAN)

    def _corners(self, axis: int, moving: jax.Array) -> jax.Array:
        """Where the boundaries across the axes turn back, or meet a switch on the inner axis."""
        layout, boundaries = self._layout, self._layout.boundaries
        if not (room := layout.spare[axis].corners):
            return jnp.zeros(0, default_float())
        most = layout.spare[layout.inner].cuts
        levels = jnp.concatenate(
            [moving, boundaries.breaks[layout.inner][1:-1]], dtype=moving.dtype
        )
        levels = jnp.where(
            np.arange(len(self._middle)) == layout.inner, levels[:, None], self._middle
        )
        points = jnp.concatenate([self._islands, levels[: (room - 2 * len(self._islands)) // most]])
        search = partial(self._crossings, boundaries.across, axis=axis, most=most, scan=LINE_SCAN)
        found = jax.vmap(partial(search, hints=self._islands[:, axis]))(points).ravel()
        return found[jnp.argsort(found >= self._box[axis, 1], stable=True)[:room]]

    def _islands_of(self, chosen: np.ndarray, lengths: np.ndarray) -> jax.Array:
        boundaries = self._layout.boundaries
        if not len(curved := chosen[boundaries.curved[chosen]]):
            return jnp.zeros((0, len(lengths)), default_float())
        sides = boundaries.sides(self._model, curved, self._u)
        return islands(lambda x: sides(x)[1], self._middle, lengths)

    def _known_cuts(self, point: jax.Array) -> jax.Array:
        inner, across = self._layout.inner, self._layout.boundaries.across
        if not (most := self._layout.spare[inner].cuts):
            return jnp.zeros(0, default_float())
        return self._crossings(across, point, inner, most, self._islands[:, inner], LINE_SCAN)

    def _cuts(self, edges: jax.Array, point: jax.Array) -> jax.Array:
        """The edges that the line through a point adds to those of the inner axis."""
        layout, inner = self._layout, self._layout.inner
        cuts = self._known_cuts(point)
        if count := layout.spare[inner].rough_cuts:
            known = _with(edges[: len(edges) - layout.cuts], cuts)
            rough = rough_places(
                _along(self._outline, point, inner), layout.axes[inner], known, count
            )
            cuts = jnp.concatenate([cuts, self._with_the_reading(point, inner, rough)])
        return jnp.where(cuts <= edges[0], edges[-1], cuts)

    def _outline(self, flat: jax.Array, predicates: bool = True) -> Outline:
        """All that a step integrates over the state."""
        plant, u = self._model.plant, self._u
        x = flat.reshape(plant.state_shape)
        found = plant_outline(plant, x, u).each
        if predicates and self._model.watching:
            truths = conditions(self._model, x, u)[1:]
            found += [Outline(truth.astype(x.dtype), jnp.ones(())) for truth in truths]
        for sensors, reading in self._sensors(x):
            pairs = (f(sensors, reading) for f in (log_densities, best_log_densities))
            for logs, best in zip(*pairs, strict=True):
                found.append(Outline(jax.nn.sigmoid((logs - best) / 2 + 1), jnp.ones(())))
        return join(found)

    def _sensors(self, x: jax.Array) -> list[tuple[Sensors, jax.Array]]:
        """Each observation with the reading, if edges follow that."""
        if self._reading is None:
            return []
        return [(each(x, self._u), self._reading) for each in self._model.plant.observations]

    def _profile(self, axis: int) -> Profile:
        """What the panels of a whole axis must resolve."""
        layout = self._layout
        cut = layout.spare[layout.inner].cuts > 0
        outline = _along(partial(self._outline, predicates=not cut), self._middle, axis)
        if axis == layout.inner or not (cut and layout.thorough):
            return outline
        lengths = _along(self._lengths, self._middle, axis)
        return lambda place: join([outline(place), lengths(place)])

    def _lengths(self, point: jax.Array) -> Outline:
        """How much of a line lies in each region. That has a kink at a corner and at a tangent.

        The ends of the line count less and less, so that a boundary may leave the bounds smoothly.
        """
        axis = self._layout.axes[self._layout.inner]
        breaks = self._at(self._layout.inner, axis.breaks)
        ends = _with(breaks, self._known_cuts(point))
        middles = (ends[1:] + ends[:-1]) / 2
        sides = self._layout.boundaries.sides(self._model, self._layout.boundaries.across, self._u)
        labels = jax.vmap(_along(sides, point, self._layout.inner))(middles)[0][:, :8]
        piece = jax.nn.one_hot(jnp.searchsorted(breaks[1:-1][:7], middles), min(len(breaks) - 1, 8))
        angles = 2 * np.pi * (ends - breaks[0]) / float(np.ptp(axis.breaks))
        tapered = jnp.diff(3 * angles - 4 * jnp.sin(angles) + jnp.sin(2 * angles) / 2) / (
            16 * np.pi
        )
        regions = labels[:, :, None, None] * labels[:, None, :, None] * piece[:, None, None, :]
        spacing = 1 / len(axis.fixed_places()) * (8 if axis.cells else 2)
        return Outline((tapered[:, None, None, None] * regions).sum(0), jnp.full((), spacing))

    def _with_the_reading(self, point: jax.Array, axis: int, places: jax.Array) -> jax.Array:
        """The same places. Under `grad`, those at an end of a sensor's support move with it."""
        if not self._follow or self._reading is None:
            return places

        def margins(flat: jax.Array) -> jax.Array:
            found = []
            for sensors, reading in self._sensors(flat.reshape(self._model.plant.state_shape)):
                for part, value in zip(parts(sensors), split(sensors, reading), strict=True):
                    found += [jnp.ravel(value - end) for end in ends(part)]
            return jnp.concatenate(found)

        along, step = _along(margins, point, axis), 1e-4 * np.ptp(self._layout.bounds[axis])

        def one(place: jax.Array) -> jax.Array:
            crossed = along(place - step) * along(place + step) < 0
            return jnp.where(crossed.any(), following(along, place, jnp.argmax(crossed)), place)

        return jax.vmap(one)(places)


def _along(
    function: Callable[[jax.Array], T], point: jax.Array, axis: int
) -> Callable[[jax.Array], T]:
    """A function of the state, on the line through a point."""
    return lambda place: function(jnp.where(np.arange(len(point)) == axis, place, point))


def _with(edges: Array, added: jax.Array) -> jax.Array:
    """Some edges with more among them."""
    if not len(added):
        return jnp.asarray(edges)
    return jnp.sort(jnp.concatenate([edges, jnp.clip(added, edges[0], edges[-1])]))
