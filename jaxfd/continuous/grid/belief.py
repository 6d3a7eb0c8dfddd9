"""What a grid carries from one step to the next."""

import equinox as eqx
import jax

from jaxfd.continuous.grid.estimate import Doubt
from jaxfd.continuous.grid.placing import Edges
from jaxfd.continuous.grid.plan import Plan
from jaxfd.continuous.grid.storage import Mass
from jaxfd.core.pytrees import Frozen


class GridBelief(Frozen):
    """The posterior of some runs. Every array has the runs as its first axis.

    Attributes:
        plan: the grid that it lies on, which may be finer than its filter's own.
        mass: that of each flow. Unless the plant forgets its tails, a last row follows the mass
            that was ever too small to be accurate.
        where: the edges of the panels that the mass lies on. If each run has nodes of its own,
            the states at those, of shape (runs, twins, nodes, dimensions).
        doubt: what is known of its error.
    """

    plan: Plan = eqx.field(static=True)
    mass: Mass
    where: Edges | jax.Array
    doubt: Doubt
