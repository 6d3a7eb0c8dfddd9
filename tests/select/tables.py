"""Studies whose scores are looked up in a table, and plain references for the searches."""

import math
from itertools import combinations

import numpy as np

import jaxfd as fd


def subsets(names):
    return [each for size in range(len(names) + 1) for each in combinations(names, size)]


class TableStudy:
    """Scores from a function of a module's index and a platform. It records what it is asked."""

    chunk = 3

    def __init__(self, costs, modules, score, error=0.0, fingerprint="table"):
        self.costs, self.modules = costs, [fd.Module(*map(tuple, each)) for each in modules]
        self.targets = sorted(target for module in self.modules for target in module.targets)
        self.score, self.error, self.fingerprint, self.asked = score, error, fingerprint, []

    def estimate(self, module, platforms):
        self.asked += [(module.targets, platform) for platform in platforms]
        scores = self.look_up(module, platforms)
        return fd.Estimates(scores, np.full(scores.shape, self.error), np.full(scores.shape, 0.5))

    def look_up(self, module, platforms):
        index = self.modules.index(module)
        return np.array([self.score(index, platform) for platform in platforms], float)

    def fresh(self):
        def worse(index, platform):
            return np.add(self.score(index, platform), 0.01)

        return TableStudy(self.costs, self.modules, worse, self.error)

    def scores(self, platform):
        found = {}
        for index, module in enumerate(self.modules):
            own = tuple(name for name in module.sensors if name in platform)
            found |= zip(module.targets, self.score(index, own), strict=True)
        return [float(found[target]) for target in self.targets]

    def cost(self, platform):
        return sum(self.costs[name] for name in platform)


class ScreenedStudy(TableStudy):
    def floors(self, module, platforms, shares):
        return np.minimum(self.look_up(module, platforms), 2) * np.array(shares)[:, None] ** 1.2


def random_problem(seed, sensors=8):
    """Scores that tend to fall as sensors are added, but often rise, and may be 0 or infinite."""
    random = np.random.default_rng(seed)
    names = [f"s{i}" for i in range(sensors)]
    costs = dict(zip(names, random.integers(0, 7, sensors).tolist(), strict=True))
    count = random.integers(1, 4)
    home = random.integers(count, size=sensors)
    modules = [
        (
            [name for name, at in zip(names, home, strict=True) if at == i],
            [f"{letter}{i}" for letter in "gf"[: random.integers(1, 3)]],
        )
        for i in range(count)
    ]
    table = {}
    for i, (own, targets) in enumerate(modules):
        gains = dict(zip(own, random.uniform(0.2, 1, (len(own), len(targets))), strict=True))
        for platform in subsets(own):
            trend = math.prod((gains[name] for name in platform), start=np.ones(len(targets)))
            odd = random.choice([0, 1, np.inf], len(targets), p=[0.02, 0.95, 0.03])
            table[i, platform] = trend * random.uniform(0.6, 1.4, len(targets)) * odd
        if seed % 3 == 0:
            table[i, ()] = np.full(len(targets), np.inf)
    kind = ScreenedStudy if seed % 2 else TableStudy
    study = kind(costs, modules, lambda i, platform: table[i, platform], random.uniform(0, 0.05))
    fixed = random.permutation(names).tolist()
    targets = len(study.targets)
    return study, {
        "weights": (random.uniform(5, 40, targets) * (random.random(targets) > 0.1)).tolist(),
        "limits": np.where(random.random(targets) < 0.5, random.random(targets), np.inf).tolist(),
        "budget": int(random.integers(6, 25)),
        "cost_weight": float(random.choice([0, 0.5, 1, 1])),
        "require": fixed[: random.integers(2)],
        "forbid": fixed[1 : random.integers(1, 3)],
    }


def loss(scores, cost, weights, cost_weight=1, **_):
    return sum(w * x for w, x in zip(weights, scores, strict=True) if w) + cost_weight * cost


def fails(scores, weights, limits, **_):
    """For each target, whether its score is over its limit or makes the loss infinite."""
    each = zip(scores, weights, limits, strict=True)
    return [x > limit or (x == math.inf and w > 0) for x, w, limit in each]


def allowed(study, budget=math.inf, require=(), forbid=(), **_):
    return [
        platform
        for platform in subsets(list(study.costs))
        if study.cost(platform) <= budget
        and {*require} <= {*platform}
        and not {*forbid} & {*platform}
    ]


def brute_force(study, options):
    """Every feasible platform as (loss, cost, sensors), best first."""
    rows = [(study.scores(p), study.cost(p), p) for p in allowed(study, **options)]
    feasible = [row for row in rows if not any(fails(row[0], **options))]
    return sorted((loss(scores, cost, **options), cost, p) for scores, cost, p in feasible)


def plain_greedy(study, options):
    """Equations (14)-(17) by loops. Gives (sensor, k* or None) for each pick."""
    weights, limits, budget = options["weights"], options["limits"], options["budget"]
    own = {
        name: [study.targets.index(target) for target in module.targets]
        for module in study.modules
        for name in module.sensors
    }

    def infinite(scores):
        each = zip(scores, weights, limits, strict=True)
        return [x == math.inf and (w > 0 or limit < math.inf) for x, w, limit in each]

    def myopic(name):
        scores = study.scores([*chosen, name])
        finite = [0 if x == math.inf else x for x in scores]
        return sum(infinite(scores)), loss(finite, cost + study.costs[name], **options)

    def projections(name):
        added, met = study.scores([*chosen, name]), not any(unmet[i] for i in own[name])
        scores = added
        for k in range(1, 1001):
            price = cost + k * study.costs[name]
            if price > budget:
                return
            value = loss(scores, price, **options)
            defined = not any(fails(scores, **options)[i] for i in own[name])
            if defined and (not met or value < loss(now, cost, **options)):
                yield value, pool.index(name), k
            each = zip(scores, added, now, strict=True)
            scores = [x * (a / b) if 0 < b < math.inf else x for x, a, b in each]

    chosen, picks = list(options["require"]), []
    while True:
        now, cost = study.scores(chosen), study.cost(chosen)
        unmet = infinite(now) if any(infinite(now)) else fails(now, **options)
        pool = [name for name in study.costs if name not in [*chosen, *options["forbid"]]]
        pool = [name for name in pool if cost + study.costs[name] <= budget]
        usable = pool if chosen and not any(infinite(now)) else []
        if projected := [each for name in usable for each in projections(name)]:
            least = min(projected)[0] * (1 + 1e-9)
            _, index, k = next(each for each in projected if each[0] <= least)
            picks.append((pool[index], k))
        elif useful := [name for name in pool if not chosen or any(unmet[i] for i in own[name])]:
            picks.append((min(useful, key=myopic), None))
        else:
            return picks
        chosen.append(picks[-1][0])
