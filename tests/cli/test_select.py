from pathlib import Path

import jax
import pandas as pd
import pytest

import jaxfd as fd

PLANT = """source,event,target,probability
sound,{0}.hum,sound,0.8
sound,{0}.leak,wet,0.2
wet,{0}.drip,sound,1
"""
SENSORS = """sensor,events,cost,miss,confuse
=hum,a.hum,3,0.1,0
a,a.drip,2,0.02,0
b,b.drip,2,0.05,0
far,elsewhere,1,0,0
"""
ARGS = "--sensors", "sensors.csv", "--special", "a.leak,b.leak", "--events", "3000"


@pytest.fixture
def select(jaxfd):
    for name in "ab":
        Path(f"{name}.csv").write_text(PLANT.format(name))
    Path("sensors.csv").write_text(SENSORS)
    return lambda *options: jaxfd("select", "a.csv", "b.csv", *ARGS, *options)


def test_it_gives_the_librarys_answer_with_its_table_and_picture(select):
    options = "--budget", "7", "--weights", "50,40", "--require", "=hum"
    result = select(*options, "--json", "--front", "--out", "out.csv", "--plot", "out.svg").json
    plant = fd.compose(fd.read_automaton("a.csv"), fd.read_automaton("b.csv"))
    sensors = list(fd.read_sensors("sensors.csv").values())[:3]
    study = fd.CountingStudy(jax.random.key(0), plant, sensors, ["a.leak", "b.leak"], events=3000)
    best = fd.select_sensors(study, budget=7, weights=[50, 40], require=["=hum"])
    assert (result["sensors"], result["loss"]) == (["=hum", "a", "b"], best.loss)
    assert result["ignored"] == ["far"]
    table = pd.read_csv("out.csv")
    assert table.cost.tolist() == [platform["cost"] for platform in result["front"]]
    assert table.sensors.str.startswith("'=hum").all()
    assert "<svg" in Path("out.svg").read_text()


def test_the_summary_and_a_cache_that_is_used_again(select):
    first = select("--cache", "cache", "--method", "greedy")
    assert "sensors: a, b" in first.out
    assert select("--cache", "cache", "--method", "greedy") == first


def test_refusals_are_one_line_and_write_nothing(select):
    assert "budget" in select("--budget", "3", "--limits", "0.2", "--out", "out.csv").refusal
    assert not Path("out.csv").exists()
    assert "would overwrite the input" in select("--cache", "./b.csv").refusal
    assert "one for each" in select("--limits", "1,2,3").refusal
    assert "'c'" in select("--require", "c").refusal
