"""From the truth of the predicates to a letter.

Predicates that constrain one another, such as the comparisons of one expression with constants,
form a group, and each way that a group can come out is a cell. A decision diagram with one layer
for each group leads from the cells to a letter. So only what can happen has a letter, and the 2^n
combinations of n predicates are never listed.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.logic.limits import MAX_LETTERS, MAX_PREDICATES, MAX_TABLE, SPLIT
from jaxfd.logic.predicates import Cut, Predicate, as_cut, as_predicate
from jaxfd.logic.syntax import COMPARISONS, FALSE, TRUE, Node, walk

Constants = Mapping[str, float | None]  # None stands for a traced value


@dataclass(frozen=True)
class Group:
    """Predicates that constrain one another.

    With n inequalities, cells 0..n are the intervals between their thresholds. After those comes
    one cell for each equality or Boolean signal.
    """

    members: tuple[int, ...]  # indices of the predicates
    signs: tuple[int, ...]  # 1 if true above the threshold, -1 if below, 0 if at it
    cuts: tuple[Cut, ...]  # none for Boolean signals
    ranks: tuple[int, ...]  # the order of `_thresholds`, in which equal ones share a place
    cells: np.ndarray  # (cells, members): the truth of each member

    def cell(self, truth: jax.Array) -> jax.Array:
        """The cell that the truth of all predicates, on the last axis, falls in."""
        pairs = [(truth[..., m], sign) for m, sign in zip(self.members, self.signs, strict=True)]
        above = [holds if sign > 0 else ~holds for holds, sign in pairs if sign]
        cell = sum((a.astype(jnp.int32) for a in above), jnp.zeros(truth.shape[:-1], jnp.int32))
        for point, holds in enumerate((h for h, sign in pairs if not sign), len(above) + 1):
            cell = jnp.where(holds, point, cell)
        return cell

    def keeps_order(self, constants: Mapping[str, Any]) -> Any:
        """Whether other constants leave the thresholds in the same order, ties included."""
        thresholds = _thresholds(self.cuts, constants)
        kept: Any = True
        for threshold in thresholds:
            kept &= abs(threshold) < math.inf
        for low, high in pairwise(np.argsort(self.ranks)):
            tied = self.ranks[low] == self.ranks[high]
            kept &= (
                thresholds[low] == thresholds[high] if tied else thresholds[low] < thresholds[high]
            )
        return kept


def _thresholds(cuts: Sequence[Cut], constants: Mapping[str, Any]) -> list[Any]:
    """The threshold of each cut, and then 0 if that is all that they compare."""
    thresholds = [cut.threshold(constants) for cut in cuts]
    return [*thresholds, 0.0] if cuts and not cuts[0].subject else thresholds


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
    cuts = {i: as_cut(p, known) for i, p in enumerate(predicates) if p.operator != "flag"}
    families: dict[Any, list[int]] = {}
    for i in range(len(predicates)):
        key = (cuts[i].subject or i) if i in cuts else "events" if exclusive else i
        families.setdefault(key, []).append(i)
    groups = []
    for members in families.values():
        own = tuple(cuts[i] for i in members if i in cuts)
        signs = tuple(cuts[i].sign if predicates[i].operator == ">" else 0 for i in members)
        thresholds = _thresholds(own, known)
        for i, threshold in zip(members, thresholds, strict=False):
            if not math.isfinite(threshold):
                raise ValueError(
                    f"'{predicates[i]}' compares with {threshold}: check its constants"
                )
        ranks = np.unique(thresholds, return_inverse=True)[1]
        cells = _cells(np.array(signs), np.array(thresholds[: len(own)] or range(len(members))))
        if own and not own[0].subject:  # nothing varies, so there is one outcome
            cells[:] = signs[0] * thresholds[0] < 0 if signs[0] else thresholds[0] == 0
        groups.append(Group(tuple(members), signs, own, tuple(ranks.tolist()), cells))
    return tuple(groups)


def _cells(signs: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """The truth in each cell. An empty one, which only rounding reaches, copies its neighbour."""
    places = 2 * np.unique(thresholds, return_inverse=True)[1] + 1
    offsets = np.arange(places.max() + 2)[:, None] - places  # probes at and between thresholds
    truth = np.where(signs == 0, offsets == 0, signs * offsets > 0)
    above = (truth == (signs > 0))[:, signs != 0].sum(axis=1)
    at_point = truth[:, signs == 0].any(axis=1)
    intervals = np.arange(np.count_nonzero(signs) + 1)[:, None]
    nearest = np.argmin(2 * abs(above - intervals) + at_point, axis=1)
    return truth[np.concatenate([nearest, places[signs == 0]])]


@dataclass(frozen=True)
class Alphabet:
    """Predicates, their groups, and the decision diagram over those."""

    predicates: tuple[Predicate, ...]
    groups: tuple[Group, ...]
    layers: tuple[np.ndarray, ...]  # (nodes, cells): the node of the next layer, or the letter

    def letter(self, truth: jax.Array) -> jax.Array:
        """The letter for the truth of all predicates, on the last axis."""
        node = jnp.zeros(truth.shape[:-1], jnp.int32)
        for group, layer in zip(self.groups, self.layers, strict=True):
            node = jnp.asarray(layer.ravel())[node * layer.shape[1] + group.cell(truth)]
        return node

    def renamed(self, letters: np.ndarray) -> "Alphabet":
        """The smallest diagram in which letter i has become `letters[i]`."""
        layers = []
        for layer in reversed(self.layers):
            merged, letters = distinct_rows(letters[layer])
            layers.append(merged.astype(np.int32))
        return replace(self, layers=tuple(reversed(layers)))


def distinct_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct rows in order of appearance, and the index of each row among them."""
    rows = np.ascontiguousarray(rows)
    keys = rows.view(f"V{rows.shape[1] * rows.itemsize}").ravel()
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return rows[np.sort(first)], np.argsort(np.argsort(first)).astype(np.int32)[inverse]


