"""The nodes that a grid of version 1 had, and its belief on them."""

import math
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.polynomial import legendre

from jaxfd.continuous.grid import panels
from jaxfd.continuous.grid.boundaries import boundaries_of
from jaxfd.continuous.grid.crossings import crossings
from jaxfd.continuous.grid.estimate import Doubt
from jaxfd.continuous.grid.needs import binned, probes
from jaxfd.continuous.grid.nodes import hair, mesh, pieces, squeezed
from jaxfd.continuous.grid.quadrature import TWINS, capacity
from jaxfd.continuous.grid.request import Request
from jaxfd.continuous.grid.storage import row_groups
from jaxfd.continuous.monitored import MonitoredPlant
from jaxfd.continuous.readings import parts
from jaxfd.continuous.system import Plant
from jaxfd.continuous.version1 import noise as shapes
from jaxfd.continuous.version1.sharpness import bulk, sharpness, value_sharpness
from jaxfd.core.arrays import default_float
from jaxfd.core.types import Array, Inputs


@dataclass(frozen=True)
class _Rule:
    """Gauss-Legendre nodes on [0, 1], spread by an arcsine map that costs exp(-2 `digits`)."""

    order: int
    digits: float = np.inf

    @cached_property
    def points(self) -> tuple[np.ndarray, np.ndarray]:
        nodes, weights = legendre.leggauss(self.order)
        if np.isfinite(self.digits):
            strength = 1 / np.cosh(self.digits / self.order)
            weights = weights / np.sqrt(1 - (strength * nodes) ** 2)
            nodes = np.arcsin(strength * nodes) / np.arcsin(strength)
        return (nodes + 1) / 2, weights / weights.sum()

    @cached_property
    def planned(self) -> float:
        return 1 / 10.0 if self.order == 1 else capacity(*self.points, 2e-4)


class _Axis(NamedTuple):
    edges: np.ndarray
    shares: np.ndarray
    rule: _Rule
    extra: int

    @property
    def points(self) -> int:
        return (len(self.edges) - 1 + self.extra) * self.rule.order

    def nodes(self, edges: np.ndarray, outer: Array) -> np.ndarray:
        """The nodes between some edges, with the two outer ones so far beyond the ends."""
        inner = edges[:-1, None] + np.diff(edges)[:, None] * self.rule.points[0]
        nodes = np.concatenate([[edges[0] - outer[0]], inner.ravel(), [edges[-1] + outer[1]]])
        return nodes.astype(default_float())


