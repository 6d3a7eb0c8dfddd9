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
    """The fewest nodes that resolve a density, in panels that each have as much to resolve.

    Args:
        breaks: the bounds, and the places between them at which a panel must end.
        density: the standard deviations to a unit of length, in even bins between the bounds.
        least: the standard deviations to allow for between each two breaks, whatever the density.
        extra: the edges that each step adds.
        most: a cap on the nodes.
        choices: the rules to choose from.
    """
    places = np.linspace(breaks[0], breaks[-1], len(density) + 1)
    resolved = np.append(0, np.cumsum(density * np.diff(places)))
    at_breaks = np.interp(breaks, places, resolved)
    needs = np.maximum(np.diff(at_breaks), np.maximum(least, 1e-9))

    def counts(rule: Rule) -> np.ndarray:
        wanted = needs / rule.planned
        return np.ceil(wanted * min(1, most / rule.order / wanted.sum())).astype(int)

    rule = min(choices, key=lambda rule: (counts(rule).sum() + extra) * rule.order)
    edges = np.interp(_divide(at_breaks, counts(rule)), resolved, places)
    edges[np.append(0, np.cumsum(counts(rule)))] = breaks
    return Axis(edges, breaks, rule, extra)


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
