"""From P(fault) to decisions: the latching alarm, and the episodes of a re-armed trace."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
import pandas as pd

from jaxfd.core.arrays import is_traced


def as_floats(values: Any) -> np.ndarray:
    """An array, a list or a pandas column as floats of its own width, with NaN for gaps."""
    if isinstance(values, pd.Series | pd.DataFrame) and values.isna().to_numpy().any():
        return values.to_numpy(float, na_value=np.nan)
    if isinstance(values, np.ma.MaskedArray):
        return values.astype(float).filled(np.nan)
    try:
        array = np.asarray(values)
        return array if array.dtype.kind == "f" else array.astype(float)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"expected an array of numbers ({error}). Pad runs of different lengths to one. A dict "
            "by requirement needs `p_fault` to be one too"
        ) from None


def as_steps(values: Any) -> np.ndarray:
    """P(fault) or the truth as floats, with time on the last axis."""
    if values is None or {"p_fault", "fault"} & set(getattr(values, "_fields", ())):
        raise ValueError(
            f"expected numbers, not {type(values).__name__}: give a trace's `p_fault`, or the "
            "runs' `fault`. They need a requirement"
        )
    if not isinstance(values, pd.DataFrame):
        return as_floats(values)
    if values.shape[1] != 1:
        raise ValueError(
            "a frame of several columns could hold steps or runs in its rows. Give one column, "
            "dict(frame) for one log's requirements, or an array with time on its last axis"
        )
    return as_floats(values)[:, 0]


def check_probabilities(p_fault: np.ndarray) -> None:
    """Refuse values that no rounding could have made of a probability."""
    if np.any(p_fault < -1e-4) or np.any(p_fault > 1 + 1e-4):
        raise ValueError("p_fault must hold probabilities, from 0 to 1")


def as_thresholds(thresholds: Any) -> np.ndarray:
    """Thresholds as floats, refusing any that is not a probability."""
    array = as_floats(thresholds)
    if not np.all((array >= 0) & (array <= 1)):
        raise ValueError(f"a threshold is a probability, from 0 to 1, but got {array}")
    return array


def check_schedule(threshold: Any, shape: tuple[int, ...]) -> Any:
    """A threshold, or one for each step, for probabilities of this shape."""
    threshold = jnp.asarray(threshold) if is_traced(threshold) else as_thresholds(threshold)
    if threshold.shape[-1:] not in ((), (1,), shape[-1:]) and shape:
        raise ValueError(
            f"there are {threshold.shape[-1]} thresholds for {shape[-1]} steps: give one, or one "
            "for each step. `error_rates` tries several"
        )
    return threshold


def exceeds(p_fault: Any, threshold: Any) -> Any:
    """Whether each step is above the threshold, or NaN. It compares as the filters do."""
    if is_traced(p_fault, threshold):
        p_fault = 1.0 * jnp.asarray(p_fault)
    else:
        check_probabilities(p_fault := as_steps(p_fault))
    return ~(p_fault <= check_schedule(threshold, p_fault.shape).astype(p_fault.dtype))


def alarm(p_fault: Any, threshold: Any = 0.5) -> Any:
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
    if isinstance(p_fault, Mapping):
        return {name: alarm(p, for_requirement(threshold, name)) for name, p in p_fault.items()}
    above = exceeds(p_fault, threshold)
    if is_traced(above):
        return jnp.cumsum(above, axis=-1) > 0
    return np.logical_or.accumulate(above, axis=-1) if above.ndim else above


def named(values: Any) -> Mapping:
    """Values by requirement. A lone requirement goes by the name None."""
    return values if isinstance(values, Mapping) else {None: values}


def unwrap(values: Mapping) -> Any:
    """The inverse of `named`."""
    return values.get(None, values)


def for_requirement(setting: Any, name: str | None) -> Any:
    """One requirement's entry in a dict of settings, or the setting that all share."""
    if not isinstance(setting, Mapping):
        return setting
    if name is None:
        raise ValueError(f"the requirement has no name, so give one value, not {list(setting)}")
    if name not in setting:
        raise ValueError(f"nothing is given for requirement {name!r}, only for {list(setting)}")
    return setting[name]


def episodes(
    p_fault: Any, threshold: Any = 0.5, *, times: Any = None, gap: int = 0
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
            name: episodes(p, for_requirement(threshold, name), times=times, gap=gap)
            for name, p in p_fault.items()
        }
        return pd.concat(tables, names=["requirement"]).reset_index(0).reset_index(drop=True)
    p_fault = as_steps(p_fault)
    if p_fault.ndim not in (1, 2):
        raise ValueError(f"p_fault must have shape ([runs,] time), not {p_fault.shape}")
    if gap < 0:
        raise ValueError(f"gap is a number of steps, 0 or more, not {gap}")
    run, step = np.nonzero(np.atleast_2d(exceeds(p_fault, threshold)))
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
