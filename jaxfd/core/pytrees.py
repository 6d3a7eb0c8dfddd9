"""The base of every model and detector: frozen, with its numbers as leaves."""

from collections.abc import Hashable, Mapping
from dataclasses import fields, is_dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Self

import equinox as eqx
import numpy as np

from jaxfd.core.arrays import is_traced
from jaxfd.core.types import T


class Frozen(eqx.Module):
    """A frozen pytree. Its fields are its children, unless they are `eqx.field(static=True)`.

    It differs from a plain Equinox module in being equal only to itself, and in having ordinary
    methods. So it can be a key of a dict, and `jax.jit(detector.run)` works.
    """

    if not TYPE_CHECKING:
        __eq__, __hash__, __getattribute__ = object.__eq__, object.__hash__, object.__getattribute__

    def _with(self, **changes: object) -> Self:
        """A copy with some fields changed. Nothing is checked, and nothing cached is kept."""
        return _assemble(type(self), self._fields() | changes)

    def _fields(self) -> dict[str, object]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def __reduce__(self) -> tuple[object, ...]:
        return _assemble, (type(self), self._fields())


def _assemble(kind: type[T], values: dict[str, object]) -> T:
    made = object.__new__(kind)
    vars(made).update(values)
    return made


class Structure:
    """The base of a dataclass that is a static field, although it holds NumPy arrays or dicts.

    Two with equal fields are equal, and so share compiled code. A field with `compare=False` does
    not count. Declare it as `@dataclass(frozen=True, eq=False)`.
    """

    @cached_property
    def _value(self) -> Hashable:
        return _hashable(self)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Structure) and self._value == other._value)

    def __hash__(self) -> int:
        return hash(self._value)


def _hashable(value: object) -> Hashable:
    if is_dataclass(value):
        return type(value), *(_hashable(getattr(value, f.name)) for f in fields(value) if f.compare)
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.shape, value.tobytes()
    if isinstance(value, Mapping):
        return _hashable(tuple(value.items()))
    return tuple(map(_hashable, value)) if isinstance(value, tuple | list) else value


if TYPE_CHECKING:
    derived = cached_property
else:

    class derived(cached_property):
        """A property that is worked out once. A traced value is not kept, since it would leak."""

        def __get__(self, instance: object, owner: type | None = None) -> object:
            value = self if instance is None else self.func(instance)
            if instance is not None and not is_traced(value):
                vars(instance)[self.attrname] = value
            return value
