"""Bounded LTL by its definition, sharing nothing with jaxfd."""

from functools import cache
from itertools import accumulate, product

import jax
import numpy as np
from scipy.ndimage import maximum_filter1d, minimum_filter1d

LETTERS = list(product([False, True], [0.0, 1.0, 2.0]))  # the values of a and x
ATOMS = {
    "a": lambda a, x: a,
    "x > 1": lambda a, x: x > 1,
    "1 <= x": lambda a, x: x >= 1,
    "x != 1": lambda a, x: x != 1,
    "2 * x < 2": lambda a, x: x < 1,
}
BOOLEAN = {
    "&": np.logical_and,
    "|": np.logical_or,
    "->": lambda p, q: ~p | q,
    "<->": np.equal,
    "xor": np.not_equal,
}


def random_formula(rng, horizon, depth=3):
    """Text, and a function of (a, x, step) for words on the rows of a and x."""
    if depth == 0:
        text = rng.choice(list(ATOMS))
        return text, lambda a, x, t: ATOMS[text](a[:, t], x[:, t])
    op = rng.choice([*BOOLEAN, "!", *"XFGUWRB"])
    high = rng.randint(min(horizon, 1), horizon) if op in "XFGUWRB" else 0
    low = rng.randint(0, high)
    (first, f), (second, g) = (random_formula(rng, horizon - high, depth - 1) for _ in range(2))

    def holds(a, x, t):
        p, q = (np.array([h(a, x, t + k) for k in range(high + 1)]) for h in (f, g))

        def until(p, q):
            return np.any([q[k] & p[:k].all(axis=0) for k in range(low, high + 1)], axis=0)

        if op in BOOLEAN:
            return BOOLEAN[op](p[0], q[0])
        return {
            "!": ~p[0],
            "X": p[high],
            "F": p[low:].any(axis=0),
            "G": p[low:].all(axis=0),
            "U": until(p, q),
            "W": until(p, q) | p.all(axis=0),
            "R": ~until(~p, ~q),
            "B": ~until(~p, q),
        }[op]

    symbol = op + ("" if op not in "XFGUWRB" else f"[{high}]" if op == "X" else f"[{low}..{high}]")
    return (f"{symbol}({first})" if op in "!XFG" else f"({first}) {symbol} ({second})"), holds


@cache
def all_words(length):
    """The signals a and x of every word, one a row, in lexicographic order."""
    words = np.array(list(product(LETTERS, repeat=length)))
    return words[..., 0].astype(bool), words[..., 1]


def hopeless(holds, horizon, length, always):
    """For each word and step, whether no continuation satisfies a formula."""
    n, (a, x) = len(LETTERS), all_words(length)
    if always:  # a word can go on forever if its last window leads to a cycle of good windows
        good = holds(*all_words(horizon + 1), 0)
        live = np.ones(n**horizon, bool)
        for _ in range(len(live)):
            live = (good & np.tile(live, n)).reshape(-1, n).any(axis=1)
        fine = np.all([holds(a, x, t) for t in range(length - horizon)], axis=0)
        fine &= np.tile(live, n ** (length - horizon))
    else:
        fine = holds(a, x, 0)
    prefixes = [fine.reshape(n ** (t + 1), -1).any(axis=1) for t in range(length)]
    return ~np.stack([np.repeat(p, len(fine) // len(p)) for p in prefixes], axis=1)


def run(monitor, signals):
    """`monitor.run`, but with the table followed in NumPy, so that less is compiled."""
    letters = np.asarray(jax.jit(monitor.letter)({k: np.array(v) for k, v in signals.items()}))
    return _follow(monitor, letters)


def follow(monitor, length):
    """The locations of a monitor on `all_words(length)`."""
    a, x = np.transpose(LETTERS)
    letters = np.asarray(monitor.letter({"a": a, "x": x}))
    return _follow(monitor, np.array(list(product(letters, repeat=length))))


def _follow(monitor, letters):
    path = accumulate(letters.T, lambda at, now: monitor.table[at, now], initial=monitor.initial)
    return np.transpose(list(path)[1:])


def is_minimal(monitor):
    """Whether some word tells each pair of locations apart."""
    kind = np.maximum(np.arange(len(monitor.locations)) - monitor.fault, -1)
    apart = kind[:, None] != kind
    while (more := apart[monitor.table[:, None], monitor.table].any(axis=-1) & ~apart).any():
        apart |= more
    return (apart | np.eye(len(apart), dtype=bool)).all()


class Verdicts:
    """A formula on long words: for each start, the step that shows it true, or false."""

    def __init__(self, true, false):
        self.true, self.false = true, false

    @classmethod
    def of(cls, signal):
        steps = np.arange(signal.shape[1])
        return cls(np.where(signal, steps, np.inf), np.where(signal, np.inf, steps))

    def __invert__(self):
        return Verdicts(self.false, self.true)

    def __and__(self, other):
        return Verdicts(np.maximum(self.true, other.true), np.minimum(self.false, other.false))

    def __rshift__(self, other):
        return ~(self & ~other)

    def G(self, low, high):
        ends = [(0, 0), (0, 0), (0, high)]
        true, false = np.pad([self.true, self.false], ends, constant_values=np.inf)[..., low:]
        size, steps = high - low + 1, self.true.shape[1]
        latest = maximum_filter1d(true, size, origin=-(size // 2))  # over windows that start here
        earliest = minimum_filter1d(false, size, origin=-(size // 2))
        return Verdicts(latest[:, :steps], earliest[:, :steps])

    def F(self, low, high):
        return ~(~self).G(low, high)
