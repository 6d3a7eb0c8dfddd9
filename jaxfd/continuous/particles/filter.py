"""The filter of Chen and Kumar by sequential Monte Carlo, for plants that a grid cannot hold."""

import jax

from jaxfd.continuous.filter import Filter
from jaxfd.continuous.monitored import MonitoredPlant, Requirement
from jaxfd.continuous.particles.engine import ParticleEngine
from jaxfd.continuous.system import Plant
from jaxfd.core.status import OnError

PARTICLES = 10_000


class ParticleFilter(Filter):
    """The same filter as `GridFilter`, for any dimension, no bounds, and noise with no density.

    The particles are drawn toward each reading, led to a surprising one by stages, and moved apart
    where copies pile up, which keeps constants in the state alive. They form eight islands that
    never meet, and whose spread is the `error`. It falls as 1 / sqrt(`particles`).

    Args:
        system: any plant. Only its readings need a density.
        requirement: a `Monitor`, a dict of them by name, or None for a plain filter.
        particles: how many.
        key: the source of its random numbers. Run i of a batch always gets the same ones.
        on_error: what a step that cannot be computed does: "raise", "nan" or "skip".

    Example:
        >>> walk = fd.System(0.0, lambda x, u: dist.Normal(x), lambda x, u: dist.Normal(x, 0.5))
        >>> under_two = fd.Monitor([("ok", "x < 2", "ok")])
        >>> detector = fd.ParticleFilter(walk, under_two, particles=50_000, key=jax.random.key(0))
        >>> print(np.round(detector.run([0.0, 0.8, 2.1, 1.0]).p_fault, 1))
        [0.  0.  0.4 0.3]
    """

    engine: ParticleEngine

    def __init__(
        self,
        system: Plant,
        requirement: Requirement,
        particles: int = PARTICLES,
        *,
        key: jax.Array,
        on_error: OnError = "raise",
    ) -> None:
        model = MonitoredPlant(system, requirement)
        super().__init__(ParticleEngine(model, particles, key), on_error)

    @property
    def particles(self) -> int:
        """How many."""
        return self.engine.particles
