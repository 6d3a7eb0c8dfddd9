"""Dividing one axis into panels: as few as the noise needs, or as many as were asked for."""

import math

import numpy as np

from jaxfd.continuous.grid import Axis
from jaxfd.continuous.quadrature import Rule

ORDERS = (4, 6, 8, 10, 12, 14, 16)


def rules(cells: bool, slanted: bool, digits: float) -> list[Rule]:
    """The rules to choose from. Slicing needs a plain polynomial, of moderate order."""
    if cells:
        return [Rule(1)]
    return [Rule(n) for n in ORDERS if n <= 10] if slanted else [Rule(n, digits) for n in ORDERS]


def fitted(
    breaks: np.ndarray,
    density: np.ndarray,
    least: np.ndarray,
    extra: int,
    most: int,
    choices: list[Rule],
) -> Axis:
    """The fewest nodes that resolve a density, in each panel's sharpest part too.

    Args:
        breaks: the bounds, and the places between them at which a panel must end.
        density: the standard deviations to a unit of length, in even bins between the bounds.
        least: the standard deviations to allow for between each two breaks, whatever the density.
        extra: the edges that each step adds.
        most: a cap on the nodes.
        choices: the rules to choose from.
    """
    places = np.linspace(breaks[0], breaks[-1], len(density) + 1)

    def edges(rule: Rule) -> np.ndarray:
        affordable = most / rule.order * rule.planned / (breaks[-1] - breaks[0])
        capped = _capped(density, affordable)
        pieces = zip(breaks[:-1], breaks[1:], least / np.diff(breaks), strict=True)
        found = [
            _march(a, b, places, np.maximum(capped, floor) / rule.planned) for a, b, floor in pieces
        ]
        return np.concatenate([breaks[:1], *found])

    axes = [Axis(edges(rule), breaks, rule, extra) for rule in choices]
    return min(axes, key=lambda axis: axis.size)


def _capped(density: np.ndarray, mean: float) -> np.ndarray:
    """The density with its peaks cut off until its mean is affordable."""
    if np.median(density) > mean:  # hopeless, so let the first step say so at little cost
        return np.full_like(density, mean / 64)
    levels = np.sort(density)
    means = (np.cumsum(levels) + levels * np.arange(len(levels))[::-1]) / len(levels)
    return np.minimum(density, np.interp(mean, means, levels))


def _march(low: float, high: float, places: np.ndarray, panels: np.ndarray) -> np.ndarray:
    """The right ends of the widest panels that are narrow enough for every bin that they touch."""
    ends = [low]
    while ends[-1] < high:
        first = min(int(np.searchsorted(places, ends[-1], "right")), len(panels)) - 1
        reach = ends[-1] + 1 / np.maximum.accumulate(panels[first:])
        ends.append(np.minimum(reach, places[first + 1 :]).max())
    return np.array([*ends[1:-1], high])


def counted(breaks: np.ndarray, points: int, extra: int, choices: list[Rule]) -> Axis:
    """About `points` nodes, in the even panels that resolve the most."""
    lengths = np.diff(breaks)

    def counts(rule: Rule) -> np.ndarray:
        spare = max(round(points / rule.order) - extra - len(lengths), 0)
        dealt = np.maximum((lengths / lengths.sum() * spare).astype(int), 1)
        for _ in range(spare + len(lengths) - dealt.sum()):
            dealt[np.argmax(lengths / dealt)] += 1
        return dealt

    def coarseness(rule: Rule) -> tuple[int, float]:
        size = (counts(rule).sum() + extra) * rule.order
        return max(size, math.ceil(1.1 * points)), (lengths / counts(rule)).max() / rule.planned

    rule = min(choices, key=coarseness)
    return Axis(_divide(breaks, counts(rule)), breaks, rule, extra)


def _divide(ends: np.ndarray, counts: np.ndarray) -> np.ndarray:
    return np.interp(np.arange(counts.sum() + 1), np.append(0, np.cumsum(counts)), ends)
