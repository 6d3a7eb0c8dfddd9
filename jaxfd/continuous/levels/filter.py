"""The filter of Chen and Kumar for levels with spikes and jumps."""

import jax
import numpy as np

from jaxfd.continuous.filter import Filter
from jaxfd.continuous.levels.engine import LevelEngine
from jaxfd.continuous.levels.system import LevelSystem
from jaxfd.continuous.monitored import MonitoredPlant, Requirement
from jaxfd.continuous.sampling import as_size, default_key
from jaxfd.core.arrays import in_floats, runs_of
from jaxfd.core.status import OnError
from jaxfd.detect.logs import Batch
from jaxfd.detect.smoother import Results

DRAWS = 8192

WILD, BURST = 4.0, 3
"""A reading so many noises from its level is a spike, and so many in a row may be a real surge."""


class LevelFilter(Filter):
    """A filter for a `LevelSystem` of any number of levels, which no spike, jump or gap can lose.

    Each level's belief is a sum of normals, which gives `mean`, `std` and a differentiable
    log-likelihood. P(fault) comes from draws. It works in float64, so its results are NumPy arrays.

    Args:
        system: a `LevelSystem`.
        requirement: a `Monitor`, a dict of them by name, or None for a plain filter.
        draws: how many. Looking back takes half as many.
        key: the source of its random numbers. Run i of a batch always gets the same ones.
        on_error: what a step that cannot be computed does: "raise", "nan" or "skip".

    Example:
        >>> level = fd.Level(start=4, spread=1, noise=0.2, step=0.05)
        >>> level = level._replace(spike_rate=0.01, spike_size=9, jump_rate=0.001, jump_size=9)
        >>> detector = fd.LevelFilter(fd.LevelSystem({"t": level}), fd.ltl("G(t < 8)"))
        >>> print(detector.run([4.0, 4.1, 15.0, 3.9, 4.0, 12.0, 12.1, 11.9]).p_fault.round(1))
        [0.  0.  0.1 0.  0.  0.1 1.  1. ]
    """

    engine: LevelEngine

    def __init__(
        self,
        system: LevelSystem,
        requirement: Requirement,
        draws: int = DRAWS,
        *,
        key: jax.Array | None = None,
        on_error: OnError = "raise",
    ) -> None:
        if not isinstance(system, LevelSystem):
            raise ValueError("a LevelFilter takes only an fd.LevelSystem: use filter_for")
        model = MonitoredPlant(system, requirement)
        super().__init__(
            LevelEngine(model, default_key(key), as_size("draws", draws, 16)), on_error
        )

    def dismissed(self, index: int, batch: Batch, smoothed: Results) -> list[tuple[int, int]]:
        """Spikes across a limit, in a row that is too long for chance and outlasts any deadline."""
        plant, monitor = self.engine.plant, self.model.monitor(index)
        readings = np.asarray(batch.readings[0])
        means = smoothed["mean"].reshape(len(readings), -1)[:, : len(plant.names)]
        levels = plant.levels.values()
        spikes = np.abs(readings - means) > WILD * np.array([level.noise for level in levels])
        if not spikes.any():
            return []
        inputs = {name: batch.inputs[name][0] for name in plant.inputs}  # type: ignore[index]
        with in_floats(np.float64):
            seen, believed = (
                monitor.letter(dict(zip(plant.names, values.T, strict=True)) | inputs)
                for values in (np.where(spikes, readings, means), means)
            )
            rows = runs_of(np.asarray(seen != believed))
        rate, fewest = max(level.spike_rate for level in levels) / 2, max(monitor.span + 1, BURST)
        return [(a, b) for a, b in rows if b - a >= fewest and len(means) * rate ** (b - a) < 0.05]
