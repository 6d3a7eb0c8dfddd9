import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfd as fd

BAND = "G(a -> X(low < x < high))"
SIGNALS = {"a": np.array([0, 1, 0, 1, 0]), "x": np.array([0, 0, 1.5, 0, 2.5])}


@pytest.mark.spot
@pytest.mark.usefixtures("spot_in_process")
def test_plain_numbers_may_change_the_order_and_the_bounds():
    monitor = fd.ltl(BAND, low=1, high=2)
    for high in 0, 1, 3:
        changed = monitor.with_constants(high=high)
        assert changed.fingerprint == fd.ltl(BAND, low=1, high=high).fingerprint
        assert changed.valid
    assert ("l0", "a", "fault") in monitor.with_constants(high=0).edges()
    assert len(fd.ltl("G F[0..n] a", n=2).with_constants(n=5).locations) == 7


@pytest.mark.spot
@pytest.mark.usefixtures("spot_in_process")
@pytest.mark.parametrize("direct", [False, True])
def test_traced_constants_are_right_or_not_valid(direct, precision):
    typical = fd.ltl(BAND, low=1, high=2)

    def outcome(high):
        monitor = fd.ltl(BAND, low=1, high=high) if direct else typical.with_constants(high=high)
        return monitor.valid, monitor.run(SIGNALS) == monitor.fault

    valid, fault = jax.jit(jax.vmap(outcome))(jnp.array([2, 3, 1, 0, jnp.nan]))
    assert valid.tolist() == [True, True, False, False, False]
    assert fault.tolist() == [[0, 0, 0, 0, 1], [0] * 5, *[[1] * 5] * 3]


@pytest.mark.spot
@pytest.mark.usefixtures("spot_in_process")
def test_thresholds_that_move_together_keep_their_order():
    def outcome(high):
        monitor = fd.ltl("G(a -> X(x > high & x < high - 2))", high=high)
        assert len(monitor.locations) == 2
        return monitor.valid

    assert jax.jit(outcome)(5.0)


@pytest.mark.spot
@pytest.mark.usefixtures("spot_in_process")
def test_a_gradient_passes_through_ltl():
    def margin(high):
        return fd.ltl("G(70 < temp < 2 * high)", high=high).margins({"temp": 80.0})[1]

    assert jax.jit(jax.grad(margin))(45.0) == 2


@pytest.mark.spot
@pytest.mark.usefixtures("spot_in_process")
@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda n: fd.ltl("F[0..n] a", n=n), "not traced"),
        (lambda n: fd.ltl("F[0..n] a", n=1).with_constants(n=n), "not traced"),
        (lambda n: fd.ltl("G(x < n)", assume="G(x < 9)", n=n), "with_constants"),
        (lambda n: fd.ltl("G(x < n)", n=n).save("unused.json"), "cannot be saved"),
    ],
)
def test_what_tracing_rules_out(use, message):
    with pytest.raises(ValueError, match=message):
        jax.jit(use)(2.0)


def test_new_constants_may_make_guards_overlap():
    monitor = fd.Monitor([("a", "x < low", "a"), ("a", "x > high", "fault")], low=0, high=1)
    with pytest.raises(ValueError, match="overlap"):
        monitor.with_constants(low=2)


@pytest.mark.parametrize("value", [np.nan, np.inf, [1, 2], "3", None])
def test_a_constant_is_one_finite_number(value):
    with pytest.raises(ValueError, match="one finite number"):
        fd.Monitor([("a", "x < high", "a")], constants={"high": value})


def test_a_misspelt_constant():
    with pytest.raises(ValueError, match="did you mean 'high'"):
        fd.Monitor([("a", "x < high", "a")], high=1).with_constants(hihg=2)
