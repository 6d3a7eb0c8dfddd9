"""Plants and filters are frozen pytrees, whose numbers can change with nothing to compile."""

import dataclasses
import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest

import jaxfd as fd
from tests.compilations import count_compilations

UNDER = fd.Monitor([("ok", "level < 1.5", "ok")])
READINGS, INPUTS = np.array([0.1, 0.9, np.nan, 1.6, 1.2, 0.4]), np.array([1.0, 1, 0, 0, 1, 0])
PARAMS = {"keep": 0.6, "noise": 0.5, "offset": 0.0}
OTHERS = [{"noise": 0.7}, {"keep": 0.7, "noise": 0.4}, {"keep": 0.5, "offset": 0.2}]


def transition(x, u, p):
    return dist.Normal(p["keep"] * x + 0.5 * u, 0.5)


def observation(x, u, p):
    return dist.Normal(x, p["noise"])


def signals(x, u, p):
    return {"level": x + p["offset"]}


def tank():
    return fd.System(dist.Normal(0, 0.5), transition, observation, signals, params=PARAMS)


def closed(**changes):
    """The same tank, written with closures."""
    p = PARAMS | changes
    functions = [lambda x, u, f=f: f(x, u, p) for f in (transition, observation, signals)]
    return fd.System(dist.Normal(0, 0.5), *functions)


def grid(system, **options):
    return fd.GridFilter(system, UNDER, bounds=(-5, 6), **options)


def particles(system):
    return fd.ParticleFilter(system, UNDER, 2000, key=jax.random.key(0))


def exact(**changes):
    """P(fault) at the last step, on a fine float64 grid of cells."""
    keep, noise, offset = (PARAMS | changes).values()
    xs = np.arange(-5, 6, 0.01) + 0.005
    mass = np.stack([np.exp(-2 * xs**2), 0 * xs])
    for k, y in enumerate(READINGS):
        if k:
            mass = mass @ np.exp(-2 * (xs - keep * xs[:, None] - 0.5 * INPUTS[k - 1]) ** 2)
        mass = mass * (1 if np.isnan(y) else np.exp(-(((y - xs) / noise) ** 2) / 2))
        over = mass[0] * (xs + offset >= 1.5)
        mass = np.stack([mass[0] - over, mass[1] + over]) / mass.sum()
    return mass[1].sum()


def last(detector):
    return detector.run(READINGS, INPUTS).p_fault[-1]


@pytest.mark.parametrize(
    ("build", "error"), [(grid, 1e-3), pytest.param(particles, 0.05, marks=pytest.mark.slow)]
)
@pytest.mark.thorough
@pytest.mark.slow
def test_other_parameters_are_right_and_compile_nothing(build, error):
    def use(detector):
        detector.step(detector.init(), 0.3, 1.0)
        detector.likelihood(READINGS, INPUTS)
        fd.simulate(jax.random.key(0), detector.system, UNDER, INPUTS)
        return np.asarray(detector.run(READINGS, INPUTS).p_fault)[-1]

    detector = build(tank())
    use(detector)
    with count_compilations() as compilations:
        found = [use(detector.with_params(**changes)) for changes in OTHERS]
        use(build(tank()))
    assert not compilations
    np.testing.assert_allclose(found, [exact(**changes) for changes in OTHERS], atol=error)
    assert detector.params["noise"] == 0.5


@pytest.mark.slow
@pytest.mark.thorough
def test_parameters_that_need_more_nodes_get_them_or_if_traced_a_status():
    detector = grid(tank())
    sharp = detector.with_params(noise=0.1)
    assert sharp.points > detector.points
    assert last(sharp) == pytest.approx(exact(noise=0.1), abs=1e-3)
    run = jax.jit(lambda noise: detector.with_params(noise=noise).run(READINGS, INPUTS).status)
    assert run(0.02)[-1] == fd.Status.GRID_TOO_COARSE and not run(0.5).any()


@pytest.mark.slow
def test_a_stack_of_filters_goes_through_jit_and_vmap_and_is_traced_once():
    detector = grid(tank())
    stack = jax.tree.map(lambda *x: jnp.stack(x), *(detector.with_params(**c) for c in OTHERS))
    chex.clear_trace_counter()
    run = jax.jit(jax.vmap(chex.assert_max_traces(last, n=1)))
    np.testing.assert_allclose(run(stack), [exact(**changes) for changes in OTHERS], atol=1e-3)
    np.testing.assert_allclose(run(jax.tree.map(lambda x: x[::-1], stack))[::-1], run(stack), 1e-5)


@pytest.mark.slow
def test_the_gradient_of_a_filter_is_in_its_parameters():
    slopes = jax.grad(last)(grid(tank())).params
    for name, step in ("noise", 1e-3), ("offset", 0.01):
        high, low = (exact(**{name: PARAMS[name] + side * step}) for side in (1, -1))
        assert slopes[name] == pytest.approx((high - low) / (2 * step), abs=5e-3)


@pytest.mark.slow
def test_a_filter_on_closures_can_come_out_of_vmap():
    noises = np.array([0.4, 0.7])
    stack = jax.vmap(lambda noise: grid(closed(noise=noise), points=64))(noises)
    np.testing.assert_allclose(jax.vmap(last)(stack), [exact(noise=n) for n in noises], atol=1e-3)


@pytest.mark.slow
def test_closures_share_code_only_while_they_compute_the_same():
    now = {"noise": 0.5}
    system = closed().replace(observation=lambda x, u: dist.Normal(x, now["noise"]))
    before = grid(system)
    first = last(before)
    with count_compilations() as compilations:
        again = last(grid(closed()))
    assert again == first and not compilations
    now["noise"] = 0.7
    assert last(grid(system)) == pytest.approx(exact(noise=0.7), abs=1e-3)
    assert last(before) == first


