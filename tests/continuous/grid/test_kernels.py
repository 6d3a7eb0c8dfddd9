"""The kernels alone, against densities and distribution functions from SciPy."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

from jaxfd.continuous.grid import panels
from jaxfd.continuous.grid.kernels import DenseKernel, Motion, TiledKernel
from jaxfd.continuous.grid.nodes import mesh, outer_nodes
from jaxfd.continuous.grid.quadrature import Rule

COVARIANCE = np.array([[0.25, 0.1], [0.1, 0.36]])


def axis(points, cells=False):
    return panels.counted(np.array([-6.0, 6.0]), points, 0, cells)


def moved(kernel, transition, axes, mass, first=False, differentiable=False):
    """The first twin's mass after one step, as (runs, rows, nodes), and where its nodes lie."""
    nodes = [each.nodes(jnp.asarray(each.edges, float), 0) for each in axes]
    source, start = mesh([n.states for n in nodes]), jnp.full(mass.shape[-1], 1 / mass.shape[-1])
    source, target, start = jax.tree.map(lambda leaf: leaf[None], (source, nodes, start))
    prepared = kernel.prepare([transition], Motion(source, target, 0.5, first, start))
    parts = [jnp.moveaxis(mass, 0, -1)[None]]
    (result,), _ = kernel.apply([transition], prepared, 0, parts, [slice(None)], differentiable)
    weights = mesh([n.weights for n in nodes]).prod(-1)
    return jnp.moveaxis(result[0], -1, 0), mesh([n.places for n in nodes]), weights


def step(kernel, transition, axes, mass, first=False):
    return jax.device_get(jax.jit(lambda mass: moved(kernel, transition, axes, mass, first))(mass))


def lump(axes):
    """Random mass on the nodes near the middle, as (runs, rows, nodes)."""
    places = np.asarray(mesh([each.fixed_places() for each in axes]))
    near = (abs(places) < 1.5).all(-1)
    return np.random.default_rng(0).random((2, 3, len(places))) * near / near.sum()


def scalar(x, u):
    return dist.Normal(0.8 * x[0] + u, 0.5)


def independent(x, u):
    return dist.Normal(0.8 * x + u, np.sqrt(np.diag(COVARIANCE)))


def joint(x, u):
    return dist.MultivariateNormal(0.8 * x + u, COVARIANCE)


@pytest.mark.parametrize(
    ("kernel", "transition", "covariance"),
    [
        (DenseKernel(False), scalar, COVARIANCE[:1, :1]),
        (TiledKernel(False, (7,), (42,), 1e-12), scalar, COVARIANCE[:1, :1]),
        (TiledKernel(False, (8, 8), (46, 46), 1e-12), independent, np.diag(np.diag(COVARIANCE))),
        (TiledKernel(False, (8, 8), (46, 46), 1e-12), joint, COVARIANCE),
    ],
)
def test_a_kernel_is_the_density_times_the_weights(kernel, transition, covariance, precision):
    axes = [axis(48)] * len(covariance)
    mass = lump(axes)
    found, places, weights = step(kernel, transition, axes, mass)
    held = np.flatnonzero(mass[0, 0])
    offsets = places - 0.8 * places[held, None] - 0.5
    expected = mass[..., held] @ (stats.multivariate_normal(cov=covariance).pdf(offsets) * weights)
    chex.assert_shape(found, mass.shape)
    np.testing.assert_allclose(found, expected, atol=1e-7)


def test_cells_take_differences_of_the_distribution_function():
    axes, edges = [axis(40, cells=True)], np.linspace(-6, 6, 41)
    found, places, _ = step(
        DenseKernel(True), lambda x, u: dist.Laplace(x[0] + u, 1.0), axes, np.eye(42)[None, 30:31]
    )
    expected = np.diff(stats.laplace(places[30, 0] + 0.5).cdf(edges), prepend=0, append=1)
    np.testing.assert_allclose(found[0, 0], expected, atol=1e-6)


@pytest.mark.parametrize("kernel", [DenseKernel(False), TiledKernel(False, (16,), (50,), 1e-12)])
def test_mass_that_leaves_goes_to_the_outer_node_and_the_first_step_to_the_start(kernel):
    axes, mass = [axis(48)], np.eye(50)[None, 45:46]
    found, places, _ = step(kernel, lambda x, u: dist.Normal(x[0] + u, 0.5), axes, mass)
    beyond = stats.norm(places[45, 0] + 0.5, 0.5).sf(6)
    np.testing.assert_allclose(found[0, 0, outer_nodes((50,))], [0, beyond], atol=1e-4)
    np.testing.assert_allclose(step(kernel, scalar, axes, np.eye(50)[None, :1], True)[0], 0.02)


def test_both_kernels_have_the_gradient_of_the_mean():
    axes, tiled = [axis(48)], TiledKernel(False, (7,), (42,), 1e-12)
    mass = lump(axes)

    def mean(shift, kernel):
        found, places, _ = moved(
            kernel, lambda x, u: dist.Normal(x[0] + shift, 0.5), axes, mass, False, True
        )
        return (found * places[:, 0]).sum() / mass.sum()

    for kernel in DenseKernel(False), tiled:
        assert jax.jit(jax.grad(mean), static_argnums=1)(0.3, kernel) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("order", [4, 9, 32])
def test_the_twins_lie_on_either_side_of_a_jump_and_cancel_on_a_smooth_function(order):
    nodes, weights = Rule(order).points
    jumps = np.linspace(0.001, 0.999, 499)
    errors = (weights * (nodes < jumps[:, None, None])).sum(-1) - jumps[:, None]
    assert (np.abs(errors.mean(1)) <= np.ptp(errors, axis=1) / 2 + nodes.min()).all()
    errors = (weights * np.exp(3 * order * (nodes - 1))).sum(-1) + np.expm1(-3 * order) / (
        3 * order
    )
    assert abs(errors.sum()) < 0.1 * abs(errors[0]) + 1e-15