class FormerGrid:
    """The grid that version 1 planned for a model."""

    def __init__(self, model: MonitoredPlant, request: Request) -> None:
        self._model, self._bounds, plant = model, request.bounds, model.plant
        self._boundaries = boundaries_of(model, request.bounds, version=1)
        x = request.bounds.mean(1).astype(default_float()).reshape(plant.state_shape)
        moves = [transition(x, plant.input_template) for transition in plant.transitions]
        sensors = [part for h in plant.observations for part in parts(h(x, plant.input_template))]
        self._atoms = tuple(i for i, move in enumerate(moves) if shapes.is_point(move))
        self._cells = not (
            all(map(shapes.is_regular_in_parameters, sensors))
            and (shapes.is_point(plant.initial) or shapes.is_regular_inside(plant.initial))
            and all(shapes.is_point(move) or shapes.is_regular(move) for move in moves)
        )
        extras = [spare + 2 * len(self._atoms) for spare in self._boundaries.spare_edges]
        if request.points is None:
            self._axes = list(map(self._fitted, self._needs(request.inputs), extras))
        else:
            self._axes = list(map(self._counted, self._boundaries.breaks, request.points, extras))

    @property
    def settings(self) -> object:
        """What the fingerprint held of it."""
        points = tuple(axis.points for axis in self._axes)
        return "grid", self._bounds.tolist(), points, [axis.rule.order for axis in self._axes]

    def _rules(self, digits: float) -> list[_Rule]:
        if self._cells:
            return [_Rule(1)]
        if self._boundaries.slanted:
            return [_Rule(order) for order in range(4, 11, 2)]
        return [_Rule(order, digits) for order in range(4, 17, 2)]

    def _fitted(self, need: panels.Need, extra: int) -> _Axis:
        def axis(rule: _Rule) -> _Axis:
            edges, shares = panels.divide(need, rule.order, rule.planned, self._cells)
            return _Axis(edges, shares, rule, extra)

        return min(map(axis, self._rules(5.0)), key=lambda axis: axis.points)

    def _counted(self, breaks: np.ndarray, points: int, extra: int) -> _Axis:
        def axis(rule: _Rule) -> _Axis:
            edges = panels.subdivide(breaks, round(points / rule.order) - extra)
            return _Axis(edges, panels.even_shares(breaks, edges), rule, extra)

        def coarseness(axis: _Axis) -> tuple[int, float]:
            widest = np.diff(axis.edges).max() / axis.rule.planned
            return max(axis.points, math.ceil(1.1 * points)), widest

        return min(map(axis, self._rules(4.5 * math.sqrt(max(points / 64, 1)))), key=coarseness)

    def _needs(self, inputs: Inputs) -> list[panels.Need]:
        plant, bounds, found = self._model.plant, self._bounds, self._boundaries
        xs = probes(bounds).reshape(-1, *plant.state_shape).astype(default_float())
        looked = (np.asarray(part, float) for part in _look(plant, self._atoms, xs, inputs))
        share = 1.0 if self._cells else 0.5 if found.creased else 0.85 if found.slanted else 1.0
        starts = [panels.Start(math.nan, math.nan, 0.0)] * len(bounds)
        if not shapes.is_point(plant.initial):
            margin = 1.25 if self._cells or shapes.is_regular(plant.initial) else 3.0
            starts = [
                panels.Start(low, high, (high - low) * np.sqrt(sharp) * margin / share)
                for low, high, sharp in np.array(_start(plant, bounds), float).T
            ]
        return list(map(panels.Need, found.breaks, binned(bounds, *looked) / share, starts))

    def _states(self, u: Inputs, first: bool) -> np.ndarray:
        """Where the nodes lay after a step with this input."""
        plant, found, lines = self._model.plant, self._boundaries, []
        middle = jnp.asarray(self._bounds.mean(1), default_float())
        moves = [plant.transitions[i](middle.reshape(plant.state_shape), u) for i in self._atoms]
        for i, axis in enumerate(self._axes):
            edges, added = axis.edges, [np.ravel(shapes.centre(move))[[i, i]] for move in moves]
            if first:
                low, high = np.asarray(_start(plant, self._bounds)[:2])[:, i]
                edges = np.asarray(squeezed(pieces(found.breaks[i], edges), axis.shares, low, high))
            if most := found.spare_edges[i]:
                places, count = self._crossings(i, u, middle)
                added.append(np.where(np.arange(most) < count, places, -np.inf))
            edges = np.sort(np.concatenate([edges, *added]).clip(edges[0], edges[-1]))
            lines.append(axis.nodes(edges, -np.minimum(hair(edges), np.ptp(edges))))
        return np.asarray(mesh(lines)).reshape(*map(len, lines), -1)

    def _crossings(self, axis: int, u: Inputs, middle: jax.Array) -> tuple[jax.Array, jax.Array]:
        found, (low, high) = self._boundaries, self._bounds[axis]
        sides = found.sides(self._model, found.moving[axis], u)
        even, most = (
            np.linspace(low, high, 24 * (self._axes[axis].points + 2)),
            found.spare_edges[axis],
        )
        return crossings(lambda t: sides(middle.at[axis].set(t)), even, jnp.zeros(0), most, False)

    def arrays(self, leaves: list[np.ndarray], u: Inputs, time: int) -> dict[str, np.ndarray]:
        """Those of version 2, from the leaves of a belief and the last input."""
        model, first, states = self._model, self._axes[0], self._states(u, time == 1)
        shape, size = states.shape[:-1], states[..., 0].size
        places = None if first.extra else first.nodes(first.edges, hair(first.edges))
        groups = row_groups(model, size, size <= 512, places)
        where = [(slice(group.rows.start, group.rows.stop), group.nodes) for group in groups]
        flows = len({(branch.transition, branch.target) for branch in model.plant.branches})
        *masses, unjudged, suspected = leaves
        where += [(slice(-1, None), slice(None))] * (len(masses) > flows * len(groups))
        mass = np.zeros((flows, model.rows + 1, size), masses[0].dtype)
        for index, part in enumerate(masses):
            mass[index // len(where)][where[index % len(where)]] = part
        doubt = Doubt.none(model)._replace(unjudged=unjudged, suspected=suspected)
        twins = {"states": states, "mass": mass.reshape(flows, -1, *shape)}
        return {name: np.stack([a] * TWINS) for name, a in twins.items()} | doubt._asdict()  # type: ignore[return-value]


@partial(jax.jit, static_argnums=1)
@partial(jax.vmap, in_axes=(None, None, None, 0))
@partial(jax.vmap, in_axes=(None, None, 0, None))
def _look(plant: Plant, atoms: tuple[int, ...], x: jax.Array, u: Inputs) -> tuple[jax.Array, ...]:
    sharp, valid = sharpness(plant, x, u)
    moves = [transition(x, u) for transition in plant.transitions]
    targets = [shapes.humps(move)[0].reshape(-1, plant.dimensions) for move in moves]
    own = [
        jnp.broadcast_to(value_sharpness(move), target.shape)
        for move, target in zip(moves, targets, strict=True)
    ]
    noisy = [(shapes.spread(move) > 0).all() | (i in atoms) for i, move in enumerate(moves)]
    usable = valid.any() & jnp.stack(noisy).all()
    return (
        jnp.where(usable, sharp, 0.0),
        jnp.vstack(targets),
        jnp.where(usable, jnp.vstack(own), 0.0),
    )


@jax.jit
def _start(plant: Plant, bounds: jax.Array) -> tuple[jax.Array, ...]:
    """The corners of the first step's grid, and the sharpness of the initial density."""
    floor = 1e-16 if len(bounds) > 1 else 1e-280 if default_float() == np.float64 else 1e-30
    corners = bulk(plant.initial, floor)
    if not shapes.is_point(plant.initial):
        corners = jnp.clip(corners[0], *bounds.T), jnp.clip(corners[1], *bounds.T)
    return *corners, value_sharpness(plant.initial)
