from pathlib import Path

import numpy as np
import pandas as pd
import pytest

pytestmark = pytest.mark.spot
COLD = "G(temp > 8 -> F[0..30min] temp <= 8)"
HOSTILE = "T'\\ {x}\"); import os #"


@pytest.mark.slow
def test_a_saved_model_gives_the_same_incident_and_keeps_names_as_text(jaxfd, example_data):
    log = pd.read_csv(example_data / "cold_store.csv").set_axis(["time", HOSTILE], axis=1)
    log.to_csv("log.csv", index=False)
    formula = COLD.replace("temp", '"{}"'.format(HOSTILE.replace("\\", "\\\\").replace('"', '\\"')))
    options = "--save-model", "model.py", "--plot-fit", "fit.png", "--json"
    done = jaxfd("check", "log.csv", "--require", formula, *options).json
    (row,) = done["incidents"]
    assert row["start"] == "2025-06-06 02:55" and row["probability"] > 0.99
    level, errors = (done["model"][key][HOSTILE] for key in ("levels", "errors"))
    for term, truth in {"noise": 0.35, "step": 0.08, "pull": 0.05, "mean": 4.2}.items():
        assert abs(level[term] - truth) < 3 * errors[term] < truth
    assert done["model_check"]["fits"] and Path("fit.png").stat().st_size

    log.iloc[1500:1600, 1] = 4.2
    log.to_csv("log.csv", index=False)
    again = jaxfd("monitor", "model.py", "log.csv", "--incidents")
    assert "1 incident:\n  2025-06-06 02:55" in again.out and "does NOT fit" in again.out
    assert "less scatter than expected" in again.out


@pytest.mark.slow
@pytest.mark.thorough
def test_a_fleet_with_a_switch_and_two_requirements(jaxfd):
    rng, on = np.random.default_rng(0), np.arange(200) // 25 % 2
    units = []
    for unit in "abc":
        x = np.zeros(200)
        for k in range(1, 200):
            x[k] = 0.7 * x[k - 1] + 3 * on[k - 1] * (unit != "b" or k < 170) + rng.normal(0, 0.1)
        units.append(
            pd.DataFrame(
                {"unit": unit, "step": range(200), "on": on, "x": x + rng.normal(0, 0.3, 200)}
            )
        )
    pd.concat(units).to_csv("log.csv", index=False)
    slow = "G(rise(on) -> F[0..8] x > 7)"
    done = jaxfd(
        "check", "log.csv", "--by", "unit", "--require", slow, "--require", "G(x < 15)", "--json"
    ).json
    rows = [
        (u["unit"], e["requirement"], e["start"]) for u in done["units"] for e in u["incidents"]
    ]
    assert rows == [("b", slow, "183")] and done["model"]["inputs"] == ["on"]


@pytest.mark.slow
@pytest.mark.thorough
def test_signals_that_are_all_exact_need_no_model(jaxfd):
    Path("log.csv").write_text("door\n" + "\n".join([*"00110111110", *["NA"] * 4, "0"]))
    done = jaxfd("check", "log.csv", "--require", "G(door -> F[0..3] !door)", "--json").json
    assert [(row["start"], row["probability"]) for row in done["incidents"]] == [(8, 1), (11, None)]


@pytest.mark.slow
@pytest.mark.thorough
def test_the_real_machine_has_its_eight_outages_once_each(jaxfd, shared_data):
    log = shared_data / "nab" / "machine_temperature_system_failure.csv"
    options = "--resample", "--period", "5min", "--json"
    done = jaxfd("check", log, *options, "--require", "G(value < 60 -> F[0..4h] value >= 60)")
    rows = pd.DataFrame(done.json["incidents"])
    outages = ["2013-12-10 03:50", "2013-12-16 03:30", "2014-01-05 13:20", "2014-01-28 12:30"]
    outages += ["2014-01-29 12:45", "2014-01-30 14:30", "2014-02-03 02:40", "2014-02-07 13:45"]
    assert (abs(pd.to_datetime(rows.since) - pd.to_datetime(outages)) < pd.Timedelta("1h")).all()
    assert rows.probability.min() > 0.9


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--require", "G(tmp < 1)"], "no column 'tmp'"),
        (["--require", COLD], "--period"),
        (["--require", "G(temp < 1)", "--save-model", "log.csv"], "would overwrite"),
        (["--require", "G(temp < 1)", "--noisy", "door"], "--noisy"),
        (["--require", "G(temp < 1)"], "5 readings"),
    ],
)
def test_what_cannot_be_checked_is_refused_before_any_fit(jaxfd, options, cause):
    Path("log.csv").write_text("temp\n1\n2.5\n3\n")
    assert cause in jaxfd("check", "log.csv", *options).refusal


@pytest.mark.slow
@pytest.mark.thorough
def test_columns_keep_their_own_levels_whatever_their_order(jaxfd):
    rng = np.random.default_rng(0)
    log = pd.DataFrame({"b": rng.normal(-5, 0.1, 300), "z": rng.normal(100, 2, 300)})
    log.loc[50:69, "z"] += 40
    log.loc[200:209, "b"] -= 20
    log.to_csv("log.csv", index=False)
    first = jaxfd(
        "check", "log.csv", "--require", "G(z - b < 117)", "--save-model", "m.py", "--json"
    )
    for done in first, jaxfd("monitor", "m.py", "log.csv", "--incidents", "--json"):
        assert [(e["start"], e["end"]) for e in done.json["incidents"]] == [(50, 69), (200, 209)]
        assert done.json["model_check"]["fits"]


@pytest.mark.slow
@pytest.mark.thorough
def test_the_first_readings_are_not_carried_back_over_a_leading_gap(jaxfd):
    x = np.random.default_rng(0).normal(5, 0.3, 600)
    x[:300], x[300:320] = np.nan, x[300:320] + 5
    pd.DataFrame({"step": range(600), "x": x}).to_csv("log.csv", index=False)
    for formula, found in ("G(x < 8)", [(300, 319)]), ("G(x > 8 -> F[0..30] x <= 8)", []):
        gap, *rows = jaxfd("check", "log.csv", "--require", formula, "--json").json["incidents"]
        assert (gap["cause"], gap["start_step"], gap["end_step"]) == ("unknown", 0, 299)
        assert [(row["start_step"], row["end_step"]) for row in rows] == found
