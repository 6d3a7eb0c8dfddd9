"""Safety formulas with long bounds, expanded with counters instead of being unrolled.

Spot knows F[0..n] only as n nested X, and compares those in pairs: 600 MB for n = 1,000. Here a
state is what remains to be shown (formula progression), and of two deadlines for the same thing
only the stricter is kept. That takes time linear in n. Spot then minimises the result.

A state is a conjunction of clauses, because `G(trigger -> response)` adds one for each trigger.
"""

import math
from functools import cache, reduce
from itertools import chain
from typing import NamedTuple

import numpy as np

from jaxfd.logic.compile.outlines import ALWAYS, NEVER, Outline, conjuncts, horizon, is_safe
from jaxfd.logic.limits import MAX_EXPANSION, MAX_LOCATIONS, MAX_TABLE, too_large

LONG = 16  # steps; a formula that looks less far ahead is left to Spot

# A duty is a timer that has to hold from the next step: (timer, steps until its range opens,
# strictness). A clause is met if one of its duties is, and a state if all of its clauses are.
Duty = tuple[int, int, float]
Clause = frozenset[Duty]
State = frozenset[Clause]
MET: State = frozenset()
FAILED: State = frozenset([frozenset()])


class Timer(NamedTuple):
    """`left U right`, or its dual `left R right`, within a range. An endless U is weak."""

    release: bool
    left: Outline
    right: Outline
    sign: bool  # False if both operands are denied

    @property
    def is_always(self) -> bool:
        """Whether it is `G right`, which nothing releases."""
        return self.release and self.left == (NEVER if self.sign else ALWAYS)


def split(
    outline: Outline, given: list[Outline], truth: np.ndarray
) -> tuple[list[list[int]] | None, Outline]:
    """A table for the safe conjuncts, if one looks far ahead, and the other conjuncts for Spot.

    The table follows the safe conjuncts of what is `given` too, which may spare it most states.
    """
    safe = [part for part in conjuncts(Outline("&", (outline, *given))) if is_safe(part)]
    if not any(horizon(part) >= LONG for part in safe):
        return None, outline
    others = tuple(part for part in conjuncts(outline) if part not in safe)
    return expand(Outline("&", tuple(safe)), truth), Outline("&", others)


def expand(outline: Outline, truth: np.ndarray) -> list[list[int]]:
    """The next state for each state and letter, or -1, given the truth (letters, conditions)."""
    expansion = _Expansion(truth)
    states = [_owing((expansion.number(Timer(False, ALWAYS, outline, True)), 0, 0))]
    index = {states[0]: 0, FAILED: -1}
    rows = []
    for state in states:
        row = []
        for letter in range(len(truth)):
            after = expansion.both(*(expansion.advance(clause, letter) for clause in state))
            row.append(index.setdefault(after, len(states)))
            if row[-1] == len(states):
                states.append(after)
        rows.append(row)
        # There is room to spare, since minimising may merge states.
        if len(states) > 2 * MAX_LOCATIONS or len(states) * len(truth) > MAX_TABLE:
            raise too_large()
    return rows


