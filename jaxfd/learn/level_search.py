"""Choosing the terms of one level, and fitting them."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from scipy.special import logit

from jaxfd.continuous.levels.system import Level, terms_of
from jaxfd.core.arrays import namespace, reshape_leading
from jaxfd.core.devices import map_chunks
from jaxfd.core.types import Array, PyTree
from jaxfd.learn import segments
from jaxfd.learn.optimising import Loss, descend, minimise, standard_errors, starting
from jaxfd.learn.segments import Segments

SAMPLE = 4096
"""The readings on which the dynamics are chosen."""

ROUGH, FINE, MOST_STEPS = 0.02, 2e-3, 150
"""The tolerances for comparing models and for the last fit, and the most steps of a search."""

LEAST_NOISE, LEAST_STEP, MOST_RATE = 0.05, 0.003, 0.5
"""The first two are shares of the readings' scatter. Less than that makes no difference."""

UNSEEN, UNSEEN_SIZE = 0.1, 20.0
"""A log with no spike or no jump does not rule one out in the next. The level allows for so many in
a log of this length, of so many times its noise."""

SPIKES, JUMPS, PULL, DRIFT, TREND = "spikes", "jumps", "pull", "drift", "trend"

_NUMBERS = (
    *("noise", "step", "spike_rate", "spike_size", "jump_rate", "jump_size"),
    *("pull", "drift", "turn", "fade"),
)
_PLACES = {SPIKES: [2, 3], JUMPS: [4, 5], PULL: [6, 7], DRIFT: [7], TREND: [8, 9]}

Terms = frozenset[str | int]
"""Those of the five above that a model has, and the numbers of the inputs that drive it."""


class Column(NamedTuple):
    """What the readings of one column are like, which sets the units of the search.

    Attributes:
        middle, spread: where they lie, and how far around that.
        scatter: the usual size of a second difference, as if it were all the sensor's noise.
        least: the least noise that their rounding allows.
        centres, widths: the mean and the standard deviation of each input.
    """

    middle: float
    spread: float
    scatter: float
    least: float
    centres: dict[str, float]
    widths: dict[str, float]

    def level(self, point: Array, free: Array) -> Level:
        """The level at a point of the search, with only the `free` coordinates in use."""
        xp, unit = namespace(point), self.scatter
        sizes, shares = xp.exp(point[:10]) * unit * free[:10], free[:10] / (1 + xp.exp(-point[:10]))
        gains = {
            name: point[i] * free[i] * unit / self.widths[name]
            for i, name in enumerate(self.centres, len(_NUMBERS))
        }
        offset = point[7] * free[7] * unit + shares[6] * self.middle
        return Level(
            self.middle,
            self.spread,
            noise=self.least + sizes[0],
            step=LEAST_STEP * unit + sizes[1],
            spike_rate=MOST_RATE * shares[2],
            spike_size=sizes[3],
            jump_rate=MOST_RATE * shares[4],
            jump_size=sizes[5],
            pull=shares[6],
            drift=offset - sum(gain * self.centres[name] for name, gain in gains.items()),
            turn=sizes[8],
            fade=1 - (1 - 1e-4) * (free[9] - shares[9]),
            gains=gains,
        )


class Found(NamedTuple):
    """A fitted level, the standard errors of its terms, and how the search ended."""

    level: Level
    errors: dict[str, PyTree]
    log_likelihood: float
    converged: bool


class _Model(NamedTuple):
    terms: Terms
    point: np.ndarray
    criterion: float


def _loss_of_bundle(shared: tuple[jax.Array, jax.Array, Column], bundle: Segments) -> PyTree:
    """With its gradient, as `map_chunks` takes it."""
    (point, free, column), own = shared, reshape_leading(bundle, (1,), ())
    found = jax.value_and_grad(lambda at: -segments.log_likelihood(column.level(at, free), own))(
        point
    )
    return reshape_leading(found, (), (1,))


