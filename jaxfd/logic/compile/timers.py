"""Safety formulas with long bounds, expanded with counters instead of being unrolled.

Spot knows F[0..n] only as n nested X, and compares those in pairs: 600 MB for n = 1,000. Here a
state is what remains to be shown (formula progression), and of two deadlines for the same thing
only the stricter is kept. That takes time linear in n.

A state is a conjunction of clauses, because `G(trigger -> response)` adds one for each trigger.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from functools import cache, lru_cache, reduce
from typing import NamedTuple

import numpy as np

from jaxfd.logic.compile.normal import Truth, always, steps
from jaxfd.logic.limits import Budget
from jaxfd.logic.tables import explore
from jaxfd.logic.tree import Node

# A duty is a timer that has to hold from the next step: (timer, steps until its range opens,
# strictness). A clause is met if one of its duties is, and a state if all of its clauses are.
Duty = tuple[int, int, float]
Clause = frozenset[Duty]
State = frozenset[Clause]
Row = tuple[State, ...]  # what remains after each letter
MET: State = frozenset()
FAILED: State = frozenset([frozenset()])


class Timer(NamedTuple):
    """`left U right`, or its dual `left R right`, within a range. An endless U is weak."""

    release: bool
    left: Row
    right: Row


def expand(formula: Node, truth: Truth) -> np.ndarray:
    """The table of a safe formula in normal form. It may reject late, and not be minimal."""
    expansion = _Expansion(truth)
    now = Timer(False, expansion.met, expansion.progress(formula, True))
    start = _owing((expansion.number(now), 0, 0))
    return explore([start], expansion.successors, FAILED.__eq__, costly=True).table


class _Expansion:
    """What each part of a formula leaves to be shown after one letter."""

    def __init__(self, truth: Truth) -> None:
        self.truth, self.budget = truth, Budget()
        self.met: Row = (MET,) * len(next(iter(truth.values())))
        self.timers: list[Timer] = []
        self.unreleased: set[int] = set()  # the timers that are `G right`
        self.progress = cache(self._progress)
        self.advance = lru_cache(maxsize=2**17 // len(self.met) + 64)(self._advance)

    def number(self, timer: Timer) -> int:
        """The index that a timer goes by in duties."""
        if timer not in self.timers:
            if timer.release and set(timer.left) == {FAILED}:
                self.unreleased.add(len(self.timers))
            self.timers.append(timer)
        return self.timers.index(timer)

    def successors(self, state: State) -> Iterable[State]:
        """What remains of a state."""
        self.budget.earn()
        self.budget.spend(len(state) * len(self.met) // 4)
        return map(self.both, *map(self.advance, state)) if state else self.met

    def _advance(self, clause: Clause) -> Row:
        """What remains of a clause."""
        rows = [self.tick(duty) for duty in clause]
        return rows[0] if len(rows) == 1 else tuple(map(self.either, *rows))

    def _progress(self, formula: Node, sign: bool) -> Row:
        """What remains of a formula that is affirmed or, if `sign` is False, denied."""
        self.budget.spend(len(self.met))
        args, (low, high) = formula.args, steps(formula)
        match formula.op:
            case "condition":
                return tuple(MET if t == sign else FAILED for t in self.truth[formula].tolist())
            case "!":
                return self.progress(args[0], not sign)
            case "&" | "|":
                rows = [self.progress(arg, sign) for arg in args]
                if (formula.op == "&") == sign:
                    return tuple(map(self.both, self.met, *rows))
                return tuple(map(self.either, [FAILED] * len(self.met), *rows))
            case "xor":
                first = [self.progress(args[0], each) for each in (False, True)]
                second = [self.progress(args[1], each) for each in (not sign, sign)]
                halves = (map(self.either, *pair) for pair in zip(first, second, strict=True))
                return tuple(map(self.both, *halves))
            case "W" if high is not None:
                forms = formula._replace(op="U"), always(args[0], high)
                return self.progress(Node("|", forms), sign)
        release, end = (formula.op == "R") == sign, math.inf if high is None else high
        timer = Timer(release, self.progress(args[0], sign), self.progress(args[1], sign))
        return self.tick((self.number(timer), low, end if release else -end))

    def tick(self, duty: Duty) -> Row:
        """a U[0..n] b is b | (a & X(a U[0..n-1] b)), and R is its dual."""
        number, low, strictness = duty
        release, left, right = self.timers[number]
        if strictness == 0:
            return right
        self.budget.spend(2 * len(left))
        either, both = (self.both, self.either) if release else (self.either, self.both)
        later = _owing((number, max(low - 1, 0), strictness + (-1 if release else 1)))
        waiting = tuple(map(both, left, [later] * len(left)))
        return waiting if low else tuple(map(either, right, waiting))

    def either(self, *states: State) -> State:
        """The disjunction, multiplied out."""
        if MET in states:
            return MET
        return reduce(self._or, [state for state in states if state is not FAILED] or [FAILED])

    def _or(self, first: State, second: State) -> State:
        self.budget.spend(sum(map(len, first)) * len(second) + sum(map(len, second)) * len(first))
        return self.reduced(frozenset(_weakest(a | b) for a in first for b in second))

    def both(self, *states: State) -> State:
        """The conjunction."""
        if FAILED in states:
            return FAILED
        if states.count(MET) >= len(states) - 1:
            return max(states, key=len)
        return self.reduced(MET.union(*states))

    def reduced(self, clauses: State) -> State:
        """The same conjunction, less each clause that another implies."""
        self.budget.spend(len(clauses) + 4)
        alone = {duty: clause for clause in clauses if len(clause) == 1 for duty in clause}
        kept = [alone.get(duty) or frozenset([duty]) for duty in self.strictest(alone)]
        if len(alone) < len(clauses):
            kept = self.unimplied(kept + [clause for clause in clauses if len(clause) > 1])
        return frozenset(kept)

    def strictest(self, duties: Iterable[Duty]) -> list[Duty]:
        """The fewest duties that say as much as all of these.

        G[2..5] a and G[4..7] a become one too, lest each pattern of triggers be a state.
        """
        kept: list[Duty] = []
        for duty in sorted(duties):
            if kept and kept[-1][0] == duty[0]:
                timer, low, strictness = kept[-1]
                if low == duty[1] or (timer in self.unreleased and duty[1] <= strictness + 1):
                    kept[-1] = timer, low, max(strictness, duty[2])
                    continue
            kept.append(duty)
        return kept

    def unimplied(self, clauses: list[Clause]) -> list[Clause]:
        """Those that no other implies. One that does has only timers and starts that they have."""
        by_start: defaultdict[tuple[int, int], list[Clause]] = defaultdict(list)
        for clause in clauses:
            by_start[_last_start(clause)].append(clause)
        kept = []
        for clause in clauses:
            rivals = [other for duty in clause for other in by_start.get(duty[:2], ())]
            self.budget.spend(len(clause) + len(rivals))
            if len(rivals) == 1 or not any(o is not clause and _implies(o, clause) for o in rivals):
                kept.append(clause)
        return kept


def _owing(duty: Duty) -> State:
    return frozenset([frozenset([duty])])


def _weakest(clause: Clause) -> Clause:
    """Of duties that differ only in strictness, keep the easiest to meet."""
    return frozenset({duty[:2]: duty for duty in sorted(clause, reverse=True)}.values())


@lru_cache(maxsize=2**12)
def _last_start(clause: Clause) -> tuple[int, int]:
    """The timer and the start of the duty that opens last, which few other clauses share."""
    return max(clause, key=lambda duty: duty[1])[:2]


@lru_cache(maxsize=2**14)
def _implies(first: Clause, second: Clause) -> bool:
    needed = {duty[:2]: duty[2] for duty in second}
    return all(duty[:2] in needed and duty[2] >= needed[duty[:2]] for duty in first)
