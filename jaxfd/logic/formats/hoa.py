"""Monitors from the Hanoi Omega-Automata format, versions 1 and 1.1."""

import re
from contextlib import suppress
from functools import cache

import lark
import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from jaxfd.logic.groups import Constants
from jaxfd.logic.limits import MAX_HOA_BYTES, MAX_LENGTH, MAX_NESTING
from jaxfd.logic.machine import (
    FAULT,
    Machine,
    Source,
    assemble,
    choose_edges,
    parse_guard,
    with_sinks,
)
from jaxfd.logic.syntax import branches, hint, tokens, unquote
from jaxfd.logic.tables import breadth_first, distances
from jaxfd.logic.tree import FALSE, TRUE, Node, Op

_GRAMMAR = r"""
start: header+ "--BODY--" state* "--END--"
?header: _ALIAS ALIAS either -> alias | HEADER (INT | STRING | WORD | SYMBOL)* -> item
state: "State:" [label] INT [STRING] [marks] edge*
edge: [label] INT [marks]
?label: "[" either "]"
marks: "{" INT* "}"
?either: both ("|" both)*
?both: literal ("&" literal)*
?literal: (INT | ALIAS | TRUTH) -> leaf | "!" literal -> negation | "(" either ")"
_ALIAS.3: "Alias:"
HEADER.2: /[a-zA-Z_][\w.-]*:/
WORD: /[a-zA-Z_][\w.-]*/
ALIAS: /@[\w-]+/
TRUTH: /[tf]/
SYMBOL: /[()&|!]/
INT: /[0-9]{1,9}(?![0-9])/
STRING: /"(?:[^"\\]|\\.)*"/s
%import common.WS
%ignore WS
"""
_STRING_OR_COMMENT = re.compile(r'"(?:[^"\\]|\\.)*+"?|/\*', re.DOTALL)
_COMMENT_MARK = re.compile(r"/\*|\*/")
_CONNECTIVES: dict[str, Op] = {"either": "|", "both": "&", "negation": "!"}
_REMEDY = "`ltl2tgba --buchi --deterministic` and `autfilt` write automata that can be read"


@cache
def _parser() -> lark.Lark:
    return lark.Lark(_GRAMMAR, parser="lalr")


def from_hoa(source: Source, constants: Constants) -> Machine:
    """The machine of a deterministic automaton whose language is a safety property."""
    headers, aliases, states = _sections(source["hoa"])
    required = _acceptance(headers)
    labels = _Labels(_propositions(headers.get("AP:", []), source["propositions"]), aliases)
    if len(initial := headers.get("Start:", [])) != 1 or not initial[0].isdecimal():
        raise ValueError(f"a monitor has exactly one Start state: {_REMEDY}")
    index = {int(initial[0]): 0}
    edges = []
    for state in states:
        number, state_label, state_marks = _heading(state)
        start = index.setdefault(number, len(index))
        for end, label, marks in (_heading(row) for row in branches(state) if row.data == "edge"):
            if (label := label or state_label) is None:
                raise ValueError(f"an edge of state {number} has no [label]: {_REMEDY}")
            outcome = index.setdefault(end, len(index)), required & (state_marks | marks)
            edges.append((start, labels.guard(label), outcome))
    _check_counts(headers, max(index))
    names = [f"state {number}" for number in index]
    alphabet, chosen = choose_edges(edges, names, constants, source["exclusive"])

    location, letter = np.nonzero(chosen >= 0)
    edge = chosen[location, letter]
    target = np.array([outcome[0] for *_, outcome in edges], int)[edge]
    marked = [
        np.array([mark in outcome[1] for *_, outcome in edges], bool)[edge] for mark in required
    ]
    kept = _viable(len(index), location, target, marked)
    table = np.full_like(chosen, -1)
    table[location[kept], letter[kept]] = target[kept]
    return assemble(source, constants, alphabet, *with_sinks(breadth_first(table), [FAULT]))


def _heading(tree: lark.Tree) -> tuple[int, lark.Tree | None, set[int]]:
    """The number of a state or of an edge's target, its label, and its acceptance sets."""
    label = next((part for part in branches(tree) if part.data not in ("marks", "edge")), None)
    marks = {int(mark) for part in branches(tree) if part.data == "marks" for mark in tokens(part)}
    return int(tokens(tree)[0]), label, marks


def _sections(text: str) -> tuple[dict[str, list[str]], list[lark.Tree], list[lark.Tree]]:
    """The header's items by name, its aliases, and the states."""
    if len(text) > MAX_HOA_BYTES:
        raise ValueError(f"the HOA text is past the limit of {MAX_HOA_BYTES:,} characters")
    try:
        parts = branches(_parser().parse(_without_comments(text)))
    except lark.UnexpectedInput as error:
        raise ValueError(
            f"line {error.line}, column {error.column} is not part of one non-alternating "
            f"automaton in the HOA format: {_REMEDY}"
        ) from None
    headers: dict[str, list[str]] = {}
    for name, *values in (map(str, tokens(part)) for part in parts if part.data == "item"):
        # The format lets a reader skip a header only if it starts in lower case.
        if name[0].isupper() and name not in ("HOA:", "States:", "Start:", "AP:", "Acceptance:"):
            raise ValueError(f"the HOA header '{name}' is not known: {_REMEDY}")
        headers.setdefault(name, []).extend(values)
    if headers.get("HOA:") not in (["v1"], ["v1.1"]):
        raise ValueError("the text must start with 'HOA: v1' or 'HOA: v1.1'")
    aliases, states = ([p for p in parts if p.data == kind] for kind in ("alias", "state"))
    return headers, aliases, states


