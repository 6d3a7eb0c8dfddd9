"""What the smoothers of continuous plants share: from the rows' probabilities to results."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.continuous.monitored import MonitoredPlant
from jaxfd.core.arrays import einsum
from jaxfd.detect.smoother import E, Results, Smoother, Subject


class PlantSmoother(Smoother[E]):
    """Gives the probability of each row of its `model`, whatever monitors the filter runs."""

    model: MonitoredPlant

    @property
    def subject(self) -> Subject | None:
        """That of a model which tells violations apart."""
        return self.model.violations.subject if self.model.violations else None

    def tally(self, rows: jax.Array) -> jax.Array:
        """From (copies, runs, rows) to (runs, copies, columns)."""
        assert self.model.violations is not None
        return einsum("krn,nc->rkc", rows, self.model.violations.marks.astype(rows.dtype))

    def results(self, engine: E, rows: jax.Array, doubt: jax.Array) -> Results:
        """Those about the monitors, from each copy's rows and each run's doubt."""
        if self.subject:
            return {"tally": self.tally(rows), "doubt": doubt, "row": rows.sum(0).argmax(-1)}
        blended, _ = self.estimate(engine, rows, doubt[:, None])
        _, error = self.estimate(engine, self.model.faults(rows), doubt[:, None])
        watched = np.array([block.fault is not None for block in self.model.blocks])
        return self.model.results(jnp.asarray(blended), jnp.asarray(error) * watched)
