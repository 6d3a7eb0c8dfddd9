"""What the user says about a log."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from fractions import Fraction
from functools import cached_property
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from jaxfd.core.durations import as_period
from jaxfd.core.types import Inputs
from jaxfd.io.dates import zones
from jaxfd.io.numbers import meanings
from jaxfd.io.steps import Floats

ColumnNames: TypeAlias = str | Sequence[str]
"""One column for a scalar, or several for a vector."""


@dataclass(frozen=True)
class LogFormat:
    """Which columns of a log hold what, and how it is written. `read_log` explains the fields."""

    readings: ColumnNames
    inputs: ColumnNames | Mapping[str, ColumnNames] | None = None
    time_column: str | Literal[False] | None = None
    period: float | str | timedelta | None = None
    hold: bool = False
    decimal: str | None = None
    dayfirst: bool | None = None
    timezone: str | None = None
    missing: float | str | Sequence[float | str] | None = None
    encoding: str = "utf-8"
    resample: bool = False
    by: str | None = None

    def __post_init__(self) -> None:
        groups = self.inputs.values() if isinstance(self.inputs, Mapping) else [self.inputs]
        for group in [self.readings, *([] if self.inputs is None else groups)]:
            names = group if isinstance(group, list | tuple) else [group]
            if not names or not all(isinstance(name, str) and name.strip() for name in names):
                raise ValueError(f"name a column or give a list of names, not {group!r}")
        if not (self.time_column in (None, False) or isinstance(self.time_column, str)):
            raise ValueError(f"time_column must be a name or False, not {self.time_column!r}")
        if not (self.by is None or isinstance(self.by, str)):
            raise ValueError(f"by must be the name of one column, not {self.by!r}")
        if self.missing is not None and np.ravel(self.missing).dtype.kind not in "iufU":
            raise ValueError(f"missing must be a code or a list of codes, not {self.missing!r}")
        if not {self.hold, self.resample, self.dayfirst or False} <= {True, False}:
            raise ValueError("hold, resample and dayfirst must each be True or False")
        if self.timezone is not None and self.timezone not in zones():
            raise ValueError(f'unknown timezone {self.timezone!r}. Use a name like "Europe/Paris"')

    @cached_property
    def codes(self) -> list[str]:
        """What stands for a missing value, as text."""
        return [] if self.missing is None else [str(code) for code in np.ravel(self.missing)]

    @cached_property
    def input_columns(self) -> list[str]:
        """The names of the inputs."""
        return _names(self.inputs)

    @cached_property
    def columns(self) -> list[str]:
        """The names of the readings and the inputs, each once."""
        return list(dict.fromkeys(_names(self.readings) + self.input_columns))

    @property
    def period_has_unit(self) -> bool:
        """Whether the period is a length of time, such as "15min", and not a plain number."""
        if isinstance(self.period, str):
            return not meanings(self.period)
        return isinstance(self.period, timedelta | np.timedelta64)

    def period_in(self, seconds: float) -> float | None:
        """The period, for a time column whose unit is so many seconds."""
        if self.period is None:
            return None
        try:
            if self.period_has_unit:
                given = self.period
                if isinstance(given, str):  # It is checked against the times, so `m` is safe.
                    given = re.sub(r"(?<![a-zA-Z])m(?![a-zA-Z])", "min", given)
                period = float(as_period(given) / Fraction(repr(seconds)))
            else:
                period = float(self.period)  # type: ignore[arg-type]
            if 0 < period < math.inf:
                return period
        except (TypeError, ValueError):
            pass
        raise ValueError(
            f'period must be a positive number or a time such as "1h", not {self.period!r}'
        )

    def arrange(self, rows: ArrayLike) -> tuple[Floats, Inputs | None]:
        """The readings and the inputs, time first, from rows of the `columns`."""
        by_name = dict(zip(self.columns, np.array(rows, float).T, strict=True))

        def gather(names: ColumnNames) -> Floats:
            if isinstance(names, str):
                return by_name[names]
            return np.stack([by_name[name] for name in names], axis=-1)

        readings = gather(self.readings)
        if isinstance(self.inputs, Mapping):
            return readings, {key: gather(names) for key, names in self.inputs.items()}
        return readings, None if self.inputs is None else gather(self.inputs)


def _names(columns: ColumnNames | Mapping[str, ColumnNames] | None) -> list[str]:
    if isinstance(columns, Mapping):
        return [name for group in columns.values() for name in _names(group)]
    return [columns] if isinstance(columns, str) else list(columns or ())