class Search:
    """The search for one column, from logs with the axes (runs, time). It needs float64.

    A term stays if it lowers the Bayesian information criterion. Each input, a drift, a pull and a
    changing trend are added in turn, and then each is left out to see if the others do as well.
    Spikes and jumps are there from the first, and go only if the whole log does without them.
    """

    def __init__(
        self, readings: np.ndarray, inputs: dict[str, np.ndarray], tick: Callable[[], object]
    ):
        seen = ~np.isnan(readings)
        inputs = {name: u for name, u in sorted(inputs.items()) if np.nanstd(u[seen]) > 0}
        self._column, self._guess = _first_look(readings, inputs)
        pieces, self._tick = segments.cut(readings, inputs), tick
        self._whole, self._some = pieces.bundles(), pieces.bundles(pieces.sample(SAMPLE))

    def __call__(self) -> Found:
        """Choose and fit."""
        best = self._fitted(frozenset({SPIKES, JUMPS}), self._guess, self._some)
        # An input comes with a pull, since most plants settle under a steady one.
        additions: list[set[str | int]] = [
            {i, PULL, DRIFT} for i in range(len(self._column.centres))
        ]
        additions += [{DRIFT}, {PULL, DRIFT}, {TREND}]
        for more in additions:
            if self._size(terms := best.terms | more) > self._size(best.terms):
                best = min(
                    best, self._fitted(terms, self._revived(best), self._some), key=_criterion
                )
        if len(best.terms - {SPIKES, JUMPS}) > 1:
            for term in *range(len(self._column.centres)), PULL, DRIFT, TREND:
                if self._size(terms := best.terms - {term}) < self._size(best.terms):
                    best = min(best, self._fitted(terms, best.point, self._some), key=_criterion)
        if _count(self._whole) > _count(self._some):
            best = self._fitted(best.terms, best.point, self._whole)
        for tail in JUMPS, SPIKES:
            best = min(best, self._without(tail, best), key=_criterion)
        return self._finished(best)

    def _free(self, terms: Terms) -> np.ndarray:
        free = np.arange(len(self._guess)) < 2
        for term in terms:
            free[_PLACES[term] if isinstance(term, str) else [7, len(_NUMBERS) + term]] = True
        return free

    def _size(self, terms: Terms) -> int:
        return int(self._free(terms).sum())

    def _revived(self, model: _Model) -> np.ndarray:
        """Its point, but with no noise or rate so small that its gradient has vanished."""
        point = np.where(self._free(model.terms), model.point, self._guess)
        point[:2] = np.maximum(point[:2], self._guess[:2] - 1)
        point[2:6] = self._guess[2:6]
        return point

    def _without(self, tail: str, model: _Model) -> _Model:
        """The model with no spikes or no jumps, unless that is far worse from the outset."""
        terms, point = model.terms - {tail}, model.point.copy()
        (rate, size), calm = _PLACES[tail], int(tail == JUMPS)
        variance = MOST_RATE / (1 + math.exp(-point[rate])) * math.exp(2 * point[size])
        point[calm] = math.log(math.exp(2 * point[calm]) + variance) / 2
        outsets = [self._fitted(terms, each, self._whole, 0) for each in (point, model.point)]
        outset = min(outsets, key=_criterion)
        hopeless = outset.criterion > model.criterion + 100 + 0.01 * _count(self._whole)
        return outset if hopeless else self._fitted(terms, outset.point, self._whole)

    def _fitted(
        self,
        terms: Terms,
        point: np.ndarray,
        bundles: Segments,
        most_steps: int = MOST_STEPS,
    ) -> _Model:
        free, count = self._free(terms), _count(bundles)
        loss = self._loss(free, bundles)
        at = descend(loss, starting(loss, point), _basis(point, free, count), ROUGH, most_steps)
        criterion = np.nan_to_num(2 * at.value, nan=np.inf) + free.sum() * math.log(max(count, 100))
        return _Model(terms, at.point, criterion)

    def _finished(self, model: _Model) -> Found:
        free = self._free(model.terms)
        loss = self._loss(free, self._whole)
        at = starting(loss, model.point)
        found = minimise(loss, at, self._guess, free * 1.0, MOST_STEPS, FINE)
        level = self._level(found.descent.point, free)
        structure: PyTree = jax.tree.structure(terms_of(level))

        def numbers(point: np.ndarray) -> np.ndarray:
            return np.array(structure.flatten_up_to(terms_of(self._level(point, free))))

        errors = structure.unflatten(standard_errors(numbers, found).tolist())
        for rate, size in ("spike_rate", "spike_size"), ("jump_rate", "jump_size"):
            if getattr(level, rate) < (least := UNSEEN / max(_count(self._whole), 100)):
                usual = UNSEEN_SIZE * math.hypot(level.noise, level.step, level.turn)
                level = level._replace(**{rate: least, size: usual})  # type: ignore[arg-type]
                errors |= {rate: math.nan, size: math.nan}
        return Found(level, errors, -found.descent.value, found.converged)

    def _level(self, point: np.ndarray, free: np.ndarray) -> Level:
        """In the form that users get: plain numbers, and a mean in place of a pulled drift."""
        level = jax.tree.map(float, self._column.level(point, free))
        gains = {name: gain for name, gain in level.gains.items() if gain}
        level = level._replace(gains=gains, fade=level.fade if level.turn else 0.0)
        return level._replace(mean=level.drift / level.pull, drift=0.0) if level.pull else level

    def _loss(self, free: np.ndarray, bundles: Segments) -> Loss:
        def loss(point: np.ndarray) -> tuple[float, np.ndarray]:
            values, slopes = map_chunks(
                _loss_of_bundle, (point, free * 1.0, self._column), bundles, 1
            )
            self._tick()
            return float(values.sum()), slopes.sum(0)

        return loss


