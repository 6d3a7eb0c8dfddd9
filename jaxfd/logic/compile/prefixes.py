"""The monitor of the prefixes that can still satisfy a formula, by counters, memories and Spot."""

import importlib.util
import json
import subprocess
import sys
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxfd.core.types import Json
from jaxfd.logic import limits
from jaxfd.logic.compile.normal import (
    Truth,
    all_of,
    conditions_in,
    conjuncts,
    denied,
    horizon,
    is_safe,
    steps,
)
from jaxfd.logic.compile.past import Widened, narrowed
from jaxfd.logic.compile.products import Factor, conjunction
from jaxfd.logic.compile.timers import expand
from jaxfd.logic.tables import distinct_rows, minimise, trimmed
from jaxfd.logic.tree import Node

LONG = 16  # steps; a formula with no past that looks less far ahead is left to Spot

_INSTALL = (
    "compiling a formula needs Spot: install it with `conda install -c conda-forge spot` (the "
    "package called spot on PyPI is unrelated, and must be uninstalled). A monitor saved "
    "elsewhere needs no Spot: read it with fd.load_monitor"
)


class _Draft(NamedTuple):
    """A formula as a minimal table or, if that needs Spot, as its job."""

    table: np.ndarray | None
    job: Json = None
    choices: int = 1  # the job's wide letters for each letter


def monitors(formulas: Sequence[Node], truth: Truth) -> list[Factor]:
    """The minimal monitor of each formula in normal form."""
    if importlib.util.find_spec("spot") is None:
        raise ImportError(_INSTALL)
    # A product over many letters is slow to build at once, so safe conjuncts go one at a time.
    parts = [conjuncts(formula) if is_safe(formula) else [formula] for formula in formulas]
    try:
        factors = _translate([part for each in parts for part in each], truth)
    except ValueError:
        if all(len(each) == 1 for each in parts):
            raise
        # One may be too large alone, and be cut down by the others.
        parts, factors = [[formula] for formula in formulas], _translate(formulas, truth)
    return [conjunction(factors[part] for part in dict.fromkeys(each)) for each in parts]


def _translate(formulas: Sequence[Node], truth: Truth) -> dict[Node, Factor]:
    drafts, columns = {}, {}
    for formula in dict.fromkeys(formulas):
        # Sorted, its own letters do not depend on what stands beside it, so its draft is reused.
        own, column = distinct_rows(np.column_stack([truth[c] for c in conditions_in(formula)]))
        own, order = np.unique(own, axis=0, return_inverse=True)
        drafts[formula], columns[formula] = _draft(formula, own.tobytes()), order.ravel()[column]
    jobs = [draft.job for draft in drafts.values() if draft.table is None]
    answers = iter(_ask_spot(jobs) if jobs else ())
    factors = {}
    for formula, (table, _, choices) in drafts.items():
        if table is None:
            table = _finished(np.array(next(answers), np.int32), choices)
        factors[formula] = Factor(table, columns[formula]).merged()
    return factors


@lru_cache(maxsize=64)
def _draft(formula: Node, letters: bytes) -> _Draft:
    """All that can be done without Spot, given the truth (letters, conditions) as bytes."""
    conditions = conditions_in(formula)
    columns = np.frombuffer(letters, bool).reshape(-1, len(conditions)).T
    wide = Widened(formula, dict(zip(conditions, columns, strict=True)))
    safe = [part for part in conjuncts(wide.formula) if is_safe(part)]
    if not wide.past and all(horizon(part) < LONG for part in safe):
        return _Draft(None, _job("monitor", wide.formula, wide.truth, None))
    table = wide.truthful(expand(all_of(*safe), wide.truth))
    if others := [part for part in conjuncts(wide.formula) if not is_safe(part)]:
        return _Draft(None, _job("monitor", all_of(*others), wide.truth, table), wide.choices)
    return _Draft(_finished(table, wide.choices))


def _finished(table: np.ndarray, choices: int) -> np.ndarray:
    return minimise(narrowed(trimmed(table), choices))[0]


def unseen_violation(monitor: Factor, formula: Node, truth: Truth) -> list[np.ndarray] | None:
    """The letters, as a prefix and a cycle, of a violation that the monitor never rejects.

    If there is none, the formula is prediagnosable (Chen and Kumar, Definition 1).
    """
    if not (risky := [part for part in conjuncts(formula) if not is_safe(part)]):
        return None
    conditions = conditions_in(*risky)
    _, column = distinct_rows(np.column_stack([monitor.column, *(truth[c] for c in conditions)]))
    example = np.unique(column, return_index=True)[1]
    wide = Widened(denied(all_of(*risky)), {c: truth[c][example] for c in conditions})
    limits.check_size(len(monitor.table), len(example) * wide.choices)
    table = wide.truthful(monitor.table[:, monitor.column[example].repeat(wide.choices)])
    (lasso,) = _ask_spot([_job("lasso", wide.formula, wide.truth, table)])
    return lasso and [example[np.array(word, int) // wide.choices] for word in lasso]


def _job(kind: str, formula: Node, truth: Truth, table: np.ndarray | None) -> Json:
    """A question to `spot_process` about the words that satisfy a formula and pass a table."""
    conditions = conditions_in(formula)
    longest = max(horizon(formula), 0 if table is None else len(table))
    if horizon(formula) > limits.SPOT_BOUND or longest > 2 * limits.SPOT_STATES:
        raise ValueError(
            "the monitor is too large to build: with an eventuality that has no deadline, the "
            f"limits are bounds of {limits.SPOT_BOUND:,} steps and {limits.SPOT_STATES:,} "
            f"locations. Give it a deadline, or {limits.SPLIT}"
        )

    def written(node: Node) -> Json:
        if node.op == "condition":
            return conditions.index(node)
        return node.op, [written(arg) for arg in node.args], *steps(node)

    return {
        "kind": kind,
        "formula": written(formula),
        "conditions": ["".join(np.where(truth[c], "1", "0")) for c in conditions],
        "table": None if table is None else table.tolist(),
        "max_states": min(limits.SPOT_STATES, limits.MAX_TABLE // len(truth[conditions[0]])),
        # Spot's time to minimise a chain grows as the square of its length.
        "seconds": limits.SPOT_SECONDS + int(10 * min(longest / limits.SPOT_BOUND, 1) ** 2),
    }


def _ask_spot(jobs: list[Json]) -> list[Json]:
    """The answers of `spot_process` to its jobs."""
    command = [sys.executable, "-P", "-S", str(Path(__file__).with_name("spot_process.py"))]
    text = json.dumps({"jobs": jobs, "bytes": limits.SPOT_BYTES, "path": list(map(str, sys.path))})
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    if done.returncode > 0 and "memory" not in done.stderr.lower():
        raise ValueError(f"Spot cannot compile this formula: {done.stderr.strip()[-200:]}")
    if done.returncode:
        raise limits.too_large()
    answer = json.loads(done.stdout.splitlines()[-1])
    if "missing" in answer:
        raise ImportError(f"{_INSTALL} ({answer['missing']})")
    return answer["answers"]
