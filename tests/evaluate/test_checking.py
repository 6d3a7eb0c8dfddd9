import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import signal, stats

import jaxfd as fd
from jaxfd.evaluate.checking import check_of
from tests.marks import thorough


def check(errors, **options):
    tails = stats.norm.cdf(np.stack([errors, -errors], -1))
    return check_of(tails.reshape(1, len(errors), -1, 2), 0, **options)


@pytest.mark.parametrize(("logs", "level"), [(100, 0.1), thorough(3000, 0.01)])
def test_true_errors_fail_no_more_often_than_the_level(logs, level):
    rng, failed = np.random.default_rng(0), 0
    for _ in range(logs):
        errors = rng.normal(size=(rng.choice([20, 100, 1000]), rng.integers(1, 3)))
        errors[rng.random(errors.shape) < 0.1] = np.nan
        failed += not check(errors, level=level).fits
    assert 0.2 * level * logs < failed < stats.binom.isf(0.01, logs, level)


def test_each_kind_of_misfit_is_named_and_placed():
    z = np.random.default_rng(1).normal(size=1000)
    assert check(z).fits and check(z * np.nan).fits is None
    assert "0.3" in check(z + 0.35).problems[0] and "above" in check(z + 0.35).problems[0]
    assert "times as large" in check(z * 0.8).problems[0]
    assert "correlated" in check(signal.lfilter([0.96], [1, -0.28], z)).problems[0]
    z[400:464], z[800] = 0.01, 6
    stuck, wild = check(z).stretches.itertuples()
    assert 384 <= stuck.start < stuck.end < 480 and stuck.problem == "less scatter than expected"
    assert (wild.start, wild.end, wild.problem) == (800, 800, "a wild reading")


def tank(noise=0.5, keep=0.9, heavy=False):
    sensor = (lambda x: dist.StudentT(3.0, x, noise)) if heavy else lambda x: dist.Normal(x, noise)
    return fd.System(
        dist.Normal(0.0, 1.0), lambda x, u: dist.Normal(keep * x + u, 0.4), lambda x, u: sensor(x)
    )


def switching(noise=0.5):
    modes = {"a": fd.LinearSystem(A=0.9, B=1, C=1, Q=0.16, R=noise**2, initial=0.0)}
    modes["b"] = fd.LinearSystem(A=0.5, B=1, C=1, d=2, Q=0.16, R=4 * noise**2, initial=0.0)
    return fd.HybridSystem(0.0, modes, [fd.Edge("a", "b", 0.05), fd.Edge("b", "a", 0.2)])


@pytest.mark.parametrize("kind", [fd.GaussianFilter, thorough(fd.GridFilter)])
def test_the_errors_are_the_kalman_filters_innovations(kind, precision):
    ys, mean, variance, expected = np.array([0.3, np.nan, 2.0, -1.5, 0.1]), 0.0, 1.0, []
    for y in ys:
        expected.append((y - mean) / (variance + 0.25) ** 0.5)
        gain = 0 if np.isnan(y) else variance / (variance + 0.25)
        mean, variance = (
            0.9 * (mean + gain * np.nan_to_num(y - mean)),
            0.81 * variance * (1 - gain) + 0.16,
        )
    errors = fd.check_model(kind(tank(), None), ys, np.zeros(5)).errors
    np.testing.assert_allclose(errors.ravel(), expected, atol=5e-3)


ENGINES = {
    "grid": (lambda **k: tank(heavy=True, **k), lambda p: fd.GridFilter(p, None, (-9, 16))),
    "particles": (tank, lambda p: fd.ParticleFilter(p, None, 2000, key=jax.random.key(0))),
    "modes on a grid": (switching, lambda p: fd.GridFilter(p, None, (-9, 16))),
    "modes": (switching, lambda p: fd.GaussianFilter(p, None)),
}


@pytest.mark.parametrize("name", [thorough(name) for name in ENGINES])
def test_every_engine_passes_its_own_logs_and_fails_others(name):
    (plant, build), us = ENGINES[name], np.arange(500) // 10 % 2
    own, other = (
        fd.simulate(jax.random.key(0), each, None, us, runs=4).observations
        for each in (plant(), plant(noise=0.3))
    )
    detector = build(plant())
    assert fd.check_model(detector, own, us, lengths=[500, 300, 500, 500]).fits
    assert fd.check_model(detector, other, us).fits is False


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize("kind", [fd.EventFilter, fd.WindowDiagnoser])
def test_symbols_of_another_plant_do_not_fit(kind):
    def plant(wear):
        rows = [("ok", "run", "ok", 1 - wear), ("ok", "jam", "bad", wear)]
        return fd.Automaton([*rows, ("bad", "run", "bad", 0.5), ("bad", "fix", "ok", 0.5)])

    sensors = [fd.Sensor("s", ["run", "fix"], miss=0.1, confuse=0.05)]
    own, other = (kind(plant(wear), sensors, "jam") for wear in (0.05, 0.2))
    assert fd.check_model(own, own.sample(jax.random.key(0), 2000)).fits
    found = fd.check_model(own, other.sample(jax.random.key(0), 2000))
    assert any("fix' came" in problem for problem in found.problems)