def _criterion(model: _Model) -> float:
    return model.criterion


def _count(bundles: Segments) -> int:
    return int(bundles.counted.sum())


def _basis(point: np.ndarray, free: np.ndarray, count: int) -> np.ndarray:
    """A guess at each coordinate's standard error."""
    errors = np.full(len(point), (math.exp(point[1]) + 0.02) / count**0.5)
    errors[:10] = np.array([2, 3, 12, 8, 12, 8, 10, math.exp(point[1]) + 0.02, 5, 8]) / count**0.5
    return np.diag(errors * free)


def _first_look(readings: np.ndarray, inputs: dict[str, np.ndarray]) -> tuple[Column, np.ndarray]:
    """The column, and a point to start from. The readings' differences give both."""
    seen = ~np.isnan(readings)
    series = [own[present] for own, present in zip(readings, seen, strict=True)]
    values = readings[seen]

    def differences(order: int) -> np.ndarray:
        return np.concatenate([np.diff(own, order) for own in series])

    rounding = np.diff(np.unique(values)).min(initial=np.inf) / 12**0.5
    rounding = rounding if len(np.unique(values)) > 2 else 1e-3 * np.ptp(values)
    scatter = max(
        _usual_size(differences(2)) / 6**0.5, rounding, 1e-11 * np.abs(values).max(), 1e-30
    )
    changes = np.abs(differences(1) - np.median(differences(1))) / scatter
    usual = max(_usual_size(changes), 1.0)
    wild = changes[changes > 4 * usual]
    rate = logit(np.clip(len(wild) / 3, 1, 0.1 * len(values)) / len(values) / MOST_RATE)
    size = math.log(np.median(wild) if len(wild) else 4 * usual)
    step = math.log(max(usual**2 - 2, 0.1)) / 2
    guess = [-0.2, step, rate, size, rate, size, logit(0.03), 0.0, step - 1, logit(0.1)]

    low, middle, high = np.quantile(values, [0.005, 0.5, 0.995]).tolist()
    column = Column(
        middle,
        high - low + 10 * scatter,
        scatter,
        max(rounding, LEAST_NOISE * scatter),
        {name: float(np.nanmean(u[seen])) for name, u in inputs.items()},
        {name: float(np.nanstd(u[seen])) for name, u in inputs.items()},
    )
    return column, np.array(guess + [0.0] * len(inputs))


def _usual_size(values: np.ndarray) -> float:
    """The standard deviation of normal values about 0, which wild ones do not sway."""
    return float(np.median(np.abs(values)) / 0.6745) if len(values) else 0.0
