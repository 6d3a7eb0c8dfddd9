"""What detectors carry and return."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxfd.core.arrays import as_numbers, namespace, violated
from jaxfd.core.names import as_names
from jaxfd.core.types import Array, ByName, Inputs, Numbers, PyTree
from jaxfd.detect.frames import as_frame
from jaxfd.detect.timed import Times


class FilterState(NamedTuple):
    """Everything that a live detector carries from one step to the next.

    Attributes:
        belief: what its engine knows of the plant and the requirements.
        input: the last input, which moves the state when the next reading comes.
        time: the number of steps taken. An event plant has neither this nor an input.
        streak: the unusable readings in a row.
        failure: the `Status` that ended the run, or 0.
    """

    belief: PyTree
    input: Inputs | None
    time: Array | None
    streak: Array
    failure: Array


def check_state(state: object) -> None:
    """Refuse anything but a live state."""
    if not isinstance(state, FilterState):
        raise ValueError(
            f"this is not a live state, but {type(state).__name__}. Pass one from `init` or "
            "`step`, or the `state` of a trace from `run`"
        )


class Trace(NamedTuple):
    """The results of a detector, with axes ([runs,] time, ...), or those of one live step.

    With named requirements, the fields about a monitor are dicts by name. A field that was not
    recorded, or that does not apply, is None.

    Attributes:
        p_fault: the probability that the requirement has been violated. For a window diagnoser,
            that the special event has happened since the count last rose, before any reset. Its
            axes are then ([special event,] [tolerance,] [runs,] time).
        log_likelihood: the log density of the readings that were used, one for each run.
        status: a `Status` for each step, 0 where all is well.
        p_assumption_broken: the probability that the assumption was broken first.
        p_location: the probability of each of the monitor's locations.
        p_mode: the probability of each mode of a hybrid plant.
        mean: the mean of the state, given the readings so far.
        std: its standard deviation.
        effective_sample_size: that of a particle filter's weights.
        state: the live state after the last step of `run`.
        count: a window diagnoser's count, with the axes of `p_fault`. These are integers, or
            floats if traced, under on_error="nan", or once a run is lost.
        error: how far `p_fault` may be from the exact value for the model, in the same shape. The
            true error is under it at 95 steps of 100 or more. It says nothing of a wrong model.
        expected_count: an event filter's mean number of occurrences so far, shaped like `p_fault`.
        count_std: the standard deviation of that number.
        p_state: the probability of each of an event plant's states, if it was asked for.
        times: those of the log, if it had any. `to_frame` is indexed by them.
        tails: if asked for, the probabilities of a lower and of a higher reading given those
            before, with the last axes (components, 2). For a symbol, of a rarer and of a
            likelier one, and then of whether it was each of the first 32.
    """

    p_fault: ByName[Array]
    log_likelihood: Array
    status: Array
    p_assumption_broken: ByName[Array] | None = None
    p_location: ByName[Array] | None = None
    p_mode: Array | None = None
    mean: Array | None = None
    std: Array | None = None
    effective_sample_size: Array | None = None
    state: FilterState | None = None
    count: Array | None = None  # type: ignore[assignment]
    error: ByName[Array] | None = None
    expected_count: ByName[Array] | None = None
    count_std: ByName[Array] | None = None
    p_state: Array | None = None
    times: Times | None = None
    tails: Array | None = None

    def to_frame(self) -> pd.DataFrame:
        """A row for each step, indexed by the log's times if it had any, and in a batch by run.

        A log of several units gives each unit's name and own times, and no rows for the padding.
        A named requirement adds its name to a column, and a vector the number of each component.
        """
        fields = self._asdict()
        for name in "log_likelihood", "state", "times":
            del fields[name]
        return as_frame(fields, np.shape(self.status), self.times)

    def time_to_fault(self, quantiles: Numbers = (0.05, 0.5, 0.95)) -> ByName[Array]:
        """For a forecast, the steps from now by which P(fault) reaches each quantile.

        That is the remaining life, with the quantiles on a last axis. It is 1 for what has failed
        already, infinite past the end of the forecast, and NaN past a failed step.
        """
        levels = as_numbers(quantiles, "`quantiles`")
        if levels.ndim > 1 or violated((levels > 0) & (levels < 1)):
            raise ValueError(f"`quantiles` must lie between 0 and 1, not {quantiles!r}")
        if not self.status.ndim:
            raise ValueError("one step has no time to fault: call `forecast` on its state")

        def first(p_fault: Array) -> Array:
            xp = namespace(p_fault, levels)
            reached = xp.asarray(p_fault)[..., None, :] >= levels.reshape(-1, 1)
            steps = xp.where(reached, np.arange(1.0, reached.shape[-1] + 1), np.inf)
            steps = steps.min(-1, initial=np.inf)
            unknown = xp.isnan(xp.asarray(p_fault)).any(-1, keepdims=True) & (steps == np.inf)
            return xp.where(unknown, np.nan, steps).reshape(p_fault.shape[:-1] + levels.shape)

        if isinstance(self.p_fault, dict):
            return {name: first(each) for name, each in self.p_fault.items()}
        return first(self.p_fault)


RECORD = ("p_location", "p_mode", "mean", "std")
"""The fields of a `Trace` that `record=` keeps by default."""

OPTIONAL = (*RECORD, "p_state", "tails")
"""All that it may keep or leave out."""


def check_record(record: Sequence[str]) -> Sequence[str]:
    """The fields to keep, unless one is unknown."""
    if unknown := set(record := as_names(record)) - set(OPTIONAL):
        raise ValueError(f"`record` takes some of {OPTIONAL}, not {sorted(unknown)}")
    return record
