import numpy as np
import pytest

import jaxfd as fd


def test_a_sensor_splits_confusion_evenly():
    sensor = fd.Sensor("s", ["a", "b", "c"], cost=2, miss=0.1, confuse=0.2).replace(miss=0.3)
    np.testing.assert_allclose(sensor.table[0], [0.5, 0.1, 0.1])
    table = fd.Sensor.from_table("t", {"a": {"x": 0.5}, "b": {"y": 0.2}}).replace(cost=3)
    assert (table.table.tolist(), table.cost, sensor.cost) == ([[0.5, 0], [0, 0.2]], 3, 2)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: fd.Sensor("s", []), "at least one"),
        (lambda: fd.Sensor("s", ["a", "a"]), "twice"),
        (lambda: fd.Sensor("s", ["a"], confuse=0.1), "none to confuse"),
        (lambda: fd.Sensor("s", ["a", "b"], miss=0.6, confuse=0.6), "at most 1"),
        (lambda: fd.Sensor("s", ["a"], miss=np.nan), "at most 1"),
        (lambda: fd.Sensor("s", ["a"], cost=-1), "cost"),
        (lambda: fd.Sensor.from_table("s", {"a": {"x": 0.7, "y": 0.7}}), "'a'"),
        (lambda: fd.Sensor.from_table("s", {"a": {"x": 1}}).replace(miss=0), "from a table"),
    ],
)
def test_bad_sensors_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()
