import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxfd.learn.annealing import COLDEST, anneal


def test_a_line_search_is_given_the_loss_and_follows_the_temperature():
    def loss(x, offset, temperature, iteration):
        return (x - offset - temperature) ** 2

    search = optax.chain(
        optax.sgd(2.0),
        optax.scale_by_backtracking_linesearch(9, decrease_factor=0.5, increase_factor=1e9),
    )
    *_, (reached, _) = anneal(loss, jnp.float32(0), 3.0, search, iterations=5)
    assert reached == pytest.approx(3 + COLDEST)


def test_a_descent_ends_where_its_loss_is_not_finite():
    def loss(x, data, temperature, iteration):
        return jnp.log(x)

    (first, _), (last, value) = anneal(loss, jnp.float32(1), None, optax.sgd(2.0), iterations=9)
    assert first == last == -1
    assert np.isnan(value)
