"""Tables of sensors."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from functools import partial

from jaxfd.core.types import PathLike
from jaxfd.events.sensor import Sensor, Sensors
from jaxfd.io.numbers import NumberFormat
from jaxfd.io.table import (
    CsvTable,
    Row,
    Source,
    check_names,
    format_row,
    join_names,
    open_lines,
    with_lists_joined,
    write_text,
)

_FALSE_ALARM = "false_alarm", "false_alarms", "false_alarm_rate"
_NUMBERS = ("cost", "miss", "confuse", "probability", *_FALSE_ALARM)


def read_sensors(source: Source, *, decimal: str | None = None) -> dict[str, Sensor]:
    r"""Read `{name: Sensor}` from a table.

    The columns are `sensor`, `events`, `cost`, `miss` and `confuse`, and the last three are 0 if
    left out. Spaces, commas, semicolons or bars part the events, and double quotes hold a name
    with one of those together. In a frame, the events may be a list.

    A sensor with a full table b(event, symbol) takes one row for each entry, with the columns
    `symbol` and `probability` in place of `miss` and `confuse`.

    Either kind may have `false_alarm`, the mean number of false reports for each event of the
    plant. It is 0 if left out or empty.

    Args:
        source: a path, an open text file or a pandas frame.
        decimal: the decimal mark, `"."` or `","`, for a table that leaves it in doubt.

    >>> import io
    >>> fd.read_sensors(io.StringIO("sensor,events,cost,miss\nlevel,low high,7,0.02"))
    {'level': <Sensor level: low, high; cost 7>}
    """
    with open_lines(with_lists_joined(source, "events")) as lines:
        optional = ("cost", "miss", "confuse", "symbol", "probability")
        table = CsvTable(lines, ("sensor", "events"), optional, added=_FALSE_ALARM)
        rows = list(table.rows())
    if table.columns.keys().isdisjoint(_FALSE_ALARM) and (close := table.lookalike("false_alarm")):
        message = f"the column {close!r} is ignored. If it is meant as 'false_alarm', rename it"
        warnings.warn(f"{lines.name}: {message}", stacklevel=2)
    numbers = NumberFormat.stated(decimal)
    numbers.learn(row.get(column) for row in rows for column in _NUMBERS)
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(row.name("sensor"), []).append(row)
    if not groups:
        raise ValueError(f"{lines.name} has a header but no sensors")
    return {name: _sensor(name, group, numbers) for name, group in groups.items()}


def write_sensors(path: PathLike, sensors: Sensors) -> None:
    """Write a sensor, or a list or a dict of them, as a table for `read_sensors`.

    >>> import pathlib, tempfile
    >>> door = fd.Sensor.from_table("door", {"open": {"click": 0.9}, "shut": {"click": 0.5}})
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     fd.write_sensors(pathlib.Path(folder, "sensors.csv"), [door])
    ...     fd.read_sensors(pathlib.Path(folder, "sensors.csv"))["door"].table.tolist()
    [[0.9], [0.5]]
    """
    if not isinstance(path, str | os.PathLike):
        raise ValueError(
            f"the path comes first, not {type(path).__name__}: write_sensors(path, sensors)"
        )
    pool = _as_list(sensors)
    check_names(name for sensor in pool for name in (sensor.name, *sensor.events, *sensor.symbols))
    header = ["sensor", "events", "cost", "miss", "confuse"]
    if any(sensor.miss is None for sensor in pool):
        header += ["symbol", "probability"]
    if any(sensor.false_alarm for sensor in pool):
        header += ["false_alarm"]
    rows = ([row.get(column, "") for column in header] for sensor in pool for row in _rows(sensor))
    write_text(path, [format_row(header), *map(format_row, rows)])


def _as_list(sensors: Sensors) -> list[Sensor]:
    given = sensors.values() if isinstance(sensors, Mapping) else sensors
    pool = list(given) if isinstance(given, Iterable) else [given]
    for sensor in pool:
        if not isinstance(sensor, Sensor):
            raise ValueError(
                f"give a list or a dict of fd.Sensor, not of {type(sensor).__name__}. Build them "
                "with fd.Sensor, or read them with fd.read_sensors"
            )
    if not pool or len({sensor.name for sensor in pool}) < len(pool):
        raise ValueError("give at least one sensor, and each a name of its own")
    return pool


def _sensor(name: str, rows: list[Row], numbers: NumberFormat) -> Sensor:
    """The sensor of one row with `miss` and `confuse`, or of one row for each symbol."""
    first, cost = rows[0], _number(rows[0], "cost", numbers)
    if len(rows) == 1 and not (first.get("symbol") or first.get("probability")):
        miss, events = _number(first, "miss", numbers), first.names("events")
        needs_confuse = len(events) > 1 or first.get("confuse")
        confuse = _number(first, "confuse", numbers) if needs_confuse else 0
        build = partial(Sensor, name, events, miss=miss, confuse=confuse)
    else:
        build = partial(Sensor.from_table, name, _symbol_table(name, rows, cost, numbers))
    false_alarm = _false_alarm(name, rows, numbers)
    try:
        return build(cost=cost, false_alarm=false_alarm)
    except ValueError as error:
        raise first.error(error) from None


def _symbol_table(
    name: str, rows: list[Row], cost: float, numbers: NumberFormat
) -> dict[str, dict[str, float]]:
    """The probability of each symbol at each event."""
    table: dict[str, dict[str, float]] = {}
    for row in rows:
        problem = None
        if len(rows) > 1 and not row.get("symbol"):
            problem = f"is on lines {rows[0].line} and {rows[1].line}. Give each its own name"
        elif not (row.get("symbol") and row.get("probability")):
            problem = "needs both a symbol and its probability, or neither"
        elif row.get("miss") or row.get("confuse"):
            problem = "has a symbol as well as miss or confuse. Give one or the other"
        elif row.get("cost") and _number(row, "cost", numbers) != cost:
            problem = f"has another cost on line {rows[0].line}. Make them agree"
        if problem:
            raise row.error(f"sensor {name!r} {problem}")
        symbol = row.name("symbol")
        for event in row.names("events"):
            if symbol in table.setdefault(event, {}):
                raise row.error(f"{event!r} is reported as {symbol!r} twice. Delete one row")
            table[event][symbol] = numbers.probability(row, "probability")
    return table


def _number(row: Row, column: str, numbers: NumberFormat) -> float:
    if column not in row.table.columns:
        return 0
    if column == "cost":
        return numbers.read(row, column)
    return numbers.probability(row, column)


def _false_alarm(name: str, rows: list[Row], numbers: NumberFormat) -> float:
    """The sensor's rate of false reports, which need be on only one of its rows."""
    column = next((each for each in _FALSE_ALARM if each in rows[0].table.columns), "")
    given = [row for row in rows if row.get(column)]
    rates = [numbers.probability(row, column) for row in given]
    for row, rate in zip(given, rates, strict=True):
        if rate < 0:
            raise row.error(f"sensor {name!r} has false_alarm={rate:g}. Give a number, 0 or more")
        if rate != rates[0]:
            raise row.error(
                f"sensor {name!r} has another false_alarm on line {given[0].line}. Make them agree"
            )
    return rates[0] if rates else 0


def _rows(sensor: Sensor) -> Iterator[dict[str, object]]:
    """The cells of each of a sensor's rows, by column."""
    common = {"sensor": sensor.name, "cost": sensor.cost, "false_alarm": sensor.false_alarm}
    if sensor.miss is not None:
        events = join_names(sensor.events)
        yield common | {"events": events, "miss": sensor.miss, "confuse": sensor.confuse}
        return
    for event, row in zip(sensor.events, sensor.table.tolist(), strict=True):
        for symbol, p in zip(sensor.symbols, row, strict=True):
            yield common | {"events": join_names([event]), "symbol": symbol, "probability": p}
