import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxfd.core.arrays import transforming
from jaxfd.core.devices import chunk_size
from jaxfd.core.scan import scan_runs
from tests.compilations import count_compilations


def running_sum(scale, total, common, each):
    total = total + scale * common * each
    return total, total


def data(runs, steps):
    rng = np.random.default_rng(runs + steps)
    return np.zeros(runs), rng.normal(size=steps), rng.normal(size=(runs, steps))


@pytest.mark.parametrize(("runs", "steps", "chunk"), [(1, 5, 1), (7, 20, 2), (37, 8, 4), (3, 0, 2)])
def test_scan_is_a_cumulative_sum_eagerly_and_under_jit(precision, runs, steps, chunk):
    start, common, each = data(runs, steps)
    expected = np.cumsum(2 * common * each, axis=1)

    def scan(*arrays):
        return scan_runs(running_sum, 2.0, *arrays, chunk=chunk, block=8)[1]

    for result in (scan(start, common, each), jax.jit(scan)(start, common, each)):
        assert result.dtype == precision
        np.testing.assert_allclose(result, expected, atol=1e-5)


def test_one_compilation_serves_all_lengths_and_threads():
    def step(*args):
        return running_sum(*args)

    with count_compilations() as compilations:
        for runs, steps in [(9, 3), (9, 17), (30, 600)]:
            scan_runs(step, 2.0, *data(runs, steps), chunk=2)
    assert len(compilations) == 1


def test_transformations_are_noticed_without_a_traced_argument():
    seen = []

    def look(x):
        seen.append(transforming())
        return x

    look(1.0), jax.jit(look)(1.0), jax.grad(look)(1.0), jax.vmap(look)(jnp.ones(2))
    assert seen == [False, True, True, True]


def test_chunks_follow_an_accelerators_memory(monkeypatch):
    class Card:
        def memory_stats(self):
            return {"bytes_limit": 2**35}

    monkeypatch.setattr(jax, "local_devices", lambda: [Card()])
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert chunk_size(10**7, 2**10) == 2**20
    assert chunk_size(5000, 2**10) == 8192
