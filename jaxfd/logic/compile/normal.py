"""Formulas in a normal form, which has few operators and plain numbers of steps for bounds.

Those operators are `! & | xor U W R S rise fall count`. Each largest part that speaks of one step
only is marked as a "condition", and is a leaf to everything that compiles.
"""

import numpy as np

from jaxfd.logic.compile.bounds import Scale, count_limit, step_range
from jaxfd.logic.tree import PAST, TEMPORAL, Node, is_temporal

Truth = dict[Node, np.ndarray]  # of each condition, on each letter

ALWAYS, NEVER = Node("&"), Node("|")


def normal(node: Node, scale: Scale) -> Node:
    """The normal form of a formula."""
    if not is_temporal(node):
        return Node("condition", (node,))
    args = tuple(normal(arg, scale) for arg in _gathered(node))
    if node.op == "count":
        limit = Node("number", number=count_limit(node, scale))
        return node._replace(args=args, bounds=(limit, None))
    ends = as_bounds(*step_range(node, scale)) if node.op in TEMPORAL else None
    match node.op:
        case "->":
            return Node("|", (denied(args[0]), args[1]))
        case "<->":
            return denied(Node("xor", args))
        case "X" | "F":
            return Node("U", (ALWAYS, *args), bounds=ends)
        case "G":
            return Node("R", (NEVER, *args), bounds=ends)
        case "B":  # Chen and Kumar, section II: a B b is !(!a U b)
            return Node("R", (args[0], denied(args[1])), bounds=ends)
        case "Y" | "O":
            return Node("S", (ALWAYS, *args), bounds=ends)
        case "H":
            return denied(Node("S", (ALWAYS, denied(*args)), bounds=ends))
    return Node(node.op, args, bounds=ends)


def _gathered(node: Node) -> tuple[Node, ...]:
    """The operands, with `G a & G b` joined as `G(a & b)` so that fewer letters tell them apart."""
    if node.op not in ("&", "|"):
        return node.args
    pending, present, invariants, rest = list(node.args), [], [], []
    for arg in pending:
        if arg.op == node.op and is_temporal(arg):
            pending += arg.args
        elif not is_temporal(arg):
            present.append(arg)
        elif node.op == "&" and arg == Node("G", arg.args) and not is_temporal(arg.args[0]):
            invariants.append(arg.args[0])
        else:
            rest.append(arg)
    joined = [Node(node.op, tuple(present))] if present else []
    if invariants:
        joined.append(Node("G", (Node("&", tuple(invariants)),)))
    return *joined, *rest


def as_bounds(low: int, high: int | None) -> tuple[Node, Node | None]:
    """A range of steps as the bounds of a node."""
    return Node("number", number=low), None if high is None else Node("number", number=high)


def steps(node: Node) -> tuple[int, int | None]:
    """The first and the last step, from now, that an operator looks at."""
    if node.bounds is None:
        return 0, 0
    low, high = node.bounds
    return int(low.number), None if high is None else int(high.number)


def denied(formula: Node) -> Node:
    """`!formula`."""
    return Node("!", (formula,))


def always(formula: Node, high: int | None = None) -> Node:
    """`G[0..high] formula`."""
    return Node("R", (NEVER, formula), bounds=as_bounds(0, high))


def all_of(*formulas: Node) -> Node:
    """Their conjunction."""
    return formulas[0] if len(formulas) == 1 else Node("&", formulas)


def horizon(formula: Node) -> int:
    """The largest sum of nested bounds. A range with no end counts to its start."""
    if formula.op == "condition":
        return 0
    low, high = steps(formula)
    return max(low, high or 0) + max(map(horizon, formula.args), default=0)


def conditions_in(*formulas: Node) -> list[Node]:
    """The conditions that stand in the formulas, in order of appearance."""
    found = ([f] if f.op == "condition" else conditions_in(*f.args) for f in formulas)
    return list(dict.fromkeys(condition for each in found for condition in each))


def conjuncts(formula: Node) -> list[Node]:
    """The parts that must all hold, with G taken into each."""
    if formula.op == "&":
        return [part for arg in formula.args for part in conjuncts(arg)]
    if formula.op == "R" and formula == always(formula.args[1]):
        return [always(part) for part in conjuncts(formula.args[1])]
    return [formula]


def is_safe(formula: Node, signs: frozenset[bool] = frozenset([True])) -> bool:
    """Whether a formula, affirmed (True) or denied (False), is free of unbounded eventualities."""
    op, flipped = formula.op, frozenset(not sign for sign in signs)
    if op == "condition":
        return True
    if op in ("U", "W", "R") and steps(formula)[1] is None and (op == "U") in signs:
        return False
    below = flipped if op == "!" else signs | flipped if op in ("xor", *PAST) else signs
    return all(is_safe(arg, below) for arg in formula.args)
