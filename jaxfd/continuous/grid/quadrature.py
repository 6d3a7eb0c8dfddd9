"""Twin quadrature rules on one panel, and how wide a panel each can take.

The grid filters every log twice, on two sets of nodes whose errors differ in a known way. A blend
of the twins is the result, and the gap between them measures its error.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.linalg import eigh_tridiagonal
from scipy.special import ndtr

TWINS = 2

CELLS_PLANNED, CELLS_LIMIT = 12.0, 2.0
"""Cells to one standard deviation of the integrand: what is chosen, and the least accepted."""

ERROR_PLANNED, ERROR_LIMIT = 1e-3, 5e-2
"""One twin's worst error on a normal density. Past the limit, the twins could agree by chance."""


@dataclass(frozen=True)
class Rule:
    """The twins' nodes on [0, 1]. The second twin has one fewer, and a last node of no weight.

    On a smooth integrand they are the anti-Gauss rule (Laurie, 1996) and Gauss's. Their errors are
    nearly equal and opposite, and at a jump between nodes they lie on either side of the truth. So
    their mean is far better than either, and no further off than half the gap.

    With `cells`, they are two cells and one. The errors are then as 1 to 4, which Richardson's
    blend cancels. Where they are only as 1 to 2, it is off by two thirds of the gap.
    """

    order: int
    cells: bool = False

    @property
    def points(self) -> tuple[np.ndarray, np.ndarray]:
        """The nodes and their weights, each of shape (twins, order)."""
        if self.cells:
            return np.array([[0.25, 0.75], [0.5, 1.0]]), np.array([[0.5, 0.5], [1.0, 0.0]])
        return _gauss_twins(self.order)

    @property
    def blend(self) -> tuple[float, float]:
        """The weight of each twin in a result."""
        return (4 / 3, -1 / 3) if self.cells else (0.5, 0.5)

    @property
    def doubt(self) -> float:
        """The error of that blend, as a share of the gap between the twins."""
        return 0.7 if self.cells else 0.5

    @property
    def planned(self) -> float:
        """The width to give a panel, in standard deviations of its integrand."""
        return 2 / CELLS_PLANNED if self.cells else _capacity(self.order, ERROR_PLANNED)

    @property
    def limit(self) -> float:
        """The width past which a panel is too coarse, whatever the twins say."""
        return 2 / CELLS_LIMIT if self.cells else _capacity(self.order, ERROR_LIMIT)


CELLS = Rule(2, cells=True)


@cache
def _gauss_twins(order: int) -> tuple[np.ndarray, np.ndarray]:
    """By the eigenvectors of Legendre's recurrence, whose last term the anti-Gauss rule doubles."""
    k = np.arange(1, order)
    terms = k / np.sqrt(4.0 * k * k - 1)
    anti, left = eigh_tridiagonal(np.zeros(order), terms * np.where(k == order - 1, 2**0.5, 1))
    gauss, right = eigh_tridiagonal(np.zeros(order - 1), terms[:-1])
    nodes = np.stack([anti, np.append(gauss, gauss[-1])])
    return (nodes + 1) / 2, np.stack([left[0], np.append(right[0], 0)]) ** 2


@cache
def _capacity(order: int, error: float) -> float:
    nodes, weights = _gauss_twins(order)
    return capacity(nodes[1], weights[1], error)


def capacity(nodes: np.ndarray, weights: np.ndarray, error: float) -> float:
    """The widest panel on which a rule integrates a unit normal this well, wherever its peak is."""
    widths = np.linspace(0.05, 2.2, 100)[:, None] * len(nodes)
    peaks = np.linspace(0, 1, 48) * (widths / 2 + 2) - 2
    offsets = widths[..., None] * nodes - peaks[..., None]
    estimate = widths * (weights * np.exp(-(offsets**2) / 2)).sum(-1) / np.sqrt(2 * np.pi)
    worst = np.abs(estimate - ndtr(widths - peaks) + ndtr(-peaks)).max(-1)
    return float(widths[max(int(np.argmax(worst > error)) - 1, 0), 0])
