"""The exact posterior of an event plant's faults."""

from collections.abc import Callable, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.core.arrays import (
    digest,
    in_default_float,
    in_floats,
    is_traced,
    on_device,
    on_host,
    reshape_leading,
    transforming,
)
from jaxfd.core.names import as_names
from jaxfd.core.pytrees import derived
from jaxfd.core.status import OnError, check_on_error
from jaxfd.core.types import Array, ByName, GivenInputs, Readings
from jaxfd.detect.explanation import Story
from jaxfd.detect.logs import NO_REPORT, Batch
from jaxfd.detect.results import FilterState, Trace, check_state
from jaxfd.detect.scanning import Scan
from jaxfd.detect.smoother import Results
from jaxfd.detect.step import Settings
from jaxfd.events.automaton import Automaton
from jaxfd.events.causes import watch_causes
from jaxfd.events.filtering import belief as phi
from jaxfd.events.filtering.detector import EventDetector, matrices_of, placed, placed_in_own_floats
from jaxfd.events.filtering.lumping import Lumped
from jaxfd.events.filtering.model import PlantArrays, model_of, sparsity_of, with_clock
from jaxfd.events.filtering.posterior import Posterior, PosteriorEngine, Shown, plain_mass
from jaxfd.events.filtering.precision import has_float64
from jaxfd.events.filtering.smoother import EventSmoother
from jaxfd.events.filtering.sparse import sparse_matrices
from jaxfd.events.filtering.story import likeliest_story
from jaxfd.events.platform import Platform
from jaxfd.events.runs import EventRuns, check_runs
from jaxfd.events.sensor import Sensors
from jaxfd.events.targets import (
    Faults,
    Requirements,
    Target,
    Watched,
    read_targets,
    resting_states,
    target_along,
    watch,
)
from jaxfd.logic.monitor import Monitor


