"""Quadrature rules on one panel, and how wide a panel each can take."""

from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
from numpy.polynomial import legendre
from scipy.special import ndtr

CELLS_PLANNED, CELLS_LIMIT = 10.0, 3.5
"""Cells to one standard deviation of the integrand: what is chosen, and the least accepted."""

ERROR_PLANNED, ERROR_LIMIT = 2e-4, 1e-2
"""A panel's worst error on a normal density. The error in P(fault) is about a quarter of it."""


@dataclass(frozen=True)
class Rule:
    """Gauss-Legendre nodes on [0, 1]. Order 1 is a plain cell.

    Gauss's nodes crowd at the ends, and an arcsine map spreads them, which saves about a quarter
    of them (Kosloff and Tal-Ezer). The map costs an error of about exp(-2 `digits`).
    """

    order: int
    digits: float = np.inf

    @cached_property
    def points(self) -> tuple[np.ndarray, np.ndarray]:
        """The nodes and their weights, which sum to 1."""
        nodes, weights = legendre.leggauss(self.order)
        if np.isfinite(self.digits):
            strength = 1 / np.cosh(self.digits / self.order)
            weights = weights / np.sqrt(1 - (strength * nodes) ** 2)
            nodes = np.arcsin(strength * nodes) / np.arcsin(strength)
        return (nodes + 1) / 2, weights / weights.sum()

    @property
    def planned(self) -> float:
        """The width to give a panel, in standard deviations of its integrand."""
        return 1 / CELLS_PLANNED if self.order == 1 else _capacity(self, ERROR_PLANNED)

    @property
    def limit(self) -> float:
        """The width past which a panel is too coarse."""
        return 1 / CELLS_LIMIT if self.order == 1 else _capacity(self, ERROR_LIMIT)


@cache
def _capacity(rule: Rule, error: float) -> float:
    """The widest panel that integrates a unit normal density this well, wherever its peak is."""
    nodes, weights = rule.points
    widths = np.linspace(0.05, 2.2, 100)[:, None] * rule.order
    peaks = np.linspace(0, 1, 48) * (widths / 2 + 2) - 2
    offsets = widths[..., None] * nodes - peaks[..., None]
    estimate = widths * (weights * np.exp(-(offsets**2) / 2)).sum(-1) / np.sqrt(2 * np.pi)
    worst = np.abs(estimate - ndtr(widths - peaks) + ndtr(-peaks)).max(-1)
    return float(widths[max(int(np.argmax(worst > error)) - 1, 0), 0])
