import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

import jaxfd as fd
from tests.compilations import count_compilations
from tests.continuous.models import room, room_monitor

KEY, US = jax.random.key(0), (1 + np.arange(50)) % 2


def test_the_noise_is_the_models_and_the_fault_is_the_formulas(precision):
    runs = fd.simulate(KEY, room(), room_monitor(), US, runs=2000)
    x = np.asarray(runs.states)
    assert x.dtype == precision and (x[:, 0] == 80).all()
    moves, errors = x[:, 1:] - 0.9 * x[:, :-1] - 7 - 3 * US[:-1], np.asarray(runs.observations) - x
    np.testing.assert_allclose(
        np.cov(moves.ravel(), errors[:, 1:].ravel()), 0.4 * np.eye(2), atol=0.01
    )

    cold, broken = x <= 80, (x <= 70) | (x >= 90)
    broken[:, 2:] |= (US[:-2] == 1) & cold[:, :-2] & cold[:, 1:-1] & cold[:, 2:]
    np.testing.assert_array_equal(runs.fault, np.maximum.accumulate(broken, 1))


def test_a_run_is_the_same_in_any_batch_and_under_other_sensors():
    system = room()
    whole = fd.simulate(KEY, system, None, US, runs=9)
    with count_compilations() as compilations:
        part = fd.simulate(KEY, system, None, US[:20], runs=9, first_run=5)
    assert compilations == []
    np.testing.assert_array_equal(part.observations[:4], whole.observations[5:, :20])
    other = jax.jit(lambda noise: fd.simulate(KEY, room(sensor=noise), None, US))(2.0)
    np.testing.assert_allclose(other.states, whole.states[0], rtol=1e-6)


def test_inputs_from_a_distribution():
    runs = fd.simulate(KEY, room(), None, dist.Bernoulli(0.3), runs=400, steps=50)
    assert runs.inputs.shape == (400, 50) and abs(runs.inputs.mean() - 0.3) < 0.01
    assert abs(runs.states[:, -1].mean() - 79) < 0.5


def test_a_controller_sees_only_earlier_readings():
    def hysteresis(on, y):
        on = jnp.where(y < 79, True, jnp.where(y > 83, False, on))
        return on, on

    runs = fd.simulate(KEY, room(), None, fd.Controller(hysteresis, False), steps=60)
    on, expected = False, []
    for y in [np.nan, *runs.observations[:-1].tolist()]:
        on = y < 79 or (on and not y > 83)
        expected.append(on)
    np.testing.assert_array_equal(runs.inputs, expected)
    plain = fd.simulate(KEY, room(), None, lambda y: y < 80, steps=60)
    np.testing.assert_array_equal(plain.inputs[1:], plain.observations[:-1] < 80)


def test_an_input_may_index_a_table():
    levels = jnp.array([0.0, 10.0, 20.0])
    system = fd.System(0.0, lambda x, u: dist.Delta(levels[u]), lambda x, u: dist.Normal(x))
    assert fd.simulate(KEY, system, None, [2, 1, 0]).states.tolist() == [0, 20, 10]
