"""A trace as a table."""

import math
from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd

from jaxfd.core.types import Array, ByName, Shape
from jaxfd.detect.timed import Times


def as_frame(
    fields: Mapping[str, ByName[Array] | None], shape: Shape, times: Times | None
) -> pd.DataFrame:
    """A row for each step of each run, from results whose axes begin with `shape`."""
    columns = {
        name: column
        for field, value in fields.items()
        if value is not None
        for name, column in _columns(field, value, shape)
    }
    if times and times.units:
        runs, places = np.nonzero(np.arange(shape[-1]) < np.reshape(times.lengths, (-1, 1)))
        own = pd.Index(places, name="step") if times.index is None else times.index
        index = pd.MultiIndex.from_arrays([pd.Index(times.units, name="unit")[runs], own])
        return pd.DataFrame({k: v[runs * shape[-1] + places] for k, v in columns.items()}, index)
    steps = times.index if times else pd.RangeIndex(shape[-1] if shape else 1, name="step")
    if len(shape) < 2:
        return pd.DataFrame(columns, steps)
    runs = pd.RangeIndex(math.prod(shape[:-1]), name="run")
    return pd.DataFrame(columns, pd.MultiIndex.from_product([runs, steps]))


def _columns(name: str, value: ByName[Array], shape: Shape) -> Iterator[tuple[str, np.ndarray]]:
    if isinstance(value, dict):
        for key, each in value.items():
            yield from _columns(f"{name}_{key}", each, shape)
        return
    array, rows = np.asarray(value), math.prod(shape)
    if array.shape == shape:
        yield name, array.ravel()
    elif name.startswith(("p_fault", "count", "error")):  # A diagnoser's own axes come first.
        yield from _numbered(
            name, array.reshape(math.prod(array.shape[: -len(shape) or None]), rows)
        )
    else:
        yield from _numbered(name, array.reshape(rows, math.prod(array.shape[len(shape) :])).T)


def _numbered(name: str, columns: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    return ((f"{name}_{i}", column) for i, column in enumerate(columns))
