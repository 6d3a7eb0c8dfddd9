import runpy
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jaxfd as fd
from jaxfd.cli import main
from tests.cli.tank import grid_filter

EXAMPLES = Path(__file__).parents[2] / "examples"

TANK = """
import numpyro.distributions as dist
import jaxfd as fd
from tests.cli.tank import bounds, grid_filter, points, requirement, system

readings, inputs = "level", "valve"
"""
READY = "detector = lambda first: grid_filter(first['level'])\n"
LEVELS = [0.0, 1.0, 2.0, 4.0, 4.5, 2.0, 0.5, 2.0, 4.0, 1.0]
ROWS = [f"{10 * i},{level},{i % 2}\n" for i, level in enumerate(LEVELS)]
HEADER = "time,level,valve\n"
LOG = HEADER + "".join(ROWS)
SPIKED = LOG.replace("10,1.0", "10,500")


@pytest.fixture
def monitor(jaxfd):
    def run(log, *options, more=READY, follow=False):
        Path("tank.py").write_text(TANK + more)
        Path("log.csv").write_text(log)
        return jaxfd("monitor", "tank.py", "-" if follow else "log.csv", *options, stdin=log)

    return run


@pytest.mark.slow
def test_the_real_building_raises_the_alarm_at_step_180(jaxfd, shared_data, cases):
    log = shared_data / "building" / "demo_data.csv"
    outcome = jaxfd("monitor", EXAMPLES / "building.py", log, "--out", "a.csv")
    assert "ALARM at step 180 (time 2019-12-30 12:00:00+00:00, line 182)" in outcome.out
    expected = pd.read_csv(cases / "building.csv").p_fault_48h
    np.testing.assert_allclose(pd.read_csv("a.csv").p_fault, expected, atol=1e-3)


@pytest.mark.slow
def test_the_building_simulates_its_log_and_monitors_it_without_spot(jaxfd, monkeypatch):
    monkeypatch.setitem(sys.modules, "spot", None)
    model = runpy.run_path(str(EXAMPLES / "building.py"))
    log = EXAMPLES / "data" / "building_log.csv"
    saved = pd.read_csv(log)
    np.testing.assert_allclose(model["simulate_log"](len(saved)).Ph, saved.Ph)
    result = jaxfd("monitor", EXAMPLES / "building.py", log, "--json").json
    cold = saved.Ti.lt(16).rolling(49).sum().eq(49).idxmax()
    assert result["verdict"] == "alarm"
    assert abs(result["alarm_step"] - cold) <= 3


def test_the_table_is_the_librarys_and_a_stream_gives_the_same(monitor):
    result = monitor(LOG, "--json", "--out", "out.csv").json
    trace = grid_filter(0.0).run(np.array(LEVELS), np.arange(10) % 2)
    table = pd.read_csv("out.csv")
    np.testing.assert_allclose(table[["p_fault", "mean"]].T, [trace.p_fault, trace.mean], 1e-6)
    assert table.alarm.tolist() == [0] * 3 + [1] * 7
    assert (result["alarm_step"], result["alarm_time"], result["alarm_line"]) == (3, "30", 5)
    assert result["log_likelihood"] == pytest.approx(float(trace.log_likelihood))
    *rows, summary = monitor(LOG, "--json", follow=True).objects
    pd.testing.assert_frame_equal(pd.DataFrame(rows).astype({"time": int}), table, atol=1e-6)
    assert summary.pop("model_check") == result.pop("model_check")
    assert summary == pytest.approx(result)


def test_a_model_of_the_first_row_resumes_across_a_gap_with_its_episodes(monitor):
    more = READY + "hold = rearm = True"
    rows = ROWS[:6] + ROWS[7:]
    whole = monitor(HEADER + "".join(rows), "--json", more=more).json
    spans = [(each["start"]["step"], each["end"]["step"]) for each in whole["episodes"]]
    assert (spans, whole["filled"]) == ([(3, 4), (8, 8)], 1)
    for part, follow in (rows[:4], True), (rows[4:6], False), (rows[6:], True):
        outcome = monitor(
            HEADER + "".join(part), "--json", "--state", "s", more=more, follow=follow
        )
    assert outcome.json["log_likelihood"] == pytest.approx(whole["log_likelihood"])
    assert [each["end"]["time"] for each in outcome.json["episodes"]] == ["40", "80"]


