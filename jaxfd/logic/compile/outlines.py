"""Formulas in few operators, with numbers for their bounds and for their conditions on one step."""

from typing import NamedTuple

from jaxfd.logic.groups import Constants
from jaxfd.logic.limits import MAX_BOUND
from jaxfd.logic.predicates import evaluate
from jaxfd.logic.syntax import TEMPORAL, Node, is_temporal, names


class Outline(NamedTuple):
    """One of `! & | xor U W R` with its operands, or a "condition" by its number."""

    op: str
    args: tuple["Outline", ...] = ()
    low: int = 0
    high: int | None = 0  # None if the range has no end
    condition: int = 0


ALWAYS, NEVER = Outline("&"), Outline("|")


def as_outline(node: Node, conditions: dict[Node, int], constants: Constants) -> Outline:
    """The outline of a formula. Each new condition is added to `conditions`."""
    if not is_temporal(node):
        return Outline("condition", condition=conditions.setdefault(node, len(conditions)))
    low, high = _range(node, constants)
    args = tuple(as_outline(arg, conditions, constants) for arg in _gathered(node))
    match node.op:
        case "->":
            return Outline("|", (Outline("!", args[:1]), args[1]))
        case "<->":
            return Outline("!", (Outline("xor", args),))
        case "X" | "F":
            return Outline("U", (ALWAYS, *args), low, high)
        case "G":
            return Outline("R", (NEVER, *args), low, high)
        case "B":  # Chen and Kumar, section II: a B b is !(!a U b)
            return Outline("R", (args[0], Outline("!", args[1:])), low, high)
    return Outline(node.op, args, low, high)


def _gathered(node: Node) -> tuple[Node, ...]:
    """The operands, with `G a & G b` joined as `G(a & b)` so that fewer letters tell them apart."""
    if node.op not in ("&", "|"):
        return node.args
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
    return *joined, *rest


def _range(node: Node, constants: Constants) -> tuple[int, int | None]:
    """The first and the last step, from now, that an operator looks at."""
    if node.bounds is None:
        return (1, 1) if node.op == "X" else (0, None if node.op in TEMPORAL else 0)
    first, last = node.bounds
    low = _steps(first, constants)
    if last is None:
        return low, low if node.op == "X" else None
    if low > (high := _steps(last, constants)):
        raise ValueError(f"the range of {node.op}[{low}..{high}] is empty: put the smaller first")
    return low, high


def _steps(bound: Node, constants: Constants) -> int:
    known = {name: value for name, value in constants.items() if value is not None}
    for name in names(bound):
        if name not in known:
            raise ValueError(
                f"'{name}' stands in a bound, so it must be a constant that is not traced: "
                f"pass it as in {name}=10"
            )
    steps = float(evaluate(bound, known))
    if not (0 <= steps <= MAX_BOUND and abs(steps - round(steps)) < 1e-9):
        raise ValueError(
            f"a bound is a whole number of steps from 0 to the limit of {MAX_BOUND:,}, "
            f"not {steps:g}: for a longer time, take longer steps"
        )
    return round(steps)


def horizon(outline: Outline) -> int:
    """The largest sum of nested bounds."""
    return (outline.high or outline.low) + max(map(horizon, outline.args), default=0)


def conditions_in(*outlines: Outline) -> set[int]:
    """The numbers of the conditions that stand in the outlines."""
    own = {outline.condition for outline in outlines if outline.op == "condition"}
    return own.union(*(conditions_in(*outline.args) for outline in outlines))


def conjuncts(outline: Outline) -> list[Outline]:
    """The parts that must all hold, with G taken into each."""
    match outline:
        case Outline("&", args):
            return [part for arg in args for part in conjuncts(arg)]
        case Outline("R", (left, right), 0, None) if left == NEVER:
            return [outline._replace(args=(NEVER, part)) for part in conjuncts(right)]
    return [outline]


def is_safe(outline: Outline, signs: frozenset[bool] = frozenset([True])) -> bool:
    """Whether a formula, affirmed (True) or denied (False), is free of unbounded eventualities."""
    if outline.high is None and (outline.op == "U") in signs:
        return False
    denied = frozenset(not sign for sign in signs)
    below = {"!": denied, "xor": signs | denied}.get(outline.op, signs)
    return all(is_safe(arg, below) for arg in outline.args)
