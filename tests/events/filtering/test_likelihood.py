from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfd as fd
from jaxfd.events.filtering import elimination
from tests.events.plants import paths, quick_jit, random_problem, reference

ROWS = [
    ("a", "x", "a"), ("a", "hush", "b"), ("a", "y", "c"),
    ("b", "hush", "a"), ("b", "y", "b"), ("b", "f", "c"),
    ("c", "y", "c"), ("c", "x", "c"),
]  # fmt: skip
# State c cannot be reached, though it would explain the logs best.
THETA = np.array([0.6, 0.4, 0, 0.7, 0.3, 0, 0.9, 0.1, 0.2, 0.0])


def problem(theta):
    shares = [theta[a:b] / theta[a:b].sum() for a, b in ((0, 3), (3, 6), (6, 8))]
    rows = [(*row, p) for row, p in zip(ROWS, [p for part in shares for p in part], strict=True)]
    return fd.Automaton(rows), [fd.Sensor("s", ["x", "y"], miss=theta[8], confuse=theta[9])]


def test_likelihood_and_p_fault_match_path_enumeration():
    rows = [("a", "x", "a", 0.6), ("a", "hush", "b", 0.1), ("a", "y", "b", 0.3)]
    plant = fd.Automaton([*rows, ("b", "f", "a", 0.2), ("b", "y", "a", 0.8)])
    counter = fd.WindowDiagnoser(plant, [fd.Sensor("s", ["x", "y"])], "f", 0.001)
    chance = Counter()
    for events, p in paths(plant, 12).items():
        seen = [i for i, event in enumerate(events) if event in "xy"]
        if [events[i] for i in seen[:3]] == ["y", "y", "x"]:
            chance["f" in events[: seen[2]]] += p
    total = chance.total()
    assert counter.likelihood(["y", "y", "x"])[0] == pytest.approx(np.log(total), abs=1e-5)
    assert counter.run(["y", "y", "x"]).p_fault[-1] == pytest.approx(chance[True] / total, abs=1e-5)


@pytest.mark.slow
def test_gradients_match_finite_differences_at_zero_probabilities(engine, monkeypatch):
    monkeypatch.setattr(elimination, "_MAX_ROUNDS", 1)
    logs = [list("xyxxyxxxyy" * 40), list("xyy"), [], list("y" * 400)]

    @quick_jit
    @jax.value_and_grad
    def total(theta, logs):
        return fd.WindowDiagnoser(*problem(theta)).likelihood(logs)[0].sum()

    def plain(theta):
        return sum(reference(*problem(theta), "f", 0, log)[2] for log in logs[:3])

    indices = np.asarray(fd.WindowDiagnoser(*problem(THETA)).encode(logs))
    value, gradient = total(THETA, np.where(np.arange(4)[:, None] == 3, -1, indices))
    differences = [(plain(THETA + 1e-7 * step) - plain(THETA)) / 1e-7 for step in np.eye(10)]
    assert value == pytest.approx(plain(THETA), rel=1e-5)
    np.testing.assert_allclose(gradient, differences, rtol=2e-3, atol=1e-3)
    assert np.isfinite(total(THETA, indices)[1]).all()
    assert np.isnan(total(THETA * np.where(np.arange(10) == 8, 6, 1), indices)[0])


def test_an_impossible_log_has_no_likelihood():
    counter = fd.WindowDiagnoser(*problem(THETA))
    value, status = counter.likelihood([["x"], ["x", "hush", "x"]])
    assert np.isfinite(value[0]) and value[1] == -np.inf
    assert status.tolist() == [0, fd.Status.IMPOSSIBLE_READING]


def test_a_diagnoser_is_built_under_jit_and_vmap():
    plant, platform = random_problem(0)
    log = list("xyyxxyxy")

    def count(tolerance, probability):
        counter = fd.WindowDiagnoser(
            plant.with_probabilities(probability), platform, "e0", tolerance
        )
        return counter.run(log).count

    scaled = np.outer([1, 1, 1.1], plant.probability)
    counts = quick_jit(jax.vmap(count))(jnp.array([0.2, 0.7, 0.2]), scaled)
    for found, tolerance in zip(counts, [0.2, 0.7], strict=False):
        np.testing.assert_array_equal(found, reference(plant, platform, "e0", tolerance, log)[1])
    assert np.isnan(counts[2]).all()


def test_samples_follow_the_likelihood_and_end_in_silence(engine):
    rows = [("a", "x", "a", 0.5), ("a", "y", "b", 0.3), ("a", "die", "c", 0.2)]
    plant = fd.Automaton([*rows, ("b", "x", "a", 1), ("c", "idle", "c", 1)])
    counter = fd.WindowDiagnoser(plant, [fd.Sensor("s", ["x", "y"])])
    keys = np.random.default_rng(0).integers(2**32, size=(4000, 2), dtype=np.uint32)
    logs = jax.lax.map(lambda key: counter.sample(key, 2), keys)
    shares = {log: n / 4000 for log, n in Counter(map(tuple, logs.tolist())).items()}
    expected = {(0, 0): 0.25, (0, 1): 0.15, (1, 0): 0.3, (0, -1): 0.1, (-1, -1): 0.2}
    assert shares == pytest.approx(expected, abs=0.025)
