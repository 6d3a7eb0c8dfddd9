"""Bounds as numbers of steps, from constants and times."""

import math
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

from jaxfd.core.durations import duration_text, seconds_in
from jaxfd.logic.groups import Constants
from jaxfd.logic.limits import MAX_BOUND
from jaxfd.logic.machine import Source
from jaxfd.logic.predicates import evaluate
from jaxfd.logic.tree import Node, has_time, names, show

_EXACT: dict[str, Callable[..., Fraction]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "neg": operator.neg,
    "abs": abs,
    "min": min,
    "max": max,
}


class Scale(NamedTuple):
    """What gives a bound its value: the constants that are not traced, and a step in seconds."""

    known: dict[str, float]
    period: Fraction | None

    @classmethod
    def of(cls, source: Source, constants: Constants) -> "Scale":
        """That of a requirement."""
        known = {name: value for name, value in constants.items() if value is not None}
        return cls(known, seconds_in(source["period"]) if "period" in source else None)


def step_range(node: Node, scale: Scale) -> tuple[int, int | None]:
    """The first and the last step, counted from now, that a temporal operator looks at."""
    one_step = node.op in ("X", "Y", "rise", "fall")
    if node.bounds is None:
        return (1, 1) if one_step else (0, None)
    first, last = node.bounds
    low = _steps(first, scale)
    if last is None:
        return low, low if one_step else None
    if low > (high := _steps(last, scale)):
        raise ValueError(f"the range of {node.op}[{low}..{high}] is empty: put the smaller first")
    return low, high


def count_limit(node: Node, scale: Scale) -> float:
    """The number that a count is compared with. All negative ones are alike."""
    assert node.bounds
    limit = _value(node.bounds[0], scale)
    if not limit <= MAX_BOUND:
        raise ValueError(
            f"a count is compared with a number up to the limit of {MAX_BOUND:,}, "
            f"not {limit:g}: for a longer time, take longer steps"
        )
    return max(limit, -1.0)


def _steps(bound: Node, scale: Scale) -> int:
    steps = _value(bound, scale)
    if not (0 <= steps <= MAX_BOUND and abs(steps - round(steps)) < 1e-9):
        raise ValueError(
            f"a bound is a whole number of steps from 0 to the limit of {MAX_BOUND:,}, "
            f"not {steps:,.12g}: for a longer time, take longer steps"
        )
    return round(steps)


def _value(bound: Node, scale: Scale) -> float:
    for name in names(bound):
        if name not in scale.known:
            raise ValueError(
                f"'{name}' stands in a bound or is compared with a count, so it must be a "
                f"constant that is not traced: pass it as in {name}=10"
            )
    if not has_time(bound):
        return float(evaluate(bound, scale.known))
    if scale.period is None:
        raise ValueError(
            f"'{show(bound)}' is a time, so the length of a step is needed: give period=, "
            'as in period="5min"'
        )
    try:
        steps = _exact(bound, scale.known, scale.period)
        value = float(steps)
    except (KeyError, ValueError, ArithmeticError):
        raise ValueError(
            f"'{show(bound)}' is no finite time: join times by + -, min and max, or scale them"
        ) from None
    if steps.denominator > 1 and 0 < steps < MAX_BOUND:
        below, above = (
            f"{duration_text(n * scale.period) if n else 0} ({n:,} step{'s' * (n != 1)})"
            for n in (math.floor(steps), math.ceil(steps))
        )
        raise ValueError(
            f"'{show(bound)}' is not a whole number of steps of {duration_text(scale.period)}: "
            f"the nearest that are, are {below} and {above}"
        )
    return value


def _exact(node: Node, known: dict[str, float], period: Fraction) -> Fraction:
    """An expression with each time in steps. A number counts as its decimal digits say."""
    if node.op == "time":
        return seconds_in(node.name) / period
    timed = [has_time(arg) for arg in node.args]
    if (node.op, timed) in [("*", [True, True]), ("/", [False, True])]:
        raise ValueError
    if node.op in _EXACT or has_time(node):
        return _EXACT[node.op](*(_exact(arg, known, period) for arg in node.args))
    return Fraction(f"{float(evaluate(node, known)):.15g}")
