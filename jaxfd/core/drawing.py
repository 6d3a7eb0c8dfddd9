"""Drawing automata with Graphviz."""

from collections.abc import Collection, Iterable, Sequence
from itertools import islice

import graphviz

MAX_NODES, MAX_EDGES, MAX_LABEL = 60, 200, 200


def draw_graph(
    nodes: Sequence[str],
    edges: Iterable[tuple[str, str, str]],
    initial: str | Collection[str],
    marked: Collection[str] = (),
) -> graphviz.Digraph:
    """A picture of an automaton, which a notebook shows and `.render()` writes to a file.

    Graphviz takes minutes over a large graph. So the picture stops before the edge that would pass
    `MAX_NODES` or `MAX_EDGES`, and its caption says so. No more edges than that are read.

    Args:
        nodes: The names of all nodes.
        edges: Rows (source, label, target), those that matter most first.
        initial: The node, or nodes, that an arrow enters from outside.
        marked: The nodes to draw with a double border.
    """
    starts = [initial] if isinstance(initial, str) else list(islice(initial, MAX_NODES))
    shown = dict.fromkeys(nodes if len(nodes) <= MAX_NODES else starts)
    drawn: list[tuple[str, str, str]] = []
    whole = True
    for source, label, target in edges:
        if len(drawn) == MAX_EDGES or len({*shown, source, target}) > MAX_NODES:
            whole = False
            break
        shown.update({source: None, target: None})
        drawn.append((source, label, target))

    graph = graphviz.Digraph(graph_attr={"nodesep": "0.4"}, edge_attr={"fontsize": "11"})
    if not whole or len(shown) < len(nodes):
        graph.attr(label=f"Part only: {len(shown)} of {len(nodes):,} nodes, {len(drawn)} edges")
    if len(drawn) > 50:
        graph.attr(nslimit="2")  # settle for a rougher layout, in a quarter of the time
    ids = {name: f"n{i}" for i, name in enumerate(shown)}
    for name, node in ids.items():
        graph.node(node, _text(name), peripheries="2" if name in marked else "1")
    for name in starts:
        graph.node(f"to_{ids[name]}", "", shape="none", width="0", height="0")
        graph.edge(f"to_{ids[name]}", ids[name])
    for source, label, target in drawn:
        graph.edge(ids[source], ids[target], _text(label))
    return graph


def _text(label: str) -> str:
    """A label that Graphviz reads as neither markup, an entity nor an escape."""
    label = label if len(label) <= MAX_LABEL else label[:MAX_LABEL] + "..."
    printable = "".join(c if c.isprintable() or c == "\n" else " " for c in label)
    return graphviz.escape(printable.replace("&", "&amp;"))
