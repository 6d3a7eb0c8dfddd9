"""What the engines that draw random numbers share: their error, and the derivative they lack."""

from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.core.arrays import default_float, namespace
from jaxfd.core.types import Array, PyTree, Scalar

ISLANDS = 8
"""An engine that thins its hypotheses at random runs as this many filters that never meet."""

DEVIATIONS, STUDENT = 3.0, 3.5
"""An error is this many standard deviations if those are known, and this many if the islands
show them. The same draws serve many steps, so a 95% interval would fail on whole logs."""

HUGE = 1e15
"""A state of this size has run away."""

MAX_BYTES = 2**32
"""The most working memory that one run may need, and the most for the beliefs of a batch."""


def error_of_draws(p: Array, count: Scalar) -> Array:
    """That of the share of so many independent draws. At 0 it allows for a few that were missed."""
    xp = namespace(p, count)
    return DEVIATIONS * xp.sqrt((xp.abs(p * (1 - p)) + 2.25 / count) / count)


def error_of_islands(values: Array) -> Array:
    """That of the mean over the first axis."""
    return STUDENT * values.std(0, ddof=1) / len(values) ** 0.5


def as_size(name: str, value: int, least: int) -> int:
    """A user's number of draws, or the like."""
    if not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"`{name}` must be a whole number from {least} up, not {value!r}")
    return int(value)


def default_key(key: jax.Array | None) -> jax.Array:
    """The key that was given, or a fixed one."""
    with jax.core.eval_context():
        return jax.random.key(0) if key is None else key


def check_batch(runs: int, belief: PyTree, remedy: str) -> None:
    """Refuse so many runs if each has such a belief."""
    if runs * sum(leaf.nbytes for leaf in jax.tree.leaves(belief)) > MAX_BYTES:
        raise ValueError(
            f"the beliefs of {runs:,} runs pass the limit of {MAX_BYTES >> 30} GiB: {remedy}, or "
            "take fewer runs at a time, numbering them with `first_run`"
        )


@jax.custom_jvp
def no_derivative(values: PyTree) -> jax.Array:
    """Zero, and a refusal where a derivative would miss the draws that cross a limit."""
    return jnp.zeros((), default_float())


@no_derivative.defjvp
def _refuse_derivative(*_: object) -> NoReturn:
    raise ValueError(
        "a P(fault) that is counted from draws has no useful derivative in the dynamics or the "
        "requirement: use a GridFilter or fd.tune_design, or `likelihood` for the log-likelihood"
    )