@pytest.mark.slow
def test_several_requirements_each_with_its_threshold_one_saved_and_assuming(monitor, monkeypatch):
    built = {}

    def build_once(system, requirement, *args, **options):
        if not built:
            built["filter"] = fd.GridFilter(system, requirement, *args, **options)
        return built["filter"]

    monkeypatch.setattr("jaxfd.io.model.GridFilter", build_once)
    Path("monitors").mkdir()
    fd.Monitor([("ok", "level > -5", "ok")]).save("monitors/low.json")
    more = """
calm = fd.Monitor([("ok", "level < 3", "ok"), ("ok", "level >= 3", "assumption_broken")])
requirement = {"=$high$": requirement, "low": "monitors/low.json", "calm": calm}
threshold = {"=$high$": 0.999, "low": 0.5, "calm": 0.5}
print("for the terminal, not for the JSON")
"""
    result = monitor(LOG, "--json", "--out", "out.csv", "--plot", "out.svg", more=more).json
    verdicts = {name: each["verdict"] for name, each in result["requirements"].items()}
    assert verdicts == {"=$high$": "alarm", "low": "no alarm", "calm": "unknown"}
    assert result["alarm_step"] == 4
    assert result["requirements"]["calm"]["assumption_broken"]["step"] == 3
    assert {"p_fault_=$high$", "alarm_low"} < set(pd.read_csv("out.csv"))
    assert monitor(HEADER + "".join(ROWS[:4]), "--json", more=more).json["verdict"] == "unknown"
    assert "<svg" in Path("out.svg").read_text()
    assert "would overwrite" in monitor(LOG, "--out", "monitors/low.json", more=more).err


@pytest.mark.slow
def test_a_ready_detector_with_vectors_and_no_times(monitor):
    more = """
import jax, jax.numpy as jnp
system = system.replace(
    transition=lambda x, u: dist.Normal(0.5 * x + u[0] - u[1], 1.0),
    observation=lambda x, u: dist.Normal(jnp.stack([x, x]), 1.0).to_event(1),
    example_input=jnp.zeros(2),
)
detector = fd.GaussianFilter(system, requirement, key=jax.random.key(0))
readings, inputs = ["a", "b"], ["in", "out"]
"""
    outcome = monitor("a,b,in,out\n0,0,5,0\n5,,0,0\n", more=more)
    assert "no time column; 1 with a reading missing\nALARM at step 1 (line 3)" in outcome.out


@pytest.mark.parametrize("follow", [False, True])
def test_a_failed_step_never_reads_as_no_alarm(monitor, follow):
    assert "step 1 (time 10, line 3)" in monitor(SPIKED, follow=follow).refusal
    failed = monitor(SPIKED, "--on-error", "nan", "--out", "out.csv", follow=follow)
    assert failed.status == 3
    assert "UNKNOWN" in failed.out + failed.err and "no alarm" not in failed.out + failed.err
    assert pd.read_csv("out.csv").alarm.tolist() == [0] + [1] * 9
    result = monitor(SPIKED, "--on-error", "nan", "--json", follow=follow).json
    assert (result["verdict"], result["alarm"], result["p_fault"]) == ("unknown", True, None)
    result = monitor(SPIKED, "--on-error", "skip", "--json", follow=follow).json
    assert (result["alarm_step"], result["skipped"], result["first_skipped"]["line"]) == (3, 1, 3)


