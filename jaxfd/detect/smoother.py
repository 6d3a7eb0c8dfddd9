"""What must be added to an engine to judge each step by the whole log."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple, Protocol, TypeAlias, TypeVar

import jax
import numpy as np

from jaxfd.core.pytrees import Frozen
from jaxfd.core.types import Array, PyTree
from jaxfd.detect.engine import Engine

E = TypeVar("E", bound=Engine[PyTree])

VIOLATED, BROKEN, UNDER_WAY, CAUSES = range(4)
"""The columns of a *tally*: the probability that at one step the requirement is violated, that its
assumption is broken, and that its monitor has come nearer to a violation than it started. Then
comes that of a violation by each cause, and of one in each mode."""

Results: TypeAlias = dict[str, PyTree]
"""Fields of a `Trace` by name or, for a `Subject`, the "tally" of each copy, the "doubt" and
any likeliest "row" of the monitor."""

Follow: TypeAlias = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""From the steps at which stretches of one log begin, and those that are wanted, as Booleans, to
the tally (time, copies, columns) of only the first violation in each stretch."""


class Subject(NamedTuple):
    """The one requirement whose violations a smoother tallies.

    Attributes:
        restarts: whether its monitor starts again after each, or only the first counts.
        causes, modes: the names of the tally's columns.
        recurrence: for each cause, the fewest steps from one violation to the next.
        span: the requirement's longest bound.
        lasting: whether a violation changes the plant for good, so that there is only one.
    """

    restarts: bool
    causes: tuple[str, ...]
    modes: tuple[str, ...]
    recurrence: tuple[int, ...]
    span: int
    lasting: bool = False


class Taped(NamedTuple):
    """One step as the filter took it: the beliefs on either side, and its `Update.notes`."""

    before: PyTree
    after: PyTree
    notes: PyTree
    readings: jax.Array


class Back(NamedTuple):
    """One step backward: the message for the step before, results, and notes for `follow`."""

    message: PyTree
    results: Results
    notes: PyTree = None


class Hindsight(NamedTuple):
    """All that the whole logs say of some runs.

    Attributes:
        results: with the axes (runs, time, ...).
        follow: for a single log.
        locations: where a filter keeps no monitor, the probability of each of its rows at the end.
    """

    results: Results
    follow: Follow | None = None
    locations: np.ndarray | None = None


class Passes(Protocol):
    """The passes over some logs, a block of `length` steps at a time."""

    length: int

    @property
    def message(self) -> PyTree:
        """That which reached the first step."""

    def backward(self) -> Iterator[Results]:
        """Each block's results, from the last to the first."""

    def follow(self, fresh: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        """A `Follow`, once `backward` has run."""


class Smoother(Frozen, Generic[E]):
    """Carries what later readings say back through the steps that an engine took.

    Its results come in *copies*, such as a grid's twins, whose differences show their error.
    Every array has the runs as its first axis.
    """

    @property
    @abstractmethod
    def subject(self) -> Subject | None:
        """What it tallies. With None, it gives the fields of a `Trace`."""

    @abstractmethod
    def blank(self, engine: E, belief: PyTree) -> PyTree:
        """A message of the right shapes, for runs with such a belief."""

    @abstractmethod
    def backward(
        self, engine: E, prepared: PyTree, step: Taped, message: PyTree, last: jax.Array
    ) -> Back:
        """One step. Where it is a run's `last`, the message means nothing."""

    @abstractmethod
    def estimate(self, engine: E, copies: Array, doubt: Array) -> tuple[Array, Array]:
        """A probability and its error, from its copies on the first axis, and "doubt" on the last.

        A sum over steps has the most doubt of any of them.
        """

    def spare(self, engine: E, belief: PyTree) -> PyTree:
        """Zeros in the shape of what `follow` carries, or None if it has none."""
        return None

    def follow(
        self, engine: E, prepared: PyTree, step: Taped, notes: PyTree, spared: PyTree
    ) -> tuple[PyTree, jax.Array]:
        """Move on the part of the belief that has had no violation, and tally those it now has.

        `spared` is a pair: that part, and whether each run is to start afresh from all its belief.
        """
        raise NotImplementedError

    def bytes_per_step(self, engine: E) -> int:
        """The size of one run's results at a step, if they are bulky."""
        return 0

    def gather(
        self, engine: E, passes: Passes, record: tuple[str, ...], locations: np.ndarray | None
    ) -> Hindsight:
        """Make the passes, and put their results together."""
        return Hindsight(joined(list(passes.backward())[::-1]), passes.follow)


def joined(blocks: list[Results]) -> Results:
    """Blocks of results, one after another."""
    return jax.tree.map(lambda *parts: np.concatenate(parts, 1), *blocks)
