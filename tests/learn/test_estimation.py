import jax
import numpy as np
import pandas as pd
import pytest

import jaxfd as fd
from tests.events.plants import line, named_log

COIN = [("up", "heads", "up", 0.5), ("up", "tails", "up", 0.5)]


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
