"""From an LTL formula to its minimal monitor (Chen and Kumar, section III)."""

import importlib.util
import json
import subprocess
import sys
from contextlib import suppress
from functools import lru_cache
from itertools import repeat
from pathlib import Path

import numpy as np

from jaxfd.core.types import Json
from jaxfd.logic import limits
from jaxfd.logic.alphabet import Alphabet, build_alphabet, distinct_rows
from jaxfd.logic.compile.outlines import (
    Outline,
    as_outline,
    conditions_in,
    conjuncts,
    horizon,
    is_safe,
)
from jaxfd.logic.compile.products import Factor, conjunction, minimise, side_by_side, with_sinks
from jaxfd.logic.compile.timers import split
from jaxfd.logic.groups import Constants
from jaxfd.logic.guards import guard_text
from jaxfd.logic.machine import BROKEN, FAULT, Machine, Source, assemble, breadth_first, check_names
from jaxfd.logic.syntax import TEMPORAL, ZERO, Node, is_temporal, parse, show, walk

Parts = tuple[tuple[str, Outline], ...]  # ("assume", ...) if there is one, then ("formula", ...)

_INSTALL = (
    "compiling a formula needs Spot: install it with `conda install -c conda-forge spot` (the "
    "package called spot on PyPI is unrelated, and must be uninstalled). A monitor saved "
    "elsewhere needs no Spot: read it with fd.load_monitor"
)


class NoEvidenceError(ValueError):
    """A part can be violated by a behaviour that no finite log gives away.

    Its `args` are the part's name, and the letters of that behaviour's prefix and of its cycle.
    """


def from_formula(source: Source, constants: Constants) -> Machine:
    """The machine of a formula. A refusal for want of evidence suggests a form that compiles."""
    alphabet, parts, truth = _prepare(source, constants)
    try:
        locations, table, column = _solve(parts, _columns(truth))
    except NoEvidenceError as error:
        part, *lasso = error.args
    else:
        return assemble(source, constants, alphabet.renamed(column), locations, table)
    letters = np.arange(len(truth))
    prefix, cycle = (
        ", then ".join(f"[{guard_text(alphabet, letters == i, constants)}]" for i in word[:12])
        + ", ..." * (len(word) > 12)
        for word in lasso
    )
    raise ValueError(
        f"the {'formula' if part == 'formula' else 'assumption'} can be violated with no finite "
        f"evidence, so no monitor can detect it: {prefix + ', then ' if prefix else ''}forever "
        f"{cycle}. Give each eventuality a deadline{_with_deadlines(source, part, constants)}"
        + ", or say with assume= what the plant cannot do"
        * (part == "formula")
    )


def _with_deadlines(source: Source, part: str, constants: Constants) -> str:
    """An example of a part with deadlines, to end a sentence with, if one compiles."""
    for steps in (10, 2):
        bounded = show(_bounded(parse(source[part]), steps, {True}))
        with suppress(ValueError):
            _, parts, truth = _prepare({**source, part: bounded}, constants)
            _solve(parts, _columns(truth))
            return f", as in '{bounded}'"
    return ""


def _trees(source: Source) -> dict[str, Node]:
    return {p: parse(source[p]) for p in ("formula", "assume") if source.get(p) is not None}


def bounds_in(source: Source) -> list[Node]:
    """The expressions that stand as bounds in a formula and its assumption."""
    nodes = (node for tree in _trees(source).values() for node in walk(tree))
    return [end for node in nodes for end in node.bounds or () if end is not None]


def _prepare(source: Source, constants: Constants) -> tuple[Alphabet, Parts, np.ndarray]:
    """The letters, the outlines, and the truth (letters, conditions) of the outlines' leaves."""
    trees = _trees(source)
    check_names([*trees.values(), *bounds_in(source)], constants)
    conditions: dict[Node, int] = {}
    parts = [(part, as_outline(tree, conditions, constants)) for part, tree in trees.items()]
    alphabet, truth = build_alphabet(list(conditions), constants, source["exclusive"])
    return alphabet, tuple(reversed(parts)), truth


