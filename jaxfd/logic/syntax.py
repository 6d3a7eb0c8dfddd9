"""Formula text to a tree."""

import math
import re
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from itertools import pairwise
from typing import cast

import lark

from jaxfd.core.durations import NUMBER, seconds_in
from jaxfd.core.names import nearest
from jaxfd.logic.limits import MAX_LENGTH, MAX_NESTING
from jaxfd.logic.tree import FALSE, FUNCTIONS, NAME, NUMERIC, TRUE, Node, Op, bounds, has_time

_END = r"(?![\w.])"
_INFIX_WORD = rf"(?:[UWRB]|(?i:and|or|xor|implies|until)){_END}"
# `GF` is two operators only where a name could not stand: before an operand or a range.
_RUN = rf"""[GFX]{{1,99}}(?:\s*(?:[(~¬"']|!(?!=))|\s+(?!{_INFIX_WORD})\w|\[\w+\s*\.\.)"""
# The same goes for `Y`, `O` and `H`, and for them `[0]` or `[0, 2]` alone is an index.
_NO_OPERAND = r"\s*(?:[\]),:&|*\/^=>≤≥≠∧∨→⇒↔⇔]|<(?!>)|->|!=|$)"
_INFIX = rf"(?:{_INFIX_WORD}|(?:S|(?i:since)){_END})(?!{_NO_OPERAND})"
_OPERAND = rf"""\s*(?:[(~¬"'□◇◊○]|\[\]|!(?!=)|(?!{_INFIX})\w)"""
_INDEX = r"\s*\[\s*[0-9]+\s*(?:,\s*[0-9]+\s*)*\]"
_LOOKS_BACK = rf"(?:{_INDEX})?{_OPERAND}|(?!{_INDEX})\s*\["

# Numbers and conditions share one grammar, since a bracket may open either.
_GRAMMAR = rf"""
?start: implication
?implication: exclusion | exclusion (IMPLIES | IFF) implication -> infix
?exclusion: disjunction | exclusion XOR disjunction -> infix
?disjunction: conjunction (_OR conjunction)*
?conjunction: until (_AND until)*
?until: prefix | prefix UNTIL [bounds] until
?prefix: comparison | NOT prefix -> negation | (TEMPORAL | PAST) [bounds] prefix
bounds: "[" sum [upto] "]"
upto: (".." | "," | ":") [sum]
?comparison: sum (COMPARE sum)*
?sum: product | sum SIGN product -> arithmetic
?product: signed | product TIMES signed -> arithmetic
?signed: power | SIGN signed
?power: atom | atom POWER signed -> arithmetic
?atom: NUMBER -> number | TIME -> time | TRUTH -> truth | "(" implication ")"
    | (NAME | QUOTED) ("[" INDEX ("," INDEX)* "]")? -> name
    | NAME "(" sum ("," sum)* ")" -> call
    | HISTORY "(" implication ")" -> history

IFF.4: /<->|<=>|↔|⇔/
IMPLIES.3: /->|=>|→|⇒|(?i:implies){_END}/
XOR.2: /(?i:xor){_END}/
_OR.2: /\|\|?|∨|(?i:or){_END}/
_AND.2: /&&?|∧|(?i:and){_END}/
NOT.2: /[!~¬]|(?i:not){_END}/
TRUTH.2: /(?i:true|false){_END}/
UNTIL.2: /(?:[UWRBS]|(?i:until|since)){_END}/
TEMPORAL.2: /[GFX](?:{_END}(?!\s*(?:[<>=*\/≤≥≠]|!=))|(?={_RUN}))/
    | /\[\]|<>|[□◇◊○]|(?i:always|eventually){_END}/
PAST.2: /(?:[YOH]|(?i:previously|once|historically)){_END}(?={_LOOKS_BACK})/
HISTORY.2: /(?:rise|fall|count)(?=\s*\()/
COMPARE: /[<>=!]=|<>|[<>=≤≥≠]/
POWER.2: /\*\*|\^/
TIMES: /[*\/]/
SIGN: /[-+]/
NAME: /{NAME}/
QUOTED: /"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'/s
NUMBER: /{NUMBER}/
TIME.1: /{NUMBER}\s*(?!{_INFIX})[^\W\d]+(?:\s*{NUMBER}\s*[^\W\d]+)*/
INDEX: /[0-9]{{1,9}}/
%ignore /\s+/
"""

_SPELLINGS = {
    **dict.fromkeys(["=>", "→", "⇒", "implies"], "->"),
    **dict.fromkeys(["<=>", "↔", "⇔"], "<->"),
    **{"=": "==", "≤": "<=", "≥": ">=", "≠": "!=", "<>": "!=", "^": "**"},
    **{"conjunction": "&", "disjunction": "|", "negation": "!"},
}
_TEMPORAL_SPELLINGS = {
    **dict.fromkeys(["[]", "□", "always"], "G"),
    **dict.fromkeys(["<>", "◇", "◊", "eventually"], "F"),
    **{"○": "X", "until": "U"},
    **{"previously": "Y", "once": "O", "historically": "H", "since": "S"},
}
_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}
_LONE_COUNT = "count(a) must be compared, alone, with a constant, as in count(a) <= 5"


def hint(name: str, known: Iterable[str]) -> str:
    """The nearest known name in brackets, for the middle of a message, or nothing."""
    return f" (did you mean '{meant}'?)" if (meant := nearest(name, known)) else ""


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