def _without_comments(text: str) -> str:
    """The text with spaces in place of its comments, which may be nested."""
    kept, place = [], 0
    while found := _STRING_OR_COMMENT.search(text, place):
        end, depth = found.end(), int(found[0] == "/*")
        while depth:
            if not (mark := _COMMENT_MARK.search(text, end)):
                raise ValueError("a comment of the HOA text is never closed")
            end, depth = mark.end(), depth + (1 if mark[0] == "/*" else -1)
        part = text[found.start() : end]
        kept += [text[place : found.start()], re.sub(".", " ", part) if part[0] == "/" else part]
        place = end
    return "".join(kept) + text[place:]


def _check_counts(headers: dict[str, list[str]], last_state: int) -> None:
    """Refuse a header that disagrees with what follows it, as in a file that was cut or edited."""
    if (names := headers.get("AP:")) and names[0] != str(len(names) - 1):
        raise ValueError(f"'AP: {names[0]}' is followed by {len(names) - 1} names: correct it")
    states = "".join(headers.get("States:", []))
    if states and not (states.isdecimal() and last_state < int(states)):
        raise ValueError(f"the automaton has 'States: {states}', but uses state {last_state}")


def _acceptance(headers: dict[str, list[str]]) -> frozenset[int]:
    """The sets that an accepted run visits again and again."""
    condition = "".join(headers.get("Acceptance:", [])[1:])
    terms = re.sub(r"[()]", "", condition).split("&")
    if len(terms) > 32 or not all(re.fullmatch(r"t|Inf[0-9]+", term) for term in terms):
        raise ValueError(f"the acceptance '{condition[:60]}' is neither t nor Büchi: {_REMEDY}")
    return frozenset(int(term[3:]) for term in terms if term != "t")


def _propositions(header: list[str], meanings: dict[str, str]) -> list[Node]:
    """The condition that each atomic proposition stands for."""
    names = [unquote(quoted) for quoted in header[1:]]
    for name in meanings:
        if name not in names:
            raise ValueError(f"the automaton has no proposition '{name}'{hint(name, names)}")
    conditions = []
    for name in names:
        condition = Node("flag", name=name)
        if name in meanings:
            condition = parse_guard(meanings[name])
        elif re.search(r"[<>=]", name):
            with suppress(ValueError):
                condition = parse_guard(name)
        conditions.append(condition)
    return conditions


class _Labels:
    """Turns labels into guards. Aliases may multiply, so the nodes of each label are counted."""

    def __init__(self, propositions: list[Node], aliases: list[lark.Tree]) -> None:
        self.leaves = {"t": TRUE, "f": FALSE} | {str(i): p for i, p in enumerate(propositions)}
        self.aliases = {str(alias.children[0]): branches(alias)[0] for alias in aliases}
        self.budget = MAX_HOA_BYTES

    def guard(self, tree: lark.Tree, depth: int = 0) -> Node:
        self.budget -= 1
        if depth > MAX_NESTING or self.budget < 0 or len(tree.children) > MAX_LENGTH:
            raise ValueError("a label of the automaton is past the limits on length and nesting")
        if tree.data != "leaf":
            op = _CONNECTIVES[tree.data]
            return Node(op, tuple(self.guard(child, depth + 1) for child in branches(tree)))
        name = str(tree.children[0])
        if name in self.aliases:
            return self.guard(self.aliases[name], depth + 1)
        if name not in self.leaves:
            raise ValueError(f"a label uses {name}, which no AP or Alias header declares")
        return self.leaves[name]


def _viable(
    size: int, source: np.ndarray, target: np.ndarray, marked: list[np.ndarray]
) -> np.ndarray:
    """The transitions on some accepted run. Refuses if they also form a run that is rejected."""

    def graph(start: np.ndarray, end: np.ndarray) -> sparse.csr_array:
        return sparse.csr_array((np.ones(len(start)), (start, end)), shape=(size, size))

    def cycles(among: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        part = csgraph.connected_components(
            graph(source[among], target[among]), connection="strong"
        )[1]
        return among & (part[source] == part[target]), part[source]

    reachable = distances(graph(source, target), np.array([0]))[source] >= 0
    accepting, component = cycles(reachable)
    for marks in marked:
        accepting &= np.isin(component, component[accepting & marks])
    kept = reachable & (distances(graph(target, source), np.unique(source[accepting]))[target] >= 0)
    if any(cycles(kept & ~marks)[0].any() for marks in marked):
        raise ValueError(
            "the automaton rejects a behaviour with no finite evidence, so no monitor can detect "
            "it: give each eventuality a deadline"
        )
    return kept
