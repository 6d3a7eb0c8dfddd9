import numpy as np
import numpyro
import pytest

import jaxfd as fd
from jaxfd import plot
from jaxfd.numpyro import posterior
from tests.numpyro.models import BELOW_TWO, clock, linear

LOG = ["tick", "tick", "tock", "tock", "tick"]


def test_the_band_is_that_of_one_run_for_each_draw():
    misses = np.linspace(0.05, 0.6, 11)
    band = fd.posterior_band(lambda d: clock(d["miss"]), {"miss": misses}, LOG, level=0.8, chunk=4)
    traces = [clock(miss).run(LOG) for miss in misses]
    for found, field in [(band.p_fault, "p_fault"), (band.count, "count")]:
        values = np.array([getattr(trace, field) for trace in traces])
        expected = [values.mean(0), *np.quantile(values, [0.1, 0.9], axis=0)]
        np.testing.assert_allclose([found.value, found.low, found.high], expected, atol=1e-5)
    assert (
        plot.band(band.count, label="$count").axes[0].lines[0].get_ydata()[-1]
        == band.count.value[-1]
    )


@pytest.mark.slow
def test_thinning_leaves_the_mean_exact_and_hides_no_failure(monkeypatch):
    monkeypatch.setattr(posterior, "KEPT_VALUES", 1)
    misses = np.linspace(0.0, 0.5, 1000)[::-1]
    band = fd.posterior_band(clock, misses, ["tock"] * 2, on_error="nan")
    assert np.isnan([band.p_fault.value, band.p_fault.low]).all()
    assert band.failed.tolist() == [1, 1]
    with pytest.raises(fd.StepError, match=r"step 0 \(draw 999\)"):
        fd.posterior_band(clock, misses, ["tock"] * 2)
    # The first tick heard follows a missed tock with probability miss².
    band = fd.posterior_band(clock, misses, ["tick"])
    assert band.p_fault.value[0] == pytest.approx(np.mean(misses**2), rel=1e-5)
    assert band.p_fault.high[0] == pytest.approx(np.quantile(misses**2, 0.95), rel=0.02)


@pytest.mark.slow
@pytest.mark.thorough
def test_named_requirements_get_a_band_and_a_site_each():
    both = {"two": BELOW_TWO, "one": fd.Monitor([("ok", "x < 1", "ok")])}
    log = np.array([0.5, 1.5, np.nan]), np.zeros(3)
    sites = numpyro.handlers.trace(fd.trace_sites).get_trace(linear(1.0, both), *log)
    band = fd.posterior_band(lambda noise: linear(noise, both), np.ones(2), *log)
    for name in both:
        np.testing.assert_allclose(band.p_fault[name], sites[f"p_fault_{name}"]["value"], atol=1e-4)
    assert (band.p_fault["one"].low > band.p_fault["two"].high).all()
