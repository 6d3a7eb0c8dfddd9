"""Formula text to a tree, and back."""

import math
import re
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from itertools import pairwise
from typing import NamedTuple

import lark

from jaxfd.core.names import nearest
from jaxfd.logic.limits import MAX_LENGTH, MAX_NESTING

NAME = r"[^\W\d]\w*(?:\.\w+)*"
_END = r"(?![\w.])"
_INFIX_WORD = rf"(?:[UWRB]|(?i:and|or|xor|implies|until)){_END}"
# `GF` is two operators only where a name could not stand: before an operand or a range.
_RUN = rf"""[GFX]{{1,99}}(?:\s*(?:[(~¬"']|!(?!=))|\s+(?!{_INFIX_WORD})\w|\[\w+\s*\.\.)"""

# Numbers and conditions share one grammar, since a bracket may open either.
_GRAMMAR = rf"""
?start: implication
?implication: exclusion | exclusion (IMPLIES | IFF) implication -> infix
?exclusion: disjunction | exclusion XOR disjunction -> infix
?disjunction: conjunction (_OR conjunction)*
?conjunction: until (_AND until)*
?until: prefix | prefix UNTIL [bounds] until
?prefix: comparison | NOT prefix -> negation | TEMPORAL [bounds] prefix
bounds: "[" sum [upto] "]"
upto: (".." | "," | ":") [sum]
?comparison: sum (COMPARE sum)*
?sum: product | sum SIGN product -> arithmetic
?product: signed | product TIMES signed -> arithmetic
?signed: power | SIGN signed
?power: atom | atom POWER signed -> arithmetic
?atom: NUMBER -> number | TRUTH -> truth | "(" implication ")"
    | (NAME | QUOTED) ("[" INDEX ("," INDEX)* "]")? -> name
    | NAME "(" sum ("," sum)* ")" -> call

IFF.4: /<->|<=>|↔|⇔/
IMPLIES.3: /->|=>|→|⇒|(?i:implies){_END}/
XOR.2: /(?i:xor){_END}/
_OR.2: /\|\|?|∨|(?i:or){_END}/
_AND.2: /&&?|∧|(?i:and){_END}/
NOT.2: /[!~¬]|(?i:not){_END}/
TRUTH.2: /(?i:true|false){_END}/
UNTIL.2: /(?:[UWRB]|(?i:until)){_END}/
TEMPORAL.2: /[GFX](?:{_END}(?!\s*(?:[<>=*\/≤≥≠]|!=))|(?={_RUN}))/
    | /\[\]|<>|[□◇◊○]|(?i:always|eventually){_END}/
COMPARE: /[<>=!]=|<>|[<>=≤≥≠]/
POWER.2: /\*\*|\^/
TIMES: /[*\/]/
SIGN: /[-+]/
NAME: /{NAME}/
QUOTED: /"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'/s
NUMBER: /(?:[0-9]+(?:\.(?!\.)[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?/
INDEX: /[0-9]{{1,9}}/
%ignore /\s+/
"""

_SPELLINGS = {
    **dict.fromkeys(["=>", "→", "⇒", "implies"], "->"),
    **dict.fromkeys(["<=>", "↔", "⇔"], "<->"),
    **{"=": "==", "≤": "<=", "≥": ">=", "≠": "!=", "<>": "!=", "^": "**"},
}
_TEMPORAL_SPELLINGS = {
    **dict.fromkeys(["[]", "□", "always"], "G"),
    **dict.fromkeys(["<>", "◇", "◊", "eventually"], "F"),
    **{"○": "X", "until": "U"},
}
_CONNECTIVES = {"conjunction": "&", "disjunction": "|", "negation": "!"}
_RESERVED = re.compile(
    r"[GFX]+|[UWRB]|(?i:and|or|xor|implies|not|true|false|always|eventually|until)"
)
COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
TEMPORAL = ("X", "F", "G", "U", "W", "R", "B")
FUNCTIONS = ("abs", "min", "max", "sqrt", "exp", "log")
_ARITHMETIC = ("number", "name", "neg", "+", "-", "*", "/", "**", *FUNCTIONS)
_LEVELS = [
    *[("->", "<->"), ("xor",), ("|",), ("&",), ("U", "W", "R", "B"), ("!", "X", "F", "G")],
    *[COMPARISONS, ("+", "-"), ("*", "/"), ("neg",), ("**",)],
]
_PRECEDENCE = {op: level for level, ops in enumerate(_LEVELS) for op in ops}


