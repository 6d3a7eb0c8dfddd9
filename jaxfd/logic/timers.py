"""Safety formulas with long bounds, expanded with counters instead of being unrolled.

Spot knows F[0..n] only as n nested X, and compares those in pairs: 600 MB for n = 1,000. Here a
state is what remains to be shown (formula progression), and of two deadlines for the same thing
only the stricter is kept. That takes time linear in n. Spot then minimises the result.
"""

import math
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from jaxfd.logic.limits import MAX_EXPANSION, check_size, too_large

Outline = Any  # a condition's number, or [operator, bounds, *operands]
LONG = 16  # shorter bounds are left to Spot
TOO_LONG = 300  # longer ones are past its budget

# A duty is a timer that has to hold from the next step: {(timer, steps until its range opens):
# strictness}. A state is a list of alternatives, each a dict of duties that must all be met.
State = list[dict[tuple[int, int], float]]


class Timer(NamedTuple):
    """`left U right`, or its dual `left R right`, within a range. An endless U is weak."""

    release: bool
    left: Any
    right: Any


def split(outline: Outline, truth: np.ndarray) -> tuple[list[list[int]] | None, Outline]:
    """A table for the conjuncts that are safe and have a long bound, and the others for Spot."""
    timed: list[Outline] = []
    others: list[Outline] = []
    for part in conjuncts(outline):
        (timed if longest(part) >= LONG and is_safe(part)[True] else others).append(part)
    try:
        return expand(timed, truth) if timed else None, ["&", None, *others]
    except ValueError:  # Spot merges more states on the way, and takes many letters at once
        if longest(outline) > TOO_LONG:
            raise
        return None, outline


def longest(outline: Outline) -> int:
    """The largest bound."""
    if isinstance(outline, int):
        return 0
    return max([*filter(None, outline[1] or ()), *map(longest, outline[2:])])


def operand_signs(op: str, count: int) -> list[set[bool]]:
    """For each operand, whether the operator passes an affirmation on (True), denies, or both."""
    special = {"!": [{False}], "->": [{False}, {True}], "B": [{True}, {False}]}
    return special.get(op, [{True, False} if op in ("<->", "xor") else {True}] * count)


def conjuncts(outline: Outline) -> list[Outline]:
    """The parts that must all hold, with G taken into each."""
    match outline:
        case ["&", _, *operands]:
            return [part for operand in operands for part in conjuncts(operand)]
        case ["G", [0, None], operand]:
            return [["G", [0, None], part] for part in conjuncts(operand)]
    return [outline]


def is_safe(outline: Outline) -> dict[bool, bool]:
    """Whether a formula (True) and its negation (False) are free of unbounded eventualities."""
    if isinstance(outline, int):
        return {True: True, False: True}
    op, bounds, *operands = outline
    below = list(zip(map(is_safe, operands), operand_signs(op, len(operands)), strict=True))
    endless = bounds is not None and op != "X" and bounds[1] is None
    return {
        sign: not (endless and (op in ("F", "U")) == sign)
        and all(safe[sign == same] for safe, signs in below for same in signs)
        for sign in (True, False)
    }


def expand(parts: list[Outline], truth: np.ndarray) -> list[list[int]]:
    """The next state for each state and letter, or -1, given the truth (letters, conditions)."""
    expansion = _Expansion(truth)
    whole = expansion.term(["X", [0, None], ["&", None, *parts]], True)
    states: list[State] = [[{(whole[1], 0): 0}]]
    index = {_key(states[0]): 0, _key([]): -1}
    rows = []
    for state in states:
        row = []
        for letter in range(len(truth)):
            after = expansion.advance(state, letter)
            row.append(index.setdefault(_key(after), len(states)))
            if row[-1] == len(states):
                states.append(after)
        rows.append(row)
        check_size(len(states), len(truth))
    return rows


def _key(state: State) -> frozenset[Any]:
    return frozenset(frozenset(duties.items()) for duties in state)


