"""From the truth of the predicates to a letter.

A decision diagram with one layer for each group of predicates leads from the groups' cells to a
letter. So only what can happen has a letter, and the 2^n combinations of n predicates are never
listed.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.logic.groups import Constants, Group, group_predicates
from jaxfd.logic.limits import MAX_LETTERS, MAX_TABLE, SPLIT
from jaxfd.logic.predicates import Predicate, as_predicate
from jaxfd.logic.tables import distinct_rows
from jaxfd.logic.tree import COMPARISONS, FALSE, TRUE, Node, Op, walk


@dataclass(frozen=True)
class Alphabet:
    """Predicates, their groups, and the decision diagram over those."""

    predicates: tuple[Predicate, ...]
    groups: tuple[Group, ...]
    layers: tuple[np.ndarray, ...]  # (nodes, cells): the node of the next layer, or the letter

    @property
    def size(self) -> int:
        """The number of letters."""
        return int(self.layers[-1].max()) + 1 if self.layers else 1

    def letters_in(self, other: "Alphabet") -> np.ndarray:
        """For each letter, the one that holds it in a coarser alphabet of the same predicates."""
        nodes = np.zeros(1, np.int32)
        for layer, coarser in zip(self.layers, other.layers, strict=True):
            above, nodes = nodes, np.zeros(layer.max() + 1, np.int32)
            nodes[layer] = coarser[above]
        return nodes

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


def build_alphabet(
    conditions: Sequence[Node],
    constants: Constants,
    exclusive: bool,
    first: Sequence[Predicate] = (),
) -> tuple[Alphabet, np.ndarray]:
    """The letters that tell conditions apart, and the truth (letters, conditions) of each.

    The predicates are `first`, and then the others in order of appearance.
    """
    index = {predicate: i for i, predicate in enumerate(first)}

    def numbered(node: Node) -> Node:
        if node.op != "flag" and node.op not in COMPARISONS:
            return _simplified(node.op, [numbered(arg) for arg in node.args])
        predicate, affirmed = as_predicate(node, constants)
        leaf = Node("predicate", indices=(index.setdefault(predicate, len(index)),))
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
        (index,) = node.indices
        return node if index not in truth else TRUE if truth[index] else FALSE
    return _simplified(node.op, [_given(arg, truth) for arg in node.args])


def _simplified(op: Op, args: list[Node]) -> Node:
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
