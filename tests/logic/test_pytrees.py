import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfd as fd

structure = jax.tree.structure
SIGNALS = {"x": np.array([1.5, 2.5, 1.5])}


def band(low=1.0, high=2.0):
    return fd.Monitor([("ok", "low < x < high", "ok")], low=low, high=high)


def stack(*monitors):
    return jax.tree.map(lambda *leaves: jnp.array(leaves), *monitors)


@pytest.mark.spot
def test_the_leaves_are_the_constants_that_stand_only_in_comparisons():
    monitor = fd.ltl("G(x > n -> F[0..n] x < high)", n=2, high=1)
    assert jax.tree.leaves(monitor) == [1.0]
    assert jax.jit(lambda m: m)(monitor).constants == {"n": 2.0, "high": 1.0}
    assert structure(monitor) == structure(fd.ltl("G(x > n -> F[0..n] x < high)", high=0, n=2))
    assert structure(monitor) != structure(monitor.with_constants(n=3))


def test_only_the_order_of_the_thresholds_is_structure():
    assert structure(band()) == structure(band(-5, 7)) == structure(band().with_constants(high=9))
    assert len({structure(band(1, high)) for high in (0, 1, 2, 3)}) == 3


def test_use_does_not_change_the_structure():
    used = band()
    assert jax.jit(used.run)(SIGNALS).tolist()[-1] == used.fault
    assert used.fingerprint
    assert structure(used) == structure(band())


def test_other_constants_are_not_traced_again():
    @jax.jit
    @chex.assert_max_traces(n=1)
    def run(monitor):
        return monitor.run(SIGNALS)

    chex.clear_trace_counter()
    assert run(band()).tolist() == [0, 1, 1]
    assert run(band(high=3)).tolist() == [0, 0, 0]
    assert run(band().with_constants(low=1.75)).tolist() == [1, 1, 1]


def test_a_gradient_is_a_monitor():
    slope = jax.grad(lambda m: m.margins({"x": 0.0}) @ jnp.array([2.0, 3.0]))(band())
    assert slope.constants == {"low": -2.0, "high": 3.0}


@pytest.mark.parametrize("direct", [False, True])
def test_vmap_returns_a_stack(direct, tmp_path):
    def make(high):
        monitor = band(high=high) if direct else band().with_constants(high=high)
        assert monitor.valid.shape == ()
        return monitor

    with jax.checking_leaks():
        monitors = jax.jit(jax.vmap(make))(jnp.array([2.0, 3.0]))
    assert jax.jit(jax.vmap(lambda m: m.run(SIGNALS)))(monitors).tolist() == [[0, 1, 1], [0, 0, 0]]
    assert monitors.valid.tolist() == [True, True]
    last = jax.tree.map(lambda leaf: leaf[1], monitors)
    last.save(tmp_path / "last.json")
    assert fd.load_monitor(tmp_path / "last.json").fingerprint == band(high=3).fingerprint


def test_a_stack_reads_signals_only_under_vmap():
    monitors = stack(band(), band(high=3), band(high=4))
    assert monitors.constants["high"].tolist() == [2, 3, 4]
    assert monitors.fingerprint != band().fingerprint
    assert "low < x < high" in repr(monitors)
    with pytest.raises(ValueError, match="vmap"):
        monitors.run(SIGNALS)


def test_array_leaves_serve_as_numbers(tmp_path):
    monitor = band(0.1, 0.7)
    returned = jax.jit(lambda m: m)(monitor)
    assert returned.constants == monitor.constants
    assert (returned.fingerprint, repr(returned)) == (monitor.fingerprint, repr(monitor))
    assert returned.edges() == monitor.edges()
    assert returned.with_constants(high=0).fingerprint == band(0.1, 0).fingerprint
    returned.save(tmp_path / "band.json")
    assert structure(fd.load_monitor(tmp_path / "band.json")) == structure(monitor)


def test_changed_leaves_are_right_or_not_valid(tmp_path):
    assert jax.tree.map(lambda leaf: 2 * leaf, band()).valid
    swapped = jax.tree.map(lambda leaf: 3 - leaf, band())
    assert not swapped.valid
    assert not jax.jit(lambda m: m.valid)(swapped)
    assert stack(band(), swapped).valid.tolist() == [True, False]
    assert swapped.run(SIGNALS).tolist() == [1, 1, 1]
    swapped.save(tmp_path / "swapped.json")
    for right in swapped.with_constants(), fd.load_monitor(tmp_path / "swapped.json"):
        assert right.valid
        assert right.fingerprint == band(2, 1).fingerprint


def test_fixed_constants_are_static():
    fixed = band().fixed()
    assert jax.tree.leaves(fixed) == []
    assert structure(fixed) == structure(band().fixed()) != structure(band(high=3).fixed())
    assert (fixed.fingerprint, repr(fixed)) == (band().fingerprint, repr(band()))
    assert structure(fixed.with_constants(high=3)) == structure(band())

    @jax.jit
    def run(monitor, high):
        partly = monitor.with_constants(high=high).fixed()
        assert len(jax.tree.leaves(partly)) == 1
        assert type(partly.constants["low"]) is float
        return partly.run(SIGNALS)

    assert run(fixed, 3.0).tolist() == [0, 0, 0]


@pytest.mark.parametrize("monitor", [band(), band().fixed()])
def test_a_monitor_pickles(monitor):
    copy = pickle.loads(pickle.dumps(monitor))
    assert structure(copy) == structure(monitor)
    assert copy.fingerprint == monitor.fingerprint


@pytest.mark.parametrize("name", ["table", "fault", "constants", "other"])
def test_a_monitor_is_frozen(name):
    with pytest.raises(AttributeError):
        setattr(band(), name, 0)
