"""Monte Carlo scores of platforms that count special events: Lin, Garcia and Yoo, III-B."""

import copy
import warnings
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Literal, Self

import jax
import numpy as np
import pandas as pd

from jaxfd.core.arrays import default_float, digest
from jaxfd.core.keys import key_data
from jaxfd.core.names import as_names
from jaxfd.evaluate.counting import TOLERANCES, Windows, area_score, error_share, normalised_error
from jaxfd.events.automaton import Automaton
from jaxfd.events.sensor import Sensor
from jaxfd.select.history import History, counts_before
from jaxfd.select.modules import closed_classes, installed, split
from jaxfd.select.problem import InfeasibleError
from jaxfd.select.replay import Replay
from jaxfd.select.study import (
    Module,
    SimulatedStudy,
    Subset,
    Verdict,
    check_occurrences,
    jackknife,
    part,
)

MAX_EVENTS = 10**8


class CountingStudy(SimulatedStudy[Sensor]):
    """Scores sets of sensors by how well a `WindowDiagnoser` counts special events with them.

    Components that share an event, a sensor or a symbol form a module. Each module is simulated
    once, with every candidate's readings, and each platform is judged on that history at the
    tolerances 0.05, 0.15, ..., 0.95.

    Args:
        key: a JAX random key.
        plant: an automaton. One from `compose` is split into its modules.
        sensors: the candidates, as a list or a dict. Those on one event read it independently.
        special: the event, or the events, to count. They are the study's `targets`.
        events: the length of each module's history.
        score: "errors" is the false counts and misses per true occurrence, at the best tolerance.
            "area" is the paper's area under the curve of misses against false counts per window.

    Attributes:
        occurrences: how often each special event happens in the history. Under 10 is refused,
            and under 100 gets a warning.

    >>> plant = fd.Automaton([("on", "work", "on", 0.9), ("on", "leak", "on", 0.1)])
    >>> sensors = [fd.Sensor("gauge", ["leak"], cost=3, miss=0.2)]
    >>> study = fd.CountingStudy(jax.random.key(0), plant, sensors, "leak", events=50_000)
    >>> study.scores([[], ["gauge"]]).round(1)
    array([[1. ],
           [0.2]])

    Reference: Lin, Garcia and Yoo (2011), sections III-B and V-D.
    """

    def __init__(
        self,
        key: jax.Array,
        plant: Automaton,
        sensors: Mapping[str, Sensor] | Iterable[Sensor],
        special: str | Iterable[str],
        events: int = 200_000,
        score: Literal["errors", "area"] = "errors",
    ):
        super().__init__(sensors, Sensor, score)
        if not (isinstance(events, Real) and 1 <= events <= MAX_EVENTS and events % 1 == 0):
            raise ValueError(
                f"events must be a whole number from 1 to {MAX_EVENTS:,}, not {events}"
            )
        self.plant: Automaton = plant
        self.events: int = int(events)
        self.targets = as_names(special)
        if not 0 < len(self.targets) == len(set(self.targets)):
            raise ValueError("`special` must name at least one event, and each only once")
        plant.event_indices(self.targets, "the special event")
        self._plants: dict[Module, Automaton] = self._find_modules()
        self.modules = tuple(self._plants)
        self._simulate(np.random.SeedSequence(key_data(key).tolist()))
        for target, times in zip(self.targets, self.occurrences, strict=True):
            check_occurrences(
                times, f"{target} happens {times} times in {self.events:,} events", "events"
            )

    @property
    def fingerprint(self) -> str:
        """A hash of the model, the candidates, the settings and the simulated history."""
        sensors = [(s.name, s.cost, s.events, s.symbols, s.table) for s in self.sensors.values()]
        histories = [
            (each.plant.fingerprint, each.reading, repr(each.readings), each.happened)
            for each in (replay.history for replay in self._replays.values())
        ]
        return digest(
            "counting", self.score, str(default_float()), self.modules, sensors, histories
        )

    @property
    def chunk(self) -> int:
        """How many platforms keep every device busy."""
        return max(32, jax.device_count() * max(each.chunk for each in self._replays.values()))

    def fresh(self) -> Self:
        """The same study on another history."""
        other = copy.copy(self)
        other._simulate(self._child(len(self.modules)))
        return other

    def installed(self, platform: Iterable[str]) -> list[Sensor]:
        """A platform's sensors as a `WindowDiagnoser` takes them.

        Those that share an event become one sensor, with symbols such as `"a:low & b:high"`.
        """
        return installed([self.sensors[name] for name in self._named(platform)])

    def tradeoff(self, platform: Iterable[str], special: str | None = None) -> pd.DataFrame:
        """A platform's errors at each tolerance.

        `misses` is the share of true occurrences that are not counted, `false_counts` the share
        of counts that are false, and `errors` both kinds per true occurrence.
        """
        module, target = self._home(special)
        (tallies,) = self._replays[module].windows([part(self._named(platform), module)], [1])
        windows = Windows(*tallies[target].sum(axis=1))
        return pd.DataFrame(
            {
                "tolerance": TOLERANCES,
                "counts": windows.windows,
                "misses": (windows.misses + windows.late_misses) / windows.occurrences,
                "false_counts": windows.false_counts / np.maximum(windows.windows, 1),
                "errors": error_share(windows),
            }
        )

    def tolerance(
        self,
        platform: Iterable[str],
        special: str | None = None,
        *,
        misses: float = 1.0,
        false_counts: float = 1.0,
    ) -> float:
        """The tolerance of fewest errors, among those that meet wanted rates of `tradeoff`.

        Raises:
            InfeasibleError: if none does. It names the nearest.
        """
        if not (0 <= misses <= 1 and 0 <= false_counts <= 1):
            raise ValueError("misses and false_counts are shares: give numbers from 0 to 1")
        rates = self.tradeoff(platform, special)
        excess = (rates[["misses", "false_counts"]] - [misses, false_counts]).clip(0).sum(axis=1)
        best = rates.assign(excess=excess).sort_values(["excess", "errors"], kind="stable").iloc[0]
        if best.excess > 0:
            raise InfeasibleError(
                f"no tolerance gives misses of at most {misses:g} with false counts of at most "
                f"{false_counts:g}: the nearest, {best.tolerance:g}, gives {best.misses:.3g} and "
                f"{best.false_counts:.3g}. Relax the rates, or choose better sensors",
                float(best.tolerance),
            )
        return float(best.tolerance)

    def ane(self, platform: Iterable[str], tolerances: Sequence[float] | np.ndarray) -> np.ndarray:
        """Equation (18) for each special event, at one of the study's tolerances for each."""
        matches = np.isclose(np.reshape(tolerances, (-1, 1)), TOLERANCES)
        if matches.sum() != len(matches) or len(matches) != len(self.targets):
            raise ValueError("give each special event one of the tolerances 0.05, 0.15, ..., 0.95")
        platform, errors = self._named(platform), {}
        rows = dict(zip(self.targets, matches.argmax(axis=1), strict=True))
        for module, replay in self._replays.items():
            ((log, rises),) = replay.rises([replay.history.log(part(platform, module))])
            each = zip(module.targets, rises, replay.history.happened, strict=True)
            for target, bits, times in each:
                errors[target] = normalised_error(counts_before(log, bits, times + 1)[rows[target]])
        return np.array([errors[target] for target in self.targets])

    def floors(
        self, module: Module, platforms: Sequence[Subset], shares: Sequence[float]
    ) -> np.ndarray:
        """Numbers that the scores are sure to reach, each from its first share of the history.

        An error that has been made stays made, and of the occurrences in the open window at most
        one can still be counted. The area has no such bound.
        """
        if self.score == "area":
            return np.zeros((len(platforms), len(module.targets)))
        replay, known = self._replays[module], self._floors[module]
        totals = np.maximum([*map(len, replay.history.happened)], 1)
        pairs = zip(platforms, shares, strict=True)
        new = {p: share for p, share in pairs if known.get(p, (0,))[0] < share}
        for platform, tallies in zip(new, replay.windows([*new], [*new.values()]), strict=True):
            known[platform] = new[platform], [*map(_errors_made, tallies)] / totals
        return np.array([known[platform][1] for platform in platforms])

    def _score(self, module: Module, platforms: Sequence[Subset]) -> list[list[Verdict]]:
        windows = self._replays[module].windows(platforms, [1] * len(platforms))
        verdicts = [[self._judge(stretches) for stretches in each] for each in windows]
        for platform, row in zip(platforms, verdicts, strict=True):
            self._floors[module][platform] = 1, np.array(row)[:, 0]
        return verdicts

    def _judge(self, stretches: np.ndarray) -> Verdict:
        def score(totals: np.ndarray) -> np.ndarray:
            windows = Windows(*totals)
            return area_score(windows) if self.score == "area" else error_share(windows).min(-1)

        whole = Windows(*stretches.sum(axis=1))
        least = (self.score == "errors" and whole.windows.any()) / max(whole.occurrences[0], 1)
        return *jackknife(score, stretches, least), TOLERANCES[error_share(whole).argmin()]

    def _find_modules(self) -> dict[Module, Automaton]:
        """The modules that have a special event, each with its plant."""
        pool = self.sensors.values()
        if idle := [s.name for s in pool if set(s.events).isdisjoint(self.plant.events)]:
            message = f"the plant has none of the events of {', '.join(idle)}"
            if len(idle) == len(pool):
                raise ValueError(f"{message}: check the events' names")
            warnings.warn(f"{message}, which will not be chosen", stacklevel=3)
        plants = {}
        for plant in split(self.plant, list(pool)):
            sensors = tuple(s.name for s in pool if not set(s.events).isdisjoint(plant.events))
            if targets := tuple(name for name in self.targets if name in plant.events):
                plants[Module(sensors, targets)] = plant
                if len(states := closed_classes(plant)) > 1:
                    warnings.warn(
                        f"the plant can settle for good around {states[0]!r} or {states[1]!r}, and "
                        f"the scores of {', '.join(targets)} hold only where this history does. "
                        "Add a way back, such as a repair, or study each case on its own",
                        stacklevel=3,
                    )
        return plants

    def _simulate(self, seed: np.random.SeedSequence) -> None:
        self._seed, self._known = seed, {}
        self._replays: dict[Module, Replay] = {}
        self._floors: dict[Module, dict[Subset, tuple[float, np.ndarray]]] = {}
        occurrences: dict[str, int] = {}
        for number, (module, plant) in enumerate(self._plants.items()):
            sensors = [self.sensors[name] for name in module.sensors]
            random = np.random.default_rng(self._child(number))
            history = History(random, plant, sensors, module.targets, self.events)
            self._replays[module], self._floors[module] = Replay(history), {}
            occurrences |= zip(module.targets, map(len, history.happened), strict=True)
        self.occurrences = tuple(occurrences[target] for target in self.targets)

    def _child(self, number: int) -> np.random.SeedSequence:
        return np.random.SeedSequence(self._seed.entropy, spawn_key=(*self._seed.spawn_key, number))

    def _home(self, special: str | None) -> tuple[Module, int]:
        if special is None and len(self.targets) == 1:
            special = self.targets[0]
        for module in self.modules:
            if special in module.targets:
                return module, module.targets.index(special)
        raise ValueError(f"`special` must be one of {', '.join(self.targets)}, not {special!r}")


def _errors_made(stretches: np.ndarray) -> float:
    windows = Windows(*stretches.sum(axis=1))
    return (windows.false_counts + windows.misses + np.maximum(windows.late_misses - 1, 0)).min()
