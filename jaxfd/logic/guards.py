"""Sets of letters as readable conditions."""

from collections.abc import Container, Sequence
from functools import cache

import numpy as np

from jaxfd.logic.alphabet import Alphabet
from jaxfd.logic.groups import Group
from jaxfd.logic.limits import MAX_LENGTH
from jaxfd.logic.predicates import Predicate, is_constant
from jaxfd.logic.tree import show

Terms = list[str]  # conjunctions, to be joined by "|"; [""] is true and [] is false


def guard_text(alphabet: Alphabet, letters: np.ndarray, constants: Container[str]) -> str:
    """A short condition that holds for just the letters marked."""
    if letters.all() or not letters.any():
        return "true" if letters.any() else "false"
    layers = [layer.tolist() for layer in alphabet.renamed(letters.astype(np.int32)).layers]

    @cache
    def implies(depth: int, first: int, second: int) -> bool:
        if depth == len(layers) or first == second:
            return first <= second
        pairs = zip(layers[depth][first], layers[depth][second], strict=True)
        return all(implies(depth + 1, *pair) for pair in pairs)

    @cache
    def terms(depth: int, node: int) -> Terms:
        if depth == len(layers):
            return [""] * node
        children, result = layers[depth][node], []
        for child in dict.fromkeys(children):
            if rest := terms(depth + 1, child):
                needed = np.equal(children, child)
                allowed = np.array([implies(depth + 1, child, other) for other in children])
                own = _cover(
                    alphabet.predicates, alphabet.groups[depth], needed, allowed, constants
                )
                result += rest if own == [""] else own if rest == [""] else [_both(own, rest)]
        if sum(map(len, result)) > MAX_LENGTH:
            raise OverflowError
        return result

    try:
        return " | ".join(terms(0, 0))
    except OverflowError:
        return "<a condition too long to show>"


def _both(first: Terms, second: Terms) -> str:
    return " & ".join(t[0] if len(t) == 1 else f"({' | '.join(t)})" for t in (first, second))


def _cover(
    predicates: Sequence[Predicate],
    group: Group,
    needed: np.ndarray,
    allowed: np.ndarray,
    constants: Container[str],
) -> Terms:
    """Conjunctions of a group's predicates that cover the cells needed and only those allowed."""
    terms: dict[str, np.ndarray] = {}
    left = needed.copy()
    while left.any():
        cell = group.cells[left.argmax()]
        differs = group.cells != cell
        misses, kept = differs.sum(axis=1), []
        for i in np.argsort(cell, kind="stable"):  # denials are the first to be dropped
            if allowed[misses == differs[:, i]].all():
                misses = misses - differs[:, i]
            else:
                kept.append(i)
        literals = [
            _literal(predicates[group.members[i]], cell[i], constants) for i in sorted(kept)
        ]
        covered = needed & (misses == 0)
        terms = {text: cells for text, cells in terms.items() if (cells & ~covered).any()}
        terms[_conjunction(literals)] = covered
        left &= ~covered
    return list(terms)


def _literal(predicate: Predicate, holds: bool, constants: Container[str]) -> tuple[str, ...]:
    """(subject, operator, limit), or one word for a Boolean signal."""
    left, right = show(predicate.left), show(predicate.right)
    if predicate.operator == "flag":
        return (left if holds else f"!{left}",)
    if predicate.operator == "==":
        return left, "==" if holds else "!=", right
    if is_constant(predicate.left, constants):
        return right, "<" if holds else ">=", left
    return left, ">" if holds else "<=", right


def _conjunction(literals: list[tuple[str, ...]]) -> str:
    """Join literals, writing a lower and an upper limit as one chain."""
    match sorted(literals, key=lambda literal: literal[1:]):
        case [(subject, "<" | "<=" as below, high), (same, ">" | ">=" as above, low)]:
            if subject == same:
                return f"{low} {above.replace('>', '<')} {subject} {below} {high}"
    return " & ".join(" ".join(literal) for literal in literals)
