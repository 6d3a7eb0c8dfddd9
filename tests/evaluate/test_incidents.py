from functools import cache

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats

import jaxfd as fd
from jaxfd.evaluate import incident_stream
from tests.continuous import hindsight
from tests.continuous.hindsight import DEADLINE, FLOOR, FORMULA, Cells
from tests.marks import thorough

pytestmark = pytest.mark.spot
PLANT = fd.System(
    dist.Normal(0.0, 0.5), lambda x, u: dist.Normal(0.9 * x, 0.4), lambda x, u: dist.Normal(x, 0.2)
)
CALM = [0.0] * 12
LONG, NEAR_MISS, DIP = [0.7, *[1.6] * 10, 0.6], [0.6, 1.0, 1.0, 1.0, 0.5], [-0.6, -1.12, -0.5]
LOG = np.array([*CALM, *LONG, *CALM, *NEAR_MISS, *CALM, *DIP, *CALM])


@cache
def detector(engine):
    model = PLANT, fd.ltl(FORMULA)
    if engine == "particles":
        return fd.ParticleFilter(*model, key=jax.random.key(0))
    return fd.GridFilter(*model, (-9, 9)) if engine == "grid" else fd.GaussianFilter(*model)


def exactly(log, start, stop):
    def move(x, u):
        return stats.norm(0.9 * x, 0.4)

    cells = Cells(
        stats.norm(0, 0.5), move, lambda x: stats.norm(x, 0.2), log, reach=4, per_unit=100
    )
    return cells.first(start, restarts=True)[0][:stop].sum(1)


@pytest.mark.parametrize("engine", ["grid", "gaussian", thorough("particles")])
def test_each_outage_is_one_row_with_its_exact_probability(engine):
    found = fd.incidents(detector(engine), LOG, threshold=0.02)
    assert [*found.cause] == [DEADLINE, DEADLINE, FLOOR] and not found.note.any()
    for row, window in zip(found.itertuples(), [(6, 30), (30, 47), (47, 60)], strict=True):
        first = exactly(LOG, *window)
        assert row.probability == pytest.approx(first.sum(), abs=row.error + 5e-5)
        assert row.start == first.argmax()
    assert found.loc[0, ["since", "start", "end", "until"]].tolist() == [13, 15, 21, 22]
    assert fd.incidents(detector(engine), LOG).start.tolist() == [15]


def test_a_gap_batches_and_times():
    log = np.array([*CALM, 0.8, 1.6, *[np.nan] * 9, 2.0, 0.9, *CALM])
    times = pd.date_range("2024-01-01", periods=len(log), freq="h")
    (row,) = fd.incidents(detector("gaussian"), pd.Series(log, times)).itertuples()
    assert (row.start, row.start_step, row.note) == (times[15], 15, "no readings")
    found = fd.incidents(detector("gaussian"), [LOG, LOG, LOG], lengths=[60, 12, 20])
    assert found[["run", "start", "end"]].to_numpy().tolist() == [[0, 15, 21], [2, 15, 18]]
    assert [*fd.incidents(detector("gaussian"), CALM)] == [*found][1:]


@pytest.mark.parametrize("engine", ["gaussian", thorough("grid"), thorough("particles")])
def test_monitoring_starts_again_after_the_plant_is_lost(engine):
    shifted = [*(7 * 0.9 ** np.arange(4, 30))]
    beyond = [40.0 if engine == "grid" else np.inf] * 30 if engine != "gaussian" else []
    log = np.array([*LOG[:36], *[40.0] * 4, *beyond, *shifted, *CALM, 60.0, *LOG[:36]])
    found, back = fd.incidents(detector(engine), log), 40 + len(beyond)
    assert [*found.cause] == [DEADLINE, "unknown", DEADLINE, "unknown", DEADLINE]
    assert [*found.start] == [15, 36, back + 2, back + 38, back + 39 + 15]
    assert found.end[1] == back - 1 and found.probability.isna().tolist()[:3] == [
        False,
        True,
        False,
    ]
    assert found.note[1].startswith("lost") and found.note[3].startswith("skipped")


