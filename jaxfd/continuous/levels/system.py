"""A plant made of independent levels, each read by one sensor."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from jaxfd.continuous.noise import Noise, Sensors
from jaxfd.continuous.system import Plant, System
from jaxfd.core.names import as_names
from jaxfd.core.types import Array, Inputs, PyTree, Scalar

SIZES, SHARES = (1.0, 5.0, 40.0), (0.97, 0.029, 0.001)
"""A spike or a jump is normal, with these multiples of its size, in these shares of the cases."""

RANGES = dict.fromkeys(("noise", "step", "spike_size", "jump_size", "turn"), (0.0, math.inf))
RANGES |= dict.fromkeys(("spike_rate", "jump_rate", "pull", "fade"), (0.0, 1.0))
"""The values that the numbers of a `Level` can take, where that is not any."""

_TOGETHER = ("spike_rate", "spike_size"), ("jump_rate", "jump_size"), ("turn", "fade")


class Level(NamedTuple):
    """What one column of a log does. Rates and speeds are for one step, and 0 leaves a term out.

    level' = level + pull (mean - level) + drift + slope + gains · inputs + N(0, step²) + a jump,
    slope' = (1 - fade) slope + N(0, turn²), and a reading is level + N(0, noise²) + a spike.

    Attributes:
        start, spread: the mean and the standard deviation of the first level.
        noise, step: the standard deviations of the sensor's noise and of the level's own.
        spike_rate, spike_size: the chance of a wild reading, and its usual standard deviation.
        jump_rate, jump_size: the same for a sudden change of the level.
        pull, mean: the share of the way to a mean that the level goes.
        drift: a steady trend.
        turn, fade: how fast a changing trend changes, and the share of it that is lost.
        gains: what one unit of each input adds, by name.
    """

    start: Scalar
    spread: Scalar
    noise: Scalar
    step: Scalar
    spike_rate: Scalar = 0.0
    spike_size: Scalar = 0.0
    jump_rate: Scalar = 0.0
    jump_size: Scalar = 0.0
    pull: Scalar = 0.0
    mean: Scalar = 0.0
    drift: Scalar = 0.0
    turn: Scalar = 0.0
    fade: Scalar = 0.0
    gains: Mapping[str, Scalar] = {}

    def push(self, u: Inputs) -> Scalar:
        """What a step adds to the level, whatever its value."""
        driven = sum(gain * u[name] for name, gain in self.gains.items())  # type: ignore[call-overload]
        return self.pull * self.mean + self.drift + driven

    @property
    def slope_spread(self) -> Scalar:
        """The standard deviation that a changing trend settles at."""
        return self.turn / (self.fade * (2 - self.fade)) ** 0.5

    def __repr__(self) -> str:
        terms = (f"{name}={value!r}" for name, value in terms_of(self).items())
        return f"Level(start={self.start!r}, spread={self.spread!r}, {', '.join(terms)})"


def terms_of(level: Level) -> dict[str, PyTree]:
    """The numbers of a level that are in use, apart from its start."""
    terms = dict(list(level._asdict().items())[2:])
    return {
        name: value for name, value in terms.items() if value or (name == "mean" and level.pull)
    }


def bursts(rate: Scalar, size: Scalar) -> tuple[jax.Array, jax.Array]:
    """The chances of no spike or jump and of each size of one, and the variances that they add."""
    chances = jnp.append(1 - rate, rate * jnp.array(SHARES))
    return chances, jnp.append(0.0, (size * jnp.array(SIZES)) ** 2)


class LevelSystem(System):
    """An ordinary `System` with a hidden `Level` behind each reading. `fit_levels` makes one.

    The state is the levels and then the slopes of those with a changing trend. One level gives
    readings that are single numbers. Its `params` are each level's terms, by the level's name.

    Args:
        levels: by the name of the signal that each is, in the order of the readings.
        inputs: the names of the known inputs, which come as a dict and are signals too.

    Example:
        >>> level = fd.Level(start=4, spread=1, noise=0.2, step=0.05, spike_rate=0.01, spike_size=5)
        >>> fridge = fd.LevelSystem({"temp": level})
        >>> fd.simulate(jax.random.key(0), fridge, fd.ltl("G(temp < 8)"), steps=50).fault.shape
        (50,)
    """

    names: tuple[str, ...] = eqx.field(static=True)
    inputs: tuple[str, ...] = eqx.field(static=True)

    def __init__(self, levels: Mapping[str, Level], inputs: Sequence[str] = ()) -> None:
        self.inputs = as_names(inputs)
        _check(levels, self.inputs)
        self.names, own = tuple(levels), levels.values()
        spreads = [each.slope_spread for each in own if each.turn]
        start = np.array([(e.start, e.spread) for e in own] + [(0.0, s) for s in spreads], float)
        params: PyTree = {name: terms_of(level) for name, level in levels.items()}
        super().__init__(
            dist.Normal(*(start[0] if len(start) == 1 else start.T)),
            partial(_transition, self.names),
            partial(_observation, self.names),
            partial(_signals, self.names),
            dict.fromkeys(self.inputs, 0.0) or 0.0,
            params=params,
        )

    @property
    def levels(self) -> dict[str, Level]:
        """Each level, with the present `params`."""
        means, spreads = self.initial.loc.reshape(-1), self.initial.scale.reshape(-1)
        found = [Level(means[i], spreads[i], **self._terms[k]) for i, k in enumerate(self.names)]
        plain = jax.tree.map(lambda x: x if isinstance(x, jax.core.Tracer) else float(x), found)
        return dict(zip(self.names, plain, strict=True))  # JAX would sort a dict's keys.

    @property
    def slopes(self) -> dict[str, int]:
        """For each level with a changing trend, where its slope lies in the state."""
        return _slopes(self.names, self._terms)

    @property
    def is_normal(self) -> bool:
        """Whether no level has spikes or jumps."""
        return not any({"spike_rate", "jump_rate"} & own.keys() for own in self._terms.values())

    @property
    def _terms(self) -> dict[str, PyTree]:
        return self.params or {}

    def replace(self, **fields: PyTree) -> Plant:  # type: ignore[override]
        """A copy with some arguments changed. It is a plain `System` if they are that class's."""
        if not fields:
            return self
        if fields.keys() <= {"levels", "inputs"}:
            return LevelSystem(**{"levels": self.levels, "inputs": self.inputs} | fields)  # type: ignore[arg-type]
        if fields.keys() == {"initial"} and type(fields["initial"]) is dist.Normal:
            return self._with(_initial=fields["initial"])
        names = "initial", "transition", "observation", "signals", "example_input", "params"
        return System(**{name: getattr(self, name) for name in names} | fields)

    def __repr__(self) -> str:
        return f"LevelSystem({self.levels!r}, inputs={self.inputs!r})"


