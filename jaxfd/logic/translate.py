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
from jaxfd.logic.alphabet import Constants, build_alphabet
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
from jaxfd.logic.timers import longest, operand_signs, split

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
    columns = tuple("".join(column) for column in np.where(truth.T, "1", "0"))
    answer = _solve(json.dumps(outlines), columns)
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
    outlines, letters = json.loads(outlines_text), len(conditions[0])
    truth = np.array([list(column) for column in conditions]).T == "1"
    parts = {part: split(outline, truth) for part, outline in sorted(outlines.items())}
    # Spot's time to minimise a chain grows as the square of its length.
    extra = 10 * max(map(longest, outlines.values())) ** 2 // limits.MAX_BOUND**2
    answer = _ask_spot(
        parts=parts,
        conditions=conditions,
        max_states=min(limits.MAX_LOCATIONS, limits.MAX_TABLE // letters),
        seconds=limits.SPOT_SECONDS + extra,
        bytes=limits.SPOT_BYTES,
    )
    if "lasso" in answer:
        return answer
    if "assume" in parts:
        table = _with_assumption(np.array(answer["formula"]), np.array(answer["assume"]))
        locations, table = breadth_first(minimise(table, sinks=2), [FAULT, BROKEN])
    else:
        table = np.array([*answer["formula"], [-1] * letters], np.int32)
        locations, table = breadth_first(table % len(table), [FAULT])
    limits.check_size(*table.shape)
    return {"locations": locations, "table": table}


def _ask_spot(**job: Any) -> dict[str, Any]:
    """The answer of `spot_process` to a job."""
    command = [sys.executable, "-P", "-S", str(Path(__file__).with_name("spot_process.py"))]
    text = json.dumps({**job, "path": list(map(str, sys.path))})
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    if done.returncode > 0 and "memory" not in done.stderr.lower():
        raise ValueError(f"Spot cannot compile this formula: {done.stderr.strip()[-200:]}")
    if done.returncode:
        raise limits.too_large()
    answer: dict[str, Any] = json.loads(done.stdout.splitlines()[-1])
    if "missing" in answer:
        raise ImportError(f"{_INSTALL} ({answer['missing']})")
    return answer


def _with_assumption(both: np.ndarray, assumed: np.ndarray) -> np.ndarray:
    """Follow `formula & A` and `A` together. When the first rejects, the second says why."""
    if (assumed < 0).all():
        raise ValueError("the assumption can never hold, so no fault would ever be reported")
    pairs, rows = [(0, 0)], []
    index = {(0, 0): 0}
    for first, second in pairs:
        row = []
        for pair in zip(both[first].tolist(), assumed[second].tolist(), strict=True):
            if min(pair) >= 0 and pair not in index:
                index[pair] = len(pairs)
                pairs.append(pair)
            row.append(-1 if pair[1] < 0 else -2 if pair[0] < 0 else index[pair])
        rows.append(row)
        limits.check_size(len(pairs), len(row))
    table = np.array([*rows, [-2] * both.shape[1], [-1] * both.shape[1]], np.int32)
    return table % len(table)
