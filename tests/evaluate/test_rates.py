import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import jaxfd as fd
from tests.evaluate.toy import change_point


def by_the_definition(p_fault, fault, threshold, delay, last_step):
    """False alarms, misses, faults judged, fault-free steps and delays, one run at a time."""
    false_alarms = misses = judged = healthy = 0
    lags = []
    for p, truth in zip(p_fault, fault, strict=True):
        on = [any(not q <= threshold for q in p[: k + 1]) for k in range(len(p))]
        early = any(a and not f for a, f in zip(on, truth, strict=True))
        false_alarms += (not p[-1] <= threshold and not truth[-1]) if last_step else early
        healthy += truth.count(False)
        if truth[-1] and on[-1] and not early:
            lags.append(on.index(True) - truth.index(True))
        if truth[-1] and truth.index(True) + delay < len(p):
            judged += 1
            misses += p[-1] <= threshold if last_step else not on[truth.index(True) + delay]
    return false_alarms, misses, judged, healthy, lags


@settings(max_examples=60)
@given(st.integers(0, 10**6), st.integers(1, 9), st.booleans(), st.sampled_from(["f4", "f8"]))
def test_counts_follow_the_definition(seed, steps, last_step, dtype):
    rng = np.random.default_rng(seed)
    levels = [0, 0.1, 0.3, 0.7, 1, np.nan]
    p_fault = rng.choice(levels, (12, steps), p=[0.4, 0.3, 0.1, 0.1, 0.05, 0.05])
    fault = np.logical_or.accumulate(rng.random((12, steps)) < 0.2, axis=1)
    lengths = rng.integers(1, steps + 1, 12)
    thresholds, delays = [0.7, 0.0, 0.1, 1.0], [0, 3, 1, 20]
    options = dict(last_step=last_step, lengths=lengths, on_nan="alarm")
    rates = fd.error_rates(p_fault.astype(dtype), fault, thresholds, delays, **options)
    logs = [[a[i, :n].tolist() for i, n in enumerate(lengths)] for a in (p_fault, fault)]
    for i, j in np.ndindex(4, 4):
        *counts, healthy, lags = by_the_definition(*logs, thresholds[i], delays[j], last_step)
        assert [rates.false_alarms[i], rates.misses[i, j], rates.judged[j]] == counts
        assert rates.false_alarms_per_step.value[i] == pytest.approx(counts[0] / healthy)
        assert rates.delay_counts[i].tolist() == [lags.count(n) for n in range(steps)]
    assert rates.failed == sum(np.isnan(p).any() for p in logs[0])
    assert rates.faulty == sum(truth[-1] for truth in logs[1])


def test_intervals_match_scipy():
    rates = fd.error_rates(*change_point(0, 300), 0.6, 4, confidence=0.9)
    for rate, hits, trials in [
        (rates.false_alarm_rate, rates.false_alarms, 300),
        (rates.miss_rate, rates.misses, 300),
        (rates.miss_rate_judged, rates.misses, rates.judged),
    ]:
        expected = stats.binomtest(int(hits), int(trials)).proportion_ci(0.9)
        assert (float(rate), rate.low, rate.high) == pytest.approx((hits / trials, *expected))
    lags = np.repeat(np.arange(40), rates.delay_counts)
    expected = stats.ttest_1samp(lags, 0).confidence_interval(0.9)
    assert (rates.mean_delay.low, rates.mean_delay.high) == pytest.approx(tuple(expected))


def test_the_interval_per_step_covers_the_truth():
    p_fault, fault = change_point(1, 30_000)
    truth = fd.error_rates(p_fault, fault, [0.1, 0.9]).false_alarms_per_step.value
    parts = zip(np.split(p_fault, 300), np.split(fault, 300), strict=True)
    found = [fd.error_rates(p, f, [0.1, 0.9]).false_alarms_per_step for p, f in parts]
    covered = np.mean([(rate.low <= truth) & (truth <= rate.high) for rate in found], axis=0)
    assert (covered > 0.93).all()


def test_a_fine_sweep_is_judged_in_blocks():
    p_fault, fault = change_point(2, 1500)
    fine = fd.error_rates(p_fault, fault, np.linspace(0, 1, 1001), [0, 5])
    assert fine.misses[500].tolist() == fd.error_rates(p_fault, fault, 0.5, [0, 5]).misses.tolist()
    assert fine.runs == 1500


@pytest.mark.parametrize(("thresholds", "delays"), [(0.5, 2), ([0.1, 0.5], 2), (0.5, [0, 2])])
def test_axes_are_there_for_lists_alone(thresholds, delays):
    p_fault, fault = change_point(3, 200)
    rates = fd.error_rates(p_fault, fault, thresholds, delays)
    assert np.shape(rates.miss_rate) == np.shape(thresholds) + np.shape(delays)
    whole = fd.error_rates(p_fault, fault, [0.1, 0.5], [0, 2]).table()
    pd.testing.assert_series_equal(rates.table().iloc[-1], whole.iloc[-1], check_names=False)
    assert f"200 runs, {fault[:, -1].sum()} faulty" in str(rates)


def test_columns_dicts_and_no_faults():
    log = pd.DataFrame({"p": [0.1, 0.8, 0.9], "broken": [False, False, False]})
    rates = fd.error_rates({"a": log[["p"]]}, {"a": log.broken}, {"a": 0.85})["a"]
    assert (rates.runs, rates.thresholds) == (1, 0.85)
    assert (rates.false_alarms, rates.judged) == (1, 0)
    assert np.isnan(rates.miss_rate_judged.value)
    assert (rates.miss_rate_judged.low, rates.miss_rate_judged.high) == (0, 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(p_fault=[[0, 0], [0, np.nan]]), "run 1, step 1"),
        (dict(p_fault=[[0, 0], [0, 80]]), "probabilities"),
        (dict(p_fault=[0, 0]), "one shape"),
        (dict(fault=[[0, 0], [0, np.nan]]), "true and false"),
        (dict(delays=-1), "whole number"),
        (dict(delays=[1.5]), "whole number"),
        (dict(thresholds=[]), "flat list"),
        (dict(confidence=95), "between 0 and 1"),
        (dict(lengths=[1, 3]), "from 1 to 2"),
        (dict(on_nan="ignore"), "on_nan"),
    ],
)
def test_bad_input_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        fd.error_rates(**dict(p_fault=np.zeros((2, 2)), fault=np.zeros((2, 2))) | change)
