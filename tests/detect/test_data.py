"""Data as people pass it gives the answer of clean data, or a refusal that names the cause."""

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest

import jaxfd as fd

TANK = fd.System(
    dist.Normal(), lambda x, u: dist.Normal(0.9 * x, 0.5), lambda x, u: dist.Normal(x, 0.3)
)
UNDER = fd.Monitor([("ok", "x < 2", "ok")])
MASKED = np.ma.array([1.5, 1.8, 0.0, 0.0, 1.9], mask=[0, 0, 1, 1, 0])
EXACT = 0.5843
COIN = fd.Automaton([("up", "heads", "up", 0.5), ("up", "tails", "up", 0.5)])
EYE = fd.Sensor("eye", ["heads", "tails"])


@pytest.fixture(scope="module")
def grid():
    return fd.GridFilter(TANK, UNDER, (-6, 6))


def hours(*offsets):
    return pd.Timestamp("2024-01-01") + pd.to_timedelta(offsets, "h")


@pytest.mark.parametrize("log", [MASKED, list(MASKED), [MASKED], ([MASKED],)])
def test_masked_readings_are_missing(grid, log):
    assert np.ravel(grid.run(log).p_fault)[-1] == pytest.approx(EXACT, abs=1e-3)


def test_a_masked_signal_is_not_safe_and_a_masked_symbol_is_no_report():
    with pytest.raises(ValueError, match="at step 2"):
        UNDER.run({"x": MASKED})
    counter = fd.WindowDiagnoser(COIN, [EYE], "heads")
    for values in ["heads"] * 3, [0] * 3:
        log = np.ma.array(values, mask=[0, 1, 0])
        assert counter.run(log).count.tolist() == [1, 1, 2]
        assert counter.run([log, log[:1]]).count[:, -1].tolist() == [2, 1]


@pytest.mark.parametrize(
    "index",
    [
        hours(0, 1, 4),
        hours(0, 1, 1),
        hours(2, 1, 0),
        hours(0, 1, 4).to_period("h"),
        pd.to_timedelta([0, 1, 4], "s"),
        [0, 1, 4],
        [0.0, 0.1, 0.4],
    ],
)
def test_an_uneven_index_is_refused(grid, index):
    series, clean = pd.Series([1.5, 1.8, 1.9], index), np.ones(3)
    calls = [
        lambda: grid.run(series),
        lambda: grid.run([series, series]),
        lambda: grid.run(clean, series),
        lambda: grid.likelihood(series.to_frame()),
        lambda: UNDER.run(series.to_frame("x")),
    ]
    for call in calls:
        with pytest.raises(ValueError, match="not evenly spaced"):
            call()


@pytest.mark.parametrize(
    "index",
    [
        hours(0, 1.05, 2, 2.95, 4),
        pd.to_datetime([f"2024-0{month}-01" for month in range(1, 6)]),
        pd.bdate_range("2024-01-04", periods=5),
        [0, 3, 6, 9, 12],
        [0, 1, 2, 0, 1],
        list("abcde"),
    ],
)
def test_an_even_index_or_one_of_labels_is_taken(grid, index):
    series = pd.Series(MASKED.filled(np.nan), index)
    assert grid.run(series).p_fault[-1] == pytest.approx(EXACT, abs=1e-3)


@pytest.mark.slow
def test_a_column_is_not_taken_for_runs_of_one_step(grid):
    column = np.array([[0.0], [2.5]])
    for call in grid.run, grid.likelihood, fd.Observations(grid).log_prob:
        with pytest.raises(ValueError, match="one log in a column"):
            call(column)
    expected = dist.Normal(0, 1.09**0.5).log_prob(column[:, 0])
    for found in (
        grid.run(column, lengths=[1, 1]).log_likelihood,
        grid.run(column, [0.0]).log_likelihood,
        grid.run(column, state=grid.init()).log_likelihood,
        fd.Observations(grid, steps=1).log_prob(column),
    ):
        np.testing.assert_allclose(found, expected, atol=1e-3)
    assert fd.simulate_error_rates(jax.random.key(0), grid, runs=2, steps=1).runs == 2


@pytest.mark.parametrize("default", ["threefry2x32", "rbg"])
@pytest.mark.slow
def test_keys_of_any_generator(default):
    def draws(key):
        states = fd.simulate(key, TANK, None, steps=1, runs=400).states
        return np.asarray(states), np.asarray(fd.simulate_events(key, COIN, [EYE], 400).events)

    with jax.default_prng_impl(default):
        keys = jax.random.key(0, impl="rbg"), jax.random.key(1, impl="rbg"), jax.random.PRNGKey(2)
        found = list(map(draws, keys))
    for states, events in found:
        assert states.std() == pytest.approx(1, abs=0.15)
        assert events.mean() == pytest.approx(0.5, abs=0.1)
    assert all((a != b).any() for a, b in zip(found[0], found[1], strict=True))