def test_a_hybrid_plant_needs_no_formula(monitor):
    more = """
modes = {"sound": fd.Mode(system.transition, system.observation)}
modes["stuck"] = fd.Mode(system.transition, lambda x, u: dist.Normal(4.2, 0.3))
system = fd.HybridSystem(0.0, modes, [fd.Edge("sound", "stuck", 0.05)], faults=["stuck"])
del requirement
"""
    assert "ALARM at step 3" in monitor(HEADER + "".join(ROWS[:5]), more=more).out


@pytest.mark.spot
def test_a_requirement_may_be_formula_text(monitor, monkeypatch):
    given = []
    monkeypatch.setattr(
        "jaxfd.io.model.GridFilter", lambda _, own, *a, **k: given.append(own) or grid_filter(0.0)
    )
    assert monitor(LOG, more="requirement = 'G(level < 3)'").status == 0
    assert given[0].fingerprint == fd.ltl("G(level < 3)").fingerprint


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("1 / 0", "tank.py, line 7: ZeroDivisionError: division by zero"),
        ("def (", "tank.py, line 7: SyntaxError"),
        ("raise SystemExit(0)", "tank.py, line 7: SystemExit"),
        ("import not_installed", "line 7: No module named 'not_installed'"),
        ("system = system.replace(signals=lambda x, u: {'level': z})", "line 7: NameError"),
        ("del system", "does not define system"),
        ("system = 3", "must be an fd.System"),
        ("requirement = None", "has no requirement"),
        ("requirement = 3", "a requirement is"),
        (READY + "readings = ['level', 'valve']", "`readings` has the shape (2,)"),
        ("requirement = 'G(level <'", "level <"),
        ("requirement = 'none.json'", "none.json"),
        ("readings = 3", "name a column"),
        (READY + "del inputs", "input"),
        (READY + "inputs = ['valve', 'time']", "`inputs` has the shape (2,)"),
        ("threshold = 1", "threshold"),
        ("period = 5", "another period"),
        ("model_version = 3", "version 1 or 2"),
        ("bounds = lambda first: first['Level']", "no value for 'Level'"),
    ],
)
def test_a_bad_model_is_one_line(monitor, more, message):
    assert message in monitor(LOG, more=more).refusal


def test_nothing_that_the_model_reads_is_overwritten(monitor):
    Path("gains.csv").write_text("0.5")
    Path("tank_parts.py").write_text("gain = float(open('gains.csv').read())")
    for path in "gains.csv", "tank.py":
        more = "import runpy; runpy.run_path('tank_parts.py')"
        assert "would overwrite the input" in monitor(LOG, "--out", path, more=more).refusal
    assert "overwrite" in monitor(LOG, "--out", "tank_parts.py", more="import tank_parts").refusal
    assert Path("gains.csv").read_text() == "0.5"


def test_a_log_with_no_reading_and_a_plot_of_a_stream_are_refused(monitor):
    assert "no value at all" in monitor(HEADER + "0,,1\n1,,1\n").refusal
    assert "no rows" in monitor(HEADER, follow=True).refusal
    assert "whole log" in monitor(LOG, "--plot", "out.png", follow=True).refusal


@pytest.mark.slow
@pytest.mark.spot
def test_a_linear_model_file_with_no_bounds_goes_on_from_its_state(tmp_path, capsys):
    model, log, state = (str(tmp_path / name) for name in ("cart.py", "log.csv", "state"))
    Path(model).write_text(
        "import jaxfd as fd\n"
        "readings, period, requirement = 'y', 1, 'G(x[1] < 1.5)'\n"
        "system = fd.LinearSystem(A=[[1, 1], [0, 1]], C=[1, 0], Q=[0, 0.2], R=0.01, initial=0)\n"
    )
    for times in range(5), range(5, 9):
        Path(log).write_text("time,y\n" + "".join(f"{t},{0.14 * t * t}\n" for t in times))
        assert main(["monitor", model, log, "--state", state]) == 0
    printed = capsys.readouterr().out
    assert "ALARM at step 6" in printed and "a GaussianFilter, since" in printed
