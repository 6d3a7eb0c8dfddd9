"""A diagnoser is a frozen pytree, whose leaves are its plant's, its sensors' and its tolerance."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfd as fd
from tests.compilations import count_compilations

PUMP = fd.Automaton(
    [("sound", "hum", "sound", 0.9), ("sound", "leak", "wet", 0.1), ("wet", "drip", "sound", 1.0)]
)
LOG = ["hum", "hum", "drip", "hum"]
SETTINGS = [(0.1, 0.25), (0.3, 0.5), (0.6, 0.1)]


def counter(miss=0.2, tolerance=0.25):
    return fd.WindowDiagnoser(
        PUMP, [fd.Sensor("ear", ["hum", "drip"], miss=miss)], "leak", tolerance
    )


def test_a_stack_gives_what_each_does_and_other_numbers_compile_nothing():
    counter().run(LOG)
    with count_compilations() as compiled:
        expected = [counter(*each).run(LOG).p_fault for each in SETTINGS]
    assert not compiled
    stack = jax.tree.map(lambda *x: jnp.stack(x), *(counter(*each) for each in SETTINGS))
    found = jax.jit(jax.vmap(lambda each: each.run(LOG).p_fault))(stack)
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_a_live_state_fits_a_diagnoser_that_is_an_argument_of_jit():
    own = counter()
    state = own.run(LOG).state
    _, step = jax.jit(lambda each, state: each.step(state, "hum"))(own, state)
    assert step.p_fault == pytest.approx(own.step(state, "hum")[1].p_fault, abs=1e-6)


def test_a_report_that_was_impossible_when_it_was_built_is_not_ignored():
    confusing = jax.tree.map(lambda x: 0.1 if np.ndim(x) == 0 and x == 0 else x, counter())
    assert confusing.run(LOG, on_error="nan").status[0] == fd.Status.INVALID_MODEL


def test_pickling_and_no_forecast():
    own = counter()
    expected = own.run(LOG)
    copy = pickle.loads(pickle.dumps(own))
    assert copy.fingerprint == own.fingerprint
    np.testing.assert_array_equal(copy.run(LOG).p_fault, expected.p_fault)
    with pytest.raises(ValueError, match="cannot look ahead"):
        own.forecast(expected.state, steps=3)
