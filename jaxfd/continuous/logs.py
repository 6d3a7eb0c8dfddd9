"""The form of a continuous plant's readings and inputs, and users' data brought to it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial

import jax
import numpy as np
import pandas as pd

from jaxfd.core.arrays import as_numbers, default_float, namespace, violated
from jaxfd.core.pytrees import Structure
from jaxfd.core.steps import check_even
from jaxfd.core.types import Array, GivenInputs, Inputs, Shape

_REMEDY = (
    "Use NaN for a missing reading, and pad logs of different lengths to one, giving `lengths`"
)


@dataclass(frozen=True, eq=False)
class InputForm(Structure):
    """The shapes and types of one input.

    Attributes:
        example: one input, as NumPy arrays.
        whole: the kinds of number in it that the model needs as integers: "", "i" or "if".
    """

    example: Inputs
    whole: str

    @property
    def template(self) -> Inputs:
        """The example, in the types that the model is given."""
        return self._templates[default_float()]

    @cached_property
    def _templates(self) -> dict[np.dtype, Inputs]:
        def convert(real: np.dtype, leaf: np.ndarray) -> np.ndarray:
            integer = leaf.dtype.kind.replace("u", "i") in self.whole
            return leaf if leaf.dtype == bool else leaf.astype(np.int32 if integer else real)

        reals = map(np.dtype, "fd")
        return {real: jax.tree.map(partial(convert, real), self.example) for real in reals}

    def read(self, us: GivenInputs) -> tuple[Inputs, Shape]:
        """The inputs in the model's own kinds of number, and the shape of their leading axes."""
        template = self.template
        if not isinstance(template, dict):
            if isinstance(us, Mapping):
                raise ValueError(
                    "the inputs are a dict, so the System needs a dict as `example_input`"
                )
            return _read_input(us, template, "the inputs")
        if not isinstance(us, Mapping | pd.DataFrame | pd.Series):
            raise ValueError(f"the inputs must be a dict or a data frame with {list(template)}")
        if absent := [name for name in template if name not in us]:
            raise ValueError(f"the inputs lack {absent}")
        named = {name: _read_input(us[name], x, f"input {name!r}") for name, x in template.items()}
        leads = {name: lead for name, (_, lead) in named.items()}
        try:
            lead = np.broadcast_shapes(*leads.values())
        except ValueError:
            raise ValueError(f"the inputs differ in their runs or steps: {leads}") from None
        return {
            name: namespace(leaf).broadcast_to(leaf, lead + template[name].shape)
            for name, (leaf, _) in named.items()
        }, lead


def as_example(example: GivenInputs | None) -> Inputs:
    """A user's `example_input` as NumPy arrays. Of a traced one only the shape is kept."""

    def convert(leaf: object) -> np.ndarray:
        if isinstance(leaf, jax.core.Tracer):
            leaf = np.zeros(leaf.shape, leaf.dtype)
        array = np.array(leaf)
        if array.dtype.kind not in "biuf":
            raise ValueError(f"`example_input` must hold numbers, not {example!r}")
        return array

    if isinstance(example, Mapping):
        return {name: convert(leaf) for name, leaf in example.items()}
    return convert(0.0 if example is None else example)


def _as_floats(array: Array) -> Array:
    """Known numbers keep all their digits, since a filter may turn out to need them."""
    return array if isinstance(array, np.ndarray) else array.astype(default_float())


def _read_input(values: object, like: Array, what: str) -> tuple[Array, Shape]:
    array = as_numbers(values, what, _REMEDY)
    if like.shape == (1,) and array.shape[-1:] != (1,):
        array = array[..., None]
    lead = array.shape[: array.ndim - like.ndim]
    if array.shape != lead + like.shape:
        raise ValueError(
            f"{what} of shape {array.shape} must end in {like.shape}, as `example_input` does"
        )
    if lead:
        check_even(values, what)
    if like.dtype.kind == "f":
        return _as_floats(array), lead
    with np.errstate(invalid="ignore"):
        converted = namespace(array).nan_to_num(array, nan=0.5).astype(like.dtype)
    if violated(converted == array):
        kind = "true or false" if like.dtype == bool else "whole numbers within ±2³¹"
        raise ValueError(f"{what} must be {kind}, since the model uses them so")
    return converted, lead


@dataclass(frozen=True, eq=False)
class ReadingForm(Structure):
    """The shape of one reading, and the groups of its components that can only be missing whole."""

    shape: Shape
    inseparable: list[np.ndarray]

    def read(self, observations: object) -> tuple[Array, Shape]:
        """The readings with one flat last axis, and the shape of their leading axes."""
        readings, shape = as_numbers(observations, "the readings", _REMEDY), self.shape
        if shape == () and hasattr(observations, "columns"):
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
        if lead:
            check_even(observations, "the readings")
        readings = _as_floats(readings.reshape(*lead, math.prod(shape)))
        for group in self.inseparable:
            missing = namespace(readings).isnan(readings[..., group])
            if violated(whole := missing.all(-1) | ~missing.any(-1)):
                raise ValueError(
                    f"the reading at {np.argwhere(~whole)[0].tolist()} is partly missing, which "
                    "needs components that are independent or jointly normal: set all of it to NaN"
                )
        return readings, lead