class EventFilter(EventDetector[PosteriorEngine]):
    """Whether a fault has happened, and how often, from what unreliable sensors report.

    It is exact, and never resets by itself. The results at a symbol cover the events up to the one
    behind that symbol: `p_fault`, `expected_count`, `count_std` and, if `run` is given
    `record="p_state"`, the probability of each of `plant.states`.

    Args:
        plant: the automaton. Its probabilities and those of the sensors may be traced.
        sensors: the sensors in use, as for a `WindowDiagnoser`.
        faults: an event, or a list of which any is a fault, or `{class: events}` for a result by
            class. A label stands for entering its states.
        requirement: a monitor over the plant's events and labels, or a dict of them by name. Each
            event is one step, each violation is an occurrence, and the monitor then starts again.
        on_error: what a symbol that the model rules out does to `run`: "raise", "nan" or "skip".

    Example:
        >>> pump = fd.Automaton([
        ...     ("sound", "hum", "sound", 0.99), ("sound", "crack", "cracked", 0.01),
        ...     ("cracked", "rattle", "cracked", 1.0),
        ... ])
        >>> ear = fd.Sensor("ear", ["hum", "rattle"], confuse=0.05)
        >>> watcher = fd.EventFilter(pump, [ear], faults="crack")
        >>> [round(p, 2) for p in watcher.run(["hum", "rattle", "rattle"]).p_fault.tolist()]
        [0.0, 0.17, 0.8]
    """

    names: tuple[str, ...] | None = eqx.field(static=True)
    _faults: tuple[tuple[str, ...], ...] = eqx.field(static=True)
    _monitors: tuple[Monitor | None, ...]
    _watched: Watched = eqx.field(static=True)

    def __init__(
        self,
        plant: Automaton,
        sensors: Sensors,
        faults: Faults = None,
        requirement: Requirements = None,
        on_error: OnError = "raise",
    ):
        self._place(plant, sensors)
        found = read_targets(plant, faults, requirement)
        targets = list(found.values()) if isinstance(found, dict) else [found]
        self.names = tuple(found) if isinstance(found, dict) else None
        self._faults = tuple(each.faults for each in targets)
        self._monitors = tuple(each.monitor for each in targets)
        self._watched = watch(plant, targets)
        self.on_error = check_on_error(on_error)

    @derived
    def fingerprint(self) -> str:
        """A hash of the plant, the sensors, the faults and the requirements."""
        names = repr((self.plant.fingerprint, self.symbols, self.names)).encode()
        watched = self._watched
        moves = [a.astype(np.int32) for a in (watched.target, watched.row, watched.occurrences)]
        return digest("event filter", names, self._outputs, moves)

    def step(
        self, state: FilterState, symbol: Readings, u: GivenInputs | None = None
    ) -> tuple[FilterState, Trace]:
        """Take one symbol, live. One that the model rules out is skipped, and `status` says so."""
        return super().step(state, symbol, u)

    def p_state(self, state: FilterState) -> Array:
        """The probability of each of the plant's states, in a live state."""
        check_state(state)
        nothing = np.full((*state.failure.shape, 1), NO_REPORT)
        trace = self.run(jax.device_put(nothing), state=state, record="p_state", on_error="nan")
        assert trace.p_state is not None
        return trace.p_state[..., 0, :]

    def forecast(
        self,
        state: FilterState,
        us: GivenInputs | None = None,
        *,
        steps: int | None = None,
        record: Sequence[str] = (),
    ) -> Trace:
        """Look so many events ahead from a live state, assuming neither reports nor silence.

        `p_fault[n]` and the count cover the past and the next n + 1 events. The trace has no state
        to go on from, and its `time_to_fault` is in events.
        """
        if us is not None or not isinstance(steps, int | np.integer) or steps < 0:
            raise ValueError("give the number of events to look ahead, as in `steps=100`")
        check_state(state)
        engine, shape, runs = self._engine(), state.failure.shape, state.failure.size
        ahead = placed(self._ahead) if transforming() else self._ahead_in_own_floats
        state = reshape_leading(self._checked(engine, state, shape), (runs,) * bool(shape), (runs,))
        with in_floats(engine.precision):
            belief = on_host(_by_state(engine, in_default_float(state.belief)))
        ticks = Batch(shape, np.zeros((runs, steps), np.int32), None, None)
        settings = Settings(ahead, np.False_)
        scan = Scan(self.model, settings, ticks, as_names(record), state._replace(belief=belief))
        trace = scan().trace._replace(state=None)
        return on_device(reshape_leading(trace, (runs,), shape))

    def true_count(self, runs: EventRuns) -> ByName[np.ndarray]:
        """How often each target had occurred after each event of simulated runs.

        `runs.by_symbol` gives it at each symbol of the log.
        """
        check_runs(runs)
        events, states = np.atleast_2d(runs.events, runs.states)
        counts = [
            target_along(runs.plant, Target(*each), events, states).cumsum(-1)
            for each in zip(self._faults, self._monitors, strict=True)
        ]
        counts = [count.reshape(runs.events.shape) for count in counts]
        return counts[0] if self.names is None else dict(zip(self.names, counts, strict=True))

    def found_again(self, known: Results, batch: Batch) -> tuple[int, "EventFilter"]:
        """At once, from any state that a run may start in."""
        return 0, self._from_anywhere

    @derived
    def _from_anywhere(self) -> "EventFilter":
        possible = ~self.plant.urgent
        for name in {name for own in self._faults for name in own} & self.plant.labels.keys():
            possible = possible & ~self.plant.skeleton.labelled(name)
        if np.array_equal(self.plant.initial, initial := possible / possible.sum()):
            return self
        plant = self.plant._with(initial=initial)
        watched = watch(plant, list(map(Target, self._faults, self._monitors)))
        sparsity = sparsity_of(plant, self._platform)
        return self._with(plant=plant, _watched=watched, _sparsity=sparsity)

    def _smoothing(
        self, index: int | None, restarts: bool
    ) -> tuple[PosteriorEngine, EventSmoother]:
        if index is None:
            return self._in_own_floats, EventSmoother(None)
        target = Target(self._faults[index], self._monitors[index])
        watched, subject = watch_causes(self.plant, target, restarts)
        return self._with(_watched=watched, names=None)._in_own_floats, EventSmoother(subject)

    def _storyteller(self, batch: Batch, status: Array) -> Callable[[int], Story]:
        symbols = np.where(status == 0, batch.readings, NO_REPORT)

        def tell(run: int) -> Story:
            arrays = model_of(self.plant, self._platform, watch(self.plant, ()))
            return likeliest_story(self.plant, arrays, symbols[run])

        return tell

    @property
    def _target_names(self) -> tuple[str, ...] | None:
        return self.names

    def _arrays(self) -> PlantArrays:
        return model_of(self.plant, self._platform, self._watched, self._sparsity, counted=True)

    def _build(self, arrays: PlantArrays) -> PosteriorEngine:
        state = resting_states(self.plant)[self._watched.state]
        shown = Shown(np.arange(len(state)), np.ones(len(state)), state)
        wide = has_float64() and not is_traced(arrays)
        return PosteriorEngine(matrices_of(arrays), shown, len(self.plant.states), self.names, wide)

    def _on_classes(self, lumped: Lumped) -> PosteriorEngine:
        shown = self._on_host.shown._replace(own=lumped.of_state, share=lumped.share)
        return super()._on_classes(lumped)._with(shown=shown)

    @derived
    def _ahead(self) -> PosteriorEngine:
        """Looking ahead is filtering the ticks of a clock that says nothing else."""
        arrays = model_of(self.plant, Platform(self.plant, ()), self._watched, counted=True)
        return self._on_host._with(matrices=sparse_matrices(with_clock(arrays)))

    @derived
    def _ahead_in_own_floats(self) -> PosteriorEngine:
        return placed_in_own_floats(self._ahead)


@jax.jit
def _by_state(engine: PosteriorEngine, belief: Posterior) -> Posterior:
    """Some runs' beliefs with every state as a candidate."""

    def one(own: phi.Belief) -> phi.Belief:
        mass = jax.vmap(engine.matrices.by_state, (0, None))(plain_mass(own), own.last)
        states = len(engine.shown.own)
        return phi.Belief(mass[:, :states], jnp.zeros(states, jnp.int32), jnp.int32(0))

    return belief._replace(phi=jax.vmap(one)(belief.phi))
