"""Soft stand-ins for the alarm's errors, which can be differentiated."""

from dataclasses import dataclass
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.core.arrays import is_traced, violated
from jaxfd.core.types import Array, Numbers, Scalar
from jaxfd.evaluate.alarms import (
    Name,
    PerRequirement,
    as_steps,
    check_schedule,
    for_requirement,
    named,
)
from jaxfd.evaluate.intervals import check_share
from jaxfd.learn.annealing import check_costs


class SmoothErrors(NamedTuple):
    """Each run's errors. Their means over runs stand in for the rates.

    Attributes:
        false_alarm: from 0 to 1.
        miss: from 0 to 1.
        late_steps: the faulty steps at which the alarm is still silent.
    """

    false_alarm: jax.Array
    miss: jax.Array
    late_steps: jax.Array


def log_odds(probability: Numbers) -> jax.Array:
    """The logit, kept finite at 0 and 1."""
    probability = 1.0 * jnp.asarray(probability)
    tiny = jnp.finfo(probability.dtype).eps ** 2
    return jnp.log(jnp.maximum(probability, tiny)) - jnp.log(jnp.maximum(1 - probability, tiny))


def soft_step(margin: jax.Array, temperature: Scalar) -> jax.Array:
    """A sigmoid of the given width, which at width 0 is `margin > 0`. NaN stays NaN."""
    if violated(temperature >= 0):
        raise ValueError(f"temperature is a width in log-odds, 0 or more, not {temperature}")
    hard = jnp.equal(temperature, 0)
    soft = jax.nn.sigmoid(margin / jnp.where(hard, 1, temperature))
    return jnp.where(hard, jnp.heaviside(jax.lax.stop_gradient(margin), 0), soft)


def highest(margins: jax.Array, where: jax.Array) -> jax.Array:
    """The highest margin among the chosen steps, and one that never alarms if there is none."""
    return jnp.where(where, margins, -1e4).max(-1)


def smooth_errors(
    p_fault: Numbers,
    fault: Numbers,
    threshold: Numbers,
    delay: int = 0,
    *,
    temperature: Scalar = 0.1,
) -> SmoothErrors:
    """False alarms, misses and lateness of an alarm that rises gradually.

    The alarm at step k is sigmoid(m_k / temperature), where m_k is the most by which the log-odds
    of P(fault) have exceeded those of the threshold so far. That is the mean of the hard alarm
    under logistic noise on the threshold. It is differentiable in `p_fault` and `threshold`, and
    NaN in `p_fault` makes the run's errors NaN.

    Args:
        p_fault: probabilities, with time on the last axis.
        fault: the truth, in the same shape.
        threshold: a number, or a schedule with one for each step.
        delay: the steps after a fault at which it counts as missed.
        temperature: the width of the rise, in log-odds. At 0 these are the hard errors.

    >>> p_fault, fault = jnp.array([[0.1, 0.4, 0.9]]), jnp.array([[False, False, True]])
    >>> false_alarms = lambda t: fd.smooth_errors(p_fault, fault, t).false_alarm.mean()
    >>> print(f"{false_alarms(0.4):.2f} {jax.grad(false_alarms)(0.4):.2f}")
    0.50 -10.42
    """
    p_fault, fault = (x if isinstance(x, jax.Array) else as_steps(x) for x in (p_fault, fault))
    if p_fault.shape != fault.shape:
        raise ValueError(f"p_fault has shape {p_fault.shape}, and fault {fault.shape}")
    _check_delay(delay)
    margins = log_odds(p_fault) - log_odds(check_schedule(threshold, p_fault.shape))
    onset, steps = fault_onset(fault), jnp.arange(margins.shape[-1])
    early = highest(margins, steps < onset)
    in_time = highest(margins, steps <= onset + delay)
    judged = onset[..., 0] + delay < len(steps)
    silent = 1 - soft_step(_running_max(margins), temperature)
    unknown = jnp.where(jnp.isnan(margins).any(-1), jnp.nan, 0)
    return SmoothErrors(
        false_alarm=soft_step(early, temperature) + unknown,
        miss=judged * (1 - soft_step(in_time, temperature)) + unknown,
        late_steps=jnp.sum(silent * (steps >= onset), axis=-1) + unknown,
    )


def _check_delay(delay: int) -> None:
    if not is_traced(delay) and not (isinstance(delay, int | np.integer) and delay >= 0):
        raise ValueError(f"delay is a whole number of steps, 0 or more, not {delay!r}")


def fault_onset(fault: Array) -> jax.Array:
    """Each run's first faulty step, or its length, with the time axis kept."""
    fault = jnp.asarray(fault, bool)
    return jnp.where(fault.any(-1), fault.argmax(-1), fault.shape[-1])[..., None]


def _running_max(values: jax.Array) -> jax.Array:
    """`lax.cummax`, whose gradient is many times slower than this scan's."""
    series = jnp.moveaxis(values, -1, 0)
    _, peaks = jax.lax.scan(lambda peak, now: (jnp.maximum(peak, now),) * 2, series[0], series)
    return jnp.moveaxis(peaks, 0, -1)


@dataclass(frozen=True)
class Objective:
    """What the errors of an alarm cost, for `tune_threshold` and `tune_design`.

    Several requirements' costs add up, and each weight may be a dict by requirement.

    Args:
        false_alarm: the cost of a false alarm. It is 1 by default, and 0 under a limit.
        miss: the cost of a fault that is missed at `delay`.
        late_step: the cost of each faulty step at which the alarm is still silent.
        delay: the steps that detection may take.
        false_alarm_limit: the highest false alarm rate allowed, summed over requirements.

    >>> objective = fd.Objective(false_alarm=1, miss=5, late_step=0.5, delay=1)
    >>> objective.costs(jnp.array([[0.1, 0.2, 0.9]]), jnp.array([[1, 1, 1]]), 0.5).tolist()
    [6.0]
    """

    false_alarm: PerRequirement[float] | None = None
    miss: PerRequirement[float] = 1.0
    late_step: PerRequirement[float] = 0.0
    delay: int = 0
    false_alarm_limit: float | None = None

    def __post_init__(self) -> None:
        check_costs((self.false_alarm, self.miss, self.late_step))
        _check_delay(self.delay)
        if self.false_alarm_limit is not None:
            check_share("false_alarm_limit", self.false_alarm_limit)

    def weights(self, requirement: Name = None) -> list[float]:
        """The cost of a false alarm, of a miss and of a late step."""
        default = float(self.false_alarm_limit is None)
        false_alarm = default if self.false_alarm is None else self.false_alarm
        return [for_requirement(w, requirement) for w in (false_alarm, self.miss, self.late_step)]

    def costs(
        self,
        p_fault: PerRequirement[Numbers],
        fault: PerRequirement[Numbers],
        threshold: PerRequirement[Numbers],
        temperature: Scalar = 0.0,
    ) -> jax.Array:
        """Each run's cost: the hard alarm's, or at a temperature that of `smooth_errors`."""
        total, given = jnp.zeros(()), (p_fault, fault, threshold)
        for name in named(p_fault):
            p, truth, level = (cast(Numbers, for_requirement(each, name)) for each in given)
            errors = smooth_errors(p, truth, level, self.delay, temperature=temperature)
            for weight, error in zip(self.weights(name), errors, strict=True):
                if weight:
                    total += weight * error
        return total