class _Expansion:
    """What each part of a formula leaves to be shown after one letter."""

    def __init__(self, truth: np.ndarray) -> None:
        self.truth = truth
        self.timers: list[Timer] = []
        self.advance, self.timer = cache(self._advance), cache(self._timer)
        self.clauses: list[Clause] = []
        # For each clause its own bit, and the bits of those compared with it and that imply it.
        self.bits: dict[Clause, list[int]] = {}
        self.work = 0

    def spend(self, work: int) -> None:
        self.work += work
        if self.work > MAX_EXPANSION:
            raise too_large()

    def number(self, timer: Timer) -> int:
        """The index that a timer goes by in duties."""
        if timer not in self.timers:
            self.timers.append(timer)
        return self.timers.index(timer)

    def _advance(self, clause: Clause, letter: int) -> State:
        """What remains of a clause."""
        return self.either(*(self.timer(*duty, letter) for duty in clause))

    def progress(self, outline: Outline, sign: bool, letter: int) -> State:
        """What remains of a formula that is affirmed or, if `sign` is False, denied."""
        self.spend(1)
        op, args, low, high, condition = outline
        match op:
            case "condition":
                return MET if self.truth[letter, condition] == sign else FAILED
            case "!":
                return self.progress(args[0], not sign, letter)
            case "&" | "|":
                join = self.both if (op == "&") == sign else self.either
                return join(*(self.progress(arg, sign, letter) for arg in args))
            case "xor":
                first = [self.progress(args[0], each, letter) for each in (False, True)]
                second = [self.progress(args[1], each, letter) for each in (not sign, sign)]
                return self.both(*map(self.either, first, second))
            case "W" if high is not None:
                forms = outline._replace(op="U"), Outline("R", (NEVER, args[0]), 0, high)
                return self.progress(Outline("|", forms), sign, letter)
        release, end = (op == "R") == sign, math.inf if high is None else high
        number = self.number(Timer(release, args[0], args[1], sign))
        return self.timer(number, low, end if release else -end, letter)

    def _timer(self, number: int, low: int, strictness: float, letter: int) -> State:
        """a U[0..n] b is b | (a & X(a U[0..n-1] b)), and R is its dual."""
        release, left, right, sign = self.timers[number]
        if strictness == 0:
            return self.progress(right, sign, letter)
        either, both = (self.both, self.either) if release else (self.either, self.both)
        later = _owing((number, max(low - 1, 0), strictness + (-1 if release else 1)))
        result = both(self.progress(left, sign, letter), later)
        return result if low else either(self.progress(right, sign, letter), result)

    def either(self, *states: State) -> State:
        """The disjunction, multiplied out."""

        def two(first: State, second: State) -> State:
            self.spend(sum(map(len, first)) * len(second) + sum(map(len, second)) * len(first))
            return self.both(frozenset(_weakest(a | b) for a in first for b in second))

        return MET if MET in states else reduce(two, states) if states else FAILED

    def both(self, *states: State) -> State:
        """The conjunction, less each clause that another implies."""
        clauses = set(chain(*states))
        self.spend(len(states) + len(clauses) + 4)
        if len(clauses) < 2 or FAILED in states:
            return FAILED if FAILED in states else frozenset(clauses)
        self.join_ranges(clauses)
        for clause in clauses.difference(self.bits):
            bit = 1 << len(self.clauses)
            self.spend(len(self.clauses) // 64)
            self.bits[clause] = [bit, bit, 0]
            self.clauses.append(clause)
        present = sum(self.bits[clause][0] for clause in clauses)
        return frozenset(clause for clause in clauses if not self.is_implied(clause, present))

    def is_implied(self, clause: Clause, present: int) -> bool:
        """Whether another clause among the bits `present` implies it. Pairs are compared once."""
        bits = self.bits[clause]
        while not bits[2] & present and (fresh := present & ~bits[1]):
            self.spend(2)
            last = fresh.bit_length() - 1
            bits[1] |= 1 << last
            if _implies(self.clauses[last], clause):
                bits[2] |= 1 << last
        return bool(bits[2] & present)

    def join_ranges(self, clauses: set[Clause]) -> None:
        """Make G[2..5] a and G[4..7] a one clause, lest each pattern of triggers be a state."""
        alone = (duty for clause in clauses if len(clause) == 1 for duty in clause)
        last = None
        for duty in sorted(duty for duty in alone if self.timers[duty[0]].is_always):
            if last and last[0] == duty[0] and duty[1] <= last[2] + 1:
                clauses -= _owing(last) | _owing(duty)
                duty = *last[:2], max(last[2], duty[2])
                clauses |= _owing(duty)
            last = duty


def _owing(duty: Duty) -> State:
    return frozenset([frozenset([duty])])


def _weakest(clause: Clause) -> Clause:
    """Of duties that differ only in strictness, keep the easiest to meet."""
    return frozenset({duty[:2]: duty for duty in sorted(clause, reverse=True)}.values())


def _implies(first: Clause, second: Clause) -> bool:
    needed = {duty[:2]: duty[2] for duty in second}
    return all(duty[:2] in needed and duty[2] >= needed[duty[:2]] for duty in first)
