"""The only code that imports Spot: a script that reads jobs as JSON and answers in JSON.

Spot cannot be interrupted, and a short formula can ask it for 2^40 states. So it runs in a process
of its own, under limits on memory and processor time. Nothing of jaxfd is imported here.
"""

from __future__ import annotations

import json
import resource
import sys
from contextlib import suppress
from functools import cache, reduce
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # `main` imports Spot, once it knows where to look
    import buddy
    import spot

    from jaxfd.core.types import Json

# Relabelling would forget how the conditions exclude each other, and semantic implication checks
# take most of the time on a long bound.
OPTIONS = "relabel-bool=0,relabel-overlap=0,tls-impl=1"


class Translator:
    """Spot over an alphabet of numbered letters, whose binary digits are its propositions."""

    def __init__(self, conditions: list[str]) -> None:
        """Each condition is a string with a 0 or a 1 for each letter."""
        self.letters = len(conditions[0])
        self.bits = (self.letters - 1).bit_length()
        self.owner = spot.make_twa_graph()  # keeps the propositions registered
        self.variables = [self.owner.register_ap(f"p{bit}") for bit in range(self.bits)]
        self.conditions = [spot.bdd_to_formula(self.bdd(truth)) for truth in conditions]

    def bdd(self, truth: str, bit: int = 0) -> buddy.bdd:
        """The decision diagram of a truth table, from digit `bit` on."""
        # Spare numbers repeat the last letter, so that every valuation can happen.
        truth = truth.ljust(2 ** (self.bits - bit), truth[-1])
        if "0" not in truth or "1" not in truth:
            return buddy.bddtrue if truth[0] == "1" else buddy.bddfalse
        half = len(truth) // 2
        low, high = self.bdd(truth[:half], bit + 1), self.bdd(truth[half:], bit + 1)
        return buddy.bdd_ite(buddy.bdd_ithvar(self.variables[bit]), high, low)

    def members(self, bdd: buddy.bdd, bit: int = 0) -> list[int]:
        """The numbers, counted from digit `bit` on, that satisfy a decision diagram."""
        size = 2 ** (self.bits - bit)
        if bdd == buddy.bddtrue or bdd == buddy.bddfalse:
            return list(range(size)) if bdd == buddy.bddtrue else []
        low = high = bdd
        if buddy.bdd_var(bdd) == self.variables[bit]:
            low, high = buddy.bdd_low(bdd), buddy.bdd_high(bdd)
        return self.members(low, bit + 1) + [size // 2 + i for i in self.members(high, bit + 1)]

    def formula(self, written: Json) -> spot.formula:
        """Spot's formula for one in normal form. A bounded U, W or R is unrolled step by step."""
        if isinstance(written, int):
            return self.conditions[written]
        make, (op, operands, low, high) = spot.formula, written
        args = [self.formula(operand) for operand in operands]
        match op:
            case "&" | "|":
                return (make.And if op == "&" else make.Or)(args)
            case "!" | "xor":
                return (make.Not if op == "!" else make.Xor)(*args)
        left, right = args
        either, both = (make.And, make.Or) if op == "R" else (make.Or, make.And)
        if high is None:
            result = getattr(make, op)(left, right)
        else:
            result = either([left, right]) if op == "W" else right
            for _ in range(high - low):
                result = either([right, both([left, make.X(result)])])
        for _ in range(low):
            result = both([left, make.X(result)])
        return result

    def automaton(self, table: list[list[int]]) -> spot.twa_graph:
        """Spot's automaton for a table of next states."""
        automaton, bdd = spot.make_twa_graph(), cache(self.bdd)
        automaton.copy_ap_of(self.owner)
        automaton.new_states(len(table))
        automaton.set_init_state(0)
        for source, row in enumerate(table):
            for target in set(row) - {-1}:
                automaton.new_edge(source, target, bdd("".join("01"[t == target] for t in row)))
        return automaton

    def monitor(self, formula: spot.formula, others: list[spot.twa_graph]) -> spot.twa_graph:
        """The minimal deterministic automaton of the prefixes that can still satisfy them all."""
        kind = ("monitor", "det") if formula.is_syntactic_safety() else ("low", "any")
        first = spot.translate(formula, *kind, xargs=OPTIONS)
        result = spot.postprocess(reduce(spot.product, others, first), "monitor", "det")
        if not (result.acc().is_t() and spot.is_deterministic(result)):
            raise RuntimeError("Spot did not return a deterministic monitor")
        return result

    def lasso(self, monitor: spot.twa_graph, violation: spot.formula) -> list[list[int]] | None:
        """The letters of a violation that the monitor never rejects: a prefix and a cycle."""
        word = monitor.intersecting_word(spot.translate(violation, "low", "any", xargs=OPTIONS))
        if not word:
            return None
        word.simplify()
        parts = word.prefix, word.cycle
        return [[min(self.members(c)[0], self.letters - 1) for c in part] for part in parts]

    def table(self, monitor: spot.twa_graph) -> list[list[int]]:
        """The next state for each state and letter, or -1. The initial state becomes state 0."""
        initial = monitor.get_init_state_number()
        number = {0: initial, initial: 0}
        members = cache(self.members)
        rows = [[-1] * 2**self.bits for _ in range(monitor.num_states())]
        for edge in monitor.edges():
            row, target = rows[number.get(edge.src, edge.src)], number.get(edge.dst, edge.dst)
            for letter in members(edge.cond):
                row[letter] = target
        return [row[: self.letters] for row in rows]

    def answer(self, job: Json) -> list[list[int]] | None:
        """The "monitor" of the words that satisfy a formula and pass a table, or a "lasso"."""
        formula = self.formula(job["formula"])
        given = [self.automaton(job["table"])] if job["table"] else []
        if job["kind"] == "lasso":
            return self.lasso(given[0], formula)
        monitor = self.monitor(formula, given)
        if monitor.num_states() > job["max_states"]:
            raise MemoryError
        return self.table(monitor)


def restrict(kind: int, amount: int) -> None:
    """Lower a limit of this process."""
    amount = min(n for n in (amount, *resource.getrlimit(kind)) if n != resource.RLIM_INFINITY)
    resource.setrlimit(kind, (amount, amount))


def main() -> dict[str, Json]:
    """Do the jobs on standard input."""
    global buddy, spot
    job = json.load(sys.stdin)
    sys.path[:] = job["path"]
    try:
        import buddy
        import spot
        from spot import postprocess, translate  # noqa: F401
    except Exception as error:  # an unrelated package of the same name may fail in any way
        return {"missing": str(error)}
    restrict(resource.RLIMIT_CORE, 0)
    restrict(resource.RLIMIT_CPU, max(each["seconds"] for each in job["jobs"]))
    translators = [Translator(each["conditions"]) for each in job["jobs"]]
    with suppress(FileNotFoundError):  # only Linux limits memory; elsewhere the time limit serves
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        restrict(resource.RLIMIT_AS, used + job["bytes"])
    pairs = zip(translators, job["jobs"], strict=True)
    return {"answers": [one.answer(each) for one, each in pairs]}


if __name__ == "__main__":
    print(json.dumps(main()))