class Node(NamedTuple):
    """An operator with its operands, or a leaf: a "number", a "name" or a Boolean "flag"."""

    op: str
    args: tuple["Node", ...] = ()
    number: float = 0.0
    name: str = ""
    indices: tuple[int, ...] = ()
    bounds: tuple["Node", "Node | None"] | None = None  # as in F[0..2]; an open end is None


TRUE, FALSE, ZERO = Node("true"), Node("false"), Node("number")


def walk(node: Node) -> Iterator[Node]:
    """Every node of a tree from left to right, bounds left out."""
    stack = [node]
    while stack:
        yield (node := stack.pop())
        stack.extend(reversed(node.args))


def names(*trees: Node) -> list[str]:
    """The signals and constants in trees, in order of appearance, bounds left out."""
    found = (n.name for tree in trees for n in walk(tree) if n.op in ("name", "flag"))
    return list(dict.fromkeys(found))


def hint(name: str, known: Iterable[str]) -> str:
    """The nearest known name in brackets, for the middle of a message, or nothing."""
    return f" (did you mean '{meant}'?)" if (meant := nearest(name, known)) else ""


def is_temporal(tree: Node) -> bool:
    """Whether a formula speaks of more than the present step."""
    return any(node.op in TEMPORAL for node in walk(tree))


def parse(text: str) -> Node:
    """The tree of a formula, or a ValueError that points at what is wrong with it."""
    if not isinstance(text, str):
        raise ValueError(f"a formula is text, such as 'G(temp < 90)', not {type(text).__name__}")
    if len(text) > MAX_LENGTH:
        raise ValueError(
            f"the formula has {len(text):,} characters and the limit is {MAX_LENGTH:,}: "
            "split it into several requirements"
        )
    return _parse(text)


@cache
def _parser() -> lark.Lark:
    return lark.Lark(_GRAMMAR, parser="lalr", propagate_positions=True)


@lru_cache(maxsize=1024)
def _parse(text: str) -> Node:
    try:
        tree = _parser().parse(text)
    except lark.UnexpectedInput as error:
        token = getattr(error, "token", None)
        if token is not None and token.type == "$END":
            problem, position = "the formula ends too early", len(text.rstrip())
        else:
            position = error.pos_in_stream or 0
            problem = f"unexpected {str(token or text[position])[:30]!r}"
        raise _error(text, position, problem) from None
    level = [tree]
    for _ in range(MAX_NESTING + 1):
        level = [branch for node in level for branch in branches(node)]
    if level:
        problem = f"operators nest more than {MAX_NESTING} deep (write X[n] for n times X)"
        raise _error(text, level[0].meta.start_pos, problem)
    return _Reader(text).condition(tree)


def _error(text: str, position: int, problem: str) -> ValueError:
    start = max(0, position - 60)
    excerpt = "".join(c if c.isprintable() else " " for c in text[start : position + 30])
    caret = " " * (position - start) + "^"
    return ValueError(f"{problem}, at character {position + 1}:\n    {excerpt}\n    {caret}")


