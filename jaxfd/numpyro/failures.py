"""Telling the user about likelihoods that fail inside a compiled sampler."""

import itertools
import warnings
from collections import defaultdict
from typing import Any

import jax
import jax.numpy as jnp

from jaxfd.core.arrays import is_traced
from jaxfd.core.status import Status

_NONE = 2**31 - 1


class LikelihoodWarning(RuntimeWarning):
    """The likelihood could not be computed for some parameters that a sampler tried.

    It comes at the first failure of each kind, and again at the 10th, the 100th and so on. To
    stop at once instead, make it an error:

    >>> import warnings
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", fd.LikelihoodWarning)
    """


def report_failures(status: Any) -> None:
    """Warn of the earliest failure in `status`, with time on its last axis.

    A sampler takes NaN for a point outside the posterior, so silence would truncate it. The host
    is called only when something has failed, under `vmap` too.
    """
    if not jnp.size(status):
        return
    step = jnp.arange(jnp.shape(status)[-1], dtype=jnp.int32)
    code = _least(jnp.where(status != 0, step * len(Status) + status, _NONE).astype(jnp.int32))
    counts: dict = defaultdict(lambda: itertools.count(1))

    def warn(code: Any) -> None:
        step, cause = divmod(int(code), len(Status))
        count = next(counts[cause])
        if str(count).rstrip("0") == "1":
            # With no registry, Python does not hide it as a repeat of an earlier fit's warning.
            warnings.warn_explicit(
                _message(Status(cause), step, count), LikelihoodWarning, "jaxfd", 0
            )

    if is_traced(code):
        jax.lax.cond(code != _NONE, lambda: jax.debug.callback(warn, code), lambda: None)
    elif code != _NONE:
        warn(code)


def _message(status: Status, step: int, count: int) -> str:
    if count > 1:
        return f"the likelihood has now failed {count} times ({status.name}): {status.message}"
    return (
        f"the likelihood failed at step {step} for parameters that were tried ({status.name}): "
        f"{status.message}. Such parameters are rejected, so the posterior may be cut off. "
        "NUTS counts each as a divergence: if it reports none, only its warm-up strayed there. "
        "Under SVI the loss is NaN"
    )


@jax.custom_batching.custom_vmap
def _least(codes: jax.Array) -> jax.Array:
    """The minimum, over the axes of any enclosing `vmap` too, so that `cond` stays a branch."""
    return codes.min()


@_least.def_vmap
def _least_of_batch(size: int, batched: list, codes: jax.Array) -> tuple[jax.Array, bool]:
    return _least(codes), False
