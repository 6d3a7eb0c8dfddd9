import jax
import numpy as np
import pandas as pd
import pytest

import jaxfd as fd
from tests.events.plants import line, named_log

COIN = [("up", "heads", "up", 0.5), ("up", "tails", "up", 0.5)]


def test_names_stay_text_and_rows_read_back():
    plant = fd.Automaton([(1, "NA", "NA", 1), ("NA", 2, 1, 1)], {1: 0.25, "NA": 0.75})
    assert plant.transitions == [("1", "NA", "NA", 1), ("NA", "2", "1", 1)]
    assert plant.initial.tolist() == [0.25, 0.75]
    assert "NA" in plant.draw().source


def test_a_frame_is_read_by_its_column_names():
    frame = pd.DataFrame(COIN, columns=["source", "event", "target", "probability"])
    assert fd.Automaton(frame.iloc[:, ::-1]).fingerprint == fd.Automaton(COIN).fingerprint
    assert (
        fd.Automaton(COIN).with_probabilities([0.4, 0.6]).fingerprint
        != fd.Automaton(COIN).fingerprint
    )


@pytest.mark.parametrize(
    ("rows", "options", "message", "row"),
    [
        ([], {}, "at least one", None),
        ([*COIN, ("b", "e", "up", 0.9)], {}, "state 'b' sum to 0.9", 2),
        ([("a", "e", "a", 0.5), ("a", "e", "end", 0.5)], {}, "'end' is a dead end", 1),
        ([("a", "e", "a", 1.5), ("a", "f", "a", -0.5)], {}, "-0.5", 1),
        ([("a", "e", "a", np.nan)], {}, "nan", 0),
        ([("a", "e", "a", "often")], {}, "often", 0),
        ([("a", "e", "a")], {}, "a transition is", 0),
        ([("a", None, "a", 1)], {}, "lacks a name", 0),
        (COIN, {"initial": "upp"}, "Did you mean 'up'", None),
        (COIN, {"initial": {"up": 0.5}}, "sum to 0.5", None),
        (COIN, {"unobservable": ["edge"]}, "'edge'", None),
    ],
)
def test_bad_automata_are_named(rows, options, message, row):
    with pytest.raises(fd.AutomatonError, match=message) as error:
        fd.Automaton(rows, **options)
    assert error.value.row == row


def test_a_sensor_splits_confusion_evenly():
    sensor = fd.Sensor("s", ["a", "b", "c"], cost=2, miss=0.1, confuse=0.2).replace(miss=0.3)
    np.testing.assert_allclose(sensor.table[0], [0.5, 0.1, 0.1])
    table = fd.Sensor.from_table("t", {"a": {"x": 0.5}, "b": {"y": 0.2}}).replace(cost=3)
    assert (table.table.tolist(), table.cost, sensor.cost) == ([[0.5, 0], [0, 0.2]], 3, 2)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: fd.Sensor("s", []), "at least one"),
        (lambda: fd.Sensor("s", ["a", "a"]), "twice"),
        (lambda: fd.Sensor("s", ["a"], confuse=0.1), "none to confuse"),
        (lambda: fd.Sensor("s", ["a", "b"], miss=0.6, confuse=0.6), "at most 1"),
        (lambda: fd.Sensor("s", ["a"], miss=np.nan), "at most 1"),
        (lambda: fd.Sensor("s", ["a"], cost=-1), "cost"),
        (lambda: fd.Sensor.from_table("s", {"a": {"x": 0.7, "y": 0.7}}), "'a'"),
        (lambda: fd.Sensor.from_table("s", {"a": {"x": 1}}).replace(miss=0), "from a table"),
    ],
)
def test_bad_sensors_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_estimates_are_smoothed_counts():
    coin, rows = fd.Automaton(COIN), [("up", "heads", "up")] * 3 + [("up", "tails", "up")]
    frame = pd.DataFrame(rows, columns=["source", "event", "target"])
    for logs in rows, frame, [rows[:1], rows[1:]], frame.event, [["heads"] * 3, [], ["tails"]]:
        estimate = fd.estimate_automaton(coin, logs, smoothing=0.5)
        np.testing.assert_allclose(estimate.probability, [0.7, 0.3], rtol=1e-6)
    assert fd.estimate_automaton(coin, [], smoothing=0).probability.tolist() == [0.5, 0.5]


def test_events_alone_estimate_a_plant_whose_state_they_leave_in_doubt():
    def plant(p, q):
        rows = [("a", "go", "b", p), ("a", "go", "c", 1 - p), ("b", "x", "a", 1)]
        return fd.Automaton([*rows, ("c", "y", "a", q), ("c", "z", "c", 1 - q)])

    truth = plant(0.2, 0.7)
    log = named_log(jax.random.key(0), truth, [fd.Sensor("all", truth.events)], 5000)
    estimate = fd.estimate_automaton(plant(0.5, 0.5), log, smoothing=0)
    x, y, z = map(log[: -1 if log[-1] == "go" else None].count, "xyz")
    np.testing.assert_allclose(estimate.probability[[0, 3]], [x / (x + y), y / (y + z)], atol=1e-3)


@pytest.mark.parametrize(
    ("log", "message"),
    [
        (["s12.low", "s12.low"], "step 1: 's12.low' cannot happen"),
        (["s12.lo"], "Did you mean 's12.low'"),
        ([("c0_s12", "f1", "c0_s12")], "row 0"),
    ],
)
def test_a_log_that_the_plant_cannot_make_is_named(log, message):
    with pytest.raises(ValueError, match=message):
        fd.estimate_automaton(line("a"), log)
