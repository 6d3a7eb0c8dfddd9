"""Gradient descent on a soft loss that is made sharper as it goes."""

from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np
import optax
from tqdm.auto import tqdm

from jaxfd.core.types import PyTree, Scalar, T
from jaxfd.evaluate.intervals import as_count, check_share

COLDEST = 0.05
"""The last width of a soft decision, in log-odds."""


def anneal(
    loss: Callable[[T, PyTree, Scalar, int], jax.Array],
    parameters: T,
    data: PyTree,
    optimizer: optax.GradientTransformation | None,
    iterations: int,
    warmest: float = 0.5,
) -> Iterator[tuple[T, float]]:
    """Minimise `loss(parameters, data, temperature, iteration)` as the temperature falls.

    Yields the parameters that each iteration reaches, and the loss that it started from. Where
    that loss or its gradient is not finite, it yields the parameters concerned with NaN, and ends.
    """
    iterations = as_count("iterations", iterations)
    if optimizer is None:
        # A short memory keeps the steps long where the loss flattens out.
        rate = optax.cosine_decay_schedule(20 * warmest / max(iterations, 50), iterations)
        optimizer = optax.adam(rate, b2=0.9)
    solver = optax.with_extra_args_support(optimizer)

    state, data = solver.init(parameters), jax.device_put(data)
    lookahead = isinstance(state, optax.LookaheadState)  # which keeps two sets of parameters
    held = optax.LookaheadParams.init_synced(parameters) if lookahead else parameters

    @jax.jit
    def update(held: PyTree, state: optax.OptState, *given: PyTree) -> PyTree:
        def value_fn(parameters: T) -> jax.Array:
            return loss(parameters, *given)

        value, grad = jax.value_and_grad(value_fn)(held.fast if lookahead else held)
        extra = {"value": value, "grad": grad, "value_fn": value_fn}
        change, state = solver.update(grad, state, held, **extra)
        return optax.apply_updates(held, change), state, value, optax.tree.norm(grad)

    temperatures = np.geomspace(warmest, COLDEST, iterations).tolist()
    for iteration, temperature in enumerate(tqdm(temperatures, disable=None, delay=2, leave=False)):
        reached, state, value, slope = update(held, state, data, temperature, iteration)
        if not np.isfinite([value, slope]).all():
            yield parameters, np.nan
            return
        held, parameters = reached, reached.fast if lookahead else reached
        yield parameters, float(value)


def waypoints(path: Sequence[T]) -> Sequence[T]:
    """About twenty points of a descent, the last one first."""
    return path[::-1][:: -(-len(path) // 20)]


def split_runs(runs: int, held_out: float) -> tuple[slice, slice]:
    """The runs to tune on, and the last ones, which are kept for the report."""
    check_share("held_out", held_out)
    split = runs - round(held_out * runs)
    if min(split, runs - split) < 2:
        raise ValueError(f"{runs} runs are too few to tune on some and hold out others: give more")
    return slice(split), slice(split, None)


def check_costs(costs: PyTree) -> None:
    """Refuse costs that would reward an error."""
    values = np.array(jax.tree.leaves(costs), float)
    if not np.all(np.isfinite(values) & (values >= 0)):
        raise ValueError(f"costs must be finite and not negative, but got {values}")
