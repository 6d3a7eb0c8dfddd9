"""Names for the kinds of value that pass between the layers."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias, TypeVar

import jax
import numpy as np
import numpy.typing

T = TypeVar("T")

Array: TypeAlias = jax.Array | np.ndarray
"""An array on the host, on a device, or traced."""

Scalar: TypeAlias = float | Array
"""One number, which may be traced."""

Numbers: TypeAlias = numpy.typing.ArrayLike | jax.Array
"""Numbers as users pass them: one, a list, an array, or a pandas column or frame."""

Readings: TypeAlias = Numbers | Iterable[str | None] | Iterable[Iterable[str | None]] | None
"""One reading, a log or a batch of logs, as users pass them. An event plant's are symbols."""

Inputs: TypeAlias = Array | dict[str, Array]
"""A plant's inputs, in the form of its `example_input`."""

GivenInputs: TypeAlias = Numbers | Mapping[str, Numbers]
"""The same as users pass them."""

Shape: TypeAlias = tuple[int, ...]
PathLike: TypeAlias = str | os.PathLike[str]

ByName: TypeAlias = T | dict[str, T]
"""One value or, where the requirements are named, a dict with one for each."""

PyTree: TypeAlias = Any
"""Nested arrays whose structure is the caller's own, such as a controller's memory."""

Json: TypeAlias = Any
"""What `json` reads or writes, before it has been checked."""
