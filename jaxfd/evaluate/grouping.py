"""From the probability of a violation at each step to incidents.

Within one hypothesis, violations that are close together are one incident. Hypotheses disagree on
where those begin and end, so the log is cut into *windows* that each hold one incident at most, as
nearly as can be. What is reported of a window is then exact: when its first violation came.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.ndimage import maximum_filter1d
from scipy.signal import find_peaks

from jaxfd.core.arrays import runs_of
from jaxfd.detect.smoother import BROKEN, CAUSES, UNDER_WAY, VIOLATED, Follow, Subject

FLOOR, SLIGHT, SURE = 1e-6, 0.01, 0.99
"""The probabilities that count as none, as too small to look into, and as certain."""

SHOULDER, BUNDLE = 0.1, 0.1
"""A long stretch under this share of a window's peak is cut off. Slight windows are put to the
test for being alternatives in bundles of this probability."""

LONG_QUIET = 256
"""Windows with so many steps of nothing between them are not put to that test."""

NO_READINGS = "no readings"


class Incident(NamedTuple):
    """One incident, or a stretch of which nothing is known. `incidents` explains the fields."""

    start: int
    end: int
    probability: float
    cause: str
    note: str
    error: float
    since: int
    until: int
    also: str = ""

    @classmethod
    def unknown(cls, start: int, end: int, note: str) -> "Incident":
        """A stretch that could not be monitored."""
        return cls(start, end, np.nan, "unknown", note, np.nan, start, end)

    def later(self, steps: int) -> "Incident":
        """The same in a log that began so many steps sooner."""
        moved = {name: getattr(self, name) + steps for name in ("start", "end", "since", "until")}
        return self._replace(**moved)


class Evidence(NamedTuple):
    """What smoothing says of one log, with a monitor that restarts.

    Attributes:
        tally: of shape (time, columns).
        follow: as its type says.
        estimate: from copies, on the first axis, and the steps that they sum, to value and error.
        missing: the steps with no reading.
    """

    subject: Subject
    tally: np.ndarray
    follow: Follow
    estimate: Callable[[np.ndarray, slice], tuple[np.ndarray, np.ndarray]]
    missing: np.ndarray


class Grouping:
    """The windows of one log.

    Attributes:
        reach: the most steps between two violations of one incident.
        open: at each step, a lower bound on the probability that an incident is going on.
    """

    def __init__(self, evidence: Evidence, threshold: float):
        self._evidence, self._threshold = evidence, threshold
        self.reach, tally = evidence.subject.span + 1, evidence.tally
        self._expected = np.concatenate([[0], tally[:, VIOLATED].cumsum(dtype=float)])
        self._by_cause = []
        for own, apart in zip(tally[:, CAUSES:].T, evidence.subject.recurrence, strict=True):
            apart = min(apart, self.reach)  # Violations nearer than that exclude each other.
            self._by_cause.append(_trailing_max(_trailing_sum(own, apart), self.reach - apart + 1))
        self.open = np.max([_trailing_max(tally[:, VIOLATED], self.reach), *self._by_cause], 0)

    def incidents(self) -> tuple[list[Incident], np.ndarray]:
        """All that are not slight, and each step's probability of being the start of one."""
        steps, lasting = len(self.open), self._evidence.subject.lasting
        windows = [slice(0, steps)] if lasting else list(self._cut())
        first = self._first([each for each in windows if self._matters(each)])
        chances = [self._chance(first, each) for each in windows]
        joined = self._joined(windows, chances)
        known = {(each.start, each.stop) for each in windows}
        new = [w for w in joined if (w.start, w.stop) not in known and self._matters(w)]
        if new:
            first, before = self._first(new), first
            for window in (w for w in joined if (w.start, w.stop) in known and self._matters(w)):
                first[window] = before[window]
        onsets, found = np.zeros(steps), []
        for window in filter(self._matters, joined):
            incident, onsets[window] = self._incident(first[window], window)
            found.append(incident)
        return found, onsets

    def broken(self) -> Iterator[Incident]:
        """The stretches in which the assumption was likely broken."""
        own = self._evidence.tally[:, BROKEN]
        for start, stop in runs_of(_trailing_sum(own, self.reach) > self._threshold):
            end = start if stop < len(own) else stop - 1
            yield Incident.unknown(start, max(stop - self.reach, end), "the assumption was broken")

    def _cut(self) -> Iterator[slice]:
        """Cut where an incident is half as likely as on both sides, and cut off long shoulders."""
        for start, stop in runs_of(self.open > FLOOR):
            cuts = [start, stop]
            if self._matters(slice(start, stop)):
                depths, widest = -np.log2(self.open[start:stop]), 8 * self.reach + 4001
                valleys = find_peaks(depths, height=1, prominence=1, wlen=widest)[0]
                cuts[1:1] = (start + valleys).tolist()
                cuts += [cut for ends in pairwise(cuts) for cut in self._shoulders(*ends)]
            # What is open at a step was violated up to a reach before.
            inner = {cut - (self.reach - 1) // 2 for cut in cuts if start < cut < stop}
            ends = sorted({start, stop, *(cut for cut in inner if cut > start)})
            yield from (slice(*pair) for pair in pairwise(ends))

    def _shoulders(self, start: int, stop: int) -> list[int]:
        high = start + np.flatnonzero(
            self.open[start:stop] >= SHOULDER * self.open[start:stop].max()
        )
        first, last = int(high[0]), int(high[-1]) + 1
        sides: dict[int, slice] = {first: slice(start, first), last: slice(last, stop)}
        long = 4 * self.reach + 8
        return [cut for cut, s in sides.items() if s.stop - s.start > long and self._matters(s)]

    def _joined(self, windows: list[slice], chances: list[float]) -> list[slice]:
        """Join neighbours that are likely one incident, and the doubts of one gap in the log."""
        joins = np.zeros(len(windows), bool)  # whether each is joined to the one before it
        for i, (left, right) in enumerate(pairwise(windows), 1):
            lesser = min(chances[i - 1 : i + 1])
            if left.stop == right.start and lesser >= SLIGHT:
                bridge = self.open[left.stop - 1 : left.stop + self.reach].min()
                joins[i] = bridge > lesser / 2
            if max(chances[i - 1 : i + 1]) <= 0.5:
                joins[i] |= self._evidence.missing[left.start : right.stop].all()
        for one, other in self._alternatives(windows, chances):
            joins[one.start + 1 : other.stop] = True
        firsts = [*np.flatnonzero(~joins).tolist(), len(windows)]
        return [slice(windows[i].start, windows[j - 1].stop) for i, j in pairwise(firsts)]

    def _alternatives(
        self, windows: list[slice], chances: list[float]
    ) -> Iterator[tuple[range, range]]:
        """Neighbouring bundles of windows that all but exclude each other.

        Those are one incident whose time is in doubt, such as a fault that was found late.
        """
        pairs = [pair for row in self._bundles(windows, chances) for pair in pairwise(row)]
        if not pairs:
            return

        def steps(first: range, last: range) -> slice:
            return slice(windows[first.start].start, windows[last.stop - 1].stop)

        alone = self._first([steps(each, each) for pair in pairs for each in pair])
        for some in pairs[::2], pairs[1::2]:
            together = self._first([steps(*pair) for pair in some])
            for pair in some:
                a, b = (alone[steps(each, each), :, VIOLATED].sum(0) for each in pair)
                both = a + b - together[whole := steps(*pair), :, VIOLATED].sum(0)
                values, errors = self._evidence.estimate(np.stack([a, b, both], 1), whole)
                if values[2] + errors[2] < values[0] * values[1] * 0.7:
                    yield pair

    def _bundles(self, windows: list[slice], chances: list[float]) -> Iterator[list[range]]:
        """Rows of bundles that are not certain, if together they might pass the threshold."""
        busy = (self.open > FLOOR) | (self._evidence.tally[:, UNDER_WAY] > SLIGHT)
        quiet = np.concatenate([[0], np.cumsum(~busy)])
        sums, begins = np.concatenate([[0], np.cumsum(chances)]), [0]
        for i, (left, right) in enumerate(pairwise(windows), 1):
            apart = quiet[right.start] - quiet[left.stop] > LONG_QUIET
            begins += [i] * bool(apart or max(chances[i - 1 : i + 1]) > SURE)
        for start, stop in pairwise([*begins, len(windows)]):
            if stop - start > 1 and sums[stop] - sums[start] > self._threshold:
                cuts = [start]
                for i in range(start + 1, stop):
                    cuts += [i] * bool(max(sums[i] - sums[cuts[-1]], chances[i]) >= BUNDLE)
                yield [
                    range(i, j) for i, j in pairwise([*cuts, stop]) if sums[j] - sums[i] > SLIGHT
                ]

    def _matters(self, window: slice) -> bool:
        return self._violations(window) >= min(SLIGHT, self._threshold)

    def _violations(self, window: slice) -> float:
        return float(self._expected[window.stop] - self._expected[window.start])

    def _first(self, windows: list[slice]) -> np.ndarray:
        """The tally of each copy's first violation in each of some windows."""
        fresh, wanted = np.zeros((2, len(self.open)), bool)
        for window in windows:
            fresh[window.start] = wanted[window] = True
        return self._evidence.follow(fresh, wanted) if windows else np.zeros(0)

    def _chance(self, first: np.ndarray, window: slice) -> float:
        if not self._matters(window):
            return self._violations(window)
        return float(first[window, :, VIOLATED].mean(1).sum())

    def _incident(self, first: np.ndarray, window: slice) -> tuple[Incident, np.ndarray]:
        """That of a window, from the tally of its first violation, and where that came."""
        subject, tally, _, estimate, _ = self._evidence
        copies = np.moveaxis(first, 1, 0)
        so_far, errors = estimate(copies[..., VIOLATED].cumsum(1), window)
        onsets, p = estimate(copies[..., VIOLATED], window)[0], float(so_far[-1])
        start = self._start(onsets, window)
        end = self._end(start, window) if self._violations(window) > 1.5 * p else start

        cause = subject.causes[int(copies[..., CAUSES:].sum((0, 1)).argmax())]
        peaks = zip(subject.causes, (own[window].max() for own in self._by_cause), strict=True)
        also = "; ".join(name for name, peak in peaks if name != cause and peak > p / 2)
        note = NO_READINGS if onsets @ self._blindness(window) > p / 2 else ""
        before = tally[max(start - subject.span, 0) : start, UNDER_WAY][::-1] > p / 2
        after = tally[end + 1 : end + self.reach, UNDER_WAY] > p / 2
        since, until = start - int(before.cumprod().sum()), end + int(after.cumprod().sum())
        return Incident(start, end, p, cause, note, float(errors.max()), since, until, also), onsets

    def _start(self, onsets: np.ndarray, window: slice) -> int:
        """The likeliest onset. What only goes on from the window before does not begin here."""
        earlier = np.arange(window.start - self.reach, window.stop - self.reach)
        (steps,) = np.nonzero((earlier >= 0) & (earlier < window.start))
        fresh = onsets.copy()
        fresh[steps] -= self._evidence.tally[earlier[steps], VIOLATED]
        return int(window.start + fresh.argmax())

    def _end(self, start: int, window: slice) -> int:
        """The last violation came a reach before the incident is more likely over than not."""
        own = self.open[window]
        over = window.start + int(np.flatnonzero(own >= own.max() / 2)[-1]) + 1
        last = max(over - self.reach, start)
        if over < window.stop:
            return last
        tail = self._evidence.tally[last : window.stop, VIOLATED]  # It may be open beyond.
        return last + int(np.flatnonzero(tail >= tail.max() / 2)[-1])

    def _blindness(self, window: slice) -> np.ndarray:
        """The share that is missing of the readings that each step's verdict rests on."""
        lead = max(window.start - self.reach + 1, 0)
        missing = _trailing_sum(self._evidence.missing[lead : window.stop], self.reach)
        steps = np.arange(window.start, window.stop)
        return missing[window.start - lead :] / np.minimum(steps + 1, self.reach)


def _trailing_sum(values: np.ndarray, steps: int) -> np.ndarray:
    sums = values.cumsum(dtype=float)
    sums[steps:] -= sums[:-steps].copy()
    return sums


def _trailing_max(values: np.ndarray, steps: int) -> np.ndarray:
    return maximum_filter1d(values, steps, mode="constant", origin=(steps - 1) // 2)
