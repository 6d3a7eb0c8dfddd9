import numpy as np
import pytest

import jaxfd as fd
from tests.evaluate.toy import change_point


def test_exact_probabilities_pass_at_the_stated_confidence():
    # Weak evidence keeps a run in one bin for long, where independent steps would be far off.
    tables = [fd.calibration(*change_point(seed, 500, 60, shift=0.3)) for seed in range(100)]
    assert np.mean([table.consistent.all() for table in tables]) >= 0.92


def test_distorted_probabilities_fail():
    p_fault, fault = change_point(0, 3000)
    assert not fd.calibration(p_fault**1.2, fault).consistent.all()


def test_repeating_the_steps_adds_no_evidence():
    p_fault, fault = change_point(1, 300)
    once = fd.calibration(p_fault, fault, 4)
    tenfold = fd.calibration(p_fault.repeat(10, 1), fault.repeat(10, 1), 4)
    np.testing.assert_allclose(tenfold.observed_low, once.observed_low)


def test_the_table_by_hand():
    p_fault = [[0.1, 0.3, 1.0], [0.2, 0.8, np.nan]]
    fault = [[0, 1, 1], [0, 0, 1]]
    table = fd.calibration(p_fault, fault, [0, 0.5, 0.6, 1], lengths=[3, 2])
    columns = ["start", "steps", "runs", "predicted", "observed"]
    np.testing.assert_allclose(table[columns], [[0, 3, 2, 0.2, 1 / 3], [0.6, 2, 2, 0.9, 0.5]])
    with pytest.raises(ValueError, match="NaN"):
        fd.calibration(p_fault, fault)
    with pytest.raises(ValueError, match="rise from 0 to 1"):
        fd.calibration(p_fault, fault, [0.2, 1])
