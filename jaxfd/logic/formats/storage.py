"""Monitors as versioned JSON."""

import hashlib
import json
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from types import UnionType

import numpy as np

from jaxfd.core.durations import as_period, duration_text
from jaxfd.core.files import atomic_path
from jaxfd.core.types import Json, PathLike
from jaxfd.logic.alphabet import Alphabet
from jaxfd.logic.causes import causes_of
from jaxfd.logic.compile.translate import trees_of
from jaxfd.logic.groups import Constants, group_predicates
from jaxfd.logic.limits import MAX_CAUSES, MAX_FILE_BYTES, MAX_PREDICATES, check_size
from jaxfd.logic.machine import BROKEN, FAULT, Causes, Machine, check_names
from jaxfd.logic.predicates import as_predicate
from jaxfd.logic.syntax import parse
from jaxfd.logic.tree import COMPARISONS, bounds

FORMAT, VERSION = "jaxfd monitor", 2
_SOURCES: list[dict[str, type | UnionType]] = [
    {"formula": str, "assume": str | None, "exclusive": bool},
    {"edges": list, "initial": str | None, "exclusive": bool},
    {"hoa": str, "propositions": dict, "exclusive": bool},
]


def behaviour(machine: Machine, constants: Constants) -> dict[str, Json]:
    """All that decides what a monitor does, as JSON."""
    return {
        "constants": dict(sorted(constants.items())),
        "predicates": list(map(str, machine.alphabet.predicates)),
        **_automaton_fields(machine.alphabet, machine.locations, machine.table),
    } | ({"period": machine.source["period"]} if "period" in machine.source else {})


def _automaton_fields(alphabet: Alphabet, locations: Sequence[str], table: np.ndarray) -> Json:
    return {
        "locations": list(locations),
        "letters": [layer.tolist() for layer in alphabet.layers],
        "table": table.tolist(),
    }


def _causes_fields(causes: Causes) -> Json:
    return {
        "causes": list(causes.texts),
        "broken": causes.broken.astype(int).tolist(),
        **_automaton_fields(causes.alphabet, causes.locations, causes.table),
        "outcomes": causes.outcome[causes.outcome >= 0].tolist(),
        "onward": causes.onward[causes.outcome >= 0].tolist(),
    }


def write_machine(path: PathLike, machine: Machine) -> None:
    """Write one field a line, so that two files can be compared."""
    source = {key: value for key, value in machine.source.items() if key != "period"}
    fields = {"format": FORMAT, "version": VERSION, "source": source}
    fields |= behaviour(machine, machine.constants)
    fields["blame"] = _causes_fields(first := causes_of(machine))
    with suppress(ValueError):  # Where this is refused, so are only its incidents.
        if (later := causes_of(machine, restarts=True)) is not first:
            fields["restarts"] = _causes_fields(later)
    fields["checksum"] = checksum(fields)
    lines = [f" {json.dumps(name)}: {json.dumps(value)}" for name, value in fields.items()]
    with atomic_path(path) as scratch:
        scratch.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


def read_machine(path: PathLike) -> Machine:
    """Read and check a file of `write_machine`."""
    text = read_text(path, MAX_FILE_BYTES)
    try:
        fields = json.loads(text)
        _require(fields["format"] == FORMAT, "it is of another format")
        _require(fields["version"] in (1, VERSION), f"this jaxfd reads up to version {VERSION}")
        machine = _machine(fields)
        if fields["version"] > 1:
            machine.causes[False] = _causes(fields["blame"], machine)
        if "restarts" in fields:
            machine.causes[True] = _causes(fields["restarts"], machine)
        _require(fields.pop("checksum") == checksum(fields), "it was changed after it was saved")
    except (
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        OverflowError,
        RecursionError,
    ) as error:
        cause = f"it has no field {error}" if isinstance(error, KeyError) else error
        raise ValueError(
            f"{path} is not a usable monitor ({cause}): write it again with Monitor.save"
        ) from None
    return machine