@pytest.mark.parametrize("kind", [fd.GaussianFilter, thorough(fd.GridFilter)])
@pytest.mark.slow
def test_neither_a_violation_nor_a_loss_makes_it_forget_the_past(kind):
    plant = PLANT.replace(signals=lambda x, u: {"x": x, "flame": u > 0, "start": u == 2})
    parts = "rise(flame) -> start", "x < 1", "count(start) <= 2"
    detector = kind(plant, fd.ltl(f"G({' & '.join(f'({part})' for part in parts)})"))
    log, us = np.zeros(70), np.ones(70)
    log[10], log[30:34], us[[0, 20, 50]], us[60], us[59] = 1.8, np.inf, 2, 1, 0
    found = fd.incidents(detector, log, us)
    assert [*found.cause] == [parts[1], "unknown", parts[2], parts[0]]
    assert [*found.start] == [10, 30, 50, 60] and [*found.end] == [10, 33, 50, 60]


@pytest.mark.slow
@pytest.mark.thorough
def test_new_starts_do_not_widen_what_no_reading_shows():
    start = dist.Normal(np.zeros(2), 1.0)
    plant = fd.LinearSystem(A=np.eye(2), C=[1, 0], Q=[0.01, 1e-6], R=0.01, initial=start)
    log = np.repeat([0.0, 50, 0, 50, 0], 70)
    found = fd.incidents(fd.GaussianFilter(plant, fd.ltl("G(-4 < x[1] < 4)")), log, threshold=0.01)
    assert [*found.cause] == ["unknown"] * 4


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize("kind", [fd.GridFilter, fd.GaussianFilter])
def test_what_else_breaks_during_an_incident_is_named(kind):
    detector = kind(hindsight.switching(faults="on"), fd.ltl("G(x > 1 -> F[0..4] x <= 1)"))
    (row,) = fd.incidents(detector, np.repeat([-0.75, 1.7, -0.75], 15)).itertuples()
    assert (row.cause, row.also) == ("on", "x > 1 -> F[0..4] x <= 1")


def test_an_event_plants_requirement_keeps_its_past():
    rows = [("a", "idle", "a", 0.5), ("a", "heat", "b", 0.5), ("b", "stay", "b", 1.0)]
    plant = fd.Automaton(rows, labels={"hot": "b"})
    sensors = [fd.Sensor("all", ["idle", "heat", "stay"])]
    watcher = fd.EventFilter(plant, sensors, requirement=fd.ltl("G(!rise(hot))"))
    (row,) = fd.incidents(watcher, ["idle", "heat", *["stay"] * 9]).itertuples()
    assert (row.start, row.end) == (1, 1)


def test_a_requirement_that_cannot_be_violated_has_none():
    plant, always = fd.Automaton([("a", "hum", "a", 1.0)]), fd.Monitor([("ok", "true", "ok")])
    watcher = fd.EventFilter(plant, [fd.Sensor("ear", "hum")], requirement=always)
    assert fd.incidents(watcher, ["hum"]).empty


@pytest.mark.slow
@pytest.mark.thorough
def test_a_stream_gives_the_rows_of_the_whole_log_in_bounded_memory(monkeypatch):
    monkeypatch.setattr(incident_stream, "KEPT", 24)
    log = np.array([*LOG, 0.7, *[1.6] * 130, 0.6, *LOG, 0.7, 1.6, 1.6, 1.6])
    for engine in "grid", "gaussian":
        stream, rows = incident_stream.IncidentStream(detector(engine), 0, 0.3), []
        for step in range(0, len(log), 20):
            new = stream.add(detector(engine).read(log[step : step + 20], None)[0])
            assert all(step - row.end < 40 for row in new) and step - stream.first < 50
            rows += new
        rows, whole = (
            pd.DataFrame(rows + stream.close()),
            fd.incidents(detector(engine), log, threshold=0.3),
        )
        assert (
            len(whole) == 6 and [*rows.start] == [*whole.start] and [*rows.cause] == [*whole.cause]
        )
        np.testing.assert_allclose(rows.end, whole.end, atol=2)
        np.testing.assert_allclose(rows.probability, whole.probability, atol=0.03)


