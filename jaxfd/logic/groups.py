"""Predicates that constrain one another, such as the comparisons of one expression with constants.

They form a group, and each way that a group can come out is a cell.
"""

import math
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.core.arrays import namespace
from jaxfd.core.types import Array, Scalar
from jaxfd.logic.limits import MAX_PREDICATES, SPLIT
from jaxfd.logic.predicates import Predicate, Values, evaluate, is_constant
from jaxfd.logic.tree import Node, names, show

Constants = Mapping[str, float | None]  # None stands for a traced value
WeightedSum = tuple[tuple[Node, float], ...]
_ONE = Node("number", number=1.0)


class Cut(NamedTuple):
    """A predicate rearranged to compare its `subject`, a sum of signals, with a threshold."""

    subject: WeightedSum  # empty if the predicate reads no signal
    sign: int  # 1 if it holds above the threshold, -1 if below, 0 if at it
    terms: WeightedSum  # of the threshold

    def threshold(self, constants: Values) -> Scalar:
        """The value of the subject at which the two sides are equal."""
        total = sum((weight * evaluate(term, constants) for term, weight in self.terms), 0.0)
        # Rounding must not open a gap between 0.1 + 0.2 and 0.3.
        return float(f"{total:.14g}") if isinstance(total, float) else total


def by_subject(
    predicates: Sequence[Predicate], constants: Container[str], exclusive: bool
) -> list[dict[int, Cut]]:
    """For each subject, the cut of each of its predicates, by the predicate's index."""
    families: dict[WeightedSum | int, dict[int, Cut]] = {}
    for i, predicate in enumerate(predicates):
        if predicate.operator == "flag":
            # Exclusive signals act as `event == 0`, `event == 1` and so on.
            event = Node("event", name="" if exclusive else show(predicate.left))
            cut = Cut(((event, 1.0),), 0, ((_ONE, i),))
        else:
            cut = _as_cut(predicate, constants)
        families.setdefault(cut.subject or i, {})[i] = cut
    return list(families.values())


def _as_cut(predicate: Predicate, constants: Container[str]) -> Cut:
    """Move the signals to one side, so that `x > y + 2` and `2 * y > 2 * x` share a subject."""
    form = _linear(Node("-", (predicate.left, predicate.right)))
    if not all(map(math.isfinite, form.values())):
        raise ValueError(f"'{predicate}' holds a number that is not finite")
    terms = sorted(((t, w) for t, w in form.items() if w), key=lambda pair: show(pair[0]))
    subject = [(t, w) for t, w in terms if not is_constant(t, constants)]
    lead = subject[0][1] if subject else 1.0
    return Cut(
        tuple((t, w / lead) for t, w in subject),
        int(np.sign(lead)) if predicate.operator == ">" else 0,
        tuple((t, -w / lead) for t, w in terms if is_constant(t, constants)),
    )


def _linear(node: Node) -> dict[Node, float]:
    """An expression as terms that are not themselves sums, each with its coefficient."""
    if not names(node):
        return {_ONE: float(evaluate(node, {}))}
    match node.op, node.args:
        case "neg", (operand,):
            return _scaled(operand, -1.0)
        case "+" | "-", (left, right):
            total = _linear(left)
            for term, weight in _scaled(right, 1.0 if node.op == "+" else -1.0).items():
                total[term] = total.get(term, 0.0) + weight
            return total
        case "*", (left, right) if not names(left):
            return _scaled(right, evaluate(left, {}))
        case "*" | "/", (left, right) if not names(right):
            return _scaled(left, evaluate(Node(node.op, (_ONE, right)), {}))
    return {node: 1.0}


def _scaled(node: Node, factor: Scalar) -> dict[Node, float]:
    return {term: float(factor) * weight for term, weight in _linear(node).items()}


def _thresholds(cuts: Sequence[Cut], constants: Values) -> list[Scalar]:
    """The threshold of each cut, and then 0 if that is all that they compare."""
    thresholds = [cut.threshold(constants) for cut in cuts]
    return thresholds if cuts[0].subject else [*thresholds, 0.0]


