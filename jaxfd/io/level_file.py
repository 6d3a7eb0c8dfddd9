"""Writing a model file for a `LevelSystem`. All that came from a user is written as a literal."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import MISSING, fields

from jaxfd.continuous.levels.system import Level, LevelSystem, terms_of
from jaxfd.core.types import PathLike, PyTree
from jaxfd.io.form import LogFormat
from jaxfd.io.model import VERSION
from jaxfd.io.table import write_text

_HEAD = '''"""A model that `jaxfd check` fitted, for `jaxfd monitor`.

Rates and speeds are for one step, and `help(fd.Level)` explains each. ± is one standard error.
"""

import jaxfd as fd

'''


def write_level_file(
    path: PathLike,
    system: LevelSystem,
    errors: Mapping[str, PyTree],
    form: LogFormat,
    settings: Mapping[str, object],
) -> None:
    """With the `errors` of the system's terms, how its logs are read, and other `settings`."""
    stated = {
        each.name: getattr(form, each.name)
        for each in fields(form)
        if each.default is MISSING or getattr(form, each.name) != each.default
    }
    names = {"model_version": VERSION} | stated | dict(settings)
    lines = [f"{name} = {value!r}" for name, value in names.items()]
    lines += ["", "system = fd.LevelSystem(", "    {"]
    for name, level in system.levels.items():
        terms = (f"            {line}" for line in _terms(level, errors[name]))
        lines += [f"        {name!r}: fd.Level(", *terms, "        ),"]
    lines += ["    },", *[f"    inputs={[*system.inputs]!r},"] * bool(system.inputs), ")"]
    write_text(path, [_HEAD, *(f"{line}\n" for line in lines)])


def _terms(level: Level, errors: PyTree) -> Iterator[str]:
    """What inputs add may cancel with the rest, and a place must be sharper than the noise."""
    digits, decimals = 9 if level.gains else 4, 3 - math.floor(math.log10(level.noise))
    terms: PyTree = {"start": level.start, "spread": level.spread} | terms_of(level)
    for name, value in terms.items():
        if name == "gains":
            yield "gains={"
            for key, gain in value.items():
                yield f"    {key!r}: {gain:.{digits}g},{_doubt(errors[name][key])}"
            yield "},"
        else:
            text = (
                repr(round(value, decimals)) if name in ("start", "mean") else f"{value:.{digits}g}"
            )
            yield f"{name}={text},{_doubt(errors[name]) if name in errors else ''}"


def _doubt(error: float) -> str:
    if math.isnan(error):
        return "  # allowed for, though the log had none"
    return f"  # ± {error:.2g}" if math.isfinite(error) else "  # the log does not pin this down"
