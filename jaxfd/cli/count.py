"""`jaxfd count`."""

import argparse
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

import jaxfd as fd
from jaxfd.cli.log_command import Columns, LogCommand, Totals, Where, configure_log, describe
from jaxfd.cli.output import plural, shortest
from jaxfd.cli.plants import configure_plant, for_each, names, numbers, read_plant
from jaxfd.core.names import suggest
from jaxfd.core.status import Status
from jaxfd.detect.results import Trace
from jaxfd.events.sensor import on_plant
from jaxfd.io.form import LogFormat
from jaxfd.io.logs import LogEntry, SymbolReader

HELP = "count the special events of an event plant, from a log of its sensors' symbols"


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments."""
    parser.add_argument("plant", metavar="PLANT.csv", help="the automaton: a table or a .fsm file")
    configure_plant(parser)
    parser.add_argument(
        "--use", type=names, metavar="s1,s2", help="the sensors (default: all on this plant)"
    )
    parser.add_argument(
        "--tolerance",
        type=numbers,
        default=[0.25],
        metavar="P",
        help="count when P(fault) passes 1 - P: one, or one for each special event (default: 0.25)",
    )
    parser.add_argument(
        "--column", default="symbol", metavar="NAME", help="of the symbols (default: symbol)"
    )
    configure_log(parser)
    parser.set_defaults(run=lambda args: _Count(args).run())


@dataclass(kw_only=True)
class _CountTotals(Totals):
    sensors: list[str]
    ignored: int = 0  # symbols of the other sensors
    latest: dict[str, Where | None] = field(default_factory=dict)  # where each count last rose
    counts: dict[str, int | None] = field(default_factory=dict)
    p_fault: dict[str, float] = field(default_factory=dict)
    silent: list[str]  # sensors that have yet to report


class _Count(LogCommand):
    reader_type = SymbolReader
    totals: _CountTotals
    trace: Trace

    def __init__(self, args: argparse.Namespace):
        tolerances = for_each(args.tolerance, args.special, "--tolerance")
        self.tolerance = dict(zip(args.special, tolerances, strict=True))
        files = args.plant, args.sensors
        super().__init__(args, LogFormat(args.column), {"tolerance": self.tolerance}, files)
        plant = read_plant(args.plant, args)
        self.pool = pool = fd.read_sensors(args.sensors, decimal=args.decimal)
        for name in args.use or ():
            if name not in pool:
                hint = suggest(name, list(pool))
                raise ValueError(f"{args.sensors} has no sensor {name!r}. {hint}")
        chosen = [name for name in pool if name in (args.use or on_plant(pool, plant))]
        sensors = [pool[name] for name in chosen]
        self.counter = fd.WindowDiagnoser(plant, sensors, args.special, self.tolerance)
        self.symbols = list(dict.fromkeys(y for sensor in sensors for y in sensor.symbols))
        self.unused = {y for sensor in pool.values() for y in sensor.symbols} - {*self.symbols}
        self.totals = _CountTotals(sensors=chosen, silent=chosen)

    def build(self, first_batch: list[LogEntry]) -> fd.WindowDiagnoser:
        return self.counter

    def advance(self, entries: list[LogEntry]) -> Columns:
        totals, symbols = self.totals, [entry.symbol for entry in entries]
        log = [None if symbol in self.unused else symbol for symbol in symbols]
        self.trace = self.counter.run(log, on_error=self.policy, state=self.state)
        p_fault, count = np.asarray(self.trace.p_fault), np.asarray(self.trace.count)
        self.check(entries, failed=np.isnan(p_fault).any(0))
        totals.ignored += log.count(None)
        heard = set(symbols)
        totals.silent = [s for s in totals.silent if heard.isdisjoint(self.pool[s].symbols)]

        columns: Columns = {"symbol": symbols}
        for name, p, counts in zip(self.tolerance, p_fault, count, strict=True):
            rises = np.flatnonzero(np.diff(counts, prepend=totals.counts.get(name) or 0) > 0)
            latest = self.locate(entries, rises[-1]) if rises.size else totals.latest.get(name)
            totals.latest[name] = latest
            totals.counts[name] = None if np.isnan(counts[-1]) else int(counts[-1])
            totals.p_fault[name] = shortest(p[-1])
            suffix = f"_{name}" if len(self.tolerance) > 1 else ""
            columns[f"p_fault{suffix}"] = p
            columns[f"count{suffix}"] = (int(n) if n == n else n for n in counts.tolist())
        return columns

    def explain(self, entry: LogEntry, status: Status) -> str:
        if entry.symbol not in [*self.symbols, *self.unused] and status != Status.LOST:
            hint = suggest(entry.symbol, self.symbols).removesuffix("?")
            return f"no sensor reports {entry.symbol!r}. {hint}, or pass --on-error skip"
        return f"at {entry.symbol!r}, {super().explain(entry, status)}"

    def summary(self) -> tuple[dict[str, object], list[str]]:
        totals = self.totals
        lines = [f"{plural(totals.steps, 'symbol')}, with sensors {', '.join(totals.sensors)}"]
        if totals.ignored:
            lines.append(f"left out {plural(totals.ignored, 'symbol')} of sensors not in use")
        if totals.silent:
            lines.append(
                f"nothing from {', '.join(totals.silent)}: their silence counts as evidence, so "
                "name with --use only the sensors that were logged"
            )
        for name, count in totals.counts.items():
            line = f"{name}: count {'UNKNOWN' if count is None else count}"
            line += f" at tolerance {self.tolerance[name]:g}"
            if latest := totals.latest[name]:
                line += f", last raised at {describe(latest)}"
            lines.append(line)
        result = {key: getattr(totals, key) for key in ("counts", "p_fault", "latest", "sensors")}
        result |= {"tolerance": self.tolerance, "symbols": totals.steps}
        return result | {"ignored": totals.ignored, "silent": totals.silent}, lines

    def draw(self, entries: list[LogEntry], path: Path) -> None:
        fd.plot.counts(self.trace, labels=self.args.special).savefig(path)
