"""Moving mass between modes and locations: the sets D(l -> l' | u) of Chen and Kumar."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from jaxfd.continuous.refinement import Refinement
from jaxfd.core.arrays import default_float

MAX_UNROLLED = 32
"""Up to this many arcs are written out one by one, which XLA fuses into one loop."""


class Arcs:
    """For each branch of the plant, the moves that its monitors can make.

    The belief has one row for each location of each monitor, and one more for the doubtful mass.
    Branches that end in the same mode by the same transition form one flow, and are added up.
    """

    def __init__(self, refinement: Refinement) -> None:
        self._refinement, branches = refinement, refinement.plant.branches
        self.rows = refinement.rows + 1
        self.flows = list(dict.fromkeys((b.transition, b.target) for b in branches))
        self._letters = [block.table.shape[2] for block in refinement.blocks]
        # Each branch has a gate for each letter of each monitor, and a last one for its guard.
        self.width = sum(self._letters) + 1
        self._arcs = [self._of_mode(branch.target) for branch in branches]
        self.count = sum(len(sources) for sources, _, _ in self._arcs)

    def _of_mode(self, mode: int) -> tuple[np.ndarray, np.ndarray, sparse.coo_array]:
        """The source and the target row of each arc, and the gates that open it."""
        moves, offset = [np.array([[self.rows - 1], [self.rows - 1], [self.width - 1]])], 0
        for block, letters in zip(self._refinement.blocks, self._letters, strict=True):
            sources, gates = np.meshgrid(block.rows, offset + np.arange(letters), indexing="ij")
            moves.append(np.stack([sources, block.table[mode], gates]).reshape(3, -1))
            offset += letters
        sources, targets, gates = np.concatenate(moves, 1)
        pairs, arc = np.unique(targets * self.rows + sources, return_inverse=True)
        return (
            pairs % self.rows,
            pairs // self.rows,
            sparse.coo_array((np.ones(len(arc)), (arc, gates))),
        )

    def gates(self, x: jax.Array, u: Any) -> jax.Array:
        """Each branch's gates at one state, joined, and last whether a signal is undefined."""
        plant, gates, defined = self._refinement.plant, [], jnp.array(True)
        for guard, branch in zip(jnp.nan_to_num(plant.guards(x, u)), plant.branches, strict=True):
            letters, known = self._refinement.letters(x, u, branch.target)
            opened = [
                jnp.arange(count) == at for at, count in zip(letters, self._letters, strict=True)
            ]
            gates.append(guard * jnp.concatenate([*opened, jnp.ones(1, bool)]))
            defined &= known
        return jnp.concatenate([*gates, ~defined[None]]).astype(default_float())

    def shares(self, gates: jax.Array) -> list[jax.Array]:
        """From gates of shape (gates, nodes), each branch's share of each node for each arc."""
        shares = []
        for i, (sources, _, opens) in enumerate(self._arcs):
            arc, gate = opens.coords
            own = gates[i * self.width : (i + 1) * self.width]
            if self.count <= MAX_UNROLLED:
                shares.append(jnp.stack([own[gate[arc == a]].sum(0) for a in range(len(sources))]))
            else:
                shares.append(jax.ops.segment_sum(own[gate], arc, len(sources)))
        return shares

    def move(
        self, priors: list[jax.Array], weights: list[jax.Array], shares: list[jax.Array]
    ) -> jax.Array:
        """The mass of each flow after the step, of shape (flows, rows, runs, nodes).

        Args:
            priors: each mode's mass, of shape (rows, runs, nodes).
            weights: each branch's normalised likelihood, of shape (runs, nodes).
            shares: as `shares` gives them.
        """
        flows: dict[Any, Any] = dict.fromkeys(self.flows, 0)
        branches = self._refinement.plant.branches
        for branch, weight, share, (sources, targets, _) in zip(
            branches, weights, shares, self._arcs, strict=True
        ):
            prior = priors[branch.source]
            if self.count <= MAX_UNROLLED:
                rows = [jnp.zeros_like(weight)] * self.rows
                for arc, (source, target) in enumerate(zip(sources, targets, strict=True)):
                    rows[target] = rows[target] + prior[source] * share[arc]
                moved = jnp.stack([row * weight for row in rows])
            else:
                carried = prior[sources] * share[:, None]
                moved = weight * jax.ops.segment_sum(
                    carried, targets, self.rows, indices_are_sorted=True
                )
            flows[branch.transition, branch.target] += moved
        return jnp.stack(list(flows.values()))
