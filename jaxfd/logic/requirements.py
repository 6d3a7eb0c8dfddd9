"""The ways to get a monitor: from a formula, from a saved file and from HOA."""

import warnings
from collections.abc import Mapping
from typing import cast

from jaxfd.core.durations import Duration
from jaxfd.core.types import Numbers, PathLike
from jaxfd.logic.constants import read_keywords, unordered_families, untraced
from jaxfd.logic.formats.storage import read_machine, read_text
from jaxfd.logic.limits import MAX_HOA_BYTES
from jaxfd.logic.machine import Source
from jaxfd.logic.monitor import Monitor, build
from jaxfd.logic.predicates import Values
from jaxfd.logic.syntax import parse


def ltl(
    formula: str,
    *,
    assume: str | None = None,
    exclusive: bool = False,
    period: Duration | Numbers | None = None,
    constants: Mapping[str, Numbers] | None = None,
    **named: Numbers,
) -> Monitor:
    """The minimal deterministic monitor of a requirement in linear temporal logic. Needs Spot.

    The monitor enters `fault` at the first step after which no continuation satisfies
    `formula & assume`, unless that step breaks the assumption itself. A formula that can be
    violated with no such step is refused, with an example and a bounded form to use instead.

    Args:
        formula: Boolean signals and comparisons, joined by `! & | -> <-> xor`, the future
            operators `X F G U W R B` and the past ones `Y O H S`. These may be bounded, as in
            `F[0..2]`, `X[3]` and `H[0..4h]`. Also `rise(a)`, `fall(a)` and `count(a) <= 5`.
        assume: A safety formula for what the plant can do, the paper's A_G.
        exclusive: Whether at most one Boolean signal is true at a step, as with events.
        period: The time that a step takes, such as "5min". A number is a constant of that name.
        constants: Values of names in the formula, here or as keywords. Those that stand only in
            comparisons may be traced.

    Example:
        >>> room = fd.ltl("G(70 < temp < high & (heater == 1 -> F[0..2] temp > 80))", high=90)
        >>> room.locations
        ('l0', 'l1', 'l2', 'fault')
        >>> room.run({"temp": [81, 79, 79, 79], "heater": [0, 1, 0, 0]}).tolist()
        [0, 1, 2, 3]

    Reference:
        Chen and Kumar (2015), sections II-III, Definition 1 and equation (12).
    """
    parse(formula)
    source = {"formula": formula, "assume": assume, "exclusive": bool(exclusive)}
    timing, values = read_keywords(period, constants, named)
    return _monitor(source | timing, values)


def read_hoa(
    path: PathLike,
    propositions: Mapping[str, str] | None = None,
    *,
    exclusive: bool = False,
    period: Duration | Numbers | None = None,
    constants: Mapping[str, Numbers] | None = None,
    **named: Numbers,
) -> Monitor:
    """The monitor of an automaton in the Hanoi Omega-Automata format. Needs no Spot.

    The automaton must be deterministic, with acceptance `t` or (generalised) Büchi, and each
    violation must have finite evidence. The fault comes as soon as no accepted run is left.

    Args:
        path: The file, or the HOA text itself.
        propositions: The condition that a proposition stands for, by its name. One that is left
            out is a Boolean signal, unless its name is itself a comparison.
        exclusive: Whether at most one Boolean signal is true at a step, as with events.
        period: The time that a step takes, such as "5min". A number is a constant of that name.
        constants: Values of names in the conditions, here or as keywords.

    Example:
        >>> text = '''HOA: v1 Start: 0 AP: 1 "hot" Acceptance: 0 t
        ...           --BODY-- State: 0 [!0] 0 --END--'''
        >>> fd.read_hoa(text, {"hot": "temp > 90"}).edges()[:2]
        [('l0', 'temp <= 90', 'l0'), ('l0', 'temp > 90', 'fault')]

    Reference:
        Babiak et al. (2015), The Hanoi Omega-Automata Format.
    """
    text = path if isinstance(path, str) and "--BODY--" in path else read_text(path, MAX_HOA_BYTES)
    source = {"hoa": text, "propositions": dict(propositions or {}), "exclusive": bool(exclusive)}
    timing, values = read_keywords(period, constants, named)
    return _monitor(source | timing, values)


def load_monitor(path: PathLike) -> Monitor:
    """Read a file of `Monitor.save`. Needs no Spot, runs no code, and refuses a damaged file.

    Example:
        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "cool.json")
        ...     fd.Monitor([("ok", "temp < high", "ok")], high=90).save(path)
        ...     fd.load_monitor(path).constants
        {'high': 90.0}
    """
    machine = read_machine(path)
    return Monitor._of(machine, cast(Values, machine.constants))  # a file holds none that is traced


def _monitor(source: Source, constants: Values) -> Monitor:
    machine = build(source, untraced(constants))
    unordered_families(machine)  # refuses now what `valid` could not judge later
    monitor = Monitor._of(machine, constants)
    faults = monitor.table[: monitor.fault] == monitor.fault
    if not faults.any():
        warnings.warn("this requirement can never be violated: P(fault) is 0", stacklevel=3)
    elif (monitor.table[0] >= monitor.fault).all():
        warnings.warn("this requirement can never be met: it fails at step 0", stacklevel=3)
    return monitor
