"""Tables of sensors."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import chain

import pandas as pd

from jaxfd.events.sensor import Sensor
from jaxfd.io.numbers import Numbers
from jaxfd.io.table import (
    Row,
    Source,
    Table,
    check_names,
    format_row,
    open_lines,
    write_text,
)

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
        table = Table(lines, ("sensor", "events"))
        places = table.optional("cost", "miss", "confuse", "symbol", "probability")
        rows, numbers = list(table.rows()), Numbers.stated(decimal)
    numeric = [place for column, place in places.items() if column != "symbol"]
    numbers.learn(row.cells[place] for row in rows for place in numeric)
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(table.name(row, table.column("sensor")), []).append(row)
    if not groups:
        raise ValueError(f"{lines.name} has a header but no sensors")
    return {name: _sensor(name, group, table, places, numbers) for name, group in groups.items()}


def write_sensors(
    path: str | os.PathLike[str], sensors: Iterable[Sensor] | Mapping[str, Sensor]
) -> None:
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
    header: list[object] = ["sensor", "events", "cost", "miss", "confuse"]
    if any(sensor.miss is None for sensor in pool):
        header += ["symbol", "probability"]
    rows = (row[: len(header)] for sensor in pool for row in _rows(sensor))
    write_text(path, map(format_row, chain([header], rows)))


def _sensor(
    name: str, rows: list[Row], table: Table, places: dict[str, int], numbers: Numbers
) -> Sensor:
    """The sensor of one row with `miss` and `confuse`, or of one row for each symbol."""

    def given(row: Row, column: str) -> bool:
        return column in places and bool(row.cells[places[column]])

    def number(row: Row, column: str) -> float:
        read = partial(numbers.read, required=True) if column == "cost" else numbers.probability
        return read(table, row, places[column]) if column in places else 0

    def events(row: Row) -> list[str]:
        found = _EVENT.findall(table.name(row, table.column("events")))
        return [bare or quoted.replace('""', '"') for quoted, bare in found]

    first, cost = rows[0], number(rows[0], "cost")
    if len(rows) == 1 and not (given(first, "symbol") or given(first, "probability")):
        miss, several = number(first, "miss"), len(events(first)) > 1
        confuse = number(first, "confuse") if several or given(first, "confuse") else 0
        build = partial(Sensor, name, events(first), cost=cost, miss=miss, confuse=confuse)
    else:
        entries: dict[str, dict[str, float]] = {}
        for row in rows:
            problem = None
            if len(rows) > 1 and not given(row, "symbol"):
                problem = f"is on lines {first.line} and {rows[1].line}. Give each its own name"
            elif not (given(row, "symbol") and given(row, "probability")):
                problem = "needs both a symbol and its probability, or neither"
            elif given(row, "miss") or given(row, "confuse"):
                problem = "has a symbol as well as miss or confuse. Give one or the other"
            elif given(row, "cost") and number(row, "cost") != cost:
                problem = f"has another cost on line {first.line}. Make them agree"
            if problem:
                raise table.lines.error(row.line, f"sensor {name!r} {problem}")
            symbol = table.name(row, places["symbol"])
            for event in events(row):
                if symbol in entries.setdefault(event, {}):
                    message = f"{event!r} is reported as {symbol!r} twice. Delete one row"
                    raise table.lines.error(row.line, message)
                entries[event][symbol] = number(row, "probability")
        build = partial(Sensor.from_table, name, entries, cost=cost)
    try:
        return build()
    except ValueError as error:
        raise table.lines.error(first.line, error) from None


def _rows(sensor: Sensor) -> Iterator[list[object]]:
    if sensor.miss is not None:
        rates = float(sensor.miss), float(sensor.confuse)
        yield [sensor.name, _words(sensor.events), sensor.cost, *rates, "", ""]
        return
    for event, row in zip(sensor.events, sensor.table.tolist(), strict=True):
        for symbol, probability in zip(sensor.symbols, row, strict=True):
            yield [sensor.name, _words([event]), sensor.cost, "", "", symbol, probability]


def _words(events: Iterable[object]) -> str:
    return " ".join(
        '"{}"'.format(name.replace('"', '""')) if re.search(r'[\s",;|]', name) else name
        for name in map(str, events)
    )
