"""Incidents from beliefs that are written out as a few paths, each with its violations."""

import numpy as np
import pytest

from jaxfd.detect.smoother import CAUSES, VIOLATED, Subject
from jaxfd.evaluate.grouping import Evidence, Grouping

STEPS = 3000


def incidents(paths, span=0, apart=1, missing=(), threshold=0.5):
    """`paths` has a probability and the steps of the violations for each."""
    weights, violated = np.array([p for p, _ in paths]), np.zeros((len(paths), STEPS), bool)
    for row, (_, steps) in zip(violated, paths, strict=True):
        row[list(steps)] = True

    def tally(flags):
        columns = np.isin(np.arange(CAUSES + 1), [VIOLATED, CAUSES])
        return (weights @ flags)[:, None] * columns

    def follow(fresh, wanted):
        counts = violated.cumsum(1)
        begins = np.maximum.accumulate(fresh * np.arange(STEPS))
        first = violated & (counts - (counts - violated)[:, begins] == 1)
        return np.where(wanted[:, None], tally(first), np.nan)[:, None]

    evidence = Evidence(
        Subject(True, ("it",), (), (apart,), span),
        tally(violated),
        follow,
        lambda copies, _: (copies[0], 1e-9 + 0 * copies[0]),
        np.isin(np.arange(STEPS), missing),
    )
    found = Grouping(evidence, threshold).incidents()[0]
    return [each for each in found if each.probability > threshold]


def brief(found):
    return [(each.start, each.end, round(each.probability, 3)) for each in found]


def independent(first, second):
    return [(p * q, [*one, *other]) for p, one in first for q, other in second]


@pytest.mark.parametrize("seed", range(20))
def test_sure_violations_are_grouped_by_the_definition(seed):
    random = np.random.default_rng(seed)
    span = int(random.integers(6))
    steps = np.flatnonzero(random.random(STEPS) < 0.2)[:60] + (STEPS - 300) * (seed % 2)
    steps = steps[steps < STEPS]
    groups = np.split(steps, np.flatnonzero(np.diff(steps) > span + 1) + 1)
    assert brief(incidents([(1.0, steps)], span)) == [(own[0], own[-1], 1) for own in groups]


def test_a_long_outage_with_an_unsure_start_is_one_row():
    paths = [(p, range(start, 640, 49)) for start, p in [(100, 0.2), (101, 0.5), (104, 0.3)]]
    assert brief(incidents(paths, span=48, apart=49)) == [(101, 591, 1)]


def test_near_misses_do_not_add_up_or_move_an_incident():
    april, may = ([(0.4, [step]), (0.6, [])] for step in (100, 103))
    assert incidents(independent(april, may)) == []
    outage = [(0.3, range(105, 120)), (0.3, range(106, 120)), (0.35, range(107, 120)), (0.05, [])]
    assert brief(incidents(independent(april, outage))) == [(107, 119, 0.95)]


def test_a_long_stretch_of_slight_doubt_does_not_add_to_what_follows():
    doubt = [(0.004, [step]) for step in range(100, 200)] + [(0.6, [])]
    found = incidents(independent(doubt, [(0.6, range(200, 210)), (0.4, [])]))
    assert brief(found) == [(200, 209, 0.6)]


def test_an_unlikely_bridge_does_not_join_two_outages():
    paths = [(0.95, [100, 150]), (0.05, range(100, 151))]
    assert brief(incidents(paths, span=20)) == [(100, 100, 1), (150, 150, 1)]


def test_one_violation_at_one_of_many_times_is_one_incident():
    paths = [(0.35, [100]), (0.4, [180]), (0.25, [300])]
    assert brief(incidents(paths)) == [(180, 180, 1)]
    paths = [(0.005, [step]) for step in range(100, 1090, 5)] + [(0.01, [1100])]
    assert brief(incidents(paths)) == [(1100, 1100, 1)]


def test_a_slow_onset_of_a_lasting_fault_starts_at_its_likeliest_step():
    weights = np.exp(-0.5 * (np.arange(-200, 200) / 50) ** 2)
    paths = [(p, range(300 + i, STEPS)) for i, p in enumerate(weights / weights.sum())]
    assert brief(incidents(paths)) == [(500, STEPS - 1, 1)]


def test_one_that_arises_with_no_readings_says_so():
    paths = [(1.0, [100, 500])]
    found = incidents(paths, span=10, missing=[100, *range(400, 600)])
    assert [each.note for each in found] == ["", "no readings"]


def test_the_doubts_of_one_gap_are_one_row():
    paths = independent(*([(0.4, [step]), (0.6, [])] for step in (450, 520)))
    (found,) = incidents(paths, missing=range(400, 600))
    assert (found.start, found.probability, found.note) == (450, pytest.approx(0.64), "no readings")
