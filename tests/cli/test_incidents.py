import io
from pathlib import Path

import pandas as pd
import pytest

pytestmark = pytest.mark.spot
ROOT = Path(__file__).parents[2]
MODEL = """
import numpyro.distributions as dist
import jaxfd as fd

readings = "level"
system = fd.System(
    dist.Normal(0.0, 0.5), lambda x, u: dist.Normal(0.9 * x, 0.4), lambda x, u: dist.Normal(x, 0.2)
)
requirement = "G(x > 1 -> F[0..10min] x <= 1)"
"""
LEVELS = [0.0] * 5 + [0.7, *[1.6] * 10, 0.6] + [0.0] * 40 + [0.7, 1.6, 1.6, 1.6]


def write(levels=LEVELS, period="5min", model=MODEL):
    Path("model.py").write_text(model)
    times = pd.date_range("2024-01-01", periods=len(levels), freq=period, name="time")
    pd.DataFrame({"level": levels}, times).to_csv("log.csv")
    return Path("log.csv").read_text()


@pytest.mark.slow
def test_a_file_and_a_stream_list_the_same_incidents(jaxfd):
    text = write()
    done = jaxfd("monitor", "model.py", "log.csv", "--incidents", "--json", "--out", "rows.csv")
    rows = done.json["incidents"]
    assert [(row["start"][-8:], row["end"][-8:]) for row in rows] == [
        ("00:40:00", "01:10:00"),
        ("05:00:00", "05:00:00"),
    ]
    assert (done.status, done.json["verdict"]) == (0, "alarm")
    assert rows[0]["cause"] == "x > 1 -> F[0..10min] x <= 1" and rows[0]["probability"] > 0.99
    assert pd.read_csv("rows.csv").start.tolist() == [row["start"] for row in rows]

    live = jaxfd("monitor", "model.py", "-", "--incidents", stdin=io.StringIO(text))
    table = pd.read_csv(io.StringIO(live.out))
    assert table[["start", "end"]].to_numpy().tolist() == [[r["start"], r["end"]] for r in rows]
    assert live.err.startswith("under way: 2024-01-01 00:40:00") and "2 incidents" in live.err


@pytest.mark.slow
def test_a_plant_that_is_lost_at_the_end_is_unknown(jaxfd):
    write([0.0] * 5 + [1e3] * 4)
    done = jaxfd("monitor", "model.py", "log.csv", "--incidents")
    assert done.status == 3 and "00:25:00 to 2024-01-01 00:40:00, UNKNOWN (lost" in done.out


@pytest.mark.slow
def test_near_misses_that_add_up_are_not_called_safe(jaxfd):
    write([0.0, 0.6, 1.08, 1.08, 1.08, 0.6, 0.0, 0.0] * 6)
    told = jaxfd("monitor", "model.py", "log.csv", "--incidents", "--json").json
    assert (told["verdict"], told["incidents"], len(told["near_misses"])) == ("unknown", [], 6)


def test_the_period_is_the_logs_unless_that_does_not_fit(jaxfd):
    write(period="4min")
    assert "8min" in jaxfd("monitor", "model.py", "log.csv").refusal
    assert "--period" in jaxfd("monitor", "model.py", "log.csv", "--no-time-column").refusal
    write(period="1h", model=MODEL + "requirement = fd.ltl(requirement, period='5min')")
    refusal = jaxfd("monitor", "model.py", "log.csv").refusal
    assert "1h apart, and the requirement's period is 5min" in refusal
    assert "no --state" in jaxfd("monitor", "model.py", "-", "--incidents", "--state", "s").refusal


@pytest.mark.slow
@pytest.mark.thorough
def test_the_real_building_has_one_incident(jaxfd, shared_data, cases):
    log = shared_data / "building" / "demo_data.csv"
    model = ROOT / "examples" / "building.py"
    (row,) = jaxfd("monitor", model, log, "--incidents", "--json").json["incidents"]
    assert row["cause"] == "indoor < 16 -> F[0..48] indoor >= 16"
    exact = pd.read_csv(cases / "building.csv").iloc[-1, 1]
    assert row["probability"] == pytest.approx(exact, abs=row["error"])
