"""The heuristic of Lin, Garcia and Yoo, section IV, and local searches for pools that are large."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from jaxfd.select.exact import options, undominated
from jaxfd.select.ledger import Ledger
from jaxfd.select.problem import Cost, Goal, Problem
from jaxfd.select.study import Module, Subset, columns, part

Rule = Literal["myopic", "projected"]

MOST_COPIES = 1000
"""The largest k, for a free sensor or a problem with no budget."""


class GreedyStep(NamedTuple):
    """One pick, and the platform's cost, scores and loss after it.

    `copies` and `projected_loss` are k* and the loss of equation (17), or None in a myopic pick.
    """

    sensor: str
    rule: Rule
    copies: int | None
    projected_loss: float | None
    cost: float
    scores: tuple[float, ...]
    loss: float


class _Addition(NamedTuple):
    """A sensor that could be added, where its module's targets are, and the outcome."""

    sensor: str
    targets: list[int]
    cost: float
    scores: np.ndarray


def greedy(problem: Problem, ledger: Ledger) -> tuple[Subset, tuple[GreedyStep, ...]]:
    """Add sensors one at a time. Gives the best platform on the way, and the steps."""
    goal, path, steps = problem.goal, [problem.required], []
    scores = ledger.estimates(path).scores[0]
    while additions := _additions(problem, ledger, path[-1]):
        pick = None
        if path[-1] and not goal.unbounded(scores).any():
            pick = _projected_pick(problem, scores, problem.cost(path[-1]), additions)
        if pick is None:
            unmet = goal.unbounded(scores) if goal.unbounded(scores).any() else goal.broken(scores)
            useful = [each for each in additions if not path[-1] or unmet[each.targets].any()]
            if not useful:
                break
        chosen, copies, projected = pick or (_myopic_pick(goal, useful), None, None)
        scores, loss = chosen.scores, float(goal.loss(chosen.scores, chosen.cost))
        rule: Rule = "projected" if pick else "myopic"
        after = chosen.cost, tuple(scores.tolist()), loss
        steps.append(GreedyStep(chosen.sensor, rule, copies, projected, *after))
        path.append(problem.platform([*path[-1], chosen.sensor]))
    return _best(problem, ledger, path), tuple(steps)


def _additions(problem: Problem, ledger: Ledger, platform: Subset) -> list[_Addition]:
    """Each sensor that the budget still allows, equation (15), in the pool's order."""
    homes = {name: module for module, names in problem.free.items() for name in names}
    names = [name for name in problem.platform(homes) if name not in platform]
    names = [name for name in names if problem.affords(problem.cost([*platform, name]))]
    scores = ledger.estimates([(*platform, name) for name in names]).scores
    return [
        _Addition(name, columns(problem.study, homes[name]), problem.cost([*platform, name]), row)
        for name, row in zip(names, scores, strict=True)
    ]


def _myopic_pick(goal: Goal, additions: list[_Addition]) -> _Addition:
    """Equation (14). The fewest infinite scores win, and then the loss of the others."""

    def rank(each: _Addition) -> tuple[int, float]:
        infinite = goal.unbounded(each.scores)
        return infinite.sum(), float(goal.loss(np.where(infinite, 0, each.scores), each.cost))

    return min(additions, key=rank)


def projected_scores(now: np.ndarray, added: np.ndarray, copies: np.ndarray) -> np.ndarray:
    """Equation (16), as (copies, targets). From a score of 0 or infinity, copies add nothing."""
    usable = (now > 0) & np.isfinite(now)
    with np.errstate(over="ignore"):
        ratio = np.divide(added, now, out=np.ones_like(now), where=usable)
        return added * ratio ** (copies[:, None] - 1)


def _projected_pick(
    problem: Problem, scores: np.ndarray, cost: float, additions: list[_Addition]
) -> tuple[_Addition, int, float] | None:
    """Equation (17): the sensor, its k* and its projected loss. None if no k is defined.

    A sensor answers only for the limits of its own module. Where those are met already, it must
    also promise a lower loss.
    """
    goal, copies, picks = problem.goal, np.arange(1, MOST_COPIES + 1), []
    for each in additions:
        projected = projected_scores(scores, each.scores, copies)
        costs = cost + copies * problem.costs[each.sensor]
        with np.errstate(over="ignore"):
            losses = goal.loss(projected, costs)
        defined = problem.affords(costs) & ~goal.broken(projected)[:, each.targets].any(axis=1)
        if not goal.broken(scores)[each.targets].any():
            defined &= losses < goal.loss(scores, cost)
        if defined.any():
            k = np.flatnonzero(defined)[_first_least(losses[defined])]
            picks.append((each, int(copies[k]), float(losses[k])))
    return picks[_first_least(np.array([pick[2] for pick in picks]))] if picks else None


def _first_least(losses: np.ndarray) -> int:
    """Rounding decides no tie, such as those among the many copies of a free sensor."""
    return int(np.argmax(losses <= losses.min() * (1 + 1e-9)))


def _best(problem: Problem, ledger: Ledger, platforms: list[Subset]) -> Subset:
    """The platform nearest to the limits, and of those that meet them the one of least loss."""
    scores = ledger.estimates(platforms).scores
    costs = np.array([problem.cost(platform) for platform in platforms])
    ranks = (costs, problem.goal.loss(scores, costs), problem.goal.excess(scores))
    return platforms[np.lexsort(ranks)[0]]


def _neighbours(
    problem: Problem, platform: Subset, free: list[str], swaps: bool
) -> Iterator[Subset]:
    """The affordable platforms one sensor away: with one more or less, or with one exchanged."""
    used = set(platform)
    changes = [{name} for name in free]
    if swaps:
        changes = [{old, new} for old in free if old in used for new in free if new not in used]
    for change in changes:
        if problem.affords(problem.cost(used ^ change)):
            yield problem.platform(used ^ change)


def descend(problem: Problem, ledger: Ledger, platform: Subset) -> Subset:
    """Add, drop or exchange one sensor at a time, for as long as that improves the platform."""
    free = [name for names in problem.free.values() for name in names]
    while True:
        for swaps in (False, True):
            best = _best(problem, ledger, [platform, *_neighbours(problem, platform, free, swaps)])
            if best != platform:
                break
        else:
            return platform
        platform = best


def explore_front(problem: Problem, ledger: Ledger, module: Module, most: int) -> None:
    """Score the neighbours of a module's front until it stands still, or about `most` are."""
    seen = ledger.requested[module]
    ledger.estimate(module, [part(problem.required, module)])
    expanded: set[Subset] = set()
    while len(seen) < most:
        front = undominated(options(problem, ledger, module, _performance, list(seen)))
        if not (new := [option.sensors for option in front if option.sensors not in expanded]):
            return
        expanded.add(new[-1])
        whole = problem.platform([*new[-1], *problem.required])
        near = _neighbours(problem, whole, problem.free[module], swaps=False)
        ledger.estimate(module, [part(platform, module) for platform in near])


def _performance(goal: Goal, scores: np.ndarray, cost: Cost) -> np.ndarray:
    """The weighted scores, kept finite so that a search can start from a blind platform."""
    return goal.loss(np.minimum(scores, 1e9), 0)
