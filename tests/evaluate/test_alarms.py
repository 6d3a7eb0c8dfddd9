import jax
import numpy as np
import pandas as pd
import pytest

import jaxfd as fd


def test_alarm_latches_strictly_above_the_threshold(precision):
    p_fault = np.array([[0.1, 0.3, 0.31, 0.0], [0.0, np.nan, 0.0, 0.0]], precision)
    expected = [[False, False, True, True], [False, True, True, True]]
    assert fd.alarm(p_fault, 0.3).tolist() == expected
    assert jax.jit(fd.alarm)(p_fault, 0.3).tolist() == expected


def test_alarm_takes_schedules_dicts_and_columns_with_gaps():
    p_fault = pd.Series([0.4, 0.4, None], dtype="Float64")
    assert fd.alarm(p_fault).tolist() == [False, False, True]
    assert fd.alarm(p_fault, [0.5, 0.3, 0.5]).tolist() == [False, True, True]
    assert fd.alarm(np.ma.masked_equal([0.1, -1, 0.1], -1)).tolist() == [False, True, True]
    both = fd.alarm({"a": [0.4], "b": [0.4]}, {"a": 0.3, "b": 0.5})
    assert (both["a"][0], both["b"][0]) == (True, False)
    with pytest.raises(ValueError, match="requirement 'b'"):
        fd.alarm({"b": [0.4]}, {"a": 0.3})


@pytest.mark.parametrize("threshold", [np.nan, 50, -0.1])
def test_a_threshold_is_a_probability(threshold):
    with pytest.raises(ValueError, match="from 0 to 1"):
        fd.alarm([0.9], threshold)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ((None,), "need a requirement"),
        ((fd.Trace(np.zeros(2), 0.0, np.zeros(2)),), "not Trace"),
        (([80.0],), "probabilities"),
        (([0.1, 0.2, 0.3], [0.5, 0.6]), "2 thresholds for 3 steps"),
        ((pd.DataFrame({"a": [0.9, 0.0], "b": 0.0}),), "several columns"),
    ],
)
def test_what_is_not_a_log_of_probabilities_is_refused(given, message):
    with pytest.raises(ValueError, match=message):
        fd.alarm(*given)


def test_episodes_keep_runs_and_failures_apart():
    p_fault = [[0.9, 0.0, 0.6, 0.8, 0.7], [0.6, np.nan, np.nan, 0.0, 0.0]]
    table = fd.episodes(p_fault)
    assert table[["run", "start", "end", "alarms", "failed"]].values.tolist() == [
        [0, 0, 0, 1, False],
        [0, 2, 4, 3, False],
        [1, 0, 0, 1, False],
        [1, 1, 2, 2, True],
    ]
    np.testing.assert_array_equal(table.peak, [0.9, 0.8, 0.6, np.nan])
    assert fd.episodes(p_fault[0], gap=1)[["start", "end", "alarms"]].values.tolist() == [[0, 4, 4]]


def test_episodes_by_the_logs_own_clock():
    times = pd.Series(pd.date_range("2020-01-01", periods=3, freq="h", tz="UTC"), index=[7, 8, 9])
    table = fd.episodes({"cold": [0, 0.9, 0.9], "hot": [0, 0, 0]}, times=times)
    assert table[["requirement", "start_time", "end_time"]].values.tolist() == [
        ["cold", times[8], times[9]]
    ]
    assert fd.episodes([0, 0, 0], times=times).empty
    with pytest.raises(ValueError, match="3 times for 2 steps"):
        fd.episodes([0, 0], times=times)