def _slopes(names: tuple[str, ...], params: PyTree) -> dict[str, int]:
    trending = [name for name in names if "turn" in params[name]]
    return {name: place for place, name in enumerate(trending, len(names))}


def _transition(names: tuple[str, ...], x: Array, u: Inputs, params: PyTree) -> Noise:
    flat, slopes = jnp.ravel(x), _slopes(names, params)
    levels = {name: Level(0.0, 0.0, **params[name]) for name in names}
    rows = []
    for i, (name, own) in enumerate(levels.items()):
        change = own.push(u) - own.pull * flat[i] + (flat[slopes[name]] if name in slopes else 0)
        rows.append((flat[i] + change, own.step, own.jump_rate, own.jump_size))
    rows += [((1 - levels[k].fade) * flat[i], levels[k].turn, 0.0, 0.0) for k, i in slopes.items()]
    numbers = (
        jnp.array(column, flat.dtype).reshape(jnp.shape(x)) for column in zip(*rows, strict=True)
    )
    return _noise(any("jump_rate" in params[name] for name in names), *numbers)


def _observation(names: tuple[str, ...], x: Array, u: Inputs, params: PyTree) -> Sensors:
    sensors = []
    for name, level in zip(names, jnp.ravel(x), strict=False):
        own = Level(0.0, 0.0, **params[name])
        wild = "spike_rate" in params[name]
        sensors.append(_noise(wild, level, own.noise, own.spike_rate, own.spike_size))
    return sensors if len(sensors) > 1 else sensors[0]


def _noise(wild: bool, centre: Scalar, scale: Scalar, rate: Scalar, size: Scalar) -> Noise:
    if not wild:
        return dist.Normal(centre, scale)
    chances, added = jnp.vectorize(bursts, signature="(),()->(k),(k)")(rate, size)
    centre, scale = jnp.expand_dims(centre, -1), jnp.expand_dims(scale, -1)
    parts = dist.Normal(centre, jnp.sqrt(scale**2 + added))
    return dist.MixtureSameFamily(dist.Categorical(chances), parts)


def _signals(names: tuple[str, ...], x: Array, u: Inputs, params: PyTree) -> dict[str, Array]:
    return dict(zip(names, jnp.ravel(x), strict=False)) | (u if isinstance(u, dict) else {})


def _check(levels: Mapping[str, Level], inputs: tuple[str, ...]) -> None:
    if not (isinstance(levels, Mapping) and levels) or not all(
        isinstance(name, str) and isinstance(own, Level) for name, own in levels.items()
    ):
        raise ValueError('`levels` must be a dict of fd.Level by name, such as {"temp": level}')
    if shared := set(levels) & set(inputs):
        raise ValueError(f"{sorted(shared)} names both a level and an input: rename one")
    for name, level in levels.items():
        terms = terms_of(level)
        if not np.isfinite(jax.tree.leaves(level)).all():
            raise ValueError(f"the numbers of the level {name!r} must be finite")
        if min(level.noise, level.step, level.spread) <= 0:  # type: ignore[type-var]
            raise ValueError(f"the level {name!r} needs a `noise`, a `step` and a `spread` above 0")
        for term, (low, high) in RANGES.items():
            if not low <= getattr(level, term) <= high:
                raise ValueError(f"`{term}` of the level {name!r} must be from {low:g} to {high:g}")
        for pair in (pair for pair in _TOGETHER if len(terms.keys() & pair) == 1):
            raise ValueError(
                f"give the level {name!r} both `{pair[0]}` and `{pair[1]}`, or neither"
            )
        if unknown := set(level.gains) - set(inputs):
            raise ValueError(f"the level {name!r} has gains for {sorted(unknown)}: add to `inputs`")
