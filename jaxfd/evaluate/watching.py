"""Following one requirement through a log, and starting again wherever the plant is lost."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import numpy as np

from jaxfd.core.arrays import runs_of
from jaxfd.core.status import Status
from jaxfd.core.types import PyTree
from jaxfd.detect.driver import Detector
from jaxfd.detect.logs import Batch, is_missing
from jaxfd.detect.refining import Attempt
from jaxfd.detect.results import FilterState
from jaxfd.detect.smoother import Results, Smoother
from jaxfd.detect.smoothing import Smoothing
from jaxfd.detect.step import Settings
from jaxfd.evaluate.grouping import Evidence, Grouping, Incident

SHORT_LIVED = 64
"""If a new start lasts fewer steps than this, the wait for the next is doubled."""

FIRST_REACH, FURTHER = 4096, 8
"""A new start is tried on so many steps, and then on so many times more while it lasts."""

SPIKES = "taken for spikes: too many in a row to rule out a real surge"

_ABOUT_STATE = "mean", "std", "p_mode"

_WHY = {
    Status.IMPOSSIBLE_READING: "the model rules the readings out",
    Status.OUT_OF_BOUNDS: "the state may have left its bounds",
    Status.GRID_TOO_COARSE: "the grid could not be made fine enough",
    Status.PARTICLES_COLLAPSED: "the particles collapsed",
    Status.INVALID_MODEL: "the model gave no valid distribution or signal",
    Status.IMPRECISE: "the floats are too coarse",
}


class Place(NamedTuple):
    """Where watching has got to.

    Attributes:
        detector: the one in use, whose plant may have been started anew.
        state, locations: as `Smoothing` takes them.
        known: what was last known of the state and the monitor.
        lost: why the plant is lost, if it is.
        wait: the steps to pass over if the next start is short-lived.
    """

    detector: Detector
    state: FilterState | None = None
    locations: np.ndarray | None = None
    known: Results | None = None
    lost: str = ""
    wait: int = 0


@dataclass
class Findings:
    """What was found in a log.

    Attributes:
        incidents: in order, with those under the threshold, and the unknown stretches.
        curves: for each step: "onset", the probability that an incident starts there, "open", that
            one is going on, and the smoothed "mean", "std" and "p_mode", and any "tails".
            Unknown steps are NaN.
    """

    place: Place
    steps: int
    incidents: list[Incident] = field(default_factory=list)
    curves: dict[str, np.ndarray] = field(default_factory=dict)

    def add(self, first: int, incidents: list[Incident], curves: dict[str, np.ndarray]) -> None:
        """Take in a stretch that begins at some step."""
        self.incidents += sorted(each.later(first) for each in incidents)
        for name, values in curves.items():
            if name not in self.curves:
                self.curves[name] = np.full((self.steps, *values.shape[1:]), np.nan)
            self.curves[name][first : first + len(values)] = values

    def add_unknown(self, start: int, stop: int) -> None:
        """Note steps in which the plant was lost."""
        last = self.incidents[-1] if self.incidents else None
        if last and last.note.startswith("lost") and last.end + 1 >= start:
            self.incidents[-1] = Incident.unknown(last.start, max(stop - 1, last.end), last.note)
        elif stop > start:
            self.incidents.append(Incident.unknown(start, stop - 1, self.place.lost))


def watch(
    place: Place, index: int, batch: Batch, threshold: float, tails: bool = False
) -> Findings:
    """The findings on one log, for the requirement with some index, and if wanted its `tails`."""
    steps, at = batch.readings.shape[1], 0
    found, reach = Findings(place, steps), steps
    while at < steps:
        if (place := found.place).lost:
            known = place.known or {}
            skipped, detector = place.detector.found_again(known, batch.during(at))
            found.add_unknown(at, at := at + skipped)
            if detector is None:
                break
            place = found.place = Place(detector, known=known, wait=place.wait)
            reach = FIRST_REACH
        part = batch.during(at, at + reach)
        smoother, best = _smoothed(place, index, part, tails)
        if at + reach < steps and not best.trace.state.failure[0]:  # type: ignore[union-attr]
            reach *= FURTHER
        else:
            at = _take_in(found, at, index, part, smoother, best, threshold)
    return found


def _smoothed(
    place: Place, index: int, batch: Batch, tails: bool
) -> tuple[Smoother[PyTree], Attempt]:
    engine, smoother = place.detector.smoothing(index, restarts=True)
    engine = engine if place.state is None else engine.resuming(place.state.belief)
    record = _ABOUT_STATE + ("tails",) * tails
    given = place.detector.model, Settings(engine, np.True_), batch, record, place.state
    return smoother, Smoothing(*given, smoother=smoother, locations=place.locations)()


def _take_in(
    found: Findings,
    at: int,
    index: int,
    batch: Batch,
    smoother: Smoother[PyTree],
    best: Attempt,
    threshold: float,
) -> int:
    """Add a stretch up to any failure, and give the step to go on from."""
    place, status, state = found.place, np.asarray(best.trace.status[0]), best.trace.state
    assert state is not None
    results = jax.tree.map(lambda leaf: leaf[0], best.hindsight.results)
    failed = int((~np.isnan(results["doubt"][:, 0])).sum())
    unusable = runs_of(status != 0)
    good = unusable.pop()[0] if state.failure[0] else len(status)

    if good:
        missing = np.logical_or(is_missing(batch.readings[0]), status)[:good]
        grouping = Grouping(_evidence(smoother, best, results, missing), threshold)
        incidents, onsets = grouping.incidents()
        incidents += grouping.broken()
        if place.detector.on_error != "skip":
            incidents += [
                Incident.unknown(a, b - 1, _why("skipped", status[a])) for a, b in unusable
            ]
        curves = {name: results[name][:good] for name in _ABOUT_STATE if name in results}
        dismissed = place.detector.dismissed(index, batch.during(0, good), curves)
        incidents += [Incident.unknown(a, b - 1, SPIKES) for a, b in dismissed]
        if place.known is not None and place.state is None:
            incidents = [_just_found(each, grouping.reach) for each in incidents]
        known = {name: results[name][good - 1] for name in (*curves, "row") if name in results}
        if all(np.isfinite(value).all() for value in known.values()):
            place = place._replace(known=known)
        if "tails" in results:
            curves["tails"] = results["tails"][:good]
        found.add(at, incidents, curves | {"onset": onsets, "open": grouping.open})
    if not state.failure[0]:
        found.place = place._replace(state=state, locations=best.hindsight.locations, wait=0)
        return found.steps

    wait = place.wait if good < SHORT_LIVED else 0
    lost = _why("lost", status[good])
    found.place = Place(place.detector, known=place.known, lost=lost, wait=2 * wait + 1)
    found.add_unknown(at + good, stop := min(at + failed + 1 + wait, found.steps))
    return stop


def _evidence(
    smoother: Smoother[PyTree], best: Attempt, results: Results, missing: np.ndarray
) -> Evidence:
    good, steps = len(missing), len(results["doubt"])
    assert smoother.subject is not None

    def estimate(copies: np.ndarray, window: slice) -> tuple[np.ndarray, np.ndarray]:
        return smoother.estimate(best.engine, copies, results["doubt"][window].max(0))  # type: ignore[return-value]

    def follow(*flags: np.ndarray) -> np.ndarray:
        return best.hindsight.follow(*(np.pad(each, (0, steps - good)) for each in flags))[:good]

    tally, _ = estimate(np.moveaxis(results["tally"][:good], 1, 0), slice(good))
    return Evidence(smoother.subject, tally, follow, estimate, missing)


def _just_found(incident: Incident, reach: int) -> Incident:
    """One that rests on steps from before a new start says so."""
    if incident.note or incident.start >= reach:
        return incident
    return incident._replace(note="just after the plant was lost")


def _why(what: str, status: int) -> str:
    return f"{what}: {_WHY.get(Status(status), _WHY[Status.IMPOSSIBLE_READING])}"
