import runpy

import pandas as pd
import pytest


def example(example_data, name):
    return runpy.run_path(str(example_data.parent / name))["main"]


@pytest.mark.filterwarnings("ignore:.*too few occurrences")
@pytest.mark.slow
def test_the_facility_example(example_data, tmp_path, capsys):
    example(example_data, "facility_sensors.py")(events=5000, budget=7, out=tmp_path)
    printed = capsys.readouterr().out
    assert "exact: no platform within the budget of 7" in printed and "greedy picks" in printed
    front = pd.read_csv(tmp_path / "facility_front.csv")
    assert front.cost.max() <= 7 and front.score.is_monotonic_decreasing
    assert (tmp_path / "facility_front.png").stat().st_size


@pytest.mark.spot
@pytest.mark.filterwarnings("ignore:.*too few occurrences")
@pytest.mark.slow
@pytest.mark.thorough
def test_the_thermometer_example(example_data, tmp_path, capsys):
    example(example_data, "thermometers.py")(runs=200, steps=12, out=tmp_path)
    assert "the best by the study's estimates" in capsys.readouterr().out
    assert (tmp_path / "thermometers.png").stat().st_size
