"""Stochastic automata as CSV tables and as DESops `.fsm` files."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from jaxfd.core.types import PathLike, T
from jaxfd.events.automaton import Automaton, AutomatonError, Transition
from jaxfd.io import table
from jaxfd.io.numbers import NumberFormat, meanings
from jaxfd.io.table import CsvTable, Lines, Row, Source, quote

_COLUMNS = ("source", "event", "target", "probability")
_FLAGS = {"yes": True, "true": True, "1": True, "no": False, "false": False, "0": False}


class AssumedProbabilities(UserWarning):
    """A `.fsm` file gave no probabilities, so each state's transitions were made equally likely."""


def read_automaton(source: Source, *, decimal: str | None = None) -> Automaton:
    r"""Read a stochastic automaton from a CSV table or a DESops `.fsm` file.

    A table has the columns `source`, `event`, `target` and `probability`, and starts in its first
    row's source. It may also have `initial` (the probability of starting in the row's source) and
    `observable` (`no` for an event that no sensor may see).

    A `.fsm` file starts in its first state, and its `uo` events are unobservable. If it has no
    probabilities, each state's transitions are made equally likely, with a warning.

    Args:
        source: a path, an open text file or a pandas frame. A name that ends in `.fsm` is DESops'.
        decimal: the decimal mark, `"."` or `","`, for a table that leaves it in doubt.

    >>> import io
    >>> text = "source;event;target;probability\nNA;start;1;1\n1;stop;NA;0,9\n1;leak;NA;0,1"
    >>> fd.read_automaton(io.StringIO(text)).states
    ('NA', '1')
    """
    with table.open_lines(source) as lines:
        return _read_fsm(lines) if _is_fsm(lines.name) else _read_csv(lines, decimal)


def write_automaton(path: PathLike, automaton: Automaton) -> None:
    """Write an automaton for `read_automaton`, as DESops' format if `path` ends in `.fsm`.

    A composed plant is written as one automaton, without its components. An event of the alphabet
    that no transition has is written as a loop of probability 0. A `.fsm` file has one initial
    state, so an initial distribution needs CSV.

    >>> import pathlib, tempfile
    >>> coin = fd.Automaton([("a", "stay", "a", 0.5), ("a", "=go", "b", 0.5), ("b", "x", "a", 1)])
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     fd.write_automaton(pathlib.Path(folder, "coin.csv"), coin)
    ...     fd.read_automaton(pathlib.Path(folder, "coin.csv")).events
    ('stay', '=go', 'x')
    """
    table.check_names(automaton.states + automaton.events)
    first, used = automaton.states[0], set(automaton.event.tolist())
    rows = automaton.transitions + [
        (first, event, first, 0.0) for i, event in enumerate(automaton.events) if i not in used
    ]
    table.write_text(path, (_fsm_lines if _is_fsm(path) else _csv_lines)(automaton, rows))


def _is_fsm(path: PathLike) -> bool:
    return Path(path).suffix.lower() == ".fsm"


def _build(
    lines: Lines,
    rows: list[tuple[int, Transition]],
    initial: dict[str, float] | None,
    observable: dict[str, bool],
) -> Automaton:
    """The automaton of numbered rows, with the line added to whatever is wrong with it."""
    seen: dict[tuple[str, ...], int] = {}
    hidden = [event for event, shown in observable.items() if not shown]
    try:
        return Automaton([row for _, row in rows], initial, unobservable=hidden)
    except AutomatonError as error:
        if error.row is None:
            raise ValueError(f"{lines.name}: {error}") from None
        message = str(error)
        for line, row in rows:
            if row[0] == rows[error.row][1][0] and seen.setdefault(row[:3], line) != line:
                message += f" (line {line} repeats line {seen[row[:3]]})"
                break
        raise lines.error(message, rows[error.row][0]) from None


def _agree(lines: Lines, line: int, known: dict[str, T], name: str, value: T, what: str) -> None:
    """Note something that several rows may say of one state or event."""
    if known.setdefault(name, value) != value:
        raise lines.error(f"an earlier line differs on {what} for {name!r}. Make them agree", line)


def _read_csv(lines: Lines, decimal: str | None) -> Automaton:
    rows = list(CsvTable(lines, _COLUMNS, ("initial", "observable", "urgent")).rows())
    numbers = NumberFormat.stated(decimal)
    numbers.learn(row.get(column) for row in rows for column in ("probability", "initial"))
    transitions: list[tuple[int, Transition]] = []
    initial: dict[str, float] = {}
    observable: dict[str, bool] = {}
    urgent: dict[str, bool] = {}
    for row in rows:
        source, event, target = row.name("source"), row.name("event"), row.name("target")
        probability = numbers.probability(row, "probability")
        transitions.append((row.line, (source, event, target, probability)))
        if row.get("initial"):
            _agree(lines, row.line, initial, source, numbers.probability(row, "initial"), "initial")
        for column, known, name in ("observable", observable, event), ("urgent", urgent, source):
            if row.get(column):
                _agree(lines, row.line, known, name, _flag(row, column), column)
    automaton = _build(lines, transitions, initial or None, observable)
    is_urgent = np.array([urgent.get(state, False) for state in automaton.states])
    return automaton._with(skeleton=replace(automaton.skeleton, urgent=is_urgent))