def needs_period(formula: str) -> bool:
    """Whether a formula holds a time, as `F[0..4h] a` does, so that it needs `period=`."""
    return has_time(*bounds(parse(formula)))


def written_conjuncts(formula: str) -> list[tuple[str, Node]]:
    """The parts of a formula that must all hold: the text of each, and its tree under any `G`."""

    def parts(tree: lark.Tree, always: bool) -> Iterator[tuple[str, Node]]:
        inner = branches(tree)
        if tree.data == "conjunction":
            yield from (part for branch in inner for part in parts(branch, always))
        elif tree.data == "prefix" and _temporal_op(*tokens(tree)) == "G" and len(inner) == 1:
            yield from parts(inner[0], True)
        else:
            node = _Reader(formula).condition(tree)
            text = formula[tree.meta.start_pos : tree.meta.end_pos]
            yield text, Node("G", (node,)) if always else node

    return list(parts(_parser().parse(formula), False))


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
        if _is_count(node):
            raise self.error(tree, _LONE_COUNT)
        if node.op in NUMERIC:
            raise self.error(tree, "a number stands where a condition belongs (compare it)")
        return node

    def number(self, tree: lark.Tree) -> Node:
        node = self.node(tree)
        if node in (TRUE, FALSE):
            return Node("number", number=float(node == TRUE))
        if _is_count(node):
            raise self.error(tree, _LONE_COUNT)
        if node.op not in NUMERIC:
            raise self.error(tree, "a condition stands where a number belongs")
        return node

    def node(self, tree: lark.Tree) -> Node:
        parts = branches(tree)
        match tree.data, tokens(tree):
            case "number", [digits]:
                if not math.isfinite(float(digits)):
                    raise self.error(tree, "the number is too large")
                return Node("number", number=float(digits))
            case "time", [text]:
                try:
                    seconds_in(text)
                except ValueError as error:
                    raise self.error(tree, str(error)) from None
                return Node("time", name=str(text))
            case "truth" | "history", [word]:
                return Node(_op(word), tuple(map(self.condition, parts)))
            case "name", [word, *indices]:
                name = unquote(word) if word.type == "QUOTED" else str(word)
                return Node("name", name=name, indices=tuple(map(int, indices)))
            case "call", [name]:
                if name not in FUNCTIONS:
                    raise self.error(tree, f"'{name}' is none of {', '.join(FUNCTIONS)}")
                if (len(parts) > 1) != (several := name in ("min", "max")):
                    count = "two or more arguments" if several else "one argument"
                    raise self.error(tree, f"{name} takes {count}")
                return Node(_op(name), tuple(map(self.number, parts)))
            case "signed", [sign]:
                operand = self.number(*parts)
                return Node("neg", (operand,)) if sign == "-" else operand
            case "arithmetic", [symbol]:
                return Node(_op(symbol), tuple(map(self.number, parts)))
            case "comparison", symbols:
                links = tuple(map(self.comparison, map(_op, symbols), pairwise(parts)))
                return Node("&", links) if len(links) > 1 else links[0]
            case "prefix" | "until", [symbol]:
                op = _temporal_op(symbol)
                args = tuple(self.condition(part) for part in parts if part.data != "bounds")
                ends = (self.bounds(op, part) for part in parts if part.data == "bounds")
                return Node(op, args, bounds=next(ends, None))
        op = _op(*tokens(tree)) if tree.data == "infix" else _op(tree.data)
        return Node(op, tuple(map(self.condition, parts)))

    def comparison(self, op: Op, sides: tuple[lark.Tree, lark.Tree]) -> Node:
        for (side, other), symbol in (sides, op), (sides[::-1], _MIRRORED.get(op, op)):
            if side.data == "history" and tokens(side) == ["count"]:
                return self.node(side)._replace(name=symbol, bounds=(self.number(other), None))
        args = tuple(map(self.number, sides))
        for side, arg in zip(sides, args, strict=True):
            if has_time(arg):
                raise self.error(side, "a time stands only in a bound, or beside count(...)")
        return Node(op, args)

    def bounds(self, op: str, tree: lark.Tree) -> tuple[Node, Node | None]:
        low, *upto = branches(tree)
        if op in ("X", "Y") and upto:
            others = "F and G" if op == "X" else "O and H"
            raise self.error(tree, f"{op} takes one number, as in {op}[3] ({others} take a range)")
        if op not in ("X", "Y") and not upto:
            raise self.error(tree, f"{op} takes a range, as in {op}[0..3]")
        high = branches(*upto) if upto else []
        return self.number(low), self.number(*high) if high else None


def _is_count(node: Node) -> bool:
    """Whether it is a count that has not been compared with anything."""
    return node.op == "count" and node.bounds is None


def tokens(tree: lark.Tree) -> list[lark.Token]:
    """The children of a parser's tree that are text."""
    return [child for child in tree.children if isinstance(child, lark.Token)]


def branches(tree: lark.Tree) -> list[lark.Tree]:
    """The children of a parser's tree that are trees."""
    return [child for child in tree.children if isinstance(child, lark.Tree)]


def unquote(quoted: str) -> str:
    """The text between quotes, without the backslashes that escape."""
    return re.sub(r"(?s)\\(.)", r"\1", quoted[1:-1])


def _op(word: str) -> Op:
    return cast(Op, _SPELLINGS.get(word.lower(), word.lower()))


def _temporal_op(word: str) -> Op:
    return cast(Op, _TEMPORAL_SPELLINGS.get(word.lower(), str(word)))
