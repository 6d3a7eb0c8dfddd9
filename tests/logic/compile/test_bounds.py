"""Times in bounds, and very long bounds."""

from datetime import timedelta

import jax
import numpy as np
import pandas as pd
import pytest

import jaxfd as fd
from jaxfd.logic import needs_period
from tests.logic import reference

pytestmark = [pytest.mark.spot, pytest.mark.usefixtures("spot_in_process")]
FIVE = pd.Timedelta(minutes=5)


@pytest.mark.parametrize(
    ("timed", "period", "steps"),
    [
        ("F[0..4h] a", "5min", "F[0..48] a"),
        ("G[30s..2min] a", timedelta(seconds=30), "G[1..4] a"),
        ("X[1.5h] a", pd.Timedelta(minutes=30), "X[3] a"),
        ("F[0..0.3s] a", "0.1 s", "F[0..3] a"),
        ("F[0..1w] a", np.timedelta64(1, "D"), "F[0..7] a"),
        ("F[1H, 1h 30min] a", "00:30:00", "F[2..3] a"),
        ("F[0..2 days - 1] a", "12hr", "F[0..3] a"),
        ("F[0..4 * 1h / 3] a", "20 minutes", "F[0..4] a"),
        ("G(a -> Y[500ms] a S[0..1sec] b)", "250ms", "G(a -> Y[2] a S[0..4] b)"),
        ("G(count(a) <= 2h)", pd.offsets.Hour(), "G(count(a) <= 2)"),
    ],
)
def test_a_time_is_its_steps(timed, period, steps):
    assert fd.ltl(timed, period=period).edges() == fd.ltl(steps).edges()
    assert needs_period(timed) and not needs_period(steps)


@pytest.mark.parametrize(
    ("text", "period", "message"),
    [
        ("F[0..4h] a", None, "give period="),
        ("G(count(a) < 1h)", None, "give period="),
        ("F[0..12min] a", "5min", r"10min \(2 steps\) and 15min \(3 steps\)"),
        ("G(count(a) < 1s)", "1min", r"0 \(0 steps\) and 1min \(1 step\)"),
        ("F[0..1.0000000001h] a", "1h", "not a whole number"),
        ("F[0..5m] a", "1min", "'m' could mean minutes or months"),
        ("F[0..1 month] a", "1d", "'month' is ambiguous"),
        ("F[0..2 moons] a", "1d", "'moons' is no unit"),
        ("F[0..2d] a", "1s", "limit of 100,000"),
        ("F[0..1e999h] a", "1s", "out of range"),
        ("F[0..1h / 0] a", "1s", "no finite time"),
        ("G(x < 4h)", "1h", "only in a bound"),
        ("G a", "5m", "minutes or months"),
        ("F[0..1h * 1h] a", "1min", "no finite time"),
        ("G a", 60, "give its unit"),
        *[
            ("G a", period, "positive time")
            for period in ("5", "", "0s", -FIVE, np.timedelta64(1, "M"), np.timedelta64("NaT", "s"))
        ],
    ],
)
def test_refusals(text, period, message):
    with pytest.raises(ValueError, match=message):
        fd.ltl(text, period=period)


def test_a_period_that_is_a_number_is_a_constant():
    plain = fd.ltl("G F[0..period] a", period=3)
    assert (plain.period, plain.constants) == (None, {"period": 3})
    both = fd.ltl("G F[0..period * 5min] a", period="5min", constants={"period": 3})
    assert (both.period, both.edges()) == (FIVE, plain.edges())
    assert both.fingerprint != plain.fingerprint


def test_every_kind_of_monitor_keeps_its_period(tmp_path):
    hoa = 'HOA: v1 Start: 0 AP: 1 "x > c" Acceptance: 0 t --BODY-- State: 0 [!0] 0 --END--'
    for monitor in [
        fd.ltl("G F[0..c * 5min] x < 1", c=1, period="300s"),
        fd.Monitor([("ok", "x < c", "ok")], c=1, period=FIVE),
        fd.read_hoa(hoa, c=1, period="5min"),
    ]:
        monitor.with_constants(c=2).save(tmp_path / "m.json")
        loaded = fd.load_monitor(tmp_path / "m.json")
        assert loaded.period == loaded.blame().monitor.period == FIVE
        assert loaded.with_constants(c=1).fingerprint == monitor.fingerprint
        assert "period='5min'" in repr(loaded)


def test_signals_with_another_period_are_refused():
    monitor, x = fd.Monitor([("ok", "x < 1", "ok")], period="5min"), np.zeros(4)
    even = pd.date_range("2024-01-01", periods=4, freq="5min")
    for index in even, even + pd.to_timedelta([0, 3, -2, 4], "s"), range(4):
        assert not monitor.run({"x": pd.Series(x, index)}).any()
    hourly = pd.date_range("2024-01-01", periods=4, freq="h")
    for index in hourly, hourly.to_period(), hourly - hourly[0]:
        with pytest.raises(ValueError, match=r"1h apart.*period is 5min"):
            monitor.run(pd.DataFrame({"x": x}, index))


LONG = {  # a is true from step 1 until just before the last step, on which the fault comes
    "G(a -> F[0..n] b)": True,
    "G(rise(a) -> G[0..n] a)": False,
    "G(!G[0..n] a)": True,
    "G(!H[0..n] a)": True,
    "G(count(a) <= n)": True,
    "G(!b & (a -> F[0..n] !a)) & G(x < 1)": True,
}


@pytest.mark.parametrize(
    "n", [1000, pytest.param(100_000, marks=[pytest.mark.slow, pytest.mark.thorough])]
)
@pytest.mark.parametrize("text", LONG)
def test_a_long_bound_falls_on_the_right_step(text, n, tmp_path):
    monitor = fd.ltl(text, n=n)
    assert len(monitor.locations) <= n + 5
    monitor.save(tmp_path / "m.json")
    loaded = fd.load_monitor(tmp_path / "m.json")
    assert jax.tree.structure(loaded) == jax.tree.structure(monitor)
    a = np.r_[False, np.ones(n, bool), LONG[text]]
    path = reference.run(loaded.blame().monitor, {"a": a, "b": False, "x": 0})
    assert (path == monitor.fault).tolist() == [False] * (n + 1) + [True]