def _flag(row: Row, column: str) -> bool:
    cell = row.get(column)
    if cell.lower() not in _FLAGS:
        raise row.cell_error(row.table.columns[column], f"{quote(cell)} must be yes or no")
    return _FLAGS[cell.lower()]


def _csv_lines(automaton: Automaton, rows: list[Transition]) -> Iterator[str]:
    initial = dict(zip(automaton.states, automaton.initial.tolist(), strict=True))
    urgent = dict(zip(automaton.states, automaton.urgent, strict=True))
    extras = {}
    if {state: p for state, p in initial.items() if p} != {rows[0][0]: 1}:
        extras["initial"] = [initial.pop(row[0], "") for row in rows]
    if automaton.unobservable:
        extras["observable"] = ["no" if row[1] in automaton.unobservable else "yes" for row in rows]
    if automaton.urgent.any():
        extras["urgent"] = ["yes" if urgent[row[0]] else "no" for row in rows]
    yield table.format_row([*_COLUMNS, *extras])
    for row, *cells in zip(rows, *extras.values(), strict=True):
        yield table.format_row([*row, *cells])


def _read_fsm(lines: Lines) -> Automaton:
    records = (_fields(line.strip()) for line in lines if line.strip())
    if (head := next(records, None)) is None:
        raise ValueError(f"{lines.name} is empty")
    head_line, expected = lines.number, _count(lines, head, 1, "the number of states")
    states: set[str] = set()
    transitions: list[tuple[int, Transition]] = []
    observable: dict[str, bool] = {}
    widths = set()
    for block in records:
        state, count = block[0], _count(lines, block, 3, "a state, 'name marked transitions'")
        if state in states:
            raise lines.error(f"state {state!r} is listed twice. Merge the two")
        if not count:
            message = f"state {state!r} is a dead end. Give it a transition, such as a silent loop"
            raise lines.error(message)
        states.add(state)
        for _ in range(count):
            fields = next(records, [])
            event, target, shown, probability = _read_transition(lines, fields, state, count)
            widths.add(len(fields))
            if len(widths) > 1:
                raise lines.error("give a probability on every transition or on none")
            _agree(lines, lines.number, observable, event, shown, "o or uo")
            transitions.append((lines.number, (state, event, target, probability)))
    if len(states) != expected:
        message = f"{expected} states are announced, and {len(states)} follow. Correct the number"
        raise lines.error(message, head_line)
    automaton = _build(lines, transitions, None, observable)
    if widths == {4}:
        warnings.warn(
            f"{lines.name} has no probabilities, so each state's transitions are taken as equally "
            "likely. Estimate them from logs, or set them with `with_probabilities`",
            AssumedProbabilities,
            stacklevel=3,
        )
    return automaton


def _fields(line: str) -> list[str]:
    return [table.clean(field) for field in line.split("\t" if "\t" in line else None)]


def _count(lines: Lines, fields: list[str], width: int, what: str) -> int:
    """The count that ends a line of `width` fields."""
    if len(fields) != width or not fields[-1].isdecimal() or len(fields[-1]) > 12:
        raise lines.error(f"expected {what}, not {quote(' '.join(fields))}")
    return int(fields[-1])


def _read_transition(
    lines: Lines, fields: list[str], state: str, count: int
) -> tuple[str, str, bool, float]:
    match fields:
        case [event, target, "c" | "uc", "o" | "uo" as seen]:
            return event, target, seen == "o", 1 / count
        case [event, target, "c" | "uc", "o" | "uo" as seen, text] if values := meanings(text):
            return event, target, seen == "o", min(values.values())  # 1.000 is no thousand
    raise lines.error(
        f"expected one of the {count} transitions of state {state!r}, "
        f"'event target c|uc o|uo [probability]', not {quote(' '.join(fields))}",
        lines.number if fields else lines.number + 1,
    )


def _fsm_lines(automaton: Automaton, rows: list[Transition]) -> Iterator[str]:
    if np.count_nonzero(automaton.initial) != 1:
        raise ValueError("a .fsm file has one initial state. Write an initial distribution as CSV")
    for name in automaton.states + automaton.events:
        if set(name) & set("\t\r\n"):
            raise ValueError(f"a .fsm file cannot hold the name {name!r}. Write it as CSV")
    start = automaton.states[automaton.initial.argmax()]
    blocks: dict[str, list[str]] = {state: [] for state in (start, *automaton.states)}
    for source, event, target, probability in rows:
        seen = "uo" if event in automaton.unobservable else "o"
        blocks[source].append(f"{event}\t{target}\tc\t{seen}\t{probability!r}\n")
    yield f"{len(blocks)}\n"
    for state, moves in blocks.items():
        yield f"\n{state}\t0\t{len(moves)}\n"
        yield from moves
