import jax
import numpy as np
import pytest

import jaxfd as fd
from jaxfd.evaluate import counting as scores
from tests.events.plants import line, paths, random_problem, sensors

KEY = jax.random.key(0)


def test_simulation_draws_paths_and_reports_at_their_rates():
    plant, (sensor,) = random_problem(0)
    runs = fd.simulate_events(KEY, plant, [sensor], 2, runs=20_000)
    for events, p in paths(plant, 2).items():
        share = (runs.events == plant.event_indices(events)).all(1).mean()
        assert share == pytest.approx(p, abs=4.5 * np.sqrt(p / 20_000))
    for event, row in zip(sensor.events, sensor.table, strict=True):
        reports = runs.symbols[runs.happened(event)]
        assert [(reports == y).mean() for y in (0, 1)] == pytest.approx(
            row, abs=2 / np.sqrt(len(reports))
        )


def test_a_run_depends_on_neither_its_batch_nor_the_other_sensors():
    whole = fd.simulate_events(KEY, line("a"), sensors("s12 s15 s41"), 300, runs=2)
    part = jax.jit(
        lambda key: fd.simulate_events(key, line("a"), sensors("s41 s15"), 300, first_run=1).log
    )(KEY)
    expected = whole.seen_by(sensors("s41 s15")).log[1]
    assert part[part >= 0].tolist() == expected[expected >= 0].tolist() != []
    with pytest.raises(ValueError, match="no sensor on 's42"):
        whole.seen_by(sensors("s42"))


def test_windows_are_tallied_as_defined():
    windows = scores.tally([0, 1, 2, 2, 3, 3], [1, 1, 1, 3, 4, 5], 6)
    assert windows == (3, 1, 2, 2, 6)
    assert scores.error_share(windows) == 5 / 6
    assert scores.error_share(scores.tally([0, 0], [1, 2], 2)) == 1
    assert np.isnan(scores.tally([0, np.nan], [1, 2], 2)).all()
    assert scores.normalised_error(np.array([0, 2, 4])) == pytest.approx((1 + 0 + 1 / 3) / 3)


def test_the_area_sorts_drops_and_carries_the_first_point():
    windows, false_counts, misses = np.array([[10, 0, 10, 10], [4, 0, 2, 2], [0, 0, 3, 5]], float)
    area = scores.area_score(scores.Windows(windows, false_counts, misses, 0, 1))
    assert area == pytest.approx(0.2 * 0.5 + 0.2 * 0.3 / 2)
    assert scores.area_score(scores.Windows(*np.zeros((5, 3)))) == np.inf


def test_counting_errors_match_a_plain_loop():
    plant, platform = random_problem(3)
    runs = fd.simulate_events(KEY, plant, platform, 300, runs=2)
    counter = fd.WindowDiagnoser(plant, platform, ["e0", "e3"], [0.2, 0.6])
    errors, wrong, ane = fd.counting_errors(counter, runs), 0, []
    for events, symbols in zip(runs.happened("e3"), runs.symbols, strict=True):
        state, count, inside, estimates = counter.init(), 0, 0, []
        for happened, symbol in zip(events, symbols, strict=True):
            inside += int(happened)
            if symbol >= 0:
                state, step = counter.step(state, symbol)
                if step.count[1, 0] > count:
                    wrong, count, inside = wrong + abs(inside - 1), count + 1, 0
            estimates += [count] * int(happened)
        wrong += inside
        ane.append(np.mean([abs(k - n) / k for k, n in enumerate(estimates, 1)]))
    assert errors.errors[1, 0] == pytest.approx(wrong / runs.occurrences("e3").sum())
    assert errors.ane[1, 0] == pytest.approx(np.mean(ane))
    assert errors.score.tolist() == errors.errors.min(1).tolist()


def test_false_counts_stay_under_the_tolerance():
    platform, tolerance = sensors("s15 s41"), np.array(scores.TOLERANCES)
    runs = fd.simulate_events(KEY, line("a"), platform, 100_000)
    errors = fd.counting_errors(fd.WindowDiagnoser(line("a"), platform, "f1", tolerance), runs)
    noise = np.sqrt(tolerance * (1 - tolerance) / errors.totals.windows)
    assert (errors.false_counts <= tolerance + 3 * noise).all()
    assert errors.totals.windows.min() > 200 and errors.false_counts[-1] > 0.3


def test_a_diagnoser_that_sees_nothing_scores_1_and_an_infinite_area():
    runs = fd.simulate_events(KEY, line("a"), [], 300, runs=2)
    errors = fd.counting_errors(fd.WindowDiagnoser(line("a"), [], "f1"), runs)
    assert (errors.score, errors.area, errors.ane) == (1, np.inf, 1)
