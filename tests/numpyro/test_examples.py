"""Parts of the examples. The whole of each takes minutes."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpyro.infer.util import log_density

import jaxfd as fd
from examples import fit_building, learn_room, tune_thresholds


@pytest.mark.spot
@pytest.mark.slow
def test_the_rooms_model_prefers_the_truth():
    heater = (1 + np.arange(200)) % 2
    readings = fd.simulate(
        jax.random.key(0), learn_room.build(learn_room.TRUTH).system, None, heater
    ).observations
    density = jax.jit(lambda at: log_density(learn_room.model, (readings, heater), {}, at)[0])
    for name, value in learn_room.TRUTH.items():
        assert density(learn_room.TRUTH) > density(learn_room.TRUTH | {name: 1.5 * value})


@pytest.mark.spot
@pytest.mark.slow
def test_the_buildings_grid_serves_the_least_noise_of_its_prior(example_data):
    log = pd.read_csv(example_data / "building_log.csv")
    draw = {"capacity": 450.0, "resistance": 0.6, "process_noise": fit_building.LEAST_NOISE}
    detector = fit_building.builder(log.Ti.to_numpy())(draw)
    _, status = detector.likelihood(log.Ti, {"heating": log.Ph, "outdoor": log.Ta})
    assert not status.any()


@pytest.mark.spot
@pytest.mark.slow
@pytest.mark.thorough
def test_thresholds_are_tuned(tmp_path, capsys):
    tune_thresholds.thresholds(jax.random.key(0), 400, 3, tmp_path)
    assert "12 knots" in capsys.readouterr().out
