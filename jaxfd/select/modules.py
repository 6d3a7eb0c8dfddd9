"""Which parts of a plant belong together, and which sensors do."""

import math
from collections.abc import Hashable, Iterable, Sequence
from itertools import product

import numpy as np
from scipy import sparse
from scipy.cluster.hierarchy import DisjointSet
from scipy.sparse.csgraph import connected_components, dijkstra

from jaxfd.events.automaton import Automaton
from jaxfd.events.composition import compose
from jaxfd.events.sensor import Sensor

MAX_JOINT_READINGS = 2**14
"""The most readings that sensors which share events may give together."""

Reading = tuple[tuple[str, str], ...]
"""What one event set off: a pair (sensor, symbol) for each sensor that reported."""


def _linked(sets: Sequence[Iterable[Hashable]]) -> list[list[int]]:
    """The indices of the sets, in groups that are connected by common members."""
    groups, first_with = DisjointSet(range(len(sets))), dict[Hashable, int]()
    for index, members in enumerate(sets):
        for member in members:
            groups.merge(index, first_with.setdefault(member, index))
    return sorted(map(sorted, groups.subsets()))


def split(plant: Automaton, sensors: Sequence[Sensor]) -> list[Automaton]:
    """The modules of section V-D: components that share an event, a sensor or a symbol are one."""

    def ties(part: Automaton) -> list[Hashable]:
        watching = [each for each in sensors if not {*part.events}.isdisjoint(each.events)]
        return [*part.events, *(("symbol", y) for each in watching for y in each.symbols)]

    parts = plant.components
    groups = _linked([ties(part) for part in parts])
    if len(groups) == 1:
        return [plant]
    modules = []
    for group in groups:
        if len(group) == 1:
            modules += split(parts[group[0]], sensors)
        else:
            weights = np.array([plant.weights[i] for i in group])
            modules.append(compose(*(parts[i] for i in group), weights=weights))
    return modules


def closed_classes(plant: Automaton) -> list[str]:
    """One state of each class that the plant can reach and never leave."""
    live = plant.probability > 0
    source, target = plant.source[live], plant.target[live]
    graph = sparse.csr_array((np.ones(len(source)), (source, target)), (len(plant.states),) * 2)
    label = connected_components(graph, connection="strong")[1]
    reached = np.isfinite(dijkstra(graph, indices=np.flatnonzero(plant.initial), min_only=True))
    left = label[source[label[source] != label[target]]]
    closed = np.flatnonzero(reached & ~np.isin(label, left))
    _, first = np.unique(label[closed], return_index=True)
    return [plant.states[i] for i in np.sort(closed[first])]


def joint_symbol(reading: Reading) -> str:
    """The name of what sensors that share events report together."""
    return " & ".join(f"{sensor}:{symbol}" for sensor, symbol in reading)


def installed(sensors: Sequence[Sensor]) -> list[Sensor]:
    """The sensors, with those that share events joined into one that reads them independently."""
    groups = ([sensors[i] for i in group] for group in _linked([s.events for s in sensors]))
    return [group[0] if len(group) == 1 else _join(group) for group in groups]


def _join(sensors: list[Sensor]) -> Sensor:
    outputs: dict[str, list[list[tuple[Reading, float]]]] = {}
    for sensor in sensors:
        for event, row, silence in zip(sensor.events, sensor.table, sensor.silence, strict=True):
            reports = [((sensor.name, symbol),) for symbol in sensor.symbols]
            pairs = zip([(), *reports], map(float, [silence, *row]), strict=True)
            outputs.setdefault(event, []).append([pair for pair in pairs if pair[1] > 0])
    name = " & ".join(sensor.name for sensor in sensors)
    if sum(math.prod(map(len, each)) for each in outputs.values()) > MAX_JOINT_READINGS:
        raise ValueError(
            f"the sensors {name} share events, and could give more than {MAX_JOINT_READINGS:,} "
            "different readings together: put fewer candidates on one event"
        )
    # A sensor needs a symbol, even if it never reports.
    never = {joint_symbol(((sensors[0].name, sensors[0].symbols[0]),)): 0.0}
    table = {event: dict(never) for event in outputs}
    for event, each in outputs.items():
        for choice in product(*each):
            if reading := tuple(report for reports, _ in choice for report in reports):
                table[event][joint_symbol(reading)] = math.prod(p for _, p in choice)
    return Sensor.from_table(name, table, cost=math.fsum(sensor.cost for sensor in sensors))