@pytest.mark.parametrize("build", [grid, particles])
@pytest.mark.slow
def test_pickling(build):
    detector = build(tank())
    expected = last(detector)
    copy = pickle.loads(pickle.dumps(detector))
    assert type(copy) is type(detector) and last(copy) == expected


def test_a_hybrid_plant_takes_parameters_in_its_guards():
    def mode(level):
        return fd.Mode(lambda x, u, p: dist.Normal(level, 1.0), observation)

    wear = fd.Edge("sound", "worn", lambda x, u, p: p["rate"])
    modes, params = {"sound": mode(0.0), "worn": mode(1.0)}, {"rate": 0.1, "noise": 1.0}
    plant = fd.HybridSystem(0.0, modes, [wear], faults=["worn"], params=params)
    detector = fd.GridFilter(plant, None, bounds=(-8, 8))
    detector.run([np.nan] * 3)
    for rate in 0.0, 0.05, 0.3:
        with count_compilations() as compilations:
            found = detector.with_params(rate=rate).run([np.nan] * 3).p_fault
        np.testing.assert_allclose(found, 1 - (1 - rate) ** np.arange(1, 4), atol=1e-4)
        assert not compilations


@pytest.mark.slow
def test_a_tiled_window_widens_with_the_noise():
    wander = lambda x, u, p: dist.Normal(x, p["step"])  # noqa: E731
    system = fd.System(0.0, wander, observation, params={"step": 0.05, "noise": 1.0})
    detector = fd.GridFilter(system, None, bounds=(-10, 10)).with_params(step=1.0)
    assert detector.run([np.nan] * 3).std[-1] == pytest.approx(2**0.5, abs=1e-3)


def test_a_point_start_has_a_fingerprint_that_follows_the_parameters():
    detector = grid(tank().replace(initial=0.0), points=32)
    assert detector.fingerprint != detector.with_params(noise=0.6).fingerprint
    assert detector.fingerprint == jax.device_put(detector).fingerprint


@pytest.mark.slow
@pytest.mark.thorough
def test_a_live_state_goes_on_under_other_parameters_though_its_nodes_move():
    detector = grid(tank())
    state = detector.run(READINGS[:2], INPUTS[:2]).state
    same, other = (detector.with_params(noise=n).step(state, np.nan, 0.0)[1] for n in (0.5, 0.7))
    assert other.status == 0 and other.p_fault == same.p_fault
    moved = detector.with_params(offset=0.05)
    assert jax.jit(moved.step)(state, np.nan, 0.0)[1].status == fd.Status.NODES_MOVED
    _, step = moved.step(state, np.nan, 0.0)
    assert step.status == 0 and step.mean == pytest.approx(same.mean, abs=1e-5)
    with pytest.raises(ValueError, match="another detector"):
        detector.step(fd.GridFilter(tank(), None, (-5, 9)).init(), 1.0, 0.0)


@pytest.mark.slow
def test_a_traced_parameter_cannot_hide_a_steep_sigmoid_between_the_nodes():
    def friction(x, u, p):
        return dist.Normal(0.5 * x + u - jnp.tanh(p["keep"] * (x - 0.4)), 0.5)

    detector = grid(tank().replace(transition=friction))
    run = jax.jit(lambda gain: detector.with_params(keep=gain).run(READINGS, INPUTS).status[-1])
    assert [run(gain) for gain in (0.3, 1.0, 30.0, 100.0, 1e4)] == [0, 0, 3, 3, 3]


@pytest.mark.slow
@pytest.mark.thorough
def test_a_quantiser_whose_step_is_a_parameter():
    def sensor(step):
        return lambda x, u, p: dist.Normal(step(p) * jnp.round(x / step(p)), 0.5)

    moving, fixed = (
        grid(tank().replace(observation=sensor(f))) for f in (lambda p: p["noise"], lambda p: 0.5)
    )
    assert last(moving) == pytest.approx(float(last(fixed)), abs=1e-3)


GAIN = {"now": 0.9}


def with_a_global(x, u, p):
    return dist.Normal(GAIN["now"] * x, 0.5)


def test_a_pickle_is_refused_where_its_functions_have_changed(monkeypatch):
    stored = pickle.dumps(tank().replace(transition=with_a_global))
    monkeypatch.setitem(GAIN, "now", 0.1)
    with pytest.raises(ValueError, match="does not compute what it did"):
        pickle.loads(stored)


def test_nested_parameters_change_one_by_one_and_never_in_place():
    system = tank().replace(params=PARAMS | {"extra": {"a": 1.0, "b": [2.0]}})
    changed = system.with_params(extra={"a": 3.0})
    changed.params["extra"]["a"] = 4.0
    chex.assert_trees_all_close(changed.params["extra"], {"a": 3.0, "b": np.array([2.0])})
    with pytest.raises(ValueError, match="read-only"):
        changed.params["extra"]["b"][0] = 5.0
    assert system.params["extra"]["a"] == 1


def test_what_is_refused():
    system = tank()
    for thing, name in (system, "observation"), (grid(system), "on_error"):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(thing, name, None)
    with pytest.raises(ValueError, match="Did you mean 'noise'"):
        system.with_params(nosie=1.0)
    with pytest.raises(ValueError, match="shape"):
        system.with_params(noise=[0.5, 0.6])
    with pytest.raises(ValueError, match="params="):
        closed().with_params(noise=1.0)
    with pytest.raises(ValueError, match=r"\(x, u, params\)"):
        fd.System(0.0, transition, observation)
