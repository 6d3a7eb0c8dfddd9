"""What the filters carry and return."""

from typing import Any, NamedTuple

import jax


class FilterState(NamedTuple):
    """Everything that a live filter carries from one step to the next.

    Attributes:
        belief: the joint distribution of the state, the mode and the monitors' locations.
        input: the last input, which moves the state when the next reading comes.
        time: the number of steps taken.
        streak: the unusable readings in a row.
        failure: the `Status` that ended the run, or 0.
    """

    belief: Any
    input: Any
    time: jax.Array
    streak: jax.Array
    failure: jax.Array


class Trace(NamedTuple):
    """The results of a filter, with axes (runs, time, ...), or of one live step.

    With named requirements, the fields about a monitor are dicts by name. A field that was not
    recorded, or that does not apply, is None.

    Attributes:
        p_fault: the probability that the requirement has been violated, equation (10).
        log_likelihood: the log density of the readings that were used, one for each run.
        status: a `Status` for each step, 0 where all is well.
        p_assumption_broken: the probability that the assumption was broken first.
        p_location: the probability of each of the monitor's locations.
        p_mode: the probability of each mode of a hybrid plant.
        mean: the mean of the state, given the readings so far.
        std: its standard deviation.
        effective_sample_size: that of a particle filter's weights.
        state: the live state after the last step of `run`.
    """

    p_fault: Any
    log_likelihood: jax.Array
    status: jax.Array
    p_assumption_broken: Any = None
    p_location: Any = None
    p_mode: Any = None
    mean: Any = None
    std: Any = None
    effective_sample_size: Any = None
    state: Any = None


class Update(NamedTuple):
    """One step of a filter for a chunk of runs, before the failure policy is applied.

    Attributes:
        belief: the new belief, which ignores a reading that is unusable.
        unusable: the status of the reading.
        fatal: the status of what would have failed with no reading too.
        log_likelihood: that of the reading, or 0.
        rows: the probability of each monitor's locations, side by side.
        summaries: the other fields of a `Trace`, by name.
    """

    belief: Any
    unusable: jax.Array
    fatal: jax.Array
    log_likelihood: jax.Array
    rows: jax.Array
    summaries: dict[str, jax.Array]