def _ranks(cuts: Sequence[Cut], constants: Values) -> Array:
    """For each of `_thresholds`, how many are lower."""
    thresholds = _thresholds(cuts, constants)
    values = namespace(thresholds).asarray(thresholds)
    return (values[:, None] > values).sum(axis=1)


def outcomes(cuts: Sequence[Cut], constants: Values) -> Array:
    """The truth (places, cuts) as the subject rises: between the thresholds, and at each."""
    places, signs = 2 * _ranks(cuts, constants) + 1, np.array([cut.sign for cut in cuts])
    subject = np.arange(2 * len(cuts) + 1) if cuts[0].subject else places[-1:]
    return namespace(places).sign(subject[:, None] - places[: len(cuts)]) == signs


@dataclass(frozen=True)
class Group:
    """The predicates of one subject.

    With n inequalities, cells 0..n are the intervals between their thresholds. After those comes
    one cell for each equality or Boolean signal.
    """

    members: tuple[int, ...]  # indices of the predicates
    cuts: tuple[Cut, ...]
    ranks: tuple[int, ...]  # the order of the thresholds, in which equal ones share a place
    cells: np.ndarray  # (cells, members): the truth of each member

    def cell(self, truth: jax.Array) -> jax.Array:
        """The cell that the truth of all predicates, on the last axis, falls in."""
        pairs = [(truth[..., m], cut.sign) for m, cut in zip(self.members, self.cuts, strict=True)]
        above = [holds if sign > 0 else ~holds for holds, sign in pairs if sign]
        cell = sum((a.astype(jnp.int32) for a in above), jnp.zeros(truth.shape[:-1], jnp.int32))
        for point, holds in enumerate((h for h, sign in pairs if not sign), len(above) + 1):
            cell = jnp.where(holds, point, cell)
        return cell

    def order_checks(self, constants: Values) -> Iterator[bool | Array]:
        """What must hold for other constants to leave the thresholds in order, ties included."""
        thresholds = _thresholds(self.cuts, constants)
        yield from (namespace(threshold).isfinite(threshold) for threshold in thresholds)
        for i, j in pairwise(np.argsort(self.ranks)):
            low, high = thresholds[i], thresholds[j]
            yield low == high if self.ranks[i] == self.ranks[j] else low < high


def group_predicates(
    predicates: Sequence[Predicate], constants: Constants, exclusive: bool
) -> tuple[Group, ...]:
    """Sort predicates into groups. A traced constant counts as a signal: its place is unknown."""
    if len(predicates) > MAX_PREDICATES:
        raise ValueError(
            f"the requirement has {len(predicates)} predicates and the limit is "
            f"{MAX_PREDICATES}: {SPLIT}"
        )
    known = {name: value for name, value in constants.items() if value is not None}
    groups = []
    for family in by_subject(predicates, known, exclusive):
        for i, cut in family.items():
            if not math.isfinite(threshold := cut.threshold(known)):
                raise ValueError(
                    f"'{predicates[i]}' compares with {threshold}: check its constants"
                )
        cuts = tuple(family.values())
        ranks = tuple(_ranks(cuts, known).tolist())
        groups.append(Group(tuple(family), cuts, ranks, _cells(cuts, known)))
    return tuple(groups)


def _cells(cuts: Sequence[Cut], constants: Values) -> np.ndarray:
    """The truth in each cell. An empty one, which only rounding reaches, copies its neighbour."""
    truth, signs = np.asarray(outcomes(cuts, constants)), np.array([cut.sign for cut in cuts])
    above = (truth == (signs > 0))[:, signs != 0].sum(axis=1)
    at_point = truth[:, signs == 0]
    intervals = np.arange(np.count_nonzero(signs) + 1)[:, None]
    nearest = np.argmin(2 * abs(above - intervals) + at_point.any(axis=1), axis=1)
    return truth[np.concatenate([nearest, at_point.argmax(axis=0)])]
