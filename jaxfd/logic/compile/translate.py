"""From an LTL formula to its minimal monitor (Chen and Kumar, section III)."""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import repeat

import numpy as np

from jaxfd.logic.alphabet import Alphabet, build_alphabet
from jaxfd.logic.compile.bounds import Scale
from jaxfd.logic.compile.normal import Truth, all_of, conditions_in, normal
from jaxfd.logic.compile.prefixes import monitors, unseen_violation
from jaxfd.logic.compile.products import Factor, side_by_side
from jaxfd.logic.groups import Constants
from jaxfd.logic.guards import guard_text
from jaxfd.logic.limits import check_size
from jaxfd.logic.machine import BROKEN, FAULT, Machine, Source, assemble, check_names, with_sinks
from jaxfd.logic.predicates import Predicate
from jaxfd.logic.syntax import parse
from jaxfd.logic.tables import breadth_first, minimise, with_ends
from jaxfd.logic.tree import FUTURE, ZERO, Node, bounds, is_temporal, show

_PARTS = "formula", "assume"


class NoEvidenceError(ValueError):
    """A part can be violated by a behaviour that no finite log gives away.

    Its `args` are the part's name, and the letters of that behaviour's prefix and of its cycle.
    """


def from_formula(source: Source, constants: Constants) -> Machine:
    """The machine of a formula. A refusal for want of evidence suggests a form that compiles."""
    alphabet, parts, truth = _prepare(source, constants)
    try:
        table, column = _solve(parts, truth)
    except NoEvidenceError as error:
        part, *lasso = error.args
    else:
        sinks = [FAULT, BROKEN][: len(parts)]
        return assemble(source, constants, alphabet.renamed(column), *with_sinks(table, sinks))
    letters = np.arange(alphabet.size)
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
            _solve(*_prepare({**source, part: bounded}, constants)[1:])
            return f", as in '{bounded}'"
    return ""


def _bounded(node: Node, steps: int, signs: set[bool]) -> Node:
    """Put a deadline on each operator that, affirmed or denied as it is, may wait forever."""
    if not is_temporal(node):
        return node
    op, (low, high) = node.op, node.bounds or (ZERO, None)
    if op in FUTURE and op != "X" and high is None and (op in ("F", "U")) in signs:
        deadline = Node("number", number=float(steps))
        node = node._replace(bounds=(low, deadline if low == ZERO else Node("+", (low, deadline))))
    denied = {not sign for sign in signs}
    usual = signs | denied if op in ("<->", "xor", "rise", "fall", "count") else signs
    each = {"!": [denied], "->": [denied, signs], "B": [signs, denied]}.get(op, repeat(usual))
    return node._replace(args=tuple(map(_bounded, node.args, repeat(steps), each)))


def trees_of(source: Source) -> list[Node]:
    """The formula and then its assumption, as far as there are any."""
    return [parse(source[part]) for part in _PARTS if source.get(part) is not None]


def letters_for(
    formulas: Sequence[Node],
    constants: Constants,
    exclusive: bool,
    first: Sequence[Predicate] = (),
) -> tuple[Alphabet, Truth]:
    """The letters that tell apart the conditions of formulas in normal form."""
    conditions = conditions_in(*formulas)
    alphabet, truth = build_alphabet([c.args[0] for c in conditions], constants, exclusive, first)
    return alphabet, dict(zip(conditions, truth.T, strict=True))


def _prepare(
    source: Source, constants: Constants
) -> tuple[Alphabet, tuple[Node, ...], tuple[tuple[Node, bytes], ...]]:
    """The letters, and then the arguments of `_solve`."""
    trees = trees_of(source)
    check_names([*trees, *bounds(*trees)], constants)
    parts = tuple(normal(tree, Scale.of(source, constants)) for tree in trees)
    alphabet, truth = letters_for(parts, constants, source["exclusive"])
    return alphabet, parts, tuple((c, holds.tobytes()) for c, holds in truth.items())


@lru_cache(maxsize=64)
def _solve(parts: tuple[Node, ...], conditions: tuple[tuple[Node, bytes], ...]) -> Factor:
    """The monitor of a formula. With an assumption, -2 is the fault and -1 a broken assumption."""
    truth = {condition: np.frombuffer(holds, bool) for condition, holds in conditions}
    factors = monitors([all_of(*parts), *parts[1:]], truth)
    for name, part, factor in reversed(list(zip(_PARTS, parts, factors, strict=False))):
        if lasso := unseen_violation(factor, part, truth):
            raise NoEvidenceError(name, *lasso)
    table, column = factors[0]
    if len(parts) > 1:
        if (factors[1].table[0] < 0).all():
            raise ValueError("the assumption can never hold, so no fault would ever be reported")
        product, column = side_by_side(factors)
        why = [-1 if assumed < 0 else -2 for _, assumed in product.ends]
        table, _ = minimise(with_ends(product.table, why))
    table = breadth_first(table)
    check_size(len(table) + len(parts), table.shape[1])
    return Factor(table, column)
