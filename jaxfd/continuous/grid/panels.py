"""Dividing one axis into panels: as few as the noise needs, or as many as were asked for."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from jaxfd.continuous.grid.nodes import Axis, pieces
from jaxfd.continuous.grid.quadrature import Rule

ORDERS = (4, 6, 8, 10, 12, 14, 16)


class Start(NamedTuple):
    """What the first step's grid must cover along one axis.

    Attributes:
        low: the least initial state, or NaN if that is not known before the step.
        high: the greatest.
        deviations: the initial density's standard deviations from the one to the other.
    """

    low: float
    high: float
    deviations: float


def rules(cells: bool, slanted: bool, digits: float) -> list[Rule]:
    """The rules to choose from. A cut panel needs a plain polynomial, of moderate order."""
    if cells:
        return [Rule(1)]
    return [Rule(n) for n in ORDERS if n <= 10] if slanted else [Rule(n, digits) for n in ORDERS]


def fitted(
    breaks: np.ndarray,
    density: np.ndarray,
    start: Start,
    extra: int,
    most: int,
    choices: list[Rule],
) -> Axis:
    """The fewest nodes that resolve a density, in each panel's sharpest part too.

    Args:
        breaks: the bounds, and the places between them at which a panel must end.
        density: the standard deviations to a unit of length, in even bins between the bounds.
        start: what the first step needs as well.
        extra: the edges that each step adds.
        most: a cap on the nodes.
        choices: the rules to choose from.
    """
    places = np.linspace(breaks[0], breaks[-1], len(density) + 1)

    def piece(low: float, high: float, panels: np.ndarray, rule: Rule) -> np.ndarray:
        """The left ends of the panels between two breaks, and their `shares`."""
        cut, least = _spread if rule.order == 1 else _march, start.deviations / rule.planned
        later = cut(low, high, places, panels)
        low, high = np.clip([low, high], start.low, start.high)
        if low < high:
            panels = np.maximum(panels, least / (start.high - start.low))
            first = (cut(low, high, places, panels) - low) / (high - low)
        else:
            first = np.linspace(0, 1, 1 + max(math.ceil(least) * np.isnan(low), 1))
        count = max(len(later), len(first)) - 1
        return np.stack([_divide(later, count), _divide(first, count)])[:, :-1]

    def axis(rule: Rule) -> Axis:
        affordable = most / rule.order * rule.planned / (breaks[-1] - breaks[0])
        panels = _capped(density, affordable) / rule.planned
        found = [piece(*ends, panels, rule) for ends in itertools.pairwise(breaks)]
        edges, shares = np.hstack([*found, [[breaks[-1]], [1.0]]])
        return Axis(edges, shares, breaks, rule, extra)

    return min(map(axis, choices), key=lambda axis: axis.size)


def _capped(density: np.ndarray, mean: float) -> np.ndarray:
    """The density with its peaks cut off until its mean is affordable."""
    if np.median(density) > mean:  # hopeless, so let the first step say so at little cost
        return np.full_like(density, mean / 64)
    levels = np.sort(density)
    means = (np.cumsum(levels) + levels * np.arange(len(levels))[::-1]) / len(levels)
    return np.minimum(density, np.interp(mean, means, levels))


def _march(low: float, high: float, places: np.ndarray, panels: np.ndarray) -> np.ndarray:
    """The ends of the widest panels that are narrow enough for every bin that they touch."""
    ends = [low]
    while ends[-1] < high:
        first = min(int(np.searchsorted(places, ends[-1], "right")), len(panels)) - 1
        reach = ends[-1] + 1 / np.maximum.accumulate(panels[first:])
        ends.append(np.minimum(reach, places[first + 1 :]).max())
    return np.array([*ends[:-1], high])


def _spread(low: float, high: float, places: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """The ends of cells whose widths change gradually. Beside a stub, errors would not cancel."""
    passed = np.append(0, np.cumsum(cells * np.diff(places)))
    first, last = np.interp([low, high], places, passed)
    inner = np.linspace(first, last, math.ceil(last - first) + 1)[1:-1]
    return np.array([low, *np.interp(inner, passed, places), high])


def counted(breaks: np.ndarray, points: int, extra: int, choices: list[Rule]) -> Axis:
    """About `points` nodes, in the even panels that resolve the most."""

    def edges(rule: Rule) -> np.ndarray:
        return _divide(breaks, round(points / rule.order) - extra)

    def coarseness(rule: Rule) -> tuple[int, float]:
        widths = np.diff(edges(rule))
        size = (len(widths) + extra) * rule.order
        return max(size, math.ceil(1.1 * points)), widths.max() / rule.planned

    rule = min(choices, key=coarseness)
    left, right = pieces(breaks, edges(rule))
    return Axis(edges(rule), (edges(rule) - left) / (right - left), breaks, rule, extra)


def _divide(ends: np.ndarray, count: int) -> np.ndarray:
    """Cut some of these panels evenly until there are `count`, leaving the widest narrowest."""
    lengths = np.diff(ends)
    spare = max(count - len(lengths), 0)
    cuts = np.maximum((lengths / lengths.sum() * spare).astype(int), 1)
    for _ in range(spare + len(lengths) - cuts.sum()):
        cuts[np.argmax(lengths / cuts)] += 1
    return np.interp(np.arange(cuts.sum() + 1), np.append(0, np.cumsum(cuts)), ends)
