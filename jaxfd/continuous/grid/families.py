"""What the families of a plant's noise mean for a grid. None of it depends on a parameter."""

import math
from functools import partial
from itertools import starmap
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from jaxfd.continuous import noise as kinds
from jaxfd.continuous.densities import atoms, ends, log_density
from jaxfd.continuous.dependence import Depends, Program
from jaxfd.continuous.grid.refusal import NoGrid
from jaxfd.continuous.monitored import MonitoredPlant, behaviour, noises
from jaxfd.continuous.noise import Noise, bare, drawn, is_discrete, support
from jaxfd.continuous.outline import centre, spread
from jaxfd.continuous.readings import parts
from jaxfd.continuous.system import Plant, Transition
from jaxfd.core.arrays import default_float
from jaxfd.core.types import Array, Inputs


class Families(NamedTuple):
    """The kinds of noise in a plant.

    Attributes:
        pins: the number of single points that can hold mass, each on a panel of no width.
        diagonal: the indices of the jointly normal transitions whose components are independent.
        joint: whether another transition has dependent components.
        long_jumps: whether mass can leave the bounds in one step from well inside them.
        sensor_edges: a guess at the edges and kinks of a likelihood, which move with the reading.
        cells: whether a state's density has an edge or a kink, so that cells must replace panels.
        point_start: whether the first state is known.
        linear: whether the noise is normal, and its parameters, the guards and the predicates'
            margins are all linear in the state, so that they can hide no rough place.
        linear_gaussian: whether one state is seen by one sensor, with means that are linear in
            it and normal noise of a fixed size.
    """

    pins: int
    diagonal: tuple[int, ...]
    joint: bool
    long_jumps: bool
    sensor_edges: int
    cells: bool
    point_start: bool
    linear: bool
    linear_gaussian: bool

    def transitions(self, plant: Plant) -> list[Transition]:
        """The plant's transitions as functions of a flat state, in their quickest form."""

        def flat(index: int, x: Array, u: Inputs) -> Noise:
            noise = drawn(plant.transitions[index](x.reshape(plant.state_shape), u))
            return dist.Normal(centre(noise), spread(noise)) if index in self.diagonal else noise

        return [partial(flat, index) for index in range(len(plant.transitions))]


def pins(plant: Plant, x: jax.Array, u: Inputs) -> jax.Array:
    """The points that can hold mass, of shape (dimensions, points). `x` is any state."""
    moves = [drawn(transition(x, u)) for transition in plant.transitions]
    mixed = any(kinds.has_atoms(move) and kinds.has_density(move) for move in moves)
    start = [drawn(plant.initial)] if mixed or not _is_point(plant.initial) else []
    found = [atoms(noise)[1] for noise in (*moves, *start)]
    return jnp.concatenate([each.reshape(plant.dimensions, each.shape[-1]) for each in found], 1)


def _is_point(noise: Noise) -> bool:
    return isinstance(bare(drawn(noise)), dist.Delta)


def families_of(model: MonitoredPlant) -> Families:
    """Look at a plant's distributions, and refuse those that a grid cannot hold."""
    plant, found = model.plant, []
    x = np.zeros(plant.state_shape, default_float())
    jax.eval_shape(lambda x, u: found.append(_look(model, x, u)), x, plant.input_template)
    return found[0]


