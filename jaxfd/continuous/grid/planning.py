"""Choosing a grid for a model: its panels, and how its kernel is applied."""

import math
from dataclasses import dataclass, field, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.continuous import noise as shapes
from jaxfd.continuous.dependence import Depends, with_stand_ins
from jaxfd.continuous.grid import panels
from jaxfd.continuous.grid.boundaries import boundaries_of
from jaxfd.continuous.grid.families import Families, families_of
from jaxfd.continuous.grid.kernels import DenseKernel, TiledKernel
from jaxfd.continuous.grid.layout import Layout, least_mass, narrowing, start_box
from jaxfd.continuous.grid.nodes import mesh
from jaxfd.continuous.grid.request import Request
from jaxfd.continuous.grid.sharpness import bulk, sharpness, value_sharpness
from jaxfd.continuous.monitored import MonitoredPlant, behaviour
from jaxfd.continuous.system import Plant, Transition
from jaxfd.core.arrays import default_float, is_traced
from jaxfd.core.pytrees import Structure
from jaxfd.core.types import Inputs, Shape

MAX_CHOSEN = 2**15
"""The most nodes chosen for one axis. If the noise needs more, steps report a coarse grid."""

MAX_DENSE = 512
"""The most nodes for which a kernel is formed whole."""

BLIND_POINTS = {False: (192, 72, 36), True: (1024, 256, 96)}
"""Nodes on each axis when the model is traced, by roughness and number of dimensions."""

HEADROOM, SLACK = 1.25, 1.15
"""A plant with `params` gets this many times the nodes and the window that it needs, and other
values keep the nodes until they need this many times more still."""

PROBES = 2**12
OFFSETS = (-2.0, -1.0, -0.5, 0.0, 0.5, 1.0, 2.0)


@dataclass(frozen=True, eq=False)
class Plan(Structure):
    """A layout, with what it takes to tell whether it suits other parameters.

    Attributes:
        density: what the nodes resolve, as `_densities` gives it, if they were chosen by it.
    """

    request: Request
    layout: Layout
    density: np.ndarray | None = field(compare=False)


def plan_grid(model: MonitoredPlant, request: Request) -> Plan:
    """The grid for a model. Its kernel's window is still the whole grid: see `fit_window`."""
    plant, bounds, points = model.plant, request.bounds, request.points
    families, boundaries = families_of(model), boundaries_of(model, bounds)
    rules = partial(panels.rules, families.rough, bool(len(boundaries.slanted)))
    extras = [spare + 2 * len(families.atoms) for spare in boundaries.spare_edges]
    if points is None and _is_blind(model):
        points = [BLIND_POINTS[families.rough][len(bounds) - 1]] * len(bounds)

    if points is None:
        density, forgets = _densities(plant, families, request)
        density *= HEADROOM if plant.params else 1
        share = narrowing(families, boundaries)
        starts = _starts(plant, families, bounds, share)
        axes = [
            panels.fitted(breaks, own / share, start, extra, MAX_CHOSEN, rules(5.0))
            for breaks, own, start, extra in zip(
                boundaries.breaks, density, starts, extras, strict=True
            )
        ]
    else:
        # The map's own error shrinks as the nodes grow, so that refining converges.
        choices = [rules(4.5 * math.sqrt(max(count / 64, 1))) for count in points]
        axes = list(map(panels.counted, boundaries.breaks, points, extras, choices))
        density, forgets = None, False
    kernel = _kernel(tuple(axis.size for axis in axes), families.rough)
    return Plan(request, Layout(families, boundaries, axes, kernel, forgets), density)


def suits(plan: Plan, model: MonitoredPlant) -> bool:
    """Whether the nodes serve a model with other parameters. For traced ones, each step checks."""
    layout = plan.layout
    if is_traced(model.plant.params):
        return True
    if layout.boundaries.parametric and layout.boundaries != boundaries_of(model, layout.bounds):
        return False
    if plan.density is None or _is_blind(model):
        return True
    needed, _ = _densities(model.plant, layout.families, plan.request)
    return bool((needed <= SLACK * plan.density).all())


def fit_window(plan: Plan, model: MonitoredPlant, keep: bool = False) -> Plan:
    """Fit a tiled kernel's window to what a tile can reach, or `keep` one that is wide enough."""
    layout, kernel = plan.layout, plan.layout.kernel
    if not isinstance(kernel, TiledKernel):
        return plan
    window = layout.shape
    if not _is_blind(model):
        places = [axis.fixed_places() for axis in layout.axes]
        plant, tile, inputs = with_stand_ins(model.plant), kernel.tile, plan.request.inputs
        with jax.core.eval_context():
            reach = np.asarray(_reach(plant, layout.families, tile, kernel.cutoff, places, inputs))
        if keep and (np.array(_window(layout, reach)) <= kernel.window).all():
            return plan
        window = _window(layout, reach * (HEADROOM if plant.params else 1))
    return replace(plan, layout=replace(layout, kernel=replace(kernel, window=window)))


def _is_blind(model: MonitoredPlant) -> bool:
    """Whether the plant depends on a traced value, so that it cannot be looked at."""
    return Depends.TRACED in model.program(behaviour).depends


def _kernel(shape: Shape, cells: bool) -> DenseKernel | TiledKernel:
    if math.prod(shape) <= MAX_DENSE:
        return DenseKernel(cells)
    side = (64, 16, 8)[len(shape) - 1] * (1 + cells)
    tile = tuple(min(side, size) for size in shape)
    return TiledKernel(cells, tile, shape, 1e-3 * least_mass(len(shape), whole_kernel=False))