class _Reader:
    """Turns the parser's tree into nodes, and checks that numbers and conditions keep apart."""

    def __init__(self, text: str) -> None:
        self.text = text

    def error(self, tree: lark.Tree, problem: str) -> ValueError:
        return _error(self.text, tree.meta.start_pos, problem)

    def condition(self, tree: lark.Tree) -> Node:
        node = self.node(tree)
        if node.op == "name":
            return node._replace(op="flag")
        if node.op == "number" and node.number in (0, 1):
            return TRUE if node.number else FALSE
        if node.op in _ARITHMETIC:
            raise self.error(tree, "a number stands where a condition belongs (compare it)")
        return node

    def number(self, tree: lark.Tree) -> Node:
        node = self.node(tree)
        if node in (TRUE, FALSE):
            return Node("number", number=float(node == TRUE))
        if node.op not in _ARITHMETIC:
            raise self.error(tree, "a condition stands where a number belongs")
        return node

    def node(self, tree: lark.Tree) -> Node:
        parts = branches(tree)
        match tree.data, tokens(tree):
            case "number", [digits]:
                if not math.isfinite(float(digits)):
                    raise self.error(tree, "the number is too large")
                return Node("number", number=float(digits))
            case "truth", [word]:
                return Node(word.lower())
            case "name", [word, *indices]:
                name = unquote(word) if word.type == "QUOTED" else str(word)
                return Node("name", name=name, indices=tuple(map(int, indices)))
            case "call", [name]:
                if name not in FUNCTIONS:
                    raise self.error(tree, f"'{name}' is none of {', '.join(FUNCTIONS)}")
                if (len(parts) > 1) != (several := name in ("min", "max")):
                    count = "two or more arguments" if several else "one argument"
                    raise self.error(tree, f"{name} takes {count}")
                return Node(str(name), tuple(map(self.number, parts)))
            case "signed", [sign]:
                operand = self.number(*parts)
                return Node("neg", (operand,)) if sign == "-" else operand
            case "arithmetic", [symbol]:
                return Node(_spelling(symbol), tuple(map(self.number, parts)))
            case "comparison", _:
                pairs = pairwise(map(self.number, parts))
                links = tuple(map(Node, map(_spelling, tokens(tree)), pairs))
                return Node("&", links) if len(links) > 1 else links[0]
            case "prefix" | "until", [symbol]:
                op = _TEMPORAL_SPELLINGS.get(symbol.lower(), str(symbol))
                args = tuple(self.condition(part) for part in parts if part.data != "bounds")
                bounds = (self.bounds(op, part) for part in parts if part.data == "bounds")
                return Node(op, args, bounds=next(bounds, None))
        op = _CONNECTIVES.get(tree.data) or _spelling(*tokens(tree))
        return Node(op, tuple(map(self.condition, parts)))

    def bounds(self, op: str, tree: lark.Tree) -> tuple[Node, Node | None]:
        low, *upto = branches(tree)
        if op == "X" and upto:
            raise self.error(tree, "X takes one number, as in X[3] (F and G take a range)")
        if op != "X" and not upto:
            raise self.error(tree, f"{op} takes a range, as in {op}[0..3]")
        high = branches(*upto) if upto else []
        return self.number(low), self.number(*high) if high else None


def tokens(tree: lark.Tree) -> list[lark.Token]:
    """The children of a parser's tree that are text."""
    return [child for child in tree.children if isinstance(child, lark.Token)]


def branches(tree: lark.Tree) -> list[lark.Tree]:
    """The children of a parser's tree that are trees."""
    return [child for child in tree.children if isinstance(child, lark.Tree)]


def unquote(quoted: str) -> str:
    """The text between quotes, without the backslashes that escape."""
    return re.sub(r"(?s)\\(.)", r"\1", quoted[1:-1])


def _spelling(token: str) -> str:
    return _SPELLINGS.get(token.lower(), token.lower())


def show(node: Node, level: int = 0) -> str:
    """Text that parses to the same tree, bracketed if it binds less tightly than `level`."""
    op, args, number, name, indices, bounds = node
    if op == "number":
        return repr(number).removesuffix(".0")
    if op in ("name", "flag"):
        if not re.fullmatch(NAME, name) or _RESERVED.fullmatch(name):
            name = '"' + re.sub(r'(["\\])', r"\\\1", name) + '"'
        return name + (str(list(indices)) if indices else "")
    if op in FUNCTIONS:
        return f"{op}({', '.join(map(show, args))})"
    if not args:
        return op
    own, symbol = _PRECEDENCE[op], "-" if op == "neg" else op
    if bounds:
        low, high = ("" if end is None else show(end) for end in bounds)
        symbol += f"[{low}]" if op == "X" else f"[{low}..{high}]"
    if len(args) == 1:
        operand = show(args[0], own)
        if op in TEMPORAL and operand.startswith("-"):
            operand = f"({operand})"
        text = symbol + " " * (op in TEMPORAL and (bool(bounds) or operand[0] != "(")) + operand
    else:
        first = show(args[0], own + (op not in ("+", "-", "*", "/")))
        text = f" {symbol} ".join([first, *(show(arg, own + 1) for arg in args[1:])])
    return f"({text})" if own < level else text
