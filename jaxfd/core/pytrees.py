"""The base of every model and detector: frozen, with its numbers as leaves."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import fields, is_dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Generic, Self, cast

import equinox as eqx
import jax
import numpy as np

from jaxfd.core.arrays import is_traced
from jaxfd.core.types import PyTree, T


class Frozen(eqx.Module):
    """A frozen pytree. Its fields are its children, unless they are `eqx.field(static=True)`.

    It differs from a plain Equinox module in being equal only to itself, and in having ordinary
    methods. So it can be a key of a dict, and `jax.jit(detector.run)` works.

    To Equinox, anything but the fields in an instance's `__dict__` makes another structure, and so
    another compilation. Use `derived` in place of `cached_property`.
    """

    __slots__ = ("_derived",)

    if not TYPE_CHECKING:
        __eq__, __hash__, __getattribute__ = object.__eq__, object.__hash__, object.__getattribute__

    def __check_init__(self) -> None:
        vars(self).update(self._fields())  # those left at their defaults too

    def _with(self, **changes: object) -> Self:
        """A copy with some fields changed. Nothing is checked, and nothing cached is kept."""
        return _assemble(type(self), self._fields() | changes)

    def _fields(self) -> dict[str, object]:
        return {f.name: getattr(self, f.name) for f in fields(self) if hasattr(self, f.name)}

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
        return self is other or (isinstance(other, type(self)) and self._value == other._value)

    def __hash__(self) -> int:
        return hash(self._value)


def _hashable(value: object) -> Hashable:
    if is_dataclass(value):
        return _hashable([getattr(value, f.name) for f in fields(value) if f.compare])
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.shape, value.tobytes()
    if isinstance(value, Mapping):
        return _hashable(tuple(value.items()))
    return tuple(map(_hashable, value)) if isinstance(value, tuple | list) else value


class derived(Generic[T]):
    """A property of a `Frozen` that is worked out once, unless it is traced and would leak."""

    def __init__(self, function: Callable[[PyTree], T]) -> None:
        self._function, self.__doc__ = function, function.__doc__

    def __get__(self, instance: Frozen | None, owner: type | None = None) -> T:
        if instance is None:
            return cast(T, self)
        try:
            kept: dict[derived[T], T] = instance._derived  # type: ignore[attr-defined]
        except AttributeError:
            object.__setattr__(instance, "_derived", kept := {})
        if self in kept:
            return kept[self]
        value = self._function(instance)
        return value if is_traced(value) else kept.setdefault(self, value)


def named_leaves(tree: PyTree) -> dict[str, np.ndarray]:
    """Each leaf, by the names on the way to it."""
    name = partial(jax.tree_util.keystr, simple=True, separator="_")
    return {name(path): np.asarray(leaf) for path, leaf in jax.tree.leaves_with_path(tree)}


def from_named_leaves(like: T, arrays: Mapping[str, np.ndarray]) -> T:
    """The way back, or a `KeyError` for an array that is absent or of another shape or kind."""
    for name, leaf in (leaves := named_leaves(like)).items():
        if (arrays[name].shape, arrays[name].dtype.kind) != (leaf.shape, leaf.dtype.kind):
            raise KeyError(name)
    return jax.tree.unflatten(jax.tree.structure(like), [arrays[name] for name in leaves])
