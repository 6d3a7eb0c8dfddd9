"""Why a step could not be computed, and what each `on_error` policy does about it."""

from enum import IntEnum
from typing import Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.core.arrays import is_traced

OnError = Literal["raise", "nan", "skip"]

PATIENCE = 3
"""The unusable readings in a row that are skipped. One more, and the run is `LOST`."""


class Status(IntEnum):
    """The outcome of one step. Traces hold these as integers, and 0 means that all is well.

    >>> Status(0)
    <Status.OK: 0>
    """

    OK = 0
    IMPOSSIBLE_READING = 1
    OUT_OF_BOUNDS = 2
    GRID_TOO_COARSE = 3
    PARTICLES_COLLAPSED = 4
    INVALID_MODEL = 5
    LOST = 6

    @property
    def message(self) -> str:
        """The cause and the remedy, in a sentence or two."""
        return _MESSAGES[self]


_MESSAGES = {
    Status.OK: "all is well",
    Status.IMPOSSIBLE_READING: (
        "the model rules this reading out, or all but does. Check the log, the sensor model and "
        'any `bounds`, or skip such readings with on_error="skip"'
    ),
    Status.OUT_OF_BOUNDS: (
        "the state may have left the grid's bounds. Widen `bounds`, or use a ParticleFilter"
    ),
    Status.GRID_TOO_COARSE: (
        "the grid is too coarse for the noise or for a predicate's boundary. Raise `points`, "
        "narrow `bounds`, give typical `inputs` if the noise depends on them, or switch JAX to "
        "float64 if the noise is tiny beside the state"
    ),
    Status.PARTICLES_COLLAPSED: (
        "the particles collapsed, with too few left to explain the reading. Check the reading "
        "and the model, or raise `particles`"
    ),
    Status.INVALID_MODEL: (
        "the model gave no valid distribution or signal. Check the input for NaN, and the "
        "model's parameters"
    ),
    Status.LOST: (
        f"more than {PATIENCE} readings in a row were unusable, so the plant has been lost. "
        "Correct the model or its bounds, and start again from `init`"
    ),
}


class StepError(ValueError):
    """A step that could not be computed, with its `status`, its `step` and its `run`.

    `run` is None for a single log.
    """

    def __init__(self, status: Status, step: int, run: int | None = None, detail: str = ""):
        self.status, self.step, self.run, self.detail = status, step, run, detail
        place = f"step {step}" if run is None else f"run {run}, step {step}"
        super().__init__(f"{place}{f' ({detail})' if detail else ''}: {status.message}")

    def __reduce__(self) -> tuple:
        return type(self), (self.status, self.step, self.run, self.detail)


def check_on_error(on_error: str) -> None:
    """Refuse an unknown policy."""
    if on_error not in get_args(OnError):
        raise ValueError(f'on_error must be "raise", "nan" or "skip", not {on_error!r}')


def track_failures(
    status: jax.Array,
    missing: jax.Array,
    streak: jax.Array,
    failure: jax.Array,
    skip: bool | jax.Array,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Apply the failure policy to one step, elementwise.

    Args:
        status: what went wrong with this step's reading, if anything.
        missing: whether there was no reading, which neither lengthens nor ends a streak.
        streak: the unusable readings in a row so far.
        failure: the status that ended the run, or 0 while it goes on.
        skip: whether an unusable reading counts as missing. Otherwise it ends the run.

    Returns:
        The status to report, and the new `streak` and `failure`. Results are NaN wherever
        `failure` is not 0.
    """
    streak = jnp.where(status != 0, streak + 1, jnp.where(missing, streak, 0))
    ending = jnp.where(skip, jnp.where(streak > PATIENCE, int(Status.LOST), 0), status)
    failure = jnp.where(failure != 0, failure, ending).astype(failure.dtype)
    return jnp.where(failure != 0, failure, status).astype(status.dtype), streak, failure


def raise_first_failure(status: jax.Array | np.ndarray) -> None:
    """Raise `StepError` for the first failed step in `status`, of shape ([runs,] time).

    Under a JAX transformation nothing can be raised, and the NaN results stand.
    """
    if is_traced(status):
        return
    codes = np.asarray(status)
    if codes.any():
        *run, step = np.unravel_index(np.argmax(codes != 0), codes.shape)
        raise StepError(Status(int(codes[(*run, step)])), int(step), int(run[-1]) if run else None)
