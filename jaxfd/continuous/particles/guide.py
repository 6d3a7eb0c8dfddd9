"""A linear guess at how a step's noise shows in the reading, to steer draws toward it.

It only proposes. The weights come from the model itself, so a bad guess costs time alone.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

BLIND = 0.1
"""The share of guided draws that ignore the guide, which bounds every weight."""

DEGREES = 4.0
"""A sensor that is not normal is expected to stray as Student's t with so many degrees."""


class Forecast(NamedTuple):
    """The middle and the width of each particle's reading if its step had no noise."""

    centres: jax.Array
    widths: jax.Array


class Guide(NamedTuple):
    """The reading is taken for a forecast, plus `slope` @ noise, plus the sensors' own noise.

    Attributes:
        reading: flat, with NaN where missing.
        slope: in units of the sensors' widths: (components, noises).
        misfit: what that leaves unexplained of each component, which adds to its width.
        narrowing: the lower triangle whose square is the precision of the noise given the reading.
        widening: its inverse.
    """

    reading: jax.Array
    slope: jax.Array
    misfit: jax.Array
    narrowing: jax.Array
    widening: jax.Array

    def aim(self, forecast: Forecast) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Each particle's likeliest noise, squared distance from the reading, and widths."""
        widths = jnp.hypot(forecast.widths, self.misfit)
        usable = jnp.isfinite(self.reading - forecast.centres + widths) & (widths > 0)
        offsets = jnp.where(usable, (self.reading - forecast.centres) / widths, 0.0)
        noise = offsets @ (self.slope @ self.widening.T @ self.widening)
        distance = ((offsets - noise @ self.slope.T) ** 2).sum(-1) + (noise**2).sum(-1)
        return noise, distance, jnp.where(usable, widths, 1.0)

    def promise(self, forecast: Forecast, normal: bool) -> jax.Array:
        """About the log-likelihood of the reading for each particle, up to a constant."""
        _, distance, widths = self.aim(forecast)
        if not normal:
            distance = (DEGREES + len(self.reading)) * jnp.log1p(distance / DEGREES)
        return -jnp.minimum(distance, 1e30) / 2 - jnp.log(widths).sum(-1)

    def steer(
        self, key: jax.Array, aimed: jax.Array, normals: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Noise around what was `aimed` at, and the log of its density over that of the draw."""
        evenly = np.arange(aimed.shape[-2]) * 0.618034 % 1  # by the golden ratio
        blind, flat = (evenly + jax.random.uniform(key)) % 1 < BLIND, normals.reshape(aimed.shape)
        noise = jnp.where(blind[:, None], flat, aimed + flat @ self.widening)
        squares = (noise**2).sum(-1) - (((noise - aimed) @ self.narrowing) ** 2).sum(-1)
        guided = squares / 2 + jnp.log(jnp.diag(self.narrowing)).sum()
        log_ratio = -jnp.logaddexp(jnp.log(BLIND), jnp.log1p(-BLIND) + guided)
        return noise.reshape(normals.shape), log_ratio


def fit_guide(
    reading: jax.Array, still: Forecast, moved: Forecast, normals: jax.Array, weights: jax.Array
) -> Guide:
    """By least squares, from some particles' forecasts without their noise and with it."""
    changes, unit = moved.centres - still.centres, jnp.eye(normals.shape[-1])
    usable = jnp.isfinite(changes + still.widths) & ~jnp.isnan(reading)
    changes, column = jnp.where(usable, changes, 0.0), (weights / weights.sum())[:, None]
    weighted = (column * normals).T
    slope = jnp.linalg.solve(weighted @ normals + 1e-6 * unit, weighted @ changes)
    misfit = jnp.sqrt((column * (changes - normals @ slope) ** 2).sum(0))
    widths = jnp.hypot((column * jnp.where(usable, still.widths, 0.0)).sum(0), misfit)
    slope = jnp.nan_to_num(jnp.where(widths > 0, slope / widths, 0.0)).T
    narrowing = jnp.linalg.qr(jnp.vstack([unit, slope]), "r").T
    narrowing *= jnp.sign(jnp.diag(narrowing))
    widening = jax.scipy.linalg.solve_triangular(narrowing, unit, lower=True)
    return Guide(reading, slope, misfit, narrowing, widening)
