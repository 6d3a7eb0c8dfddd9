import inspect

import numpy as np
import pytest

from tests.continuous import hard_cases, random_plants
from tests.marks import thorough

CASES = {
    name: case
    for name, case in inspect.getmembers(hard_cases, inspect.isfunction)
    if case.__module__ == hard_cases.__name__ and not name.startswith("_")
}
QUICK = ("column", "key", "mains", "masked", "series", "state_of", "watchdog")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(
            name,
            marks=[pytest.mark.slow] * (not name.startswith(QUICK))
            + [pytest.mark.thorough] * name.startswith(("rare_trip", "map_coordinates"))
            + [pytest.mark.spot] * name.startswith(("long", "limit", "watchdog")),
        )
        for name in CASES
    ],
)
def test_an_ordinary_model_gets_its_right_value(name):
    got, right, tolerance = CASES[name]()
    np.testing.assert_allclose(np.asarray(got, float), right, rtol=0, atol=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [thorough(8), thorough(26), 31])
def test_a_random_plant(seed):
    result = random_plants.judge(seed)
    assert not result.refused and not result.wrong and result.covered == result.steps
