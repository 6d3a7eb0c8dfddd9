"""Dividing one axis into panels: as few as the noise needs, or as many as were asked for."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from jaxfd.continuous.grid.nodes import Axis, pieces, squeezed
from jaxfd.continuous.grid.quadrature import CELLS, Rule

ORDERS = range(4, 33)
"""The nodes in a panel. A high order needs the fewest for a width."""

EVEN_ORDERS = (8, 10, 12, 16, 20)
"""Those to choose from where edges move, so that all panels must have the same."""

MAX_NODES = 2**15
"""The most nodes chosen for one axis. If the noise needs more, steps report a coarse grid."""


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


class Need(NamedTuple):
    """What one axis must resolve.

    Attributes:
        breaks: the bounds, and the places between them at which a panel must end.
        density: the standard deviations to a unit of length, in even bins between the bounds.
        start: what the first step needs as well.
    """

    breaks: np.ndarray
    density: np.ndarray
    start: Start

    @property
    def bins(self) -> np.ndarray:
        """The ends of the bins."""
        return np.linspace(self.breaks[0], self.breaks[-1], len(self.density) + 1)


def fitted(need: Need, extra: int, cells: bool) -> Axis:
    """The fewest nodes that meet a need, with room for `extra` edges that each step adds."""

    def axis(rule: Rule) -> Axis:
        edges, shares = divide(need, rule.order, rule.planned, gradual=cells)
        return Axis(edges, shares, need.breaks, np.full(len(edges) - 1 + extra, rule.order), cells)

    if cells:
        return axis(CELLS)
    if extra:
        return min((axis(Rule(order)) for order in EVEN_ORDERS), key=lambda axis: axis.size)
    return _trimmed(axis(Rule(ORDERS[-1])), need)


def divide(need: Need, order: int, width: float, gradual: bool) -> np.ndarray:
    """An axis's edges and shares, for panels of an order that take so many standard deviations."""
    breaks, start, bins = need.breaks, need.start, need.bins
    affordable = MAX_NODES / order * width / (breaks[-1] - breaks[0])
    panels = _capped(need.density, affordable) / width
    cut, least = _spread if gradual else _march, start.deviations / width

    def piece(low: float, high: float) -> np.ndarray:
        """The left ends of the panels between two breaks, and their `shares`."""
        later = cut(low, high, bins, panels)
        low, high = np.clip([low, high], start.low, start.high)
        if low < high:
            needed = np.maximum(panels, least / (start.high - start.low))
            first = (cut(low, high, bins, needed) - low) / (high - low)
        else:
            first = np.linspace(0, 1, 1 + max(math.ceil(least) * np.isnan(low), 1))
        count = max(len(later), len(first)) - 1
        return np.stack([subdivide(later, count), subdivide(first, count)])[:, :-1]

    return np.hstack([*itertools.starmap(piece, itertools.pairwise(breaks)), [[breaks[-1]], [1.0]]])


def _trimmed(axis: Axis, need: Need) -> Axis:
    """Each panel with the lowest order that serves it, at the first step and later."""

    def deviations(edges: np.ndarray, least: float = 0.0) -> np.ndarray:
        firsts = np.searchsorted(need.bins[1:-1], edges[:-1], "right")
        lasts = np.maximum(np.searchsorted(need.bins[1:-1], edges[1:]), firsts)
        most = [need.density[i : j + 1].max() for i, j in zip(firsts, lasts, strict=True)]
        return np.diff(edges) * np.maximum(most, least)

    low, high, across = need.start
    if low < high:
        edges = squeezed(
            pieces(axis.breaks, axis.edges), axis.shares, np.array(low), np.array(high)
        )
        first = deviations(np.asarray(edges), across / (high - low))
    else:
        first = across * np.isnan(low) * (1 - -np.diff(axis.shares) % 1)
    widths = np.maximum.accumulate([Rule(order).planned for order in ORDERS])
    needed = np.searchsorted(widths, np.maximum(deviations(axis.edges), first))
    return Axis(axis.edges, axis.shares, axis.breaks, np.take(ORDERS, needed, mode="clip"), False)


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


def counted(breaks: np.ndarray, points: int, extra: int, cells: bool) -> Axis:
    """About `points` nodes on the fixed panels, spread evenly. The `extra` ones come on top."""
    order = CELLS.order if cells else EVEN_ORDERS[2] if extra else ORDERS[-4]
    edges = subdivide(breaks, math.ceil(points / order))
    orders = np.full(len(edges) - 1 + extra, order)
    if not (cells or extra):  # The first two nodes of a panel resolve next to nothing.
        share = np.diff(edges) / np.ptp(edges)
        orders = np.maximum(np.rint(2 + (points - 2 * len(orders)) * share), ORDERS[0]).astype(int)
    return Axis(edges, even_shares(breaks, edges), breaks, orders, cells)


def even_shares(breaks: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """The `shares` that keep the panels in proportion."""
    left, right = pieces(breaks, edges)
    return (edges - left) / (right - left)


def subdivide(ends: np.ndarray, count: int) -> np.ndarray:
    """Cut some of these panels evenly until there are `count`, leaving the widest narrowest."""
    lengths = np.diff(ends)
    spare = max(count - len(lengths), 0)
    cuts = np.maximum((lengths / lengths.sum() * spare).astype(int), 1)
    for _ in range(spare + len(lengths) - cuts.sum()):
        cuts[np.argmax(lengths / cuts)] += 1
    return np.interp(np.arange(cuts.sum() + 1), np.append(0, np.cumsum(cuts)), ends)
