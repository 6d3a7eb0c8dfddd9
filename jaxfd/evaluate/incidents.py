"""The incidents of a log, as a table."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxfd.core.arrays import transforming
from jaxfd.core.types import GivenInputs, Numbers, Readings
from jaxfd.detect.driver import Detector
from jaxfd.detect.logs import Batch
from jaxfd.detect.timed import Log, lengths_of
from jaxfd.evaluate.alarms import Name, PerRequirement, as_thresholds, for_requirement
from jaxfd.evaluate.grouping import Incident
from jaxfd.evaluate.watching import Findings, Place, watch

TIMES = "start", "end", "since", "until"
"""The fields of an `Incident` that are steps."""


class Survey(NamedTuple):
    """The findings on one log for each requirement, with the log and its times."""

    findings: dict[Name, Findings]
    thresholds: dict[Name, float]
    batch: Batch
    times: pd.Index | None

    def rows(self) -> list[tuple[Name, Incident]]:
        """The incidents that pass their threshold and the unknown stretches, in order."""
        found = [
            (name, each)
            for name, own in self.findings.items()
            for each in own.incidents
            if not each.probability <= self.thresholds[name]
        ]
        return sorted(found, key=lambda row: row[1].start)


def incidents(
    detector: Detector,
    observations: Readings | Log,
    us: GivenInputs | None = None,
    *,
    threshold: PerRequirement[float] = 0.5,
    lengths: Numbers | None = None,
) -> pd.DataFrame:
    """List each time that a requirement broke, given the whole log: one outage, one row.

    The monitor starts again after each violation, and violations no further apart than its `span`
    plus one step are one incident. Doubt from elsewhere in the log never adds to it. Where the
    plant is lost, the stretch is listed as unknown, and monitoring starts again from the readings.

    Args:
        detector: a filter with a requirement or faults.
        observations, us, lengths: as for `detector.run`.
        threshold: the probability that an incident must pass, or a dict of them by requirement.

    Returns:
        A row for each incident. Times are the log's if it has any, and else steps.

        - `start`, `end`: when the first violation most likely came, and the last.
        - `probability`, `error`: that at least one came, and how far that may be off.
        - `cause`: the conjunct or the fault that the first most likely came by.
        - `also`: the others that were likely broken in the course of it.
        - `note`: "no readings" if it arose in a stretch without them.
        - `since`, `until`: the stretch around it in which a deadline or a count was running.
        - `start_step`, `end_step`: the first two as steps, if there are times.

        An unknown stretch has the cause "unknown", no probability, and the reason as its note.
        Named requirements add `requirement`, a batch adds `run`, and a log of units `unit`.

    >>> tank = fd.System(5.0, lambda x, u: dist.Normal(x), lambda x, u: dist.Normal(x, 0.1))
    >>> detector = fd.GridFilter(tank, fd.Monitor([("ok", "x < 7", "ok")]), bounds=(0, 14))
    >>> found = fd.incidents(detector, [5, 6, 8, 9, 8, 6, 5, 6, 8, 6])
    >>> found[["start", "end", "probability"]].round(2)
       start  end  probability
    0      2    4          1.0
    1      8    8          1.0
    """
    each = list(surveys(detector, observations, us, threshold, lengths))
    frames = [as_frame(own.rows(), own.times, None not in own.findings) for own in each]
    if not each[0].batch.shape:
        return frames[0]
    units = observations.units if isinstance(observations, Log) else None
    table = pd.concat(frames, keys=units or range(len(frames)), names=["unit" if units else "run"])
    return table.reset_index(0).reset_index(drop=True)


def surveys(
    detector: Detector,
    observations: Readings | Log,
    us: GivenInputs | None,
    threshold: PerRequirement[float],
    lengths: Numbers | None = None,
    tails: bool = False,
) -> Iterator[Survey]:
    """That of each run, if wanted with the `tails` among its first requirement's curves."""
    thresholds = thresholds_for(detector, threshold)
    batch, times = detector.read(observations, us, lengths)
    lengths = lengths_of(observations, lengths)
    ends = np.full(len(batch.readings), batch.readings.shape[1]) if lengths is None else lengths
    for run, end in enumerate(np.ravel(ends).astype(int).tolist()):
        own = batch.of(np.array([run]))._replace(shape=batch.shape, active=None).during(0, end)
        findings = {
            name: watch(Place(detector), index, own, level, tails and not index)
            for index, (name, level) in enumerate(thresholds.items())
        }
        yield Survey(findings, thresholds, own, times and times.of(run))


def thresholds_for(detector: Detector, threshold: PerRequirement[float]) -> dict[Name, float]:
    """The threshold of each of a detector's requirements, if it can have incidents at all."""
    if not isinstance(detector, Detector):
        raise ValueError(f"give a filter and then its log, not {type(detector).__name__}")
    if transforming():
        raise ValueError("incidents are a table: list them outside any JAX transformation")
    detector.model.check_detects()
    names: Iterable[Name] = detector.model.names or (None,)
    levels = {name: as_thresholds(for_requirement(threshold, name)) for name in names}
    if any(level.ndim or not 0 < level < 1 for level in levels.values()):
        raise ValueError(f"a threshold is one number, between 0 and 1, not {threshold}")
    return {name: float(level) for name, level in levels.items()}


def as_frame(
    rows: list[tuple[Name, Incident]], times: pd.Index | None, named: bool
) -> pd.DataFrame:
    """The table that `incidents` describes."""
    kinds = dict.fromkeys(TIMES, int) | dict.fromkeys(("probability", "error"), float)
    frame = pd.DataFrame([row for _, row in rows], columns=Incident._fields).astype(kinds)
    if times is not None:
        frame = frame.assign(start_step=frame.start, end_step=frame.end)
        frame = frame.assign(**{name: times[frame[name].to_numpy()] for name in TIMES})
    if named:
        frame.insert(0, "requirement", [name for name, _ in rows])
    return frame
