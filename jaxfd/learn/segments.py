"""The likelihood of one level, with the log cut into segments that are filtered side by side.

Each segment first takes some steps that do not count, so every reading is judged by at least that
many before it. It is compiled once for logs of any length.
"""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from jaxfd.continuous.levels import mixture
from jaxfd.continuous.levels.system import Level
from jaxfd.core.arrays import round_up
from jaxfd.core.types import Array

LENGTH, LEAD, WIDTH = 320, 64, 8
"""The most steps in a segment, those of them that do not count, and the segments in a bundle."""


class Segments(NamedTuple):
    """Stretches of logs, with the axes (time, segments).

    Attributes:
        readings: NaN where there is none.
        inputs: by name.
        counted: the readings whose likelihood counts.
    """

    readings: Array
    inputs: dict[str, Array]
    counted: Array

    def bundles(self, chosen: np.ndarray | None = None) -> "Segments":
        """All of them or some, in groups of one shape along a new first axis."""
        count = self.readings.shape[1]
        chosen = np.arange(count) if chosen is None else chosen
        width = min(WIDTH, 1 << (count - 1).bit_length())
        places = np.arange(round_up(len(chosen), width)).reshape(-1, width)
        found = jax.tree.map(lambda a: a[:, chosen[places % len(chosen)]].swapaxes(0, 1), self)
        return found._replace(counted=found.counted & (places < len(chosen))[:, None])

    def sample(self, readings: int) -> np.ndarray:
        """Some with about so many readings: the wildest quarter, and the rest evenly spread."""
        count = self.readings.shape[1]
        wanted = WIDTH * max(round(count * readings / self.counted.sum() / WIDTH), 1)
        if wanted >= count:
            return np.arange(count)
        wildness = np.nan_to_num(np.abs(np.diff(self.readings, axis=0))).max(0)
        wildest = np.argsort(-wildness)[: wanted // 4]
        others = np.setdiff1d(np.arange(count), wildest)
        spread = np.linspace(0, len(others) - 1, wanted - len(wildest)).round().astype(int)
        return np.concatenate([wildest, others[spread]])


def cut(readings: np.ndarray, inputs: dict[str, np.ndarray]) -> Segments:
    """The segments of logs with the axes (runs, time). None begins with a missing reading."""
    seen = ~np.isnan(readings)
    runs, firsts, leads = np.array(
        [(run, *place) for run, own in enumerate(seen) for place in _places(np.flatnonzero(own))]
    ).T
    length = min(LENGTH, 1 << int(np.flatnonzero(seen.any(0))[-1]).bit_length())
    steps = firsts + np.arange(length)[:, None]
    inside, steps = steps < readings.shape[1], np.minimum(steps, readings.shape[1] - 1)
    own = np.where(inside, readings[runs, steps], np.nan)
    given = {name: np.nan_to_num(u[runs, steps]) for name, u in inputs.items()}
    return Segments(own, given, ~np.isnan(own) & (steps >= firsts + leads))


def _places(seen: np.ndarray) -> Iterator[tuple[int, int]]:
    """The first step of each segment of a log with readings at some steps, and its lead."""
    done = 0
    while done < len(seen):
        first = seen[np.searchsorted(seen, seen[done] - LEAD)]
        yield first, seen[done] - first
        done = np.searchsorted(seen, first + LENGTH)


def log_likelihood(level: Level, segments: Segments) -> jax.Array:
    """That of the readings that count."""

    @jax.checkpoint
    def step(prior: mixture.Normals, now: Segments) -> tuple[mixture.Normals, jax.Array]:
        belief, terms = mixture.weigh(prior, level, now.readings)
        return mixture.predict(belief, level, level.push(now.inputs)), terms

    runs = segments.readings.shape[1]
    start = mixture.first(level.start, level.spread, 0.0, level.slope_spread, runs)
    return (jax.lax.scan(step, start, segments)[1] * segments.counted).sum()
