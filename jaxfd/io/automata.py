"""Stochastic automata as CSV tables and as DESops `.fsm` files."""

import os
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from jaxfd.events.automaton import Automaton, AutomatonError
from jaxfd.io.numbers import Numbers, meanings
from jaxfd.io.table import (
    Lines,
    Row,
    Source,
    Table,
    check_names,
    clean,
    format_row,
    open_lines,
    quote,
    write_text,
)

Transition = tuple[str, str, str, float]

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
    with open_lines(source) as lines:
        return _read_fsm(lines) if _is_fsm(lines.name) else _read_csv(lines, decimal)


def write_automaton(path: str | os.PathLike[str], automaton: Automaton) -> None:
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
    check_names(automaton.states + automaton.events)
    first, used = automaton.states[0], set(automaton.event.tolist())
    rows = automaton.transitions + [
        (first, event, first, 0.0) for i, event in enumerate(automaton.events) if i not in used
    ]
    write_text(path, (_fsm_lines if _is_fsm(path) else _csv_lines)(automaton, rows))


def _is_fsm(path: str | os.PathLike[str]) -> bool:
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
        raise lines.error(rows[error.row][0], message) from None


def _agree(lines: Lines, line: int, known: dict, name: str, value: object, what: str) -> None:
    """Note something that several rows may say of one state or event."""
    if known.setdefault(name, value) != value:
        raise lines.error(line, f"an earlier line differs on {what} {name!r}. Make them agree")


def _read_csv(lines: Lines, decimal: str | None) -> Automaton:
    table = Table(lines, _COLUMNS)
    source, event, target, probability = map(table.column, _COLUMNS)
    extras = table.optional("initial", "observable", "urgent")
    rows, numbers = list(table.rows()), Numbers.stated(decimal)
    numeric = [probability, extras.get("initial", probability)]
    numbers.learn(row.cells[place] for row in rows for place in numeric)

    transitions = []
    said: dict[str, dict] = {"initial": {}, "observable": {}, "urgent": {}}
    for row in rows:
        names = table.name(row, source), table.name(row, event), table.name(row, target)
        chance = numbers.probability(table, row, probability)
        transitions.append((row.line, (*names, chance)))
        for column, place in extras.items():
            if row.cells[place]:
                read = numbers.probability if column == "initial" else _flag
                name = names[1] if column == "observable" else names[0]
                _agree(
                    lines, row.line, said[column], name, read(table, row, place), f"{column} for"
                )
    automaton = _build(lines, transitions, said["initial"] or None, said["observable"])
    urgent = np.array([said["urgent"].get(state, False) for state in automaton.states])
    return automaton._with(skeleton=replace(automaton.skeleton, urgent=urgent))


def _flag(table: Table, row: Row, place: int) -> bool:
    if (flag := _FLAGS.get(row.cells[place].lower())) is None:
        raise table.error(row, place, f"{quote(row.cells[place])} must be yes or no")
    return flag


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
    yield format_row([*_COLUMNS, *extras])
    for row, *cells in zip(rows, *extras.values(), strict=True):
        yield format_row([*row, *cells])


def _read_fsm(lines: Lines) -> Automaton:
    records = (Row(lines.number, _fields(line.strip())) for line in lines if line.strip())
    if (head := next(records, None)) is None:
        raise ValueError(f"{lines.name} is empty")
    expected = _count(lines, head, 1, "the number of states")
    states: set[str] = set()
    transitions: list[tuple[int, Transition]] = []
    observable: dict[str, bool] = {}
    widths = set()
    for block in records:
        count, state = _count(lines, block, 3, "a state, 'name marked transitions'"), block.cells[0]
        if state in states:
            raise lines.error(block.line, f"state {state!r} is listed twice. Merge the two")
        if not count:
            message = f"state {state!r} is a dead end. Give it a transition, such as a silent loop"
            raise lines.error(block.line, message)
        states.add(state)
        for _ in range(count):
            row = next(records, Row(lines.number + 1, []))
            event, target, shown, chance = _read_move(lines, row, state, count)
            widths.add(len(row.cells))
            if len(widths) > 1:
                raise lines.error(row.line, "give a probability on every transition or on none")
            _agree(lines, row.line, observable, event, shown, "o or uo for")
            transitions.append((row.line, (state, event, target, chance)))
    if len(states) != expected:
        message = f"{expected} states are announced, and {len(states)} follow. Correct the number"
        raise lines.error(head.line, message)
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
    return [clean(field) for field in line.split("\t" if "\t" in line else None)]


def _count(lines: Lines, row: Row, width: int, what: str) -> int:
    """The count that ends a line of `width` fields."""
    if len(row.cells) != width or not row.cells[-1].isdecimal() or len(row.cells[-1]) > 12:
        raise lines.error(row.line, f"expected {what}, not {quote(' '.join(row.cells))}")
    return int(row.cells[-1])


def _read_move(lines: Lines, row: Row, state: str, count: int) -> tuple[str, str, bool, float]:
    match row.cells:
        case [event, target, "c" | "uc", "o" | "uo" as seen]:
            return event, target, seen == "o", 1 / count
        case [event, target, "c" | "uc", "o" | "uo" as seen, text] if values := meanings(text):
            return event, target, seen == "o", min(values.values())  # 1.000 is no thousand
    raise lines.error(
        row.line,
        f"expected one of the {count} transitions of state {state!r}, "
        f"'event target c|uc o|uo [probability]', not {quote(' '.join(row.cells))}",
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