def _look(model: MonitoredPlant, x: jax.Array, u: Inputs) -> Families:
    def program(index: int, parameter: str) -> Program:
        return model.program(lambda *at: getattr(bare(drawn(noises(*at)[index])), parameter))

    def is_diagonal(index: int, noise: Noise) -> bool:
        if not isinstance(bare(noise), dist.MultivariateNormal):
            return False
        factor, xs = program(index, "scale_tril"), np.zeros((1, *x.shape), x.dtype)
        return not (factor.depends or np.tril(factor.known_results(xs, template)[0], -1).any())

    def is_linear(index: int, noise: kinds.Sensors) -> bool:
        return type(noise) is dist.Normal and not (
            Depends.CURVED in program(index, "loc").depends or program(index, "scale").depends
        )

    plant, initial, template = model.plant, drawn(model.plant.initial), model.input_template
    moves = [drawn(transition(x, u)) for transition in plant.transitions]
    sensors = [observation(x, u) for observation in plant.observations]
    for what, noise in ("`initial`", initial), *(("a transition", move) for move in moves):
        _check(what, noise, x)
    for index, move in enumerate(moves):
        if kinds.has_atoms(move):
            _check_atoms(model, index, kinds.has_density(move))
    dense = {i: noise for i, noise in enumerate(moves) if not _is_point(noise)}
    diagonal = tuple(i for i, noise in dense.items() if is_diagonal(i, noise))
    rough_start = kinds.has_density(initial) and not kinds.is_smooth_inside(initial)
    simple = plant.state_shape == plant.reading_shape == () and not plant.after_fault
    return Families(
        pins(plant, x, u).shape[1],
        diagonal,
        joint=not all(i in diagonal or kinds.is_elementwise(n) for i, n in dense.items()),
        long_jumps=bool(plant.mode_names) or not all(map(kinds.is_gaussian, moves)),
        sensor_edges=sum(
            _edges_of(model, len(moves) + index, place, part)
            for index, own in enumerate(sensors)
            for place, part in enumerate(parts(own))
        ),
        cells=rough_start or not all(map(kinds.is_smooth, dense.values())),
        point_start=_is_point(initial),
        linear=Depends.CURVED not in model.program(_all_numbers).depends
        and all(kinds.is_gaussian(part) for each in (*moves, *sensors) for part in parts(each)),
        linear_gaussian=simple
        and not plant.mode_names
        and all(starmap(is_linear, enumerate([*moves, *sensors]))),
    )


def _all_numbers(model: MonitoredPlant, x: jax.Array, u: Inputs) -> object:
    signals = model.plant.signals_at(x, u)
    return behaviour(model, x, u), [
        monitor.margins(signals) for monitor in filter(None, model.monitors)
    ]


def _check(what: str, noise: Noise, x: jax.Array) -> None:
    name = type(kinds.sources(noise)[0]).__name__
    if kinds.is_counted(noise):
        raise NoGrid(f"{what} has no density, since {name} takes whole numbers only")
    on_a_surface = dist.constraints.simplex, dist.constraints.sphere, dist.constraints.zero_sum()
    flat = isinstance(support(bare(noise)), tuple(map(type, on_a_surface)))
    if flat or (kinds.has_atoms(noise) and not kinds.is_elementwise(noise)):
        raise NoGrid(
            f"{what} has no density, since {name} puts mass on a surface or a point among several "
            "state variables"
        )
    if isinstance(bare(noise), dist.ImproperUniform):
        raise ValueError(f"{what} is improper: give it a Uniform over the bounds")
    try:
        log_density(noise, x)
    except NotImplementedError:
        raise NoGrid(f"{what} has no `log_prob`, which a grid needs") from None


def _check_atoms(model: MonitoredPlant, index: int, may_stay: bool) -> None:
    """An atom must be at a fixed point or, as for wear that may not grow, at the state itself."""
    places = model.program(lambda *at: atoms(drawn(noises(*at)[index]))[1])
    if not places.depends & (Depends.STATE | Depends.INPUT):
        return
    shape, template = model.plant.state_shape, model.input_template
    xs = np.random.default_rng(0).lognormal(0, 2, (32, *shape)).astype(default_float())
    us = template, jax.tree.map(lambda like: (like + 1.37).astype(like.dtype), template)
    found = np.concatenate([places.known_results(xs, u)[0] for u in us])
    stays = (found == np.concatenate([xs, xs])[..., None]).all(0)
    if not ((may_stay & stays) | (found == found[0]).all(0)).all():
        raise NoGrid("a transition has no density, since the state can move without noise")


def _edges_of(model: MonitoredPlant, index: int, place: int, sensor: Noise) -> int:
    """The places at which one sensor's likelihood is likely to jump or bend."""

    def moves(source: int, end: int) -> bool:
        def limit(model: MonitoredPlant, x: jax.Array, u: Inputs) -> object:
            made_of = kinds.ingredients(parts(noises(model, x, u)[index])[place])
            return ends(made_of[source])[end]

        return Depends.STATE in model.program(limit).depends

    if is_discrete(sensor) or kinds.is_smooth(sensor):
        return 0
    count = 2 * (not kinds.is_known(sensor)) + kinds.is_kinked(sensor)
    count += sum(moves(i, end) for i in range(len(kinds.ingredients(sensor))) for end in (0, 1))
    return count * math.prod(sensor.shape())
