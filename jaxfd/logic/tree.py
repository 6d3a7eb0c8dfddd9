"""The tree of a formula, and its text."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple, get_args

Leaf = Literal["true", "false", "flag", "name", "number", "time"]
Function = Literal["abs", "min", "max", "sqrt", "exp", "log"]
Arithmetic = Literal["neg", "+", "-", "*", "/", "**", Function]
Comparison = Literal["<", "<=", ">", ">=", "==", "!="]
Connective = Literal["!", "&", "|", "xor", "->", "<->"]
Future = Literal["X", "F", "G", "U", "W", "R", "B"]
Past = Literal["Y", "O", "H", "S", "rise", "fall", "count"]
# These come only after parsing: a mark on a part whose truth each letter decides, a predicate by
# its index, and the number that stands for a Boolean signal.
Internal = Literal["condition", "predicate", "event"]
Op = Literal[Leaf, Arithmetic, Comparison, Connective, Future, Past, Internal]

FUNCTIONS: tuple[Op, ...] = get_args(Function)
NUMERIC: tuple[Op, ...] = ("number", "time", "name", *get_args(Arithmetic))
COMPARISONS: tuple[Op, ...] = get_args(Comparison)
FUTURE: tuple[Op, ...] = get_args(Future)
PAST: tuple[Op, ...] = get_args(Past)
TEMPORAL = FUTURE + PAST

NAME = r"[^\W\d]\w*(?:\.\w+)*"
_RESERVED = re.compile(
    r"[GFX]+|[UWRB]|(?i:and|or|xor|implies|not|true|false|always|eventually|until)"
)
_LEVELS: list[tuple[Op, ...]] = [
    ("->", "<->"),
    ("xor",),
    ("|",),
    ("&",),
    ("U", "W", "R", "B", "S"),
    ("!", "X", "F", "G", "Y", "O", "H"),
    COMPARISONS,
    ("+", "-"),
    ("*", "/"),
    ("neg",),
    ("**",),
]
_PRECEDENCE = {op: level for level, ops in enumerate(_LEVELS) for op in ops}


class Node(NamedTuple):
    """An operator with its operands, or a leaf. A "flag" is a name that stands as a condition.

    Attributes:
        number: The value of a "number".
        name: That of a signal or a constant, the text of a "time", or how a "count" is compared.
        indices: As in `x[0]`.
        bounds: As in `F[0..2]`, with None for an open end. `X[2]`, `Y[2]` and `count(a) > 2` have
            only the first.
    """

    op: Op
    args: tuple["Node", ...] = ()
    number: float = 0.0
    name: str = ""
    indices: tuple[int, ...] = ()
    bounds: tuple["Node", "Node | None"] | None = None


TRUE, FALSE, ZERO = Node("true"), Node("false"), Node("number")


def walk(*trees: Node) -> Iterator[Node]:
    """Every node of the trees from left to right, bounds left out."""
    stack = list(reversed(trees))
    while stack:
        yield (node := stack.pop())
        stack.extend(reversed(node.args))


def names(*trees: Node) -> list[str]:
    """The signals and constants in trees, in order of appearance, bounds left out."""
    return list(dict.fromkeys(n.name for n in walk(*trees) if n.op in ("name", "flag")))


def bounds(*trees: Node) -> list[Node]:
    """The expressions that stand as bounds in trees."""
    return [end for node in walk(*trees) for end in node.bounds or () if end is not None]


def is_temporal(tree: Node) -> bool:
    """Whether a formula speaks of more than the present step."""
    return any(node.op in TEMPORAL for node in walk(tree))


def has_time(*expressions: Node) -> bool:
    """Whether a time, such as 4h, stands in any of them."""
    return any(node.op == "time" for node in walk(*expressions))


def show(node: Node, level: int = 0) -> str:
    """Text that parses to the same tree, bracketed if it binds less tightly than `level`."""
    op, args, number, name, indices, ends = node
    if op in ("number", "time"):
        return name or repr(number).removesuffix(".0")
    if op in ("name", "flag"):
        if not re.fullmatch(NAME, name) or _RESERVED.fullmatch(name):
            name = '"' + re.sub(r'(["\\])', r"\\\1", name) + '"'
        return name + (str(list(indices)) if indices else "")
    if op in (*FUNCTIONS, "rise", "fall"):
        return f"{op}({', '.join(map(show, args))})"
    if not args:
        return op
    low, high = ("" if end is None else show(end) for end in ends or (None, None))
    if op == "count":
        return f"count({show(args[0])}) {name} {low}"
    own, symbol = _PRECEDENCE[op], "-" if op == "neg" else str(op)
    if ends:
        symbol += f"[{low}]" if op in ("X", "Y") else f"[{low}..{high}]"
    if len(args) > 1:
        first = show(args[0], own + (op not in ("+", "-", "*", "/")))
        text = f" {symbol} ".join([first, *(show(arg, own + 1) for arg in args[1:])])
    elif op in PAST:  # without brackets, Y, O or H might be read as a name
        text = f"{symbol}({show(args[0])})"
    else:
        operand = show(args[0], own)
        if op in FUTURE and operand.startswith("-"):
            operand = f"({operand})"
        text = symbol + " " * (op in FUTURE and (bool(ends) or operand[0] != "(")) + operand
    return f"({text})" if own < level else text
