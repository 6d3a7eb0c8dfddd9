"""From an LTL formula to its minimal monitor (Chen and Kumar, section III)."""

import importlib.util
import json
import subprocess
import sys
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from jaxfd.logic import limits
from jaxfd.logic.alphabet import Constants, build_alphabet, distinct_rows
from jaxfd.logic.compile.products import Factor, conjunction, side_by_side, with_sinks
from jaxfd.logic.compile.timers import conjuncts, horizon, is_safe, operand_signs, split
from jaxfd.logic.guards import guard_text
from jaxfd.logic.machine import (
    BROKEN,
    FAULT,
    Machine,
    Source,
    assemble,
    breadth_first,
    check_names,
    minimise,
)
from jaxfd.logic.predicates import evaluate
from jaxfd.logic.syntax import TEMPORAL, ZERO, Node, is_temporal, names, parse, show, walk

_INSTALL = (
    "compiling a formula needs Spot: install it with `conda install -c conda-forge spot` (the "
    "package called spot on PyPI is unrelated, and must be uninstalled). A monitor saved "
    "elsewhere needs no Spot: read it with fd.load_monitor"
)


class NoEvidenceError(ValueError):
    """A formula can be violated by a behaviour that no finite log gives away."""


def from_formula(source: Source, constants: Constants) -> Machine:
    """The machine of a formula. A refusal for want of evidence suggests a form that compiles."""
    try:
        return _compile(source, constants)
    except NoEvidenceError as error:
        problem, part = error.args
    remedy = "Give each eventuality a deadline"
    for steps in (10, 2):
        bounded = show(_bounded(parse(source[part]), steps, {True}))
        with suppress(ValueError):
            _compile({**source, part: bounded}, constants)
            remedy += f", as in '{bounded}'"
            break
    if part == "formula":
        remedy += ", or say with assume= what the plant cannot do"
    raise ValueError(f"{problem}. {remedy}")


def bounds_in(source: Source) -> list[Node]:
    """The expressions that stand as bounds in a formula and its assumption."""
    trees = [parse(source[part]) for part in ("formula", "assume") if source.get(part) is not None]
    ranges = [n.value for tree in trees for n in walk(tree) if n.op in TEMPORAL and n.value]
    return [end for ends in ranges for end in ends if end is not None]


def _compile(source: Source, constants: Constants) -> Machine:
    trees = {p: parse(source[p]) for p in ("formula", "assume") if source[p] is not None}
    check_names([*trees.values(), *bounds_in(source)], constants)
    conditions: dict[Node, int] = {}
    outlines = {part: _outline(tree, conditions, constants) for part, tree in trees.items()}
    alphabet, truth = build_alphabet(list(conditions), constants, source["exclusive"])
    answer = _solve(json.dumps(outlines), _columns(truth))
    if "lasso" in answer:
        letters = np.arange(len(truth))
        prefix, cycle = (
            ", then ".join(f"[{guard_text(alphabet, letters == i, constants)}]" for i in part[:12])
            + ", ..." * (len(part) > 12)
            for part in answer["lasso"]
        )
        what = "the formula" if answer["part"] == "formula" else "the assumption"
        raise NoEvidenceError(
            f"{what} can be violated with no finite evidence, so no monitor can detect it: "
            f"{prefix + ', then ' if prefix else ''}forever {cycle}",
            answer["part"],
        )
    alphabet = alphabet.renamed(answer["column"])
    return assemble(source, constants, alphabet, answer["locations"], answer["table"])


def _outline(node: Node, conditions: dict[Node, int], constants: Constants) -> Any:
    """A formula as nested lists, with each condition on one step replaced by its number."""
    if not is_temporal(node):
        return conditions.setdefault(node, len(conditions))
    op, args, ends = _gathered(node)
    bounds = None
    if op in TEMPORAL:
        given = ends or (Node("number", (), float(op == "X")), None)
        low, high = bounds = [None if end is None else _steps(end, constants) for end in given]
        if low is not None and high is not None and low > high:
            raise ValueError(f"the range of {op}[{low}..{high}] is empty: put the smaller first")
    return [op, bounds, *(_outline(arg, conditions, constants) for arg in args)]