def read_text(path: PathLike, limit: int) -> str:
    """The text of a file of at most `limit` bytes."""
    try:
        with open(path, "rb") as file:
            content = file.read(limit + 1)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    if len(content) > limit:
        raise ValueError(f"{path} is past the limit of {limit:,} bytes for such a file")
    return content.decode("utf-8-sig", errors="replace")


def checksum(fields: dict[str, Json]) -> str:
    """A hash of JSON that is the same on every machine and with every JAX."""
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def _machine(fields: dict[str, Json]) -> Machine:
    source, constants = fields["source"], fields["constants"]
    kinds = next((kinds for kinds in _SOURCES if kinds.keys() == source.keys()), None)
    _require(kinds and all(isinstance(source[k], kinds[k]) for k in kinds), "its source is wrong")
    if "period" in fields:
        source = source | {"period": duration_text(as_period(fields["period"]))}
    finite = all(isinstance(value, float) and math.isfinite(value) for value in constants.values())
    _require(finite, "a constant is not a finite number")

    _require(len(fields["predicates"]) <= MAX_PREDICATES, "it has too many predicates")
    trees = [parse(text) for text in fields["predicates"]]
    _require(all(t.op in ("flag", *COMPARISONS) for t in trees), "a predicate is no comparison")
    check_names([*trees, *bounds(*trees_of(source))], constants)
    predicates = tuple(as_predicate(tree, constants)[0] for tree in trees)
    groups = group_predicates(predicates, constants, source["exclusive"])

    return Machine(source, constants, *_automaton(fields, Alphabet(predicates, groups, ())))


def _automaton(fields: Json, like: Alphabet) -> tuple[Alphabet, tuple[str, ...], np.ndarray]:
    """The letters over the predicates of `like`, the locations and the table."""
    table, *layers = (np.array(rows) for rows in [fields["table"], *fields["letters"]])
    _require(all(a.ndim == 2 and a.dtype.kind == "i" for a in (table, *layers)), "a table is wrong")
    check_size(*table.shape)
    sizes = [*map(len, layers), table.shape[1]]
    fits = sizes[0] == 1 and [a.shape[1] for a in layers] == [len(g.cells) for g in like.groups]
    _require(fits, "its letters do not fit its predicates")
    for array, size in zip((*layers, table), (*sizes[1:], len(table)), strict=True):
        _require(0 <= array.min() <= array.max() < size, "an index is out of range")

    locations = fields["locations"]
    named = all(isinstance(name, str) for name in locations) and FAULT in locations[1:]
    _require(
        named and len(set(locations)) == len(locations) == len(table), "its locations are wrong"
    )
    for sink in (i for i, name in enumerate(locations) if name in (FAULT, BROKEN)):
        _require((table[sink] == sink).all(), f"'{locations[sink]}' is not absorbing")
    alphabet = replace(like, layers=tuple(layer.astype(np.int32) for layer in layers))
    return alphabet, tuple(locations), table.astype(np.int32)


def _causes(fields: Json, machine: Machine) -> Causes:
    finer = machine.rewired(*_automaton(fields, machine.alphabet))
    texts, problem = tuple(fields["causes"]), "its causes do not fit its table"
    _require(len(texts) <= MAX_CAUSES and all(isinstance(text, str) for text in texts), problem)
    broken = np.array(fields["broken"], bool).reshape(len(fields["broken"]), len(texts))
    outcome, onward = np.full_like(finer.table, -1), np.zeros_like(finer.table)
    for name, table, size in ("outcomes", outcome, len(broken)), ("onward", onward, len(onward)):
        values = np.array(fields[name], np.int32)
        _require(values.shape == (finer.violations.sum(),), problem)
        _require(((values >= 0) & (values < size)).all(), problem)
        table[finer.violations] = values
    return Causes(texts, finer.alphabet, finer.locations, finer.table, broken, outcome, onward)
