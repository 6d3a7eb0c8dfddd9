"""A whole log as arrays."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal

import numpy as np

from jaxfd.io.form import Columns, LogFormat
from jaxfd.io.readers import StepReader
from jaxfd.io.table import Source, open_lines


@dataclass(frozen=True, eq=False)
class Log:
    """A log with one entry for each step of the model, ready for `detector.run`.

    Attributes:
        observations: the readings, time first, with NaN where one is missing.
        inputs: the inputs, as an array or a dict of arrays, or None.
        times: each step's time as the log writes it, or None if it has no time column.
        lines: each step's line in the file, or 0 where a gap was filled.
        period: the length of a step: in seconds for dates, else in the time column's own unit.
    """

    observations: np.ndarray
    inputs: Any
    times: list[str] | None
    lines: np.ndarray
    period: float | None


def read_log(
    source: Source,
    readings: Columns,
    inputs: Columns | dict[str, Columns] | None = None,
    *,
    time_column: str | Literal[False] | None = None,
    period: float | str | timedelta | None = None,
    hold: bool = False,
    decimal: str | None = None,
    dayfirst: bool | None = None,
    timezone: str | None = None,
) -> Log:
    r"""Read a log of readings and inputs, and check that its rows are evenly spaced steps.

    Separators, decimal commas, titles, units and date spellings are read as they come. What
    could mean two things is refused with a `ValueError` that names the line and the remedy, and
    so are times that repeat, run backwards or keep no period. A gap becomes missing readings if
    there are no inputs, or if they `hold`.

    Args:
        source: a path, an open text file, or a pandas frame or column.
        readings: a column for a scalar reading, or a list of columns for a vector.
        inputs: a column, a list of columns, or a dict of either, shaped like one input.
        time_column: the column of times. By default it is found by its name or its dates. False
            takes the rows as evenly spaced.
        period: the model's step, as a number or a time such as `"15min"`. A log with another
            period is refused. By default it is the log's usual interval. Times that are plain
            numbers count seconds, unless the header names a unit, as in `time (min)`.
        hold: whether an input keeps its last value over a gap or an empty cell.
        decimal: the decimal mark, `"."` or `","`, where a number such as 1,234 is in doubt.
        dayfirst: whether 01/02/2024 is in February, where no other date settles it.
        timezone: the zone of local times, such as `"Europe/Paris"`, for changes of the clocks.

    >>> import io
    >>> text = "Time;Temp;Heater\n0;20,5;1\n60;20,75;0\n180;20,25;1"
    >>> log = fd.read_log(io.StringIO(text), "temp", "heater", hold=True)
    >>> log.times, log.observations.tolist(), log.inputs.tolist()
    (['0', '60', '120', '180'], [20.5, 20.75, nan, 20.25], [1.0, 0.0, 0.0, 1.0])
    """
    form = LogFormat(readings, inputs, time_column, period, hold, decimal, dayfirst, timezone)
    with open_lines(source) as lines:
        reader = StepReader(lines, form)
        entries = [entry for row in reader for entry in row]
    if not entries:
        raise ValueError(f"{lines.name} has a header but no rows")
    numbers, times, values = zip(*entries, strict=True)
    labels = list(times) if reader.time else None
    return Log(*form.arrange(values), labels, np.array(numbers), reader.place.clock.period)
