"""Tables of sensors."""

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import partial

import pandas as pd

from jaxfd.core.types import PathLike
from jaxfd.events.sensor import Sensor
from jaxfd.io.numbers import NumberFormat
from jaxfd.io.table import CsvTable, Row, Source, check_names, format_row, open_lines, write_text

_EVENT = re.compile(r'"((?:[^"]|"")*)"(?![^\s,;|])|([^\s,;|]+)')


def read_sensors(source: Source, *, decimal: str | None = None) -> dict[str, Sensor]:
    r"""Read `{name: Sensor}` from a table.

    The columns are `sensor`, `events`, `cost`, `miss` and `confuse`, and the last three are 0 if
    left out. Spaces, commas, semicolons or bars part the events, and double quotes hold a name
    with one of those together. In a frame, the events may be a list.

    A sensor with a full table b(event, symbol) takes one row for each entry, with the columns
    `symbol` and `probability` in place of `miss` and `confuse`.

    Args:
        source: a path, an open text file or a pandas frame.
        decimal: the decimal mark, `"."` or `","`, for a table that leaves it in doubt.

    >>> import io
    >>> fd.read_sensors(io.StringIO("sensor,events,cost,miss\nlevel,low high,7,0.02"))
    {'level': <Sensor level: low, high; cost 7>}
    """
    if isinstance(source, pd.DataFrame):
        source = source.map(lambda cell: _words(cell) if pd.api.types.is_list_like(cell) else cell)
    with open_lines(source) as lines:
        optional = ("cost", "miss", "confuse", "symbol", "probability")
        rows = list(CsvTable(lines, ("sensor", "events"), optional).rows())
    numbers = NumberFormat.stated(decimal)
    numbers.learn(row.get(column) for row in rows for column in optional if column != "symbol")
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(row.name("sensor"), []).append(row)
    if not groups:
        raise ValueError(f"{lines.name} has a header but no sensors")
    return {name: _sensor(name, group, numbers) for name, group in groups.items()}


def write_sensors(path: PathLike, sensors: Iterable[Sensor] | Mapping[str, Sensor]) -> None:
    """Write sensors, a list or a dict of them, as a table for `read_sensors`.

    >>> import pathlib, tempfile
    >>> door = fd.Sensor.from_table("door", {"open": {"click": 0.9}, "shut": {"click": 0.5}})
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     fd.write_sensors(pathlib.Path(folder, "sensors.csv"), [door])
    ...     fd.read_sensors(pathlib.Path(folder, "sensors.csv"))["door"].table.tolist()
    [[0.9], [0.5]]
    """
    pool = list(sensors.values() if isinstance(sensors, Mapping) else sensors)
    if not pool or len({sensor.name for sensor in pool}) < len(pool):
        raise ValueError("give at least one sensor, and each a name of its own")
    check_names(name for sensor in pool for name in (sensor.name, *sensor.events, *sensor.symbols))
    header = ["sensor", "events", "cost", "miss", "confuse"]
    if any(sensor.miss is None for sensor in pool):
        header += ["symbol", "probability"]
    rows = (row[: len(header)] for sensor in pool for row in _rows(sensor))
    write_text(path, [format_row(header), *map(format_row, rows)])


def _sensor(name: str, rows: list[Row], numbers: NumberFormat) -> Sensor:
    """The sensor of one row with `miss` and `confuse`, or of one row for each symbol."""
    first, cost = rows[0], _number(rows[0], "cost", numbers)
    if len(rows) == 1 and not (first.get("symbol") or first.get("probability")):
        miss, events = _number(first, "miss", numbers), _events(first)
        needs_confuse = len(events) > 1 or first.get("confuse")
        confuse = _number(first, "confuse", numbers) if needs_confuse else 0
        build = partial(Sensor, name, events, miss=miss, confuse=confuse)
    else:
        build = partial(Sensor.from_table, name, _symbol_table(name, rows, cost, numbers))
    try:
        return build(cost=cost)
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
        for event in _events(row):
            if symbol in table.setdefault(event, {}):
                raise row.error(f"{event!r} is reported as {symbol!r} twice. Delete one row")
            table[event][symbol] = numbers.probability(row, "probability")
    return table


def _number(row: Row, column: str, numbers: NumberFormat) -> float:
    if column not in row.table.columns:
        return 0
    if column == "cost":
        return numbers.read(row, row.table.columns[column], required=True)
    return numbers.probability(row, column)


def _events(row: Row) -> list[str]:
    found = _EVENT.findall(row.name("events"))
    return [bare or quoted.replace('""', '"') for quoted, bare in found]


def _rows(sensor: Sensor) -> Iterator[list[object]]:
    if sensor.miss is not None:
        yield [sensor.name, _words(sensor.events), sensor.cost, sensor.miss, sensor.confuse, "", ""]
        return
    for event, row in zip(sensor.events, sensor.table.tolist(), strict=True):
        for symbol, probability in zip(sensor.symbols, row, strict=True):
            yield [sensor.name, _words([event]), sensor.cost, "", "", symbol, probability]


def _words(events: Iterable[object]) -> str:
    return " ".join(
        '"{}"'.format(name.replace('"', '""')) if re.search(r'[\s",;|]', name) else name
        for name in map(str, events)
    )
