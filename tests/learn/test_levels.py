import jax
import numpy as np
import pandas as pd
import pytest

import jaxfd as fd
from jaxfd.learn import segments
from jaxfd.learn.exact_columns import looks_exact
from tests.marks import thorough

BASE = {"start": 50, "spread": 1, "noise": 0.5, "step": 0.2}
SPIKES, JUMPS = {"spike_rate": 0.02, "spike_size": 8}, {"jump_rate": 0.01, "jump_size": 4}
TERMS = {
    "plain": {},
    "wild": SPIKES | JUMPS,
    "drift": SPIKES | {"drift": 0.03},
    "trend": SPIKES | {"turn": 0.05, "fade": 0.05},
    "driven": SPIKES | {"pull": 0.05, "mean": 45, "gains": {"heat": 0.5}},
}


def with_gaps(ys, rng):
    ys = np.array(ys, float)
    ys[..., 200:230] = ys[rng.random(ys.shape) < 0.05] = np.nan
    return ys


@pytest.mark.slow
@pytest.mark.parametrize("name", [thorough(name) for name in TERMS])
def test_the_true_terms_are_chosen_and_lie_within_their_errors(name):
    rng = np.random.default_rng(0)
    us = {"heat": np.arange(2000) // 40 % 2, "junk": rng.normal(size=2000)}
    plant = fd.LevelSystem({"x": fd.Level(**BASE, **TERMS[name])}, us)
    ys = fd.simulate(jax.random.key(1), plant, None, us, runs=2).observations
    found = fd.fit_levels(with_gaps(ys, rng), us, lengths=[2000, 1500])
    table, truth = found.to_frame().dropna(), pd.json_normalize(plant.params).iloc[0]
    assert sorted(table.index) == sorted(truth.index) and found.converged
    assert 0 < (abs(table.value - truth.astype(float)) / table.error).max() < 3.3


@pytest.mark.slow
@pytest.mark.thorough
def test_a_model_of_a_healthy_log_tells_a_later_spike_from_an_outage_and_doubts_a_surge():
    healthy, later = np.random.default_rng(0).normal(5, 0.3, (2, 400))
    found = fd.fit_levels(healthy, requirement=fd.Monitor([("ok", "x < 8", "ok")]))
    assert np.isnan(found.errors["x"]["jump_rate"])
    later[50], later[100:130], later[300:303] = 12, later[100:130] + 4, [10, 15, 10]
    rows = fd.incidents(found.detector, later)
    assert rows[["start", "end"]].to_numpy().tolist() == [[100, 129], [300, 302]]
    assert rows.probability[0] > 0.99
    level = found.system.levels["x"]._replace(spike_rate=0.01)
    spiky = fd.LevelFilter(fd.LevelSystem({"x": level}), found.detector.requirement)
    assert fd.incidents(spiky, later).note[1].startswith("taken for spikes")


@pytest.mark.slow
@pytest.mark.thorough
def test_incidents_under_a_fitted_model_are_calibrated():
    level = fd.Level(0, 0.7, 0.8, 0.2, pull=0.05, **SPIKES, jump_rate=0.01, jump_size=1.5)
    monitor = fd.Monitor([("a", "x < 2", "a"), ("a", "x >= 2", "b"), ("b", "x < 2", "a")])
    runs = fd.simulate(
        jax.random.key(2), fd.LevelSystem({"x": level}), monitor, steps=300, runs=200
    )
    ys = with_gaps(runs.observations, np.random.default_rng(0))
    detector = fd.fit_levels(ys[:30], requirement=monitor).detector
    rows = fd.incidents(detector, ys, threshold=0.02)
    above = np.asarray(runs.states) >= 2
    violated = above & np.roll(above, 1, 1)
    p = np.asarray(detector.smooth(ys, record=()).p_fault[:, -1])
    for low, high in (0, 0.2), (0.2, 0.5), (0.5, 0.8), (0.8, 1.1):
        own = (low <= p) & (p < high)
        spread = np.sqrt((p * (1 - p))[own].sum())
        assert own.sum() > 10 and abs((runs.fault[:, -1] - p)[own].sum()) < 3 * spread + 0.5
        some = rows[rows.probability.between(low, high)]
        near = [violated[e.run, max(e.start - 8, 0) : e.end + 9].any() for e in some.itertuples()]
        assert abs(np.mean(near) - some.probability.mean()) < 0.05 + 1.5 / len(some) ** 0.5


def test_every_reading_counts_in_exactly_one_segment():
    rng = np.random.default_rng(0)
    ys = np.arange(3 * 1500.0).reshape(3, -1)
    ys[0, :70] = ys[1, 100:900] = ys[2, 40:] = ys[rng.random(ys.shape) < 0.3] = np.nan
    bundles = segments.cut(ys, {"u": ys}).bundles()
    assert sorted(bundles.readings[bundles.counted]) == sorted(ys[~np.isnan(ys)])
    assert (bundles.inputs["u"] == bundles.readings)[bundles.counted].all()


def test_settings_look_exact_and_rounded_readings_do_not():
    rng, limits = np.random.default_rng(0), {"": fd.Monitor([("ok", "x > 0", "ok")])}
    flow = rng.normal(5, 1, 400) * (np.arange(400) > 50)
    assert looks_exact("x", np.repeat([20.0, 22, 18, 20], 100), limits)
    assert looks_exact("x", flow, limits) and not looks_exact("x", flow + 1, limits)
    assert not looks_exact("x", rng.normal(0, 1, 400).clip(0), limits)
    assert not looks_exact("x", np.minimum(flow - 5, 0), limits)
    assert not looks_exact("x", rng.normal(20, 0.25, 400).round(), limits)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ((np.zeros((50, 2)),), "give their `names`"),
        (([1, 2, np.nan, 3],), "needs 5 readings"),
        ((np.zeros(50), np.zeros((50, 2))), "several inputs as a dict"),
    ],
)
def test_what_cannot_be_fitted_is_refused(given, cause):
    with pytest.raises(ValueError, match=cause):
        fd.fit_levels(*given)