class _Expansion:
    """Terms in negation normal form, and what each leaves to be shown after one letter."""

    def __init__(self, truth: np.ndarray) -> None:
        self.truth = truth
        self.timers: list[Timer] = []
        self.terms: dict[tuple[str, bool], Any] = {}
        self.known: dict[tuple[int, int, float, int], State] = {}
        self.work = 0

    def spend(self, work: int) -> None:
        self.work += work
        if self.work > MAX_EXPANSION:
            raise too_large()

    def term(self, outline: Outline, sign: bool) -> Any:
        """("condition", number, sign), ("timer", number, low, strictness), or & or | of terms."""
        key = repr(outline), sign
        if key not in self.terms:
            self.terms[key] = self.new_term(outline, sign)
        return self.terms[key]

    def new_term(self, outline: Outline, sign: bool) -> Any:
        if isinstance(outline, int):
            return "condition", outline, sign
        op, bounds, *args = outline
        true, first, last = ["&", None], (args or [None])[0], (args or [None])[-1]
        match op:
            case "&" | "|":
                return "&" if (op == "&") == sign else "|", *(self.term(a, sign) for a in args)
            case "!":
                return self.term(first, not sign)
            case "->":
                return self.term(["|", None, ["!", None, first], last], sign)
            case "<->" | "xor":
                same = (op == "<->") == sign
                cases = [
                    ("&", self.term(first, s), self.term(last, s == same)) for s in (True, False)
                ]
                return "|", *cases
            case "X" | "F":
                return self.term(["U", bounds if op == "F" else bounds[:1] * 2, true, last], sign)
            case "G":
                return self.term(["R", bounds, ["|", None], last], sign)
            case "B":
                return self.term(["R", bounds, first, ["!", None, last]], sign)
            case "W" if bounds[1] is not None:
                return self.term(
                    ["|", None, ["U", bounds, *args], ["G", [0, bounds[1]], first]], sign
                )
        release, high = (op == "R") == sign, math.inf if bounds[1] is None else bounds[1]
        self.timers.append(Timer(release, self.term(first, sign), self.term(last, sign)))
        return "timer", len(self.timers) - 1, bounds[0], high if release else -high

    def advance(self, state: State, letter: int) -> State:
        """What remains of a state."""
        alternatives = []
        for duties in state:
            after = [self.timer(*duty, strictness, letter) for duty, strictness in duties.items()]
            alternatives += reduce(self.both, after) if after else [{}]
        return self.either(alternatives)

    def progress(self, term: Any, letter: int) -> State:
        """What remains of a term."""
        self.spend(1)
        kind, *args = term
        if kind == "condition":
            return [{}] if self.truth[letter, args[0]] == args[1] else []
        if kind == "timer":
            return self.timer(args[0], args[1], args[2], letter)
        parts = [self.progress(arg, letter) for arg in args]
        return reduce(self.both, parts, [{}]) if kind == "&" else self.either(*parts)

    def timer(self, number: int, low: int, strictness: float, letter: int) -> State:
        """a U[0..n] b is b | (a & X(a U[0..n-1] b)), and R is its dual."""
        key = number, low, strictness, letter
        if key not in self.known:
            self.spend(8)
            release, left, right = self.timers[number]
            either, both = (self.both, self.either) if release else (self.either, self.both)
            later: State = [{(number, max(low - 1, 0)): strictness + (-1 if release else 1)}]
            if strictness == 0:
                result = self.progress(right, letter)
            else:
                result = both(self.progress(left, letter), later)
                result = result if low else either(self.progress(right, letter), result)
            self.known[key] = result
        return self.known[key]

    def both(self, first: State, second: State) -> State:
        self.spend(len(first) * len(second) + 1)
        merged = []
        for a in first:
            for b in second:
                merged.append(a | {duty: max(s, a.get(duty, s)) for duty, s in b.items()})
        return self.either(merged) if len(merged) > 1 else merged

    def either(self, *states: State) -> State:
        """All alternatives but those that ask for more than another does."""
        kept: State = []
        for duties in (duties for state in states for duties in state):
            self.spend(2 * len(kept))
            if not any(_implies(duties, other) for other in kept):
                kept = [*(other for other in kept if not _implies(other, duties)), duties]
        return kept


def _implies(first: dict[Any, float], second: dict[Any, float]) -> bool:
    return all(duty in first and first[duty] >= strictness for duty, strictness in second.items())
