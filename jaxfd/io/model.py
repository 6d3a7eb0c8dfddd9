"""Model files: Python that names a system, a requirement and the columns of its logs."""

import os
import runpy
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from dataclasses import fields
from functools import cache
from pathlib import Path

import jax
import numpy as np

from jaxfd.continuous.choosing import filter_for
from jaxfd.continuous.filter import Filter
from jaxfd.continuous.grid.filter import GridFilter
from jaxfd.continuous.system import Plant
from jaxfd.core.types import PyTree
from jaxfd.io.form import LogFormat
from jaxfd.logic.monitor import Monitor
from jaxfd.logic.requirements import load_monitor, ltl
from jaxfd.logic.syntax import needs_period

VERSION = 2

_SINCE_VERSION_2 = "missing", "encoding", "resample", "by"

_listeners: list[set[str]] = []


class NoPeriod(ValueError):
    """A formula counts in time, and the length of a step is not known."""


class ModelFile:
    """A model file that has been run.

    Attributes:
        form: how to read its logs.
        threshold, rearm: its settings for the alarm.
        uses_first_row: whether its filter depends on the log's first row.
        files: every file that its code has read, itself included.
    """

    def __init__(self, path: str):
        if not Path(path).is_file():
            raise ValueError(f"cannot read {path}: there is no such file")
        self.path, self.files = path, {path}
        with self._running():
            self._names = names = runpy.run_path(path, run_name="jaxfd_model")
        if (version := names.get("model_version", 1)) not in (1, VERSION):
            raise ValueError(f"{path} is not a model file of version 1 or {VERSION}. Upgrade jaxfd")
        needed = ["readings"] if "detector" in names else ["readings", "system"]
        if absent := [name for name in needed if name not in names]:
            raise ValueError(
                f"{path} does not define {' or '.join(absent)}. A model file gives `readings`, "
                "and either `system` and `requirement` or a `detector`"
            )
        given = {each.name: names[each.name] for each in fields(LogFormat) if each.name in names}
        for name in sorted(given.keys() & _SINCE_VERSION_2) if version == 1 else ():
            if isinstance(given.pop(name), str | float | int | list | tuple):
                warnings.warn(
                    f"{path}: `{name}` is a setting only with model_version = 2", stacklevel=2
                )
        try:
            self.form = LogFormat(**given)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
        self.threshold, self.rearm = names.get("threshold", 0.5), bool(names.get("rearm", False))
        built = "detector", "system", "requirement", "bounds", "points"
        self.uses_first_row = any(callable(names.get(name)) for name in built)

    def detector(self, first: Mapping[str, float], period: str | None = None) -> Filter:
        """The filter, for a log whose first row has these readings and inputs, and its period."""

        def get(name: str) -> PyTree:
            value = self._names.get(name)
            return value(_FirstRow(first)) if callable(value) else value

        with self._running():
            if "detector" in self._names:
                detector = get("detector")
            else:
                system, requirement = get("system"), get("requirement")
                if isinstance(requirement, Mapping):
                    requirement = {
                        name: self._monitor(each, period) for name, each in requirement.items()
                    }
                elif requirement is not None:
                    requirement = self._monitor(requirement, period)
                bounds, points = get("bounds"), get("points")
                if bounds is None and points is None:
                    detector = filter_for(system, requirement)
                else:
                    detector = GridFilter(system, requirement, bounds, points=points)
        if not isinstance(detector, Filter):
            raise ValueError(f"{self.path}: `detector` must be a filter, such as filter_for gives")
        if detector.requirement is None and not detector.system.fault_modes:
            raise ValueError(f"{self.path} has no requirement, so no alarm could rise. Give one")
        self._check_shapes(detector.system)
        return detector

    def _check_shapes(self, system: Plant) -> None:
        """Refuse columns that a filter would take for a batch of runs, or would pass over."""
        readings, inputs = self.form.arrange([[0.0] * len(self.form.columns)])
        for name, given, wanted in (
            ("readings", readings, np.zeros(system.reading_shape)),
            ("inputs", inputs, system.input_template),
        ):
            shape = jax.tree.map(lambda leaf: leaf.shape[1:], given)
            takes = jax.tree.map(np.shape, wanted)
            if given is not None and shape != takes:
                raise ValueError(
                    f"{self.path}: `{name}` has the shape {shape}, and the system takes "
                    f"{takes}. Give a name for a scalar and a list for a vector"
                    + (", and set the system's `example_input`" if name == "inputs" else "")
                )

    def _monitor(self, requirement: object, period: str | None) -> Monitor:
        if isinstance(requirement, Monitor):
            return requirement
        if not isinstance(requirement, str | os.PathLike):
            raise ValueError(
                f"{self.path}: a requirement is a formula, a monitor or a saved monitor's path"
            )
        if isinstance(requirement, str) and not requirement.lower().endswith(".json"):
            if not needs_period(requirement):
                return ltl(requirement)
            if period is None:
                raise NoPeriod(
                    f"{self.path}: the requirement has times in its bounds, and the log does not "
                    'show how long a step is. Give `period = "5min"` in the model, or --period'
                )
            return ltl(requirement, period=period)
        return load_monitor(Path(self.path).parent / requirement)

    @contextmanager
    def _running(self) -> Iterator[None]:
        """Let the file import its neighbours, keep its prints apart, and note what it reads."""
        _listen_for_files()
        folder = str(Path(self.path).resolve().parent)
        sys.path.insert(0, folder)
        _listeners.append(self.files)
        try:
            with redirect_stdout(sys.stderr):
                yield
        finally:
            _listeners.pop()
            sys.path.remove(folder)


class _FirstRow(dict[str, float]):
    def __missing__(self, name: str) -> float:
        raise ValueError(
            f"the log's first row has no value for {name!r}, only for {list(self)}. Start the log "
            "at a row that has one, and name the column among `readings` or `inputs`"
        )


@cache
def _listen_for_files() -> None:
    def hook(event: str, arguments: tuple[str | int, ...]) -> None:
        if _listeners and event == "open" and not isinstance(arguments[0], int):
            _listeners[-1].add(os.path.abspath(os.fsdecode(arguments[0])))
        elif _listeners and event == "exec":  # A module may be loaded from its cached bytecode.
            _listeners[-1].add(getattr(arguments[0], "co_filename", ""))

    sys.addaudithook(hook)
