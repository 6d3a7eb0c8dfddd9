"""Checks on the signals and constants that a user hands to a monitor."""

import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxfd.core.arrays import default_float, is_traced
from jaxfd.logic.alphabet import Constants
from jaxfd.logic.machine import closest
from jaxfd.logic.predicates import Extents

Signals = Mapping[str, Any]


def as_constants(mapping: Mapping[str, Any] | None, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Constants as Python floats or traced scalars."""
    if twice := sorted(set(mapping or {}) & set(keywords)):
        raise ValueError(f"the constant '{twice[0]}' is given twice")
    constants = {}
    for name, value in {**(mapping or {}), **keywords}.items():
        traced = is_traced(value)
        if np.shape(value) == () and traced:
            constants[name] = value.astype(default_float())
        elif (
            np.shape(value) == ()
            and np.asarray(value).dtype.kind in "biuf"
            and math.isfinite(value)
        ):
            constants[name] = float(value)
        else:
            raise ValueError(
                f"the constant '{name}' must be one finite number, not {value!r}: "
                "to try many values, use jax.vmap"
            )
    return constants


def untraced(constants: Mapping[str, Any]) -> Constants:
    """The constants, with None in place of each traced one."""
    return {name: None if is_traced(value) else value for name, value in constants.items()}


def read_signals(
    signals: Signals, extents: Extents, constants: Mapping[str, Any]
) -> tuple[dict[str, Any], tuple[int, ...]]:
    """The value of each name, with signals as float arrays, and their shape less indexed axes."""
    if not hasattr(signals, "keys"):
        raise ValueError(f"signals are a dict of arrays by name, not {type(signals).__name__}")
    given = [str(name) for name in signals]
    for name in constants:
        if name in given:
            raise ValueError(f"'{name}' is both a constant and a signal: rename one of them")
    values, shapes = dict(constants), {}
    for name, extent in extents.items():
        if name not in given:
            raise ValueError(
                f"the requirement reads '{name}'{closest(name, given)}, but the signals are "
                f"{given}: add it to them, or give it as a constant"
            )
        value = signals[name] if is_traced(signals[name]) else _numbers(name, signals[name])
        values[name] = value = jnp.asarray(value, default_float())
        split = value.ndim - len(extent)
        if split < 0 or np.less(value.shape[split:], extent).any():
            raise ValueError(
                f"the requirement reads {name}{[n - 1 for n in extent]}, which a signal of shape "
                f"{value.shape} does not have: indices start at 0 and take the last axes"
            )
        shapes[name] = value.shape[:split]
    if not extents:
        shapes = {name: np.shape(signals[name]) for name in given[:1]}
    try:
        return values, np.broadcast_shapes(*shapes.values())
    except ValueError:
        raise ValueError(
            f"the signals' shapes {shapes} do not broadcast: a vector needs an index, as in x[0]"
        ) from None


def _numbers(name: str, value: Any) -> Any:
    array = value if isinstance(value, jnp.ndarray) else np.asarray(value)
    if array.dtype.kind in "cOSUMm":
        raise ValueError(f"the signal '{name}' must hold real numbers, not {array.dtype}")
    return array