def _bounded(node: Node, steps: int, signs: set[bool]) -> Node:
    """Put a deadline on each operator that, affirmed or denied as it is, may wait forever."""
    if not is_temporal(node):
        return node
    op, (low, high) = node.op, node.bounds or (ZERO, None)
    if op in TEMPORAL and op != "X" and high is None and (op in ("F", "U")) in signs:
        deadline = Node("number", number=float(steps))
        node = node._replace(bounds=(low, deadline if low == ZERO else Node("+", (low, deadline))))
    denied = {not sign for sign in signs}
    usual = signs | denied if op in ("<->", "xor") else signs
    each = {"!": [denied], "->": [denied, signs], "B": [signs, denied]}.get(op, repeat(usual))
    return node._replace(args=tuple(map(_bounded, node.args, repeat(steps), each)))


@lru_cache(maxsize=64)
def _solve(parts: Parts, conditions: tuple[str, ...]) -> tuple[list[str], np.ndarray, np.ndarray]:
    """The locations and table of a formula and its assumption, and each letter's column."""
    if importlib.util.find_spec("spot") is None:
        raise ImportError(_INSTALL)
    outlines = dict(parts)
    truth = np.array([list(column) for column in conditions]).T == "1"
    # Spot is slow on a product over many letters, so it takes safe conjuncts one at a time.
    apart = [{part: each} for part, outline in parts for each in conjuncts(outline)]
    answers = None
    if len(apart) > 1 and all(map(is_safe, outlines.values())):
        with suppress(ValueError):  # One may be too large alone, and be cut down by the others.
            answers, columns = _translate(apart, truth)
    if answers is None:
        answers, columns = _translate([outlines], truth)
    if "lasso" in answers[0]:
        example = np.unique(columns[0], return_index=True)[1]
        raise NoEvidenceError(answers[0]["part"], *(example[word] for word in answers[0]["lasso"]))
    factors = [
        (part, Factor(np.array(table, np.int32), column))
        for answer, column in zip(answers, columns, strict=True)
        for part, table in answer.items()
    ]
    whole = conjunction(factor for _, factor in factors)
    if "assume" in outlines:
        assumed = conjunction(factor for part, factor in factors if part == "assume")
        if (assumed.table[0] < 0).all():
            raise ValueError("the assumption can never hold, so no fault would ever be reported")
        whole = side_by_side(whole, assumed)  # When the first rejects, the second says why.
        locations, table = breadth_first(minimise(with_sinks(whole.table, 2), 2), [FAULT, BROKEN])
    else:
        locations, table = breadth_first(with_sinks(whole.table, 1), [FAULT])
    limits.check_size(*table.shape)
    return locations, table, whole.column


def _translate(jobs: list[dict[str, Outline]], truth: np.ndarray) -> tuple[Json, list[np.ndarray]]:
    """Spot's answer to each job, over the letters that it tells apart, and each letter's column."""
    tasks, columns = [], []
    for outlines in jobs:
        used = np.isin(range(truth.shape[1]), list(conditions_in(*outlines.values())))
        own, column = distinct_rows(truth & used)
        given = [outlines["assume"]] if "assume" in outlines else []
        parts = {part: split(outline, given, own) for part, outline in outlines.items()}
        most = min(limits.MAX_LOCATIONS, limits.MAX_TABLE // len(own))
        tasks.append({"parts": parts, "conditions": _columns(own), "max_states": most})
        columns.append(column)
    # Spot's time to minimise a chain grows as the square of its length.
    bound = max(horizon(outline) for outlines in jobs for outline in outlines.values())
    seconds = limits.SPOT_SECONDS + 10 * min(bound, limits.MAX_BOUND) ** 2 // limits.MAX_BOUND**2
    return _ask_spot(jobs=tasks, seconds=seconds, bytes=limits.SPOT_BYTES), columns


def _columns(truth: np.ndarray) -> tuple[str, ...]:
    return tuple("".join(column) for column in np.where(truth.T, "1", "0"))


def _ask_spot(**job: Json) -> Json:
    """The answers of `spot_process` to its jobs."""
    command = [sys.executable, "-P", "-S", str(Path(__file__).with_name("spot_process.py"))]
    text = json.dumps({**job, "path": list(map(str, sys.path))})
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    if done.returncode > 0 and "memory" not in done.stderr.lower():
        raise ValueError(f"Spot cannot compile this formula: {done.stderr.strip()[-200:]}")
    if done.returncode:
        raise limits.too_large()
    answer = json.loads(done.stdout.splitlines()[-1])
    if "missing" in answer:
        raise ImportError(f"{_INSTALL} ({answer['missing']})")
    return answer["answers"]
