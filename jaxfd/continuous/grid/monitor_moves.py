"""Moving mass between modes and locations: the sets D(l -> l' | u) of Chen and Kumar."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.continuous.grid.storage import Band
from jaxfd.continuous.monitored import MonitoredPlant
from jaxfd.core.arrays import default_float

MAX_UNROLLED = 32
"""Up to this many arcs are written out one by one, which XLA fuses into one loop."""


class Moves(NamedTuple):
    """The source and target row of each arc, and a list of which gates open which arcs."""

    sources: np.ndarray
    targets: np.ndarray
    arcs: np.ndarray
    gates: np.ndarray


class MonitorMoves:
    """For each branch of the plant, the moves that its monitors can make.

    Attributes:
        bands: the parts of the belief.
        flows: the pairs (transition, mode). Branches that share one are added up.
        width: the gates of a branch: one for each letter of each monitor, and then its guard.
        count: the arcs of all branches.
    """

    def __init__(self, monitored: MonitoredPlant, bands: list[Band]) -> None:
        self._monitored, self.bands = monitored, bands
        self._branches = monitored.plant.branches
        self.flows = list(dict.fromkeys((b.transition, b.target) for b in self._branches))
        self._letters = [block.table.shape[2] for block in monitored.blocks]
        self.width = sum(self._letters) + 1
        self._moves = [self._into(branch.target) for branch in self._branches]
        self.count = sum(len(moves.sources) for moves in self._moves)

    def _into(self, mode: int) -> Moves:
        found, offset, rows = [], 0, self._monitored.rows
        for block, letters in zip(self._monitored.blocks, self._letters, strict=True):
            sources, gates = np.meshgrid(block.rows, offset + np.arange(letters), indexing="ij")
            found.append(np.stack([sources, block.table[mode], gates]).reshape(3, -1))
            offset += letters
        sources, targets, gates = np.concatenate(found, 1)
        pairs, arcs = np.unique(targets * rows + sources, return_inverse=True)
        return Moves(pairs % rows, pairs // rows, arcs, gates)

    def gates(self, x: jax.Array, u: Any) -> jax.Array:
        """Each branch's gates at one state, joined, and last whether a signal is undefined."""
        gates, defined = [], jnp.array(True)
        guards = jnp.nan_to_num(self._monitored.plant.guards(x, u))
        for guard, branch in zip(guards, self._branches, strict=True):
            letters, known = self._monitored.letters(x, u, branch.target)
            opened = [np.arange(n) == at for at, n in zip(letters, self._letters, strict=True)]
            gates.append(guard * jnp.concatenate([*opened, jnp.ones(1, bool)]))
            defined &= known
        return jnp.concatenate([*gates, ~defined[None]]).astype(default_float())

    def shares(self, gates: jax.Array, boost: jax.Array) -> list[jax.Array]:
        """For each branch, the share of each node's mass that takes each arc.

        Args:
            gates: of shape (gates, nodes).
            boost: a factor for each target row.
        """
        return [
            boost[moves.targets, None]
            * jax.ops.segment_sum(
                gates[i * self.width + moves.gates], moves.arcs, len(moves.sources)
            )
            for i, moves in enumerate(self._moves)
        ]

    def move(
        self, priors: list[list[jax.Array]], weights: list[jax.Array], shares: list[jax.Array]
    ) -> list[list[jax.Array]]:
        """Equation (8): each band of each flow after the step, as (runs, rows, nodes).

        Args:
            priors: each band of each mode, as (runs, rows, all nodes).
            weights: each branch's normalised likelihood, as (runs, all nodes).
            shares: as `shares` gives them.
        """
        flows: dict[Any, list[Any]] = {flow: [0] * len(self.bands) for flow in self.flows}
        for branch, moves, weight, share in zip(
            self._branches, self._moves, weights, shares, strict=True
        ):
            for i, band in enumerate(self.bands):
                gathered = self._gather(band, priors[branch.source], moves, share)
                flows[branch.transition, branch.target][i] += gathered * weight[:, None, band.nodes]
        return list(flows.values())

    def _gather(self, band: Band, prior: list[jax.Array], moves: Moves, share: jax.Array) -> Any:
        arcs = np.flatnonzero((moves.targets >= band.rows.start) & (moves.targets < band.rows.stop))
        if len(band.rows) > 1 and len(arcs) > MAX_UNROLLED:
            own, first = prior[self.bands.index(band)], band.rows.start
            carried = jnp.swapaxes(own, 0, 1)[moves.sources[arcs] - first] * share[arcs, None]
            sums = jax.ops.segment_sum(carried, moves.targets[arcs] - first, len(band.rows), True)
            return jnp.swapaxes(sums, 0, 1)
        sources = {
            row: (part, row - held.rows.start)
            for held, part in zip(self.bands, prior, strict=False)
            for row in held.rows
        }
        rows = dict.fromkeys(band.rows, jnp.zeros_like(prior[0][:, 0, band.nodes]))
        for arc in arcs:
            part, row = sources[moves.sources[arc]]
            rows[moves.targets[arc]] += part[:, row, band.nodes] * share[arc, band.nodes]
        return jnp.stack(list(rows.values()), 1)
