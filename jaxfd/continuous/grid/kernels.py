"""Moving mass from one step's nodes to the next: the dynamics in equation (9) of Chen and Kumar.

The kernel holds the mass that each node sends to each other. A small one is formed whole, and a
large one is worked out a tile at a time. Both have the same methods.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.continuous.grid.masses import factors, masses, outer_product, window
from jaxfd.continuous.grid.nodes import Nodes, mesh
from jaxfd.continuous.grid.sharpness import bulk
from jaxfd.continuous.noise import Noise
from jaxfd.continuous.system import Transition
from jaxfd.core.arrays import matmul
from jaxfd.core.types import Array, Inputs, Shape


class Motion(NamedTuple):
    """What one step's kernels are worked out from.

    Attributes:
        source: each axis at the step before.
        target: each axis at this step.
        input: the input that moves the state.
        first: whether this is the first step, at which all mass goes to `start`.
        start: the initial distribution's mass at each target node.
    """

    source: list[Nodes]
    target: list[Nodes]
    input: Inputs
    first: Array
    start: jax.Array


@dataclass(frozen=True)
class DenseKernel:
    """A matrix for each transition, which serves every run and every step with the same input.

    Attributes:
        cells: whether the nodes are plain cells, over which a rough density is averaged.
    """

    cells: bool
    whole: ClassVar[bool] = True

    def prepare(self, transitions: Sequence[Transition], motion: Motion) -> list[jax.Array]:
        """The matrices, from each source node to each target node."""
        states = mesh([nodes.states for nodes in motion.source])

        def row(transition: Transition, x: jax.Array) -> jax.Array:
            return masses(transition(x, motion.input), motion.target, self.cells)

        matrices = [jax.vmap(partial(row, transition))(states) for transition in transitions]
        return [jnp.where(motion.first, motion.start, matrix) for matrix in matrices]

    def apply(
        self,
        transitions: Sequence[Transition],
        prepared: list[jax.Array],
        which: int,
        parts: list[jax.Array],
        spans: list[slice],
    ) -> list[jax.Array]:
        """Move parts of shape (runs, rows, nodes in its span) by one transition, onto all nodes."""
        return [product(x, prepared[which][span]) for x, span in zip(parts, spans, strict=True)]

    def working_size(self, rows: int, joint: bool) -> int:
        """The numbers that it holds while it works, beside what it has prepared."""
        return 0


def product(mass: jax.Array, kernel: jax.Array) -> jax.Array:
    """`mass @ kernel`. For one row a sum is quicker on a CPU than a product at full precision."""
    if mass.size == len(kernel):
        return (mass[..., None] * kernel).sum(-2)
    return matmul(mass.reshape(-1, len(kernel)), kernel).reshape(*mass.shape[:-1], -1)


@dataclass(frozen=True)
class TiledKernel:
    """Each tile of source nodes moves its mass into the window of nodes that it can reach.

    Empty tiles are passed over, so the work follows the belief and not the bounds.

    Attributes:
        cells: as in `DenseKernel`.
        tile: the shape of a block of source nodes.
        window: the shape of the block of target nodes that one tile can reach.
        cutoff: the mass that counts as none.
        differentiable: whether to loop over all tiles, which `grad` needs, or the occupied alone.
    """

    cells: bool
    tile: Shape
    window: Shape
    cutoff: float
    differentiable: bool = False
    whole: ClassVar[bool] = False

    def prepare(self, transitions: Sequence[Transition], motion: Motion) -> Motion:
        """Nothing is worked out before the belief is known."""
        return motion

    def apply(
        self,
        transitions: Sequence[Transition],
        prepared: Motion,
        which: int,
        parts: list[jax.Array],
        spans: list[slice],
    ) -> list[jax.Array]:
        """As in `DenseKernel`, for parts that span all nodes."""
        source, target, u, first, start = prepared
        mass = jnp.concatenate(parts, 1)
        rows = jnp.where(first, 0.0, mass).reshape(-1, mass.shape[-1])
        moved = self._move(rows, lambda x: transitions[which](x, u), source, target)
        moved = jnp.where(first, mass[..., :1] * start, moved.reshape(mass.shape))
        return list(jnp.split(moved, np.cumsum([part.shape[1] for part in parts])[:-1], 1))

    def working_size(self, rows: int, joint: bool) -> int:
        """As in `DenseKernel`. Unless the noise is `joint`, the first axis is taken apart."""
        reached = math.prod(self.window if joint else (rows, *self.window[1:]))
        return 3 * math.prod(self.tile) * reached

    def _move(
        self,
        mass: jax.Array,
        model: Callable[[jax.Array], Noise],
        source: list[Nodes],
        target: list[Nodes],
    ) -> jax.Array:
        """The product of mass, of shape (rows, nodes), with the kernel."""
        rows, shape = len(mass), tuple(len(nodes.states) for nodes in source)
        padding = [(0, -size % tile) for size, tile in zip(shape, self.tile, strict=True)]
        states = [jnp.pad(n.states, pad, "edge") for n, pad in zip(source, padding, strict=True)]
        mass = jnp.pad(mass.reshape(rows, *shape), [(0, 0), *padding])
        counts = [len(line) // tile for line, tile in zip(states, self.tile, strict=True)]
        corners = np.indices(counts, np.int32).reshape(len(shape), -1).T * np.int32(self.tile)
        by_tile = jnp.abs(mass).max(0).reshape(np.ravel([counts, self.tile], "F"))
        occupied = by_tile.max(range(1, 2 * len(shape), 2)).ravel() > self.cutoff
        zero = jnp.int32(0)

        def move(corner: jax.Array) -> tuple[jax.Array, jax.Array]:
            xs = mesh(list(map(jax.lax.dynamic_slice_in_dim, states, corner, self.tile)))
            starts = self._aim(model, xs, target)
            lines = list(map(window, target, starts, self.window))
            parts = jax.vmap(lambda x: factors(model(x), lines, self.cells))(xs)
            held = jax.lax.dynamic_slice(mass, (zero, *corner), (rows, *self.tile))
            held = held.reshape(rows, -1)
            if len(parts) > 1 and rows < self.window[-1] / 2:
                held = reduce(outer_product, parts[:-1], held.T).T
            else:
                parts = [reduce(outer_product, parts)]
            return matmul(held, parts[-1]).reshape(rows, *self.window), jnp.stack(starts)

        def add(total: jax.Array, moved: jax.Array, starts: jax.Array) -> jax.Array:
            there = jax.lax.dynamic_slice(total, (zero, *starts), moved.shape)
            return jax.lax.dynamic_update_slice(total, there + moved, (zero, *starts))

        @jax.checkpoint
        def maybe(used: jax.Array, corner: jax.Array) -> tuple[jax.Array, jax.Array]:
            nothing = jnp.zeros((rows, *self.window), mass.dtype), jnp.zeros_like(corner)
            return jax.lax.cond(used, move, lambda _: nothing, corner)

        total = jnp.zeros((rows, *shape), mass.dtype)
        if self.differentiable:
            total, _ = jax.lax.scan(
                lambda total, tile: (add(total, *maybe(*tile)), None), total, (occupied, corners)
            )
        else:
            used = jnp.asarray(corners)[jnp.nonzero(occupied, size=len(corners))]
            total = jax.lax.fori_loop(0, occupied.sum(), lambda i, t: add(t, *move(used[i])), total)
        return total.reshape(rows, math.prod(shape))

    def _aim(
        self, model: Callable[[jax.Array], Noise], xs: jax.Array, target: list[Nodes]
    ) -> list[jax.Array]:
        """Where the window starts on each axis, so that it is centred on what `xs` can reach."""
        lows, highs = jax.lax.stop_gradient(jax.vmap(lambda x: bulk(model(x), self.cutoff))(xs))
        ends = jnp.stack([jnp.nanmin(lows, 0), jnp.nanmax(highs, 0)], -1)
        starts = []
        for nodes, end, size in zip(target, ends, self.window, strict=True):
            centred = (jnp.searchsorted(nodes.places, end).sum(dtype=jnp.int32) - size) // 2
            starts.append(jnp.clip(centred, 0, len(nodes.places) - size))
        return starts
