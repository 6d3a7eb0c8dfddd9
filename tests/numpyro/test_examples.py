"""The examples run, at sizes that are too small for their results to mean much."""

import jax
import numpy as np
import pytest
from numpyro.infer.util import log_density

import jaxfd as fd
from examples import fit_building, learn_room, tune_thresholds


@pytest.mark.spot
def test_the_rooms_model_prefers_the_truth():
    heater = (1 + np.arange(200)) % 2
    readings = fd.simulate(
        jax.random.key(0), learn_room.build(learn_room.TRUTH).system, None, heater
    ).observations
    density = jax.jit(lambda at: log_density(learn_room.model, (readings, heater), {}, at)[0])
    for name, value in learn_room.TRUTH.items():
        assert density(learn_room.TRUTH) > density(learn_room.TRUTH | {name: 1.5 * value})


@pytest.mark.spot
def test_the_building_is_fitted_and_monitored(example_data, tmp_path, capsys):
    fit_building.main(example_data / "building_log.csv", 24, 3, 2, tmp_path)
    assert "No alarm" in capsys.readouterr().out
    assert (tmp_path / "fit_building.png").exists()


@pytest.mark.spot
def test_thresholds_are_tuned(tmp_path, capsys):
    tune_thresholds.thresholds(jax.random.key(0), 400, 3, tmp_path)
    assert "12 knots" in capsys.readouterr().out
