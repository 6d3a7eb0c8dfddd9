"""What the monitors read of a linear plant's state, which is all that a draw must remember."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from scipy.linalg import qr

from jaxfd.continuous.dependence import Depends, arbitrary, with_stand_ins
from jaxfd.continuous.gaussian.matrices import Affine, moves_at
from jaxfd.continuous.linearity import directions_of
from jaxfd.continuous.monitored import MonitoredPlant
from jaxfd.continuous.system import Plant
from jaxfd.core.arrays import default_float, is_traced, repeat_leading
from jaxfd.core.pytrees import Structure
from jaxfd.core.types import Array, Inputs

MAX_LASTING = 3
"""The most lasting predicates of one monitor. Each doubles the work of replaying it."""

PROBES = 16


@dataclass(frozen=True, eq=False)
class Watch(Structure):
    """The features of the state, and the predicates that need no memory.

    A *lasting* predicate reads only state variables that never change. Learning about those changes
    its truth at all past steps alike. So each draw runs its monitor once for each *case*, a way
    that the lasting predicates could fall, and its present state says which case counts.

    Attributes:
        features: a row for each linear function of the state that the other predicates read.
        pivots: for each feature, a state variable that no other feature has in it.
        lasting: for each monitor, the indices of its lasting predicates.
        constants: which state variables those read.
    """

    features: np.ndarray
    pivots: list[int]
    lasting: list[list[int]]
    constants: np.ndarray

    @property
    def reads_state(self) -> bool:
        """Whether there is anything to draw."""
        return bool(self.pivots or self.constants.any())

    def state(self, features: jax.Array) -> jax.Array:
        """A flat state that has these features."""
        own = dict(zip(self.pivots, features, strict=True))
        zero = jnp.zeros((), features.dtype)
        return jnp.stack([own.get(i, zero) for i in range(len(self.constants))])

    def cases(self, monitor: int) -> tuple[np.ndarray, np.ndarray]:
        """A monitor's lasting predicates, and their truth in each case."""
        own = np.array(self.lasting[monitor], int)
        return own, np.arange(2 ** len(own))[:, None] >> np.arange(len(own)) & 1 > 0


def watch_of(model: MonitoredPlant, trust_constants: bool = True) -> Watch:
    """Read a model's predicates."""
    plant, n = model.plant, model.plant.dimensions
    counts = [len(block.monitor.predicates) if block.monitor else 0 for block in model.blocks]
    steady = _steady_states(model) if trust_constants and any(counts) else np.zeros(n, bool)
    rows, constants = [np.zeros((0, n))], np.zeros(n, bool)
    lasting: list[list[int]] = [[] for _ in counts]
    for index, (count, own) in enumerate(zip(counts, lasting, strict=True)):
        for which in range(count) if steady.any() else [None] * bool(count):
            program = model.program(partial(_truth, index, which))
            found = directions_of(program, plant.state_shape, plant.input_template)
            read, alone = found.any(0), Depends.INPUT not in program.depends
            if read.any() and steady[read].all() and alone and len(own) < MAX_LASTING:
                own.append(which or 0)
                constants |= read
            else:
                rows.append(found)
    return Watch(*_basis(np.concatenate(rows)), lasting, constants)


def _truth(
    index: int, which: int | None, model: MonitoredPlant, x: jax.Array, u: Inputs
) -> list[jax.Array]:
    """One predicate or all, in a mode that counts as an input since it may change."""
    monitor, mode = model.monitor(index), jnp.ravel(jax.tree.leaves(u)[0]).sum().astype(int)
    values = model.plant.signals_at(x, u, mode) | monitor.constants
    chosen = monitor.predicates if which is None else [monitor.predicates[which]]
    return [predicate.truth(values) for predicate in chosen]


def _basis(rows: np.ndarray) -> tuple[np.ndarray, list[int]]:
    """The fewest rows that span these, each with a 1 in a column of its own."""
    rows = rows[rows.any(1)]
    if not len(rows):
        return rows, []
    rows = rows / np.abs(rows).max(1, keepdims=True)
    used = np.abs(rows).max(0)
    rank = np.linalg.matrix_rank(rows / np.where(used > 0, used, 1), rtol=1e-6)
    pivots = np.sort(qr(rows, pivoting=True)[2][:rank])
    if rank == np.count_nonzero(used):
        return np.eye(len(used))[used > 0], np.flatnonzero(used).tolist()
    return np.linalg.lstsq(rows[:, pivots], rows)[0], pivots.tolist()


def stays(moves: Affine) -> Array:
    """Which state variables none of some stacked moves changes."""
    still = (moves.slope == np.eye(moves.slope.shape[-1])) & (moves.root == 0)
    return (still.all(-1) & (moves.offset == 0)).reshape(-1, still.shape[-1]).all(0)


def _steady_states(model: MonitoredPlant) -> np.ndarray:
    """Those that stay under some inputs and parameters. Each step checks its own."""
    plant, rng = model.plant, np.random.default_rng(0)
    plant = jax.tree.map(lambda x: np.full(x.shape, 0.3) if is_traced(x) else x, plant)
    inputs = jax.tree.map(lambda u: np.abs(arbitrary(rng, u, PROBES)), plant.input_template)
    params = repeat_leading(with_stand_ins(plant.params), (PROBES,))
    params = jax.tree.map(
        lambda p: (p + (p == 0) * rng.random(p.shape)).astype(default_float()), params
    )
    with jax.core.eval_context():
        return np.asarray(_stay_at(plant, params, inputs))


@jax.jit
def _stay_at(plant: Plant, params: object, inputs: Inputs) -> Array:
    return stays(jax.vmap(lambda p, u: moves_at(plant._with(_params=p), u))(params, inputs))
