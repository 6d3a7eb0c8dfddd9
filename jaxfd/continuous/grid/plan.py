"""A planned grid, with all that went into it."""

from dataclasses import dataclass, field

import numpy as np

from jaxfd.continuous.grid.layout import Layout
from jaxfd.continuous.grid.request import Request
from jaxfd.continuous.grid.storage import RowGroup
from jaxfd.core.pytrees import Structure
from jaxfd.core.types import Inputs, Shape


@dataclass(frozen=True, eq=False)
class Effort(Structure):
    """What logs have shown a grid to need, beyond what it was first given.

    Attributes:
        level: how many times all its nodes were drawn closer.
        inputs: some at which it fell short, to size it for, or None.
        rough: for each axis, more edges to place at rough places.
        rough_cuts: the same for each line of nodes.
        thorough: whether those edges also look for corners, and at the reading's likelihood.
        wide: whether it needs float64.
        room: if it takes over a belief from other nodes, the shape of those.
        focus: where a large batch has been, as `focus_of` gives it, if the grid is for that alone.
        box: a row (low, high) for each axis, if the grid is not to cover just the given bounds.
        follows: whether that box is a window, which each step moves to where the belief is.
        lets_go: whether mass that has failed may leave the box while there is no reading.
    """

    level: int = 0
    inputs: Inputs | None = field(compare=False, default=None)
    rough: tuple[int, ...] = (0, 0, 0)
    rough_cuts: int = 0
    thorough: bool = False
    wide: bool = False
    room: Shape | None = None
    focus: tuple[int, int] | None = None
    box: np.ndarray | None = None
    follows: bool = False
    lets_go: bool = False


@dataclass(frozen=True, eq=False)
class Plan(Structure):
    """A grid for one model.

    Attributes:
        request, effort: what it was made from.
        layout: its nodes.
        groups: how its rows are stored.
        density: what the nodes resolve, if they were chosen for the noise.
        by_input: whether that differed from one input to another.
    """

    request: Request
    effort: Effort
    layout: Layout
    groups: tuple[RowGroup, ...]
    density: np.ndarray | None = field(compare=False)
    by_input: bool = field(compare=False)