@pytest.mark.slow
@pytest.mark.thorough
def test_a_broken_assumption_is_listed_and_does_not_end_the_watch():
    requirement = fd.ltl(f"G({DEADLINE})", assume=f"G({FLOOR})")
    log = [*CALM, -0.7, -1.5, -1.5, -0.6, *LOG[:30]]
    found = fd.incidents(fd.GaussianFilter(PLANT, requirement), log)
    assert found[["start", "end"]].to_numpy().tolist() == [[13, 14], [31, 37]]
    assert found.note[0] == "the assumption was broken"
    why = fd.GaussianFilter(PLANT, requirement).explain(log)
    assert why.p_assumption_broken > 0.9 and "what followed is unknown" in str(why)


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize("kind", [fd.GridFilter, fd.GaussianFilter])
def test_each_stay_in_a_fault_mode_is_an_incident(kind):
    log = np.repeat([-0.75, 1.5, -0.75, 1.5, -0.75], 15)
    found = fd.incidents(kind(hindsight.switching(faults="on"), None), log)
    assert [*found.cause] == ["on", "on"]
    np.testing.assert_allclose(found[["start", "end"]], [[14, 28], [44, 58]], atol=1)


def test_an_event_plant_with_two_causes_and_a_gap_in_its_story():
    rows = [("a", "go", "b", 0.98), ("a", "leak", "b", 0.01), ("a", "jam", "b", 0.01)]
    plant = fd.Automaton([*rows, ("b", "back", "c", 1.0), ("c", "rest", "a", 1.0)])
    sensors = [
        fd.Sensor("p", ["go", "leak", "jam"], confuse=0.002),
        fd.Sensor("q", ["back", "rest"]),
    ]
    cycle = ["go", "back", "rest"]
    log = [*cycle * 3, "jam", *cycle[1:], *cycle, *["rest"] * 4, *cycle[1:], "leak", *cycle[1:]]
    found = fd.incidents(fd.EventFilter(plant, sensors, ["leak", "jam"]), log)
    assert [*found.cause] == ["jam", "unknown", "leak"] and [*found.start] == [9, 15, 21]
    assert found.probability[0] == pytest.approx(0.00999 / (0.00999 + 0.00098), abs=1e-4)


def test_wrong_arguments():
    with pytest.raises(ValueError, match="give a filter"):
        fd.incidents(LOG, detector("grid"))
    with pytest.raises(ValueError, match="between 0 and 1"):
        fd.incidents(detector("grid"), LOG, threshold=0)
    with pytest.raises(ValueError, match="no fault to detect"):
        fd.incidents(fd.GaussianFilter(PLANT, None), LOG)


def test_the_picture_has_the_limits_the_incident_and_readable_times():
    times = pd.date_range("2024-01-01 06:00", periods=len(LOG), freq="5min", tz="UTC")
    figure = fd.plot.incidents(detector("grid"), pd.Series(LOG, times))
    figure.draw_without_rendering()
    signal, onsets = figure.axes
    assert [text.get_text() for text in signal.texts] == ["-1", "1"]
    assert signal.get_title("left") == f"1 Jan 07:15, P = 1.00: {DEADLINE}"
    assert "08:00" in [tick.get_text() for tick in onsets.get_xticklabels()]
    keys = {text.get_text() for text in figure.legends[0].texts}
    assert keys >= {"reading", "limit", "violated", "deadline running", "likeliest onset"}
