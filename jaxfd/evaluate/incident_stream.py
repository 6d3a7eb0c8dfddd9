"""Incidents in readings that keep coming, in bounded memory."""

from collections.abc import Iterator

import jax
import numpy as np

from jaxfd.detect.driver import Detector
from jaxfd.detect.logs import Batch
from jaxfd.evaluate.grouping import Incident
from jaxfd.evaluate.watching import Findings, Place, watch

KEPT = 1024
"""The latest steps that are judged again as more come, or four spans if those are more."""

SETTLING = 16
"""An incident is over once no violation could join it, and so many more readings have come."""

EVERY = 4
"""The steps from one look at them to the next, or a sixteenth of a span if that is more."""


class IncidentStream:
    """Gives each incident of one requirement once, soon after it is over.

    Attributes:
        ongoing: those that are not over yet.
        first: the number of the oldest step that is kept.
        tails: if they are wanted, those of the steps that were judged last.
    """

    def __init__(self, detector: Detector, index: int, threshold: float, tails: bool = False):
        subject = detector.smoothing(index, restarts=True)[1].subject
        assert subject is not None
        self._place, self._index, self._threshold = Place(detector), index, threshold
        self._reach, self._lasting = subject.span + 1, subject.lasting
        self._kept: Batch | None = None
        self._unseen = self.first = 0
        self._told: list[Incident] = []
        self.ongoing: list[Incident] = []
        self.tails: np.ndarray | None = None
        self._checks = tails

    def add(self, batch: Batch) -> list[Incident]:
        """Take some more steps of the log, and give the incidents that are now over."""
        parts = [each[1:] for each in (self._kept, batch) if each is not None]
        self._kept = Batch((), *jax.tree.map(lambda *own: np.concatenate(own, 1), *parts))
        self._unseen += batch.readings.shape[1]
        if self._unseen < max(EVERY, self._reach // 16):
            return []
        steps, keep = self._kept.readings.shape[1], max(KEPT, 4 * self._reach)
        over = self._look(self.first + steps - self._reach - SETTLING)
        if steps > 2 * keep:
            old, self._kept = self._kept.during(0, steps - keep), self._kept.during(steps - keep)
            self._place = self._watch(old).place
            self.first += steps - keep
            self._told = [each for each in self._told if each.end + self._reach >= self.first]
        return over

    def close(self) -> list[Incident]:
        """Those that are left at the end of the log."""
        return [] if self._kept is None else self._look(np.inf)

    def _watch(self, batch: Batch) -> Findings:
        return watch(self._place, self._index, batch, self._threshold, self._checks)

    def _look(self, settled: float) -> list[Incident]:
        assert self._kept is not None
        findings = self._watch(self._kept)
        found, self.tails = findings.incidents, findings.curves.get("tails")
        likely = [
            each.later(self.first) for each in found if not each.probability <= self._threshold
        ]
        rows = sorted(self._untold(self._with_beginnings(likely)))
        over = [each for each in rows if each.end < settled]
        self._unseen, self.ongoing = 0, [each for each in rows if each.end >= settled]
        self._told += over
        return over

    def _with_beginnings(self, rows: list[Incident]) -> list[Incident]:
        """What began before the steps that are kept keeps its beginning."""
        for old in (each for each in self.ongoing if each.start < self.first):
            own = [each for each in rows if self._touch(each, old)]
            last = max([old, *own], key=lambda each: each.end)
            rows = [each for each in rows if each not in own]
            causes = "; ".join(f"{each.cause}; {each.also}" for each in [old, *own]).split("; ")
            also = "; ".join(name for name in dict.fromkeys(causes) if name not in ("", old.cause))
            rows.append(old._replace(end=last.end, until=last.until, also=also))
        return rows

    def _untold(self, rows: list[Incident]) -> Iterator[Incident]:
        """Leave out what has been told, but not what has since been joined on to that."""
        for row in rows:
            ends = [each.end for each in self._told if self._touch(each, row)]
            if not ends:
                yield row
            elif row.end > (told := max(ends)) + self._reach and not self._lasting:
                yield row._replace(start=told + 1, since=told + 1)

    def _touch(self, one: Incident, other: Incident) -> bool:
        if np.isnan(one.probability) or np.isnan(other.probability):
            alike = one.note.partition(":")[0] == other.note.partition(":")[0]
            return alike and max(one.start, other.start) <= min(one.end, other.end) + 1
        return self._lasting or max(one.since, other.since) <= min(one.until, other.until) + 1
