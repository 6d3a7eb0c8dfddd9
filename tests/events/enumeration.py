"""The posterior of an event plant by following every path, in plain Python."""

from collections import defaultdict
from heapq import heapify, heappop, heappush
from itertools import product
from math import prod

import numpy as np

import jaxfd as fd


def noisy_problem(seed, states=3):
    """Silent cycles, a label, two sensors on one event, false reports, and the faults f and g."""
    random = np.random.default_rng(seed)
    rows = [
        (f"x{state}", event, f"x{random.integers(states)}", p)
        for state in range(states)
        for event, p in zip("abcfg", random.dirichlet([4, 4, 4, 1, 1]), strict=True)
    ]
    start = dict(zip([f"x{i}" for i in range(states)], random.dirichlet([1] * states), strict=True))
    sensors = [
        fd.Sensor("p", ["a", "b"], miss=0.1, confuse=0.2, false_alarm=0.15),
        fd.Sensor.from_table("q", {"b": {"tick": 0.7}, "f": {"tick": 0.2}}),
        fd.Sensor("r", "hot" if seed % 2 else "c", miss=0.3, false_alarm=0.05 * (seed % 3)),
    ]
    return fd.Automaton(rows, start, labels={"hot": "x1"}), sensors


def true_at(plant, event, target):
    return {event, *(label for label, states in plant.labels.items() if target in states)}


def _readings(sensors, true):
    """Each set of reports that the sensors can give of one event, with its probability."""
    each = []
    for sensor in sensors:
        for name in true.intersection(sensor.events):
            row = sensor.table[sensor.events.index(name)]
            reports = [[(sensor.name, symbol)] for symbol in sensor.symbols]
            each.append([([], 1 - row.sum()), *zip(reports, row, strict=True)])
    return [([one for r, _ in way for one in r], prod(p for _, p in way)) for way in product(*each)]


def _namer(plant, sensors):
    seen = [
        {sensor.name for sensor in sensors if true_at(plant, *row[1:3]) & {*sensor.events}}
        for row in plant.transitions
    ]
    joined = {name for names in seen if len(names) > 1 for name in names}
    return lambda reports: " & ".join(f"{s}:{y}" if s in joined else y for s, y in reports)


def _steps(plant, sensors):
    """The moves out of each state, each symbol's false reports, and the sum of all their rates."""
    name, false = _namer(plant, sensors), sum(sensor.false_alarm for sensor in sensors)
    leaving = defaultdict(list)
    for source, event, target, p in plant.transitions:
        true = true_at(plant, event, target)
        chances = defaultdict(float)
        for reports, chance in _readings(sensors, true):
            chances[name(reports)] += chance
        leaving[source].append((event, true, target, p, chances))

    def falsely(symbol):
        return sum(
            sensor.false_alarm / len(sensor.symbols)
            for sensor in sensors
            for own in sensor.symbols
            if name([(sensor.name, own)]) == symbol
        )

    return leaving, falsely, 1 + false


def enumerated(plant, sensors, log, occurs, ahead=0):
    """P(fault), the mean and sd of the count, and P(state), after each symbol and event ahead.

    `occurs(memory, true names)` gives the next memory, from None, and the occurrences.
    """
    leaving, falsely, rate = _steps(plant, sensors)

    def moves(paths):
        for (state, memory, count), weight in paths.items():
            for _, true, target, p, chances in leaving[state]:
                after, more = occurs(memory, true)
                yield (target, after, count + more), weight * p, chances

    paths = {(state, None, 0): p for state, p in zip(plant.states, plant.initial, strict=True)}
    results, log_likelihood = [], 0.0
    for symbol in log:
        heard = defaultdict(float)
        while paths:
            silent = defaultdict(float)
            for path, weight in paths.items():
                heard[path] += weight * falsely(symbol) / rate
            for path, weight, chances in moves(paths):
                heard[path] += weight * chances[symbol] / rate
                silent[path] += weight * chances[""] / rate
            paths = {path: weight for path, weight in silent.items() if weight > 1e-13}
        total = sum(heard.values())
        paths = {path: weight / total for path, weight in heard.items()}
        log_likelihood += np.log(total)
        results.append(_summary(plant, paths))
    for _ in range(ahead):
        later = defaultdict(float)
        for path, weight, _ in moves(paths):
            later[path] += weight
        results.append(_summary(plant, paths := later))
    return [np.array(column) for column in zip(*results, strict=True)], log_likelihood


def every_path(plant, sensors, log, on_event, on_symbol, notes):
    """The probability of each (state, notes) given a log. The two functions add to a path's notes.

    They are `on_event(notes, event, true names)` and `on_symbol(notes, state)`.
    """
    leaving, falsely, rate = _steps(plant, sensors)
    paths = {(state, notes): p for state, p in zip(plant.states, plant.initial, strict=True)}
    for symbol in log:
        heard = defaultdict(list)
        while paths:
            silent = defaultdict(list)
            for (state, notes), weight in paths.items():
                heard[state, on_symbol(notes, state)].append(weight * falsely(symbol) / rate)
                for event, true, target, p, chances in leaving[state]:
                    after, share = on_event(notes, event, true), weight * p / rate
                    heard[target, on_symbol(after, target)].append(share * chances[symbol])
                    silent[target, after].append(share * chances[""])
            paths = {k: w for k, each in silent.items() if (w := sum(each)) > 1e-12}
        total = sum(map(sum, heard.values()))
        paths = {k: w / total for k, each in heard.items() if (w := sum(each))}
    return paths


def likeliest_events(plant, sensors, log):
    """By trying paths from the likeliest down."""
    leaving, falsely, rate = _steps(plant, sensors)
    paths, met = [(-p, 0, x, ()) for x, p in zip(plant.states, plant.initial, strict=True)], set()
    heapify(paths)
    while (path := heappop(paths))[1] < len(log):
        weight, heard, state, events = path
        if (heard, state) not in met:
            met.add((heard, state))
            heappush(paths, (weight * falsely(log[heard]) / rate, heard + 1, state, events))
            for event, _, target, p, chances in leaving[state]:
                for symbol in "", log[heard]:
                    later = heard + bool(symbol), target, (*events, event)
                    heappush(paths, (weight * p * chances[symbol] / rate, *later))
    return path[3]


def _summary(plant, paths):
    weight, count = np.array([*paths.values()]), np.array([path[2] for path in paths])
    mean, states = weight @ count, [plant.states.index(path[0]) for path in paths]
    spread = np.sqrt(weight @ (count - mean) ** 2)
    return weight @ (count > 0), mean, spread, np.bincount(states, weight, len(plant.states))


def any_of(*names):
    return lambda memory, true: (None, int(bool(true.intersection(names))))
