"""A filter's fingerprint and belief, as version 1 stored them."""

import jax
import numpy as np
from scipy.special import log_softmax

from jaxfd.continuous.filter import Filter
from jaxfd.continuous.grid.engine import GridEngine
from jaxfd.continuous.sampling import ISLANDS
from jaxfd.continuous.version1.fingerprint import fingerprint
from jaxfd.continuous.version1.grid import FormerGrid
from jaxfd.core.types import Inputs


class FormerFilter:
    """What a filter was to version 1.

    Attributes:
        fingerprint: the one that it had.
    """

    def __init__(self, detector: Filter) -> None:
        engine = detector.engine
        self._grid = None
        if isinstance(engine, GridEngine) and np.isfinite(engine.layout.limits).all():
            with jax.core.eval_context():
                self._grid = FormerGrid(engine.model, engine.plan.request)
        self.fingerprint = fingerprint(engine.model, (self._grid or engine).settings)

    def arrays(self, leaves: list[np.ndarray], u: Inputs, time: int) -> dict[str, np.ndarray]:
        """The named arrays of version 2, from the leaves of a belief and the last input."""
        if self._grid:
            return self._grid.arrays(leaves, u, time)
        names = ["states", "log_weights", "branches", "rows", "families", "chances"]
        own = dict(zip(names, leaves[:-1], strict=False))
        del own["families"]

        # The particles are dealt to the islands in turn, and the gaps get ones of no weight.
        count = len(own["states"])
        places = np.arange(-(-count // ISLANDS) * ISLANDS).reshape(-1, ISLANDS).T
        own = {name: leaf[places % count] for name, leaf in own.items()}
        own["log_weights"] = log_softmax(np.where(places < count, own["log_weights"], -np.inf), 1)
        return own | {"key": leaves[-1]}