def _gathered(node: Node) -> Node:
    """Join conditions, as `G a & G b` into `G(a & b)`, so that fewer letters tell them apart."""
    if node.op not in ("&", "|"):
        return node
    pending, present, always, rest = list(node.args), [], [], []
    for arg in pending:
        if arg.op == node.op and is_temporal(arg):
            pending += arg.args
        elif not is_temporal(arg):
            present.append(arg)
        elif node.op == "&" and arg == Node("G", arg.args) and not is_temporal(arg.args[0]):
            always.append(arg.args[0])
        else:
            rest.append(arg)
    joined = [Node(node.op, tuple(present))] if present else []
    if always:
        joined.append(Node("G", (Node("&", tuple(always)),)))
    return Node(node.op, (*joined, *rest))


def _steps(bound: Node, constants: Constants) -> int:
    for name in names(bound):
        if constants.get(name) is None:
            raise ValueError(
                f"'{name}' stands in a bound, so it must be a constant that is not traced: "
                f"pass it as in {name}=10"
            )
    steps = evaluate(bound, constants)
    if not (0 <= steps <= limits.MAX_BOUND and abs(steps - round(steps)) < 1e-9):
        raise ValueError(
            f"a bound is a whole number of steps from 0 to the limit of {limits.MAX_BOUND:,}, "
            f"not {steps:g}: for a longer time, take longer steps"
        )
    return round(steps)


def _bounded(node: Node, steps: int, signs: set[bool]) -> Node:
    """Put a deadline on each operator that, affirmed or denied as it is, may wait forever."""
    op, args, ends = node
    if not is_temporal(node):
        return node
    each = [{a == b for a in signs for b in own} for own in operand_signs(op, len(args))]
    low, high = ends or (ZERO, None)
    if op in TEMPORAL and op != "X" and high is None and (op in ("F", "U")) in signs:
        deadline = Node("number", (), float(steps))
        ends = low, deadline if low == ZERO else Node("+", (low, deadline))
    return Node(op, tuple(_bounded(a, steps, s) for a, s in zip(args, each, strict=True)), ends)


@lru_cache(maxsize=64)
def _solve(outlines_text: str, conditions: tuple[str, ...]) -> dict[str, Any]:
    """The locations and table of a formula and its assumption, or the lasso that forbids them."""
    if importlib.util.find_spec("spot") is None:
        raise ImportError(_INSTALL)
    outlines = dict(sorted(json.loads(outlines_text).items()))
    truth = np.array([list(column) for column in conditions]).T == "1"
    # Spot is slow on a product over many letters, so it takes safe conjuncts one at a time.
    apart = [{part: each} for part, outline in outlines.items() for each in conjuncts(outline)]
    answers = None
    if len(apart) > 1 and all(is_safe(outline)[True] for outline in outlines.values()):
        with suppress(ValueError):  # One may be too large alone, and be cut down by the others.
            answers, columns = _translate(apart, truth)
    if answers is None:
        answers, columns = _translate([outlines], truth)
    if "lasso" in answers[0]:
        example = np.unique(columns[0], return_index=True)[1]
        return answers[0] | {"lasso": [example[part] for part in answers[0]["lasso"]]}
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
    return {"locations": locations, "table": table, "column": whole.column}


def _translate(jobs: list[dict[str, Any]], truth: np.ndarray) -> tuple[list[Any], list[Any]]:
    """Spot's answer to each job, over the letters that it tells apart, and each letter's column."""
    tasks, columns = [], []
    for outlines in jobs:
        own, column = distinct_rows(truth & _used(list(outlines.values()), truth.shape[1]))
        given = [outlines["assume"]] if "assume" in outlines else []
        parts = {part: split(outline, given, own) for part, outline in outlines.items()}
        most = min(limits.MAX_LOCATIONS, limits.MAX_TABLE // len(own))
        tasks.append({"parts": parts, "conditions": _columns(own), "max_states": most})
        columns.append(column)
    # Spot's time to minimise a chain grows as the square of its length.
    bound = max(horizon(outline) for outlines in jobs for outline in outlines.values())
    seconds = limits.SPOT_SECONDS + 10 * min(bound, limits.MAX_BOUND) ** 2 // limits.MAX_BOUND**2
    return _ask_spot(jobs=tasks, seconds=seconds, bytes=limits.SPOT_BYTES), columns


def _used(outlines: list[Any], count: int) -> np.ndarray:
    """Which of so many conditions stand in the outlines."""
    used = np.zeros(count, bool)
    for outline in outlines:
        if isinstance(outline, int):
            used[outline] = True
        else:
            used |= _used(outline[2:], count)
    return used


def _columns(truth: np.ndarray) -> tuple[str, ...]:
    return tuple("".join(column) for column in np.where(truth.T, "1", "0"))


def _ask_spot(**job: Any) -> list[dict[str, Any]]:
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
