"""A linear plant's log-likelihood over 1,000 steps, with or without its gradient.

The three parameters scale A, Q and R, and each side builds its matrices from them inside `jit`.
The result is over that of a float64 Kalman filter, so the error is relative.
"""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np

import jaxfd as fd
from tests.continuous.linear_plants import Matrices

AT = np.array([0.85, 0.4, 0.6])


def variant(states, what):
    n, rng = int(states), np.random.default_rng(0)
    m = {2: 1, 8: 3, 30: 5}[n]
    turn, sensors = np.linalg.qr(rng.normal(size=(n, n)))[0], rng.normal(size=(m, n))

    def plant(at, xp=np):
        return Matrices(
            at[0] * turn, at[1] * xp.eye(n), sensors, at[2] * xp.eye(m), xp.zeros(n), xp.eye(n)
        )

    ys = plant([0.9, 0.3, 0.5]).simulate(rng, 1000)[1][:, 0]

    def relative(log_likelihood):
        exact = [
            plant(AT + d).kalman(ys)[2]
            for d in 1e-5 * np.vstack([np.zeros(3), np.eye(3), -np.eye(3)])
        ]
        exact = np.append(exact[0], np.subtract(exact[1:4], exact[4:]) / 2e-5)
        work = jax.jit(jax.value_and_grad(log_likelihood) if what == "gradient" else log_likelihood)
        size = 4 if what == "gradient" else 1
        return lambda: np.hstack(jax.device_get(jax.tree.leaves(work(AT, ys)))) / exact[:size]

    def ours():
        def log_likelihood(at, ys):
            return fd.GaussianFilter(plant(at, jnp).system(), None).likelihood(ys)[0]

        return relative(log_likelihood)

    def peer():
        from dynamax.linear_gaussian_ssm.inference import lgssm_filter, make_lgssm_params

        def log_likelihood(at, ys):
            a, q, c, r, mean, covariance = plant(at, jnp)
            return lgssm_filter(make_lgssm_params(mean, covariance, a, q, c, r), ys).marginal_loglik

        return relative(log_likelihood)

    title = f"Kalman {what}, {n} states, 1,000 steps"
    return SimpleNamespace(
        TITLE=title,
        PEER="dynamax",
        PEER_NEEDS="dynamax",
        ours=ours,
        peer=peer,
        reference=lambda: 1.0,
    )
