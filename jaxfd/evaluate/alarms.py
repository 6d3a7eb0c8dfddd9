"""From P(fault) to decisions: the latching alarm, and the episodes of a re-armed trace."""

from collections.abc import Mapping
from typing import TypeAlias, cast

import numpy as np
import pandas as pd

from jaxfd.core.arrays import as_numbers, namespace, violated
from jaxfd.core.types import Array, ByName, Numbers, Shape, T

Name = str | None
"""A requirement's name. A lone requirement goes by None."""

PerRequirement: TypeAlias = T | Mapping[str, T]
"""What users give: one value, or one for each named requirement."""


def as_steps(values: object) -> Array:
    """P(fault) or the truth as floats, with time on the last axis."""
    if values is None or {"p_fault", "fault"} & set(getattr(values, "_fields", ())):
        raise ValueError(
            f"expected numbers, not {type(values).__name__}: give a trace's `p_fault`, or the "
            "runs' `fault`. They need a requirement"
        )
    steps = as_numbers(values, remedy="Pad runs of different lengths to one")
    if not isinstance(values, pd.DataFrame):
        return steps
    if values.shape[1] != 1:
        raise ValueError(
            "a frame of several columns could hold steps or runs in its rows. Give one column, "
            "dict(frame) for one log's requirements, or an array with time on its last axis"
        )
    return steps[:, 0]


def check_probabilities(p_fault: Array) -> None:
    """Refuse values that no rounding could have made of a probability."""
    outside = (p_fault < -1e-4) | (p_fault > 1 + 1e-4)
    if violated(~outside):
        raise ValueError("p_fault must hold probabilities, from 0 to 1")


def as_thresholds(thresholds: object) -> Array:
    """Thresholds as floats, refusing any that is not a probability."""
    array = as_numbers(thresholds, "a threshold")
    if violated((array >= 0) & (array <= 1)):
        raise ValueError(f"a threshold is a probability, from 0 to 1, but got {array}")
    return array


def check_schedule(threshold: object, shape: Shape) -> Array:
    """A threshold, or one for each step, for probabilities of this shape."""
    threshold = as_thresholds(threshold)
    if threshold.shape[-1:] not in ((), (1,), shape[-1:]) and shape:
        raise ValueError(
            f"there are {threshold.shape[-1]} thresholds for {shape[-1]} steps: give one, or one "
            "for each step. `error_rates` tries several"
        )
    return threshold


def exceeds(p_fault: object, threshold: object) -> Array:
    """Whether each step is above the threshold, or NaN. It compares as the filters do."""
    check_probabilities(steps := as_steps(p_fault))
    steps = 1.0 * namespace(steps, threshold).asarray(steps)
    return ~(steps <= check_schedule(threshold, steps.shape).astype(steps.dtype))


def alarm(
    p_fault: PerRequirement[Numbers], threshold: PerRequirement[Numbers] = 0.5
) -> ByName[Array]:
    """The latching alarm: on from the first step whose P(fault) is above the threshold.

    A step that could not be computed (NaN) raises the alarm as well. It works under `jit`.

    Args:
        p_fault: probabilities, with time on the last axis, or a dict of them by requirement.
        threshold: a number, a schedule with one for each step, or a dict of them by requirement.

    Returns:
        Booleans in the shape of `p_fault`.

    >>> fd.alarm([0.1, 0.7, 0.2], threshold=0.5)
    array([False,  True,  True])

    Reference: Chen and Kumar, equation (11).
    """
    above = {
        name: exceeds(p, for_requirement(threshold, name)) for name, p in named(p_fault).items()
    }
    return unwrap({name: on.cumsum(-1) > 0 if on.ndim else on for name, on in above.items()})


def named(values: PerRequirement[T]) -> dict[Name, T]:
    """Values by requirement."""
    return dict(values.items()) if isinstance(values, Mapping) else {None: values}


def unwrap(values: Mapping[Name, T]) -> ByName[T]:
    """The inverse of `named`."""
    return values.get(None, {name: value for name, value in values.items() if name is not None})


def for_requirement(setting: PerRequirement[T], name: Name) -> T:
    """One requirement's entry in a dict of settings, or the setting that all share."""
    if not isinstance(setting, Mapping):
        return setting
    if name is None:
        raise ValueError(f"the requirement has no name, so give one value, not {list(setting)}")
    if name not in setting:
        raise ValueError(f"nothing is given for requirement {name!r}, only for {list(setting)}")
    return setting[name]


def episodes(
    p_fault: PerRequirement[Numbers],
    threshold: PerRequirement[Numbers] = 0.5,
    *,
    times: Numbers | None = None,
    gap: int = 0,
) -> pd.DataFrame:
    """List the stretches of a log in which P(fault) is above the threshold.

    Give it the trace of `detector.run(..., rearm=threshold)`, whose monitor restarts after each
    alarm. Steps that could not be computed (NaN) form episodes of their own, marked `failed`.

    Args:
        p_fault: probabilities of shape ([runs,] time), or a dict of them by requirement.
        threshold: as for `alarm`.
        times: the log's time column, for `start_time` and `end_time`.
        gap: alarms with at most this many quiet steps between them are one episode.

    Returns:
        A row for each episode: its first and last step (`start`, `end`), the number of `alarms`,
        the `peak` P(fault) and `failed`. A batch adds `run`, and a dict adds `requirement`.

    >>> fd.episodes([0.1, 0.7, 0.9, 0.0, 0.6], threshold=0.5)
       start  end  alarms  peak  failed
    0      1    2       2   0.9   False
    1      4    4       1   0.6   False
    """
    if isinstance(p_fault, Mapping):
        tables = {
            name: episodes(p, cast(Numbers, for_requirement(threshold, name)), times=times, gap=gap)
            for name, p in p_fault.items()
        }
        return pd.concat(tables, names=["requirement"]).reset_index(0).reset_index(drop=True)
    p_fault = as_steps(p_fault)
    if p_fault.ndim not in (1, 2):
        raise ValueError(f"p_fault must have shape ([runs,] time), not {p_fault.shape}")
    if gap < 0:
        raise ValueError(f"gap is a number of steps, 0 or more, not {gap}")
    run, step = np.atleast_2d(exceeds(p_fault, for_requirement(threshold, None))).nonzero()
    peak = np.atleast_2d(p_fault)[run, step]
    alarms = pd.DataFrame({"run": run, "step": step, "peak": peak, "failed": np.isnan(peak)})
    change = alarms[["run", "step", "failed"]].astype(int).diff()
    goes_on = (change.run == 0) & (change.failed == 0) & (change.step <= gap + 1)
    table = alarms.groupby((~goes_on).cumsum()).agg(
        run=("run", "first"),
        start=("step", "first"),
        end=("step", "last"),
        alarms=("step", "size"),
        peak=("peak", "max"),
        failed=("failed", "first"),
    )
    if times is not None:
        clock = pd.Index(times)
        if len(clock) != p_fault.shape[-1]:
            raise ValueError(f"there are {len(clock)} times for {p_fault.shape[-1]} steps")
        table = table.assign(
            start_time=clock[table.start.to_numpy()], end_time=clock[table.end.to_numpy()]
        )
    return table.drop(columns=["run"] if p_fault.ndim == 1 else []).reset_index(drop=True)
