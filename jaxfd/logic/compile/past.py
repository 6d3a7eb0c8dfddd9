"""Past operators, by way of wider letters.

Each past operator becomes a condition of its own, so that a wide letter also claims a truth for it.
The operator's memory runs beside the monitor, and rejects false claims. An operand that looks ahead
is claimed in the same way, and a formula says when that claim is right. In the end the claims are
forgotten again.
"""

import math
import operator
from collections.abc import Callable, Hashable, Iterator
from functools import partial, reduce
from typing import TypeVar

import numpy as np

from jaxfd.logic import limits
from jaxfd.logic.compile.normal import Truth, all_of, always, denied, steps
from jaxfd.logic.tables import distinct_rows, explore
from jaxfd.logic.tree import FUTURE, PAST, Node

Memory = TypeVar("Memory", bound=Hashable)
Ranges = tuple[tuple[int, float], ...]  # of the steps, from now, at which `S` will hold

_COMPARE = {
    **{"<": operator.lt, "<=": operator.le, "==": operator.eq},
    **{">": operator.gt, ">=": operator.ge, "!=": operator.ne},
}


class Widened:
    """A formula with no past operators, over wide letters.

    Attributes:
        formula: It includes what the claims about the future mean.
        truth: That of the conditions and the claims, on each wide letter.
        choices: The number of wide letters for each letter. They stand side by side.
        past: The past operators, the inner ones first.
    """

    def __init__(self, formula: Node, truth: Truth) -> None:
        self._claims: dict[Node, None] = {}
        future = self._without_past(formula)
        claimed = {claim: claim.args[0] for claim in self._claims}
        meanings = [
            always(denied(Node("xor", pair))) for pair in claimed.items() if pair[1].op not in PAST
        ]
        self.formula = all_of(future, *meanings)
        self.past = [node for node in claimed.values() if node.op in PAST]
        self.choices = 2 ** len(claimed)
        letters = len(next(iter(truth.values()))) * self.choices
        if letters > limits.MAX_LETTERS:
            raise ValueError(
                f"one part of the formula has too many past operators ({len(claimed)}): each "
                f"doubles its letters, and the limit is {limits.MAX_LETTERS:,}. Join parts by &, "
                f"or {limits.SPLIT}"
            )
        self.truth = {condition: holds.repeat(self.choices) for condition, holds in truth.items()}
        for bit, claim in enumerate(claimed):
            self.truth[claim] = (np.arange(letters) >> bit) % 2 == 1

    def _without_past(self, node: Node) -> Node:
        if node.op == "condition":
            return node
        args = tuple(map(self._without_past, node.args))
        if node.op not in PAST:
            return node._replace(args=args)
        known = tuple(self._claim(arg) if _looks_ahead(arg) else arg for arg in args)
        return self._claim(node._replace(args=known))

    def _claim(self, node: Node) -> Node:
        self._claims[claim := Node("condition", (node,))] = None
        return claim

    def truthful(self, table: np.ndarray) -> np.ndarray:
        """A table over the wide letters, made to reject false claims about the past too."""
        for node in self.past:
            claim = self.truth[Node("condition", (node,))]
            operands = np.column_stack([self._holds(arg, len(claim)) for arg in node.args])
            if node.op == "S":
                low, high = steps(node)
                since = partial(_since, low, math.inf if high is None else high)
                table = _beside(table, since, Ranges(), operands, claim)
            elif node.bounds and node.op == "count":
                count = partial(_count, _COMPARE[node.name], node.bounds[0].number)
                table = _beside(table, count, 0, operands, claim)
            else:
                table = _beside(
                    table, _rise if node.op == "rise" else _fall, False, operands, claim
                )
        return table

    def _holds(self, node: Node, letters: int) -> np.ndarray:
        if node.op == "condition":
            return self.truth[node]
        args = [self._holds(arg, letters) for arg in node.args]
        if node.op == "!":
            return ~args[0]
        join = {"&": operator.and_, "|": operator.or_, "xor": operator.xor}[node.op]
        return reduce(join, args, np.full(letters, node.op == "&"))


def _looks_ahead(node: Node) -> bool:
    return node.op in FUTURE or (node.op != "condition" and any(map(_looks_ahead, node.args)))


def _since(low: int, high: float, ranges: Ranges, left: bool, right: bool) -> tuple[bool, Ranges]:
    """`left S[low..high] right`: each `right` makes a range true, and a `!left` cancels them."""
    if not left:
        ranges = ()
    if right and ranges and low <= ranges[-1][1] + 1:
        ranges = (*ranges[:-1], (ranges[-1][0], high))
    elif right:
        ranges = (*ranges, (low, high))
    later = tuple([(first and first - 1, last - 1) for first, last in ranges if last])
    return bool(ranges) and ranges[0][0] == 0, later


def _count(
    compare: Callable[[float, float], bool], limit: float, count: int, holds: bool
) -> tuple[bool, int]:
    count += holds and count <= limit  # past the limit, all counts are alike
    return compare(count, limit), count


def _rise(before: bool, now: bool) -> tuple[bool, bool]:
    return now and not before, now


def _fall(before: bool, now: bool) -> tuple[bool, bool]:
    return before and not now, now


def _beside(
    table: np.ndarray,
    step: Callable[..., tuple[bool, Memory]],
    start: Memory,
    operands: np.ndarray,
    claim: np.ndarray,
) -> np.ndarray:
    """Pair the states with an operator's memory. `step` gives its truth and its next memory."""
    distinct, index = distinct_rows(operands)
    cases, letters = distinct.tolist(), list(zip(index.tolist(), claim.tolist(), strict=True))
    rejected = -1, start

    def successors(pair: tuple[int, Memory]) -> Iterator[tuple[int, Memory]]:
        state, memory = pair
        results = [step(memory, *case) for case in cases]
        for after, (case, claimed) in zip(table[state].tolist(), letters, strict=True):
            holds, kept = results[case]
            yield (after, kept) if after >= 0 and holds == claimed else rejected

    return explore([(0, start)], successors, lambda pair: pair[0] < 0, costly=True).table


def narrowed(table: np.ndarray, choices: int) -> np.ndarray:
    """A trimmed table over wide letters, with the claims forgotten (the subset construction)."""
    options = table.reshape(len(table), -1, choices)
    if ((options >= 0).sum(axis=2) <= 1).all():  # as when nothing is claimed about the future
        return options.max(axis=2)
    budget = limits.Budget()

    def successors(states: frozenset[int]) -> list[frozenset[int]]:
        budget.spend(len(states) * table.shape[1] // 4)
        targets = options[list(states)].swapaxes(0, 1).reshape(options.shape[1], -1)
        return [frozenset(row) - {-1} for row in targets.tolist()]

    return explore([frozenset([0])], successors, operator.not_, costly=True).table