def _densities(plant: Plant, families: Families, request: Request) -> tuple[np.ndarray, bool]:
    """The standard deviations to a unit of length in even bins of each axis, and `forgets`."""
    lows, lengths = request.bounds[:, 0], np.ptp(request.bounds, axis=1)
    count = 256 if plant.dimensions == 1 else 64
    # An additive recurrence covers the box evenly, in every projection.
    unit = (np.arange(0.5, PROBES)[:, None] * np.sqrt([2, 3, 5])[: plant.dimensions]) % 1
    xs = (lows + unit * lengths).reshape(PROBES, *plant.state_shape).astype(default_float())
    with jax.core.eval_context():
        found = _look(with_stand_ins(plant), families, xs, request.inputs)
    blind, sharp, targets, own = (np.asarray(part, float) for part in found)
    needed = np.tile((8 / lengths[:, None]) ** 2, count)
    for axis, low in enumerate(lows):
        sources = np.broadcast_to((unit[:, axis] * count).astype(int), sharp.shape[:2])
        np.fmax.at(needed[axis], sources, sharp[..., axis])
        # A narrow transition also needs nodes where it lands.
        bins = (targets[..., axis] - low) / lengths[axis] * count
        lands = (bins >= 0) & (bins < count)
        np.fmax.at(needed[axis], bins[lands].astype(int), 2 * own[..., axis][lands])
    forgets = families.linear_gaussian and not plant.params and bool((sharp >= 1.25 * blind).all())
    return np.sqrt(np.minimum(needed, 1e30)), forgets


@partial(jax.jit, static_argnums=1)
@partial(jax.vmap, in_axes=(None, None, None, 0))
@partial(jax.vmap, in_axes=(None, None, 0, None))
def _look(plant: Plant, families: Families, x: jax.Array, u: Inputs) -> tuple[jax.Array, ...]:
    """The sharpness without a reading and with one, where the state lands, and how sharply."""
    blind, sharp, valid = sharpness(plant, x, u, OFFSETS)
    moves = [transition(x, u) for transition in plant.transitions]
    targets = [shapes.humps(move)[0].reshape(-1, plant.dimensions) for move in moves]
    own = [
        jnp.broadcast_to(value_sharpness(move, OFFSETS), target.shape)
        for move, target in zip(moves, targets, strict=True)
    ]
    # An input for which a noise vanishes, as 0 may be, says nothing about the others.
    noisy = [
        (shapes.spread(move) > 0).all() | (i in families.atoms) for i, move in enumerate(moves)
    ]
    usable = valid.any() & jnp.stack(noisy).all()
    sharp, most = (jnp.where(usable, part, 0.0) for part in (sharp, jnp.vstack(own)))
    return blind, sharp, jnp.vstack(targets), most


def _starts(
    plant: Plant, families: Families, bounds: np.ndarray, share: float
) -> list[panels.Start]:
    """What the first step needs on each axis, for panels of this `share` of their width."""
    initial = plant.initial
    if families.point_start or is_traced(initial):
        across = 0 if families.point_start else math.sqrt(-8 * math.log(least_mass(len(bounds))))
        return [panels.Start(math.nan, math.nan, across / share)] * len(bounds)
    with jax.core.eval_context():
        found = _look_at_start(with_stand_ins(plant), bounds)
    margin = 1.25 if families.rough or shapes.is_regular(initial) else 3.0
    return [
        panels.Start(low, high, (high - low) * np.sqrt(sharp) * margin / share)
        for low, high, sharp in np.array(found, float).T
    ]


@jax.jit
def _look_at_start(plant: Plant, bounds: jax.Array) -> tuple[jax.Array, ...]:
    return *start_box(plant.initial, bounds, False), value_sharpness(plant.initial, OFFSETS)


@partial(jax.jit, static_argnums=(1, 2, 3))
def _reach(
    plant: Plant,
    families: Families,
    tile: Shape,
    cutoff: float,
    places: list[jax.Array],
    us: Inputs,
) -> jax.Array:
    """The longest stretch of each axis that one tile's mass can land on."""
    lines = [jnp.pad(x, (0, -len(x) % side), "edge") for x, side in zip(places, tile, strict=True)]
    split = [n for x, side in zip(lines, tile, strict=True) for n in (len(x) // side, side)]
    within = tuple(range(1, 2 * len(tile), 2))

    def span(transition: Transition, u: Inputs) -> jax.Array:
        ends = jax.vmap(lambda x: bulk(transition(x, u), cutoff))(mesh(lines))
        lows, highs = (end.reshape(*split, -1) for end in ends)
        return jnp.nanmax(highs, within) - jnp.nanmin(lows, within)

    spans = [jax.lax.map(partial(span, each), us) for each in families.transitions(plant)]
    return jnp.nanmax(jnp.stack(spans).reshape(-1, len(tile)), 0)


def _window(layout: Layout, lengths: np.ndarray) -> Shape:
    """The most nodes on each axis that lie within such a length."""
    window = []
    for axis, length in zip(layout.axes, lengths, strict=True):
        line = axis.fixed_places()
        held = (np.searchsorted(line, line + length, "right") - np.arange(len(line))).max()
        window.append(min(int(held) + axis.extra * axis.rule.order + 2, axis.size))
    return tuple(window)
