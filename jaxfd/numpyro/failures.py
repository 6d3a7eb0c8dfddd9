"""Telling the user about likelihoods that fail inside a compiled sampler."""

import itertools
import warnings
from collections import defaultdict
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.core.arrays import is_traced
from jaxfd.core.status import Status
from jaxfd.numpyro.phases import Phase, current_phase

FAILED_STARTS = 50
"""NumPyro tries 100 starts for a fit. Once so many have failed, the user hears why."""

_NONE = 2**31 - 1

_OUTCOMES = {
    Phase.START: "for most of the starting points that NumPyro tried",
    Phase.CHAIN: "after the warm-up, so the posterior is cut off there and cannot be trusted",
    Phase.OTHER: "and is NaN. A fit that meets this is lost, or cut off there",
}
_SKIPPED = "and skipped that reading, which favours the parameters that cannot explain it"
_RULED_OUT = (
    "the model rules a reading out, or all but does. Check the log, the sensor model and any "
    "`bounds`, and mark a bad reading as missing. The detector's `run` shows where it is"
)


class LikelihoodWarning(RuntimeWarning):
    """The likelihood could not be computed for parameters that matter to a fit.

    It comes at the first failure of each kind, and again at the 10th, the 100th and so on. What
    NUTS or HMC tries in its warm-up does not count. To stop at once instead, make it an error:

    >>> import warnings
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", fd.LikelihoodWarning)
    """


def report_failures(log_likelihood: Any, status: Any) -> None:
    """Warn of the earliest failure in `status`, of shape (runs, time).

    A sampler takes NaN for a point outside the posterior, so silence would truncate it. The host
    is called only when something has failed, under `vmap` too.
    """
    if not jnp.size(status):
        return
    phase, kept = current_phase()
    # A likelihood of 0 is an answer, unless it bars a start. One with a reading skipped bars none.
    skipped = jnp.isfinite(log_likelihood)[:, None]
    matters = ~skipped if phase is Phase.START else (log_likelihood != -jnp.inf)[:, None] & kept
    steps = jnp.shape(status)[-1]
    codes = (jnp.arange(steps) * len(Status) + status) * 2 + skipped
    code = _least(jnp.where((status != 0) & matters, codes, _NONE).astype(jnp.int32))
    counts: dict = defaultdict(lambda: itertools.count(1))

    def warn(code: Any) -> None:
        step, cause, skip = np.unravel_index(int(code), (steps, len(Status), 2))
        if phase is Phase.START:
            count, due = 1, next(counts[phase]) == FAILED_STARTS
        else:
            count = next(counts[cause])
            due = str(count).rstrip("0") == "1"
        if due:
            place = f" at step {step}" if steps > 1 else ""
            first = f"failed{place} {_SKIPPED if skip else _OUTCOMES[phase]}"
            what = first if count == 1 else f"has now failed {count} times"
            failure = Status(int(cause))
            why = _RULED_OUT if failure is Status.IMPOSSIBLE_READING else failure.message
            text = f"the likelihood {what} ({failure.name}): {why}"
            # With no registry, Python does not hide it as a repeat of an earlier fit's warning.
            warnings.warn_explicit(text, LikelihoodWarning, "jaxfd", 0)

    if is_traced(code):
        jax.lax.cond(code != _NONE, lambda: jax.debug.callback(warn, code), lambda: None)
    elif code != _NONE:
        warn(code)


@jax.custom_batching.custom_vmap
def _least(codes: jax.Array) -> jax.Array:
    """The minimum, over the axes of any enclosing `vmap` too, so that `cond` stays a branch."""
    return codes.min()


@_least.def_vmap
def _least_of_batch(size: int, batched: list, codes: jax.Array) -> tuple[jax.Array, bool]:
    return _least(codes), False