def build_alphabet(
    conditions: Sequence[Node], constants: Constants, exclusive: bool
) -> tuple[Alphabet, np.ndarray]:
    """The letters that tell conditions apart, and the truth (letters, conditions) of each."""
    index: dict[Predicate, int] = {}

    def numbered(node: Node) -> Node:
        if node.op != "flag" and node.op not in COMPARISONS:
            return _simplified(node.op, [numbered(arg) for arg in node.args])
        predicate, affirmed = as_predicate(node, constants)
        leaf = Node("predicate", (), index.setdefault(predicate, len(index)))
        return leaf if affirmed else Node("!", (leaf,))

    # A node of the diagram is what remains of every condition once the groups above are known.
    remains = [numbered(condition) for condition in (TRUE, *conditions)]
    nodes = np.arange(len(remains), dtype=np.int32)[None]
    groups = group_predicates(list(index), constants, exclusive)
    layers, work = [], 0
    for group in groups:
        work += len(group.cells) * sum(1 for tree in remains for _ in walk(tree))
        _check_letters(max(work * 4, nodes.size * len(group.cells) // 2) > MAX_TABLE)
        found: dict[Node, int] = {}
        cases = [dict(zip(group.members, cell, strict=True)) for cell in group.cells.tolist()]
        after = [[found.setdefault(_given(r, c), len(found)) for r in remains] for c in cases]
        children = np.array(after, np.int32)[:, nodes].swapaxes(0, 1)
        nodes, layer = distinct_rows(children.reshape(-1, nodes.shape[1]))
        _check_letters(len(nodes) > MAX_LETTERS)
        layers.append(layer.reshape(-1, len(cases)))
        remains = list(found)
    truth = np.array([tree == TRUE for tree in remains])[nodes[:, 1:]]
    return Alphabet(tuple(index), groups, tuple(layers)), truth


def _check_letters(too_many: bool) -> None:
    if too_many:
        raise ValueError(
            f"the conditions combine in too many ways (the limit is {MAX_LETTERS:,} letters, or "
            f"16 independent conditions): {SPLIT}, or pass "
            "exclusive=True if its names are events of which one happens at a time"
        )


def _given(node: Node, truth: Mapping[int, bool]) -> Node:
    """What remains of a condition once some predicates are known."""
    if node.op == "predicate":
        return node if node.value not in truth else TRUE if truth[node.value] else FALSE
    return _simplified(node.op, [_given(arg, truth) for arg in node.args])


def _simplified(op: str, args: list[Node]) -> Node:
    """A Boolean operator applied, with `true` and `false` folded away."""
    if op == "!":
        (arg,) = args
        if arg.op == "!":
            return arg.args[0]
        return FALSE if arg == TRUE else TRUE if arg == FALSE else Node("!", (arg,))
    if op in ("->", "<->"):
        return _simplified("|" if op == "->" else "xor", [_simplified("!", args[:1]), args[1]])
    if op == "xor":
        for known, other in (args, args[::-1]):
            if known in (TRUE, FALSE):
                return other if known == FALSE else _simplified("!", [other])
    if op in ("&", "|"):
        neutral, decisive = (TRUE, FALSE) if op == "&" else (FALSE, TRUE)
        args = [arg for arg in args if arg != neutral]
        if decisive in args or len(args) < 2:
            return decisive if decisive in args else args[0] if args else neutral
    return Node(op, tuple(args))
