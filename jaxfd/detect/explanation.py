"""When a requirement broke, and why."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from jaxfd.core.types import Array, ByName, PyTree, Shape, T
from jaxfd.detect.refining import Attempt
from jaxfd.detect.smoother import BROKEN, CAUSES, VIOLATED, Smoother
from jaxfd.detect.timed import Times

INTERVAL = 0.9
"""The probability of the onset's interval, given that there was a violation."""

MENTIONED, SHOWN_RUNS, SHOWN_EVENTS = 0.05, 10, 4
"""A sentence names causes with this share of P(fault), so many runs, and events on either side."""

PerRun: TypeAlias = float | np.ndarray
"""A number or, for a batch, one for each run."""


class Story(NamedTuple):
    """The likeliest events behind a log of symbols, and the symbol that each comes at or before."""

    events: tuple[str, ...]
    steps: np.ndarray


class Account(NamedTuple):
    """One requirement's part of an `Explanation`, with one leading axis of runs."""

    p_onset: np.ndarray
    causes: dict[str, np.ndarray]
    modes: dict[str, np.ndarray]
    error: np.ndarray
    broken: np.ndarray
    skipped: np.ndarray


def account_of(smoother: Smoother[PyTree], attempt: Attempt, active: Array | None) -> Account:
    """That from the tally of first violations. It is NaN for a run that failed."""
    subject, results = smoother.subject, attempt.hindsight.results
    assert subject is not None
    copies, doubt = np.moveaxis(results["tally"], 2, 0), results["doubt"]
    if active is not None:
        copies = np.where(np.asarray(active)[..., None], copies, 0)
    doubt = doubt.max(1)[:, None]
    p_onset, _ = smoother.estimate(attempt.engine, copies[..., VIOLATED], doubt)
    _, so_far = smoother.estimate(attempt.engine, copies[..., VIOLATED].cumsum(2, float), doubt)
    sums, errors = smoother.estimate(attempt.engine, copies[..., CAUSES:].sum(2, float), doubt)
    causes, modes = np.split(np.asarray(sums).T, [len(subject.causes)])
    return Account(
        np.where(np.isnan(doubt[..., 0]), np.nan, p_onset),
        dict(zip(subject.causes, causes, strict=True)),
        dict(zip(subject.modes, modes, strict=True)),
        np.hstack([so_far, errors]).max(1),
        np.asarray(smoother.estimate(attempt.engine, copies[..., BROKEN], doubt)[0]).max(1),
        np.count_nonzero(attempt.trace.status, 1),
    )


@dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    """When a requirement was first violated and by what, given the whole log. It prints as text.

    With named requirements or classes of faults, each field is a dict by name. For a batch, each
    number is an array with one for each run.
    """

    _accounts: Mapping[str | None, Account]
    _shape: Shape
    _times: Times | None = None
    _tell: Callable[[int], Story] | None = field(default=None)

    @property
    def times(self) -> pd.Index | None:
        """Those of the log's steps, if it has any."""
        return self._times.index if self._times else None

    @property
    def p_onset(self) -> ByName[np.ndarray]:
        """The probability that the first violation was at each step."""
        return self._each(lambda own: own.p_onset.reshape(*self._shape, -1))

    @property
    def p_fault(self) -> ByName[PerRun]:
        """The probability that there was a violation, which is the sum of `p_onset`."""
        return self._each(lambda own: self._shaped(_total(own.p_onset)))

    @property
    def causes(self) -> ByName[dict[str, PerRun]]:
        """For each conjunct or fault, the probability that it was part of a first violation."""
        return self._each(lambda own: {text: self._shaped(p) for text, p in own.causes.items()})

    @property
    def modes(self) -> ByName[dict[str, PerRun]]:
        """For each mode of a hybrid plant, the probability of a first violation in it."""
        return self._each(lambda own: {name: self._shaped(p) for name, p in own.modes.items()})

    @property
    def p_assumption_broken(self) -> ByName[PerRun]:
        """The probability that the assumption broke first, after which no fault is looked for."""
        return self._each(lambda own: self._shaped(own.broken))

    @property
    def onset(self) -> ByName[PerRun]:
        """The likeliest step of the first violation."""
        return self._each(lambda own: self._shaped(own.p_onset.argmax(1)))

    @property
    def interval(self) -> ByName[tuple[PerRun, PerRun]]:
        """The first and last of the fewest steps that hold 90% of `p_onset`, and its peak."""

        def ends(own: Account) -> tuple[PerRun, PerRun]:
            low, high = np.transpose([shortest_interval(run) for run in own.p_onset])
            return self._shaped(low), self._shaped(high)

        return self._each(ends)

    @property
    def error(self) -> ByName[PerRun]:
        """How far the running sum of `p_onset`, a cause or a mode may be from its exact value."""
        return self._each(lambda own: self._shaped(own.error))

    @property
    def events(self) -> tuple[str, ...] | list[tuple[str, ...]] | None:
        """For an event plant, the likeliest sequence of events up to the last symbol."""
        if self._tell is None:
            return None
        each = [self._story(run).events for run in range(int(np.prod(self._shape)))]
        return each if self._shape else each[0]

    @cached_property
    def _stories(self) -> dict[int, Story]:
        return {}

    def _story(self, run: int) -> Story:
        assert self._tell is not None
        if run not in self._stories:
            self._stories[run] = self._tell(run)
        return self._stories[run]

    def _each(self, function: Callable[[Account], T]) -> ByName[T]:
        if None in self._accounts:
            return function(self._accounts[None])
        return {str(name): function(own) for name, own in self._accounts.items()}

    def _shaped(self, values: np.ndarray) -> PerRun:
        return values.reshape(self._shape) if self._shape else values.item()

    def __repr__(self) -> str:
        runs, lines = int(np.prod(self._shape)), []
        units = self._times.units if self._times else ()
        for run in range(min(runs, SHOWN_RUNS)):
            for name, own in self._accounts.items():
                labels = [f"Unit {units[run]}" if units else f"Run {run}"] * bool(self._shape) + (
                    [] if name is None else [name]
                )
                label = f"{', '.join(labels)}: " if labels else ""
                lines.append(" ".join([label + self._finding(own, run), *_caveats(own, run)]))
        return "\n".join(lines + [f"and {runs - SHOWN_RUNS:,} more runs"] * (runs > SHOWN_RUNS))

    def _finding(self, own: Account, run: int) -> str:
        p_onset, p = own.p_onset[run], _total(own.p_onset[run])
        if np.isnan(p):
            return "Unknown: a step of the log could not be computed."
        if p <= max(own.error[run], 1e-9):
            return f"No fault was found: P(fault) is under {max(p + own.error[run], 1e-9):.2g}."
        onset, (low, high) = int(p_onset.argmax()), shortest_interval(p_onset)
        when = f"at {self._when(run, onset)}"
        if low < high:
            when += f" ({INTERVAL:.0%} interval: {self._when(run, low)} to {self._when(run, high)})"
        text = f"P(fault) is {p:.3g}. {'It' if p > 0.5 else 'If there was one, it'} "
        text += f"most likely came {when}, through {_listed(own.causes, run, p)}"
        if own.modes:
            text += f", in mode {_listed(own.modes, run, p)}"
        if self._tell is not None:
            events, steps = self._story(run)
            first, last = np.searchsorted(steps, [onset, onset + 1]).tolist()
            first, last = max(first - SHOWN_EVENTS, 0), last + SHOWN_EVENTS
            shown = ["..."] * bool(first) + _brief(events[first:last])
            shown += ["..."] * bool(last < len(events))
            text += f". The likeliest events there: {' '.join(shown)}"
        return text if text.endswith("...") else f"{text}."

    def _when(self, run: int, step: int) -> str:
        times = self._times.of(run) if self._times else None
        return f"step {step}" if times is None else str(times[step])


def shortest_interval(chances: np.ndarray) -> tuple[int, int]:
    """The ends of the fewest steps that hold the likeliest, and `INTERVAL` of the sum."""
    peak, sums = int(chances.argmax()), np.concatenate([[0], chances.cumsum(dtype=float)])
    stops = np.searchsorted(sums, sums[: peak + 1] + INTERVAL * sums[-1]).clip(peak + 1)
    lengths = np.where(stops < len(sums), stops - np.arange(peak + 1), len(sums))
    low = int(lengths.argmin())
    return low, min(int(stops[low]), len(chances)) - 1


def _caveats(own: Account, run: int) -> Iterator[str]:
    if own.broken[run] > MENTIONED:
        yield f"But the assumption broke ({own.broken[run]:.3g}), and what followed is unknown."
    if own.skipped[run] and not np.isnan(own.error[run]):
        yield f"Unusable readings that were skipped: {own.skipped[run]:,}."


def _total(p_onset: np.ndarray) -> np.ndarray:
    return np.minimum(p_onset.sum(-1, float), 1)


def _listed(chances: dict[str, np.ndarray], run: int, total: np.ndarray) -> str:
    ranked = sorted(chances, key=lambda name: -chances[name][run])
    named = ranked[:1] + [name for name in ranked[1:] if chances[name][run] > MENTIONED * total]
    return " or ".join(f"'{name}' ({chances[name][run]:.3g})" for name in named)


def _brief(events: Sequence[str]) -> list[str]:
    """Many silent events may lie behind one symbol."""
    most = 3 * SHOWN_EVENTS
    return [*events] if len(events) <= 2 * most else [*events[:most], "...", *events[-most:]]
