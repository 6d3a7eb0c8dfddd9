"""`jaxfd count`."""

import argparse
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

import jaxfd as fd
from jaxfd.cli.log_command import Columns, LogCommand, configure_log, describe, shortest
from jaxfd.cli.output import plural
from jaxfd.cli.plants import configure_plant, for_each, names, numbers, read_plant
from jaxfd.core.names import suggest
from jaxfd.core.status import Status
from jaxfd.events.logs import NOTHING
from jaxfd.events.sensor import on_plant
from jaxfd.io.form import LogFormat
from jaxfd.io.readers import Entry, SymbolReader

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


def run(args: argparse.Namespace) -> int:
    """Run the command, and give its exit status."""
    return _Count(args).run()


class _Count(LogCommand):
    reader_type = SymbolReader

    def __init__(self, args: argparse.Namespace):
        tolerances = for_each(args.tolerance, args.special, "--tolerance")
        self.tolerance = dict(zip(args.special, tolerances, strict=True))
        super().__init__(args, LogFormat(args.column), {"tolerance": self.tolerance})
        self.on_error = args.on_error or "raise"
        plant, pool = (
            read_plant(args.plant, args),
            fd.read_sensors(args.sensors, decimal=args.decimal),
        )
        for name in args.use or ():
            if name not in pool:
                raise ValueError(
                    f"{args.sensors} has no sensor {name!r}. {suggest(name, list(pool))}"
                )
        chosen = [name for name in pool if name in (args.use or on_plant(pool, plant))]
        sensors = [pool[name] for name in chosen]
        self.counter = fd.WindowDiagnoser(plant, sensors, args.special, self.tolerance)
        self.codes = {symbol: NOTHING for sensor in pool.values() for symbol in sensor.symbols}
        self.codes |= {symbol: i for i, symbol in enumerate(self.counter.symbols)}
        self.tally |= {"sensors": chosen, "ignored": 0, "latest": dict.fromkeys(args.special)}
        self.tally |= {"counts": dict.fromkeys(args.special, 0), "p_fault": {}}
        self.tally["silent"] = chosen
        self.symbols = {name: pool[name].symbols for name in chosen}

    def build(self) -> Any:
        return self.counter

    def inputs(self) -> Iterable[str]:
        return self.args.plant, self.args.sensors

    def advance(self, entries: list[Entry]) -> Columns:
        impossible = len(self.counter.symbols)
        codes = np.array([self.codes.get(entry.value, impossible) for entry in entries], np.int32)
        trace = self.counter.run(jax.device_put(codes), on_error=self.policy, state=self.state)
        p_fault, count = np.asarray(trace.p_fault), np.asarray(trace.count)
        self.check(entries, np.asarray(trace.status), np.isnan(p_fault).any(0))
        self.state, self.trace = trace.state, trace
        self.tally["ignored"] += int((codes == NOTHING).sum())
        heard = {entry.value for entry in entries}
        self.tally["silent"] = [
            s for s in self.tally["silent"] if heard.isdisjoint(self.symbols[s])
        ]

        columns: Columns = {"symbol": (entry.value for entry in entries)}
        for name, p, counts in zip(self.tolerance, p_fault, count, strict=True):
            before = self.tally["counts"][name]
            for index in np.flatnonzero(np.diff(counts, prepend=before or 0) > 0)[-1:]:
                self.tally["latest"][name] = self.locate(entries, index)
            self.tally["counts"][name] = None if np.isnan(counts[-1]) else int(counts[-1])
            self.tally["p_fault"][name] = shortest(p[-1])
            suffix = f"_{name}" if len(self.tolerance) > 1 else ""
            columns[f"p_fault{suffix}"] = p
            columns[f"count{suffix}"] = (int(n) if n == n else n for n in counts.tolist())
        return columns

    def explain(self, entry: Entry, status: Status) -> str:
        if entry.value not in self.codes and status != Status.LOST:
            hint = suggest(entry.value, self.counter.symbols).removesuffix("?")
            return f"no sensor reports {entry.value!r}. {hint}, or pass --on-error skip"
        return f"at {entry.value!r}, {super().explain(entry, status)}"

    def summary(self) -> tuple[dict[str, Any], list[str]]:
        tally = self.tally
        lines = [f"{plural(tally['steps'], 'symbol')}, with sensors {', '.join(tally['sensors'])}"]
        if tally["ignored"]:
            lines.append(f"left out {plural(tally['ignored'], 'symbol')} of sensors not in use")
        if tally["silent"]:
            lines.append(
                f"nothing from {', '.join(tally['silent'])}: their silence counts as evidence, so "
                "name with --use only the sensors that were logged"
            )
        for name, count in tally["counts"].items():
            line = f"{name}: count {'UNKNOWN' if count is None else count}"
            line += f" at tolerance {self.tolerance[name]:g}"
            if latest := tally["latest"][name]:
                line += f", last raised at {describe(latest)}"
            lines.append(line)
        result = {name: tally[name] for name in ("counts", "p_fault", "latest", "sensors")}
        result |= {"tolerance": self.tolerance, "symbols": tally["steps"]}
        return result | {"ignored": tally["ignored"], "silent": tally["silent"]}, lines

    def figure(self, entries: list[Entry]) -> Any:
        from jaxfd import plot

        return plot.counts(self.trace, labels=self.args.special)
