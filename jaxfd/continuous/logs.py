"""Users' readings and inputs, checked and brought to the axes (runs, time, ...)."""

import math
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.continuous.system import Plant
from jaxfd.core.arrays import default_float, is_traced


class Batch(NamedTuple):
    """A batch of logs.

    Attributes:
        batch: the batch axes as they were given.
        readings: of shape (runs, time, components).
        inputs: with leaves of shape (runs, time, ...), or (1, time, ...) if the runs share them.
        active: of shape (runs, time), false after a log's end. None if all run to the end.
    """

    batch: tuple[int, ...]
    readings: Any
    inputs: Any
    active: Any


def library(*trees: Any) -> Any:
    """NumPy where it can serve, since each JAX operation on a new shape is a compilation."""
    return jnp if is_traced(trees) else np


def reshape_leading(tree: Any, old: tuple[int, ...], new: tuple[int, ...]) -> Any:
    """Reshape the leading axes of every leaf."""
    return jax.tree.map(lambda leaf: leaf.reshape(new + leaf.shape[len(old) :]), tree)


def as_numbers(values: Any, what: str) -> Any:
    """An array from an array, a list or a pandas column or frame, with NaN for what is missing."""
    if isinstance(values, float | int | np.number):
        return np.asarray(values, float)
    if isinstance(values, jax.Array | list | tuple) and is_traced(values):
        return jnp.asarray(values)
    try:
        if isinstance(values, np.ma.MaskedArray):
            return values.astype(float).filled(np.nan)
        if hasattr(values, "to_numpy") and hasattr(values, "isna"):
            if np.asarray(values).dtype.kind in "mM":
                raise TypeError("times are not numbers")
            return values.astype("Float64").to_numpy(float, na_value=np.nan)
        return np.asarray(values, float)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{what} must be an array of numbers ({error}). Use NaN for a missing reading, and "
            "pad logs of different lengths to one, giving `lengths`"
        ) from None


def as_inputs(plant: Plant, us: Any) -> tuple[Any, tuple[int, ...]]:
    """The inputs in the model's own types, and the shape of their leading axes."""
    template = plant.input_template
    if not isinstance(template, dict):
        if isinstance(us, Mapping):
            raise ValueError("the inputs are a dict, so the System needs a dict as `example_input`")
        leaf, lead = _as_input(us, template, "the inputs")
        return leaf, lead
    pandas = sys.modules.get("pandas")
    if not (
        isinstance(us, Mapping) or (pandas and isinstance(us, pandas.DataFrame | pandas.Series))
    ):
        raise ValueError(f"the inputs must be a dict or a data frame with {list(template)}")
    if absent := [name for name in template if name not in us]:
        raise ValueError(f"the inputs lack {absent}")
    named = {name: _as_input(us[name], like, f"input {name!r}") for name, like in template.items()}
    try:
        lead = np.broadcast_shapes(*(own for _, own in named.values()))
    except ValueError:
        found = {name: own for name, (_, own) in named.items()}
        raise ValueError(f"the inputs differ in their runs or steps: {found}") from None
    return {
        name: library(leaf).broadcast_to(leaf, lead + template[name].shape)
        for name, (leaf, _) in named.items()
    }, lead


def _as_input(values: Any, like: np.ndarray, what: str) -> tuple[Any, tuple[int, ...]]:
    values = as_numbers(values, what)
    lead = values.shape[: values.ndim - like.ndim]
    if values.shape != lead + like.shape:
        raise ValueError(
            f"{what} of shape {values.shape} must end in {like.shape}, as `example_input` does"
        )
    if like.dtype.kind == "f":
        return values.astype(default_float()), lead
    if (
        not is_traced(values)
        and (np.nan_to_num(values, nan=0.5).astype(like.dtype) != values).any()
    ):
        kind = "true or false" if like.dtype == bool else "whole numbers"
        raise ValueError(f"{what} must be {kind}, since the model uses them so")
    return values.astype(like.dtype), lead


def no_inputs(plant: Plant, lead: tuple[int, ...]) -> Any:
    """What stands in for the inputs of a plant that has none."""
    return jax.tree.map(lambda like: np.broadcast_to(like, lead + like.shape), plant.input_template)


def as_readings(plant: Plant, observations: Any) -> tuple[Any, tuple[int, ...]]:
    """The readings with one flat last axis, and the shape of their leading axes."""
    readings, shape = as_numbers(observations, "the readings"), plant.reading_shape
    if shape == () and getattr(observations, "columns", None) is not None:
        if readings.shape[1] != 1:
            raise ValueError(
                f"the model has one reading, and the frame {readings.shape[1]} columns"
            )
        readings = readings[:, 0]
    if shape == (1,) and readings.shape[-1:] != (1,):
        readings = readings[..., None]
    lead = readings.shape[: readings.ndim - len(shape)]
    if readings.shape != lead + shape:
        raise ValueError(f"readings of shape {readings.shape} must end in the model's {shape}")
    with np.errstate(over="ignore"):
        readings = readings.reshape(*lead, math.prod(shape)).astype(default_float())
    for group in () if is_traced(readings) else plant.inseparable:
        missing = np.isnan(readings[..., group])
        if (partial := missing.any(-1) & ~missing.all(-1)).any():
            raise ValueError(
                f"the reading at {np.argwhere(partial)[0].tolist()} is partly missing, which needs "
                "components that are independent or jointly normal: set all of it to NaN"
            )
    return readings, lead


def read_log(plant: Plant, observations: Any, us: Any, lengths: Any) -> Batch:
    """Check that readings, inputs and lengths belong together."""
    readings, lead = as_readings(plant, observations)
    if not lead:
        raise ValueError("the readings need a time axis: for one reading, use `step`")
    batch, steps, runs = lead[:-1], lead[-1], math.prod(lead[:-1])
    inputs, given = (no_inputs(plant, (steps,)), (steps,)) if us is None else as_inputs(plant, us)
    if given not in ((steps,), lead):
        raise ValueError(
            f"the readings have the axes {lead}, read as (runs, time) or (time,), and the inputs "
            f"{given}: give one input for each step, shared by the runs or for each of them"
        )
    copies = math.prod(given[:-1])
    inputs = jax.tree.map(lambda u: u.reshape(copies, steps, *u.shape[len(given) :]), inputs)
    if (
        copies > 1
        and not is_traced(inputs)
        and all((u == u[:1]).all() for u in jax.tree.leaves(inputs))
    ):
        inputs = jax.tree.map(lambda u: u[:1], inputs)
    readings = readings.reshape(runs, steps, readings.shape[-1])
    if lengths is None:
        return Batch(batch, readings, inputs, None)

    lengths = as_numbers(lengths, "`lengths`")
    if lengths.shape != batch or not (
        is_traced(lengths) or np.isin(lengths, np.arange(steps + 1)).all()
    ):
        raise ValueError(f"`lengths` must have shape {batch}, and be whole numbers up to {steps}")
    active = library(lengths).arange(steps) < lengths.reshape(runs, 1)
    readings = library(readings, active).where(active[..., None], readings, np.nan)
    return Batch(batch, readings, inputs, active)
