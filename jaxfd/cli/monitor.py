"""`jaxfd monitor`."""

import argparse
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypedDict

import numpy as np

import jaxfd as fd
from jaxfd.cli.log_command import Columns, LogCommand, Totals, Where, configure_log, describe
from jaxfd.cli.output import plural, shortest
from jaxfd.continuous.filter import Filter
from jaxfd.core.names import as_names
from jaxfd.core.types import Array, Json
from jaxfd.evaluate.alarms import as_thresholds, exceeds, for_requirement, named, unwrap
from jaxfd.io.logs import LogEntry, StepReader
from jaxfd.io.model import ModelFile

HELP = "follow a requirement on a continuous plant through a log, and say when the alarm rose"

LIVE_EPISODES = 1000
"""The latest episodes that a stream's summary keeps."""

_SHOWN_EPISODES = 20


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments."""
    add = parser.add_argument
    add("model", metavar="MODEL.py", help="the model file, which is run as Python")
    add("--threshold", type=float, metavar="P", help="of the alarm (default: the model's, or 0.5)")
    add(
        "--rearm",
        action=argparse.BooleanOptionalAction,
        help="restart the monitor after each alarm, and list the episodes",
    )
    add("--period", metavar="TIME", help="the model's step, such as 60 or 15min")
    add(
        "--hold",
        action=argparse.BooleanOptionalAction,
        help="inputs keep their last value over a gap or an empty cell",
    )
    configure_log(parser)
    parser.set_defaults(run=lambda args: _Monitor(args).run())


class _Episode(TypedDict):
    start: Where
    end: Where
    peak: float


class _Watch(TypedDict):
    """What is known of one requirement so far."""

    alarm: Where | None
    broken: Where | None  # where its assumption was
    peak: float
    episodes: list[_Episode]
    episode_count: int
    p_fault: float


@dataclass
class _MonitorTotals(Totals):
    missing: int = 0
    filled: int = 0
    log_likelihood: float = 0.0
    watches: dict[str, _Watch] = field(default_factory=dict)  # a lone requirement's name is ""
    first_row: dict[str, float] = field(default_factory=dict)


class _Monitor(LogCommand):
    reader_type = StepReader
    totals: _MonitorTotals

    def __init__(self, args: argparse.Namespace):
        self.model = model = ModelFile(args.model)
        given = model.threshold if args.threshold is None else args.threshold
        self.threshold = unwrap({name: _threshold(p) for name, p in named(given).items()})
        self.rearm = model.rearm if args.rearm is None else args.rearm
        settings = {"threshold": self.threshold, "rearm": self.rearm}
        super().__init__(args, model.form, settings, model.files)
        self.totals = _MonitorTotals()

    def build(self, first_batch: list[LogEntry]) -> Filter:
        if first_batch:
            readings, _ = self.form.arrange([entry.values for entry in first_batch])
            if not self.live and np.isnan(readings).all():
                raise ValueError(f"{self.args.log} has no value at all for {self.form.readings!r}")
            values = zip(self.form.columns, first_batch[0].values, strict=True)
            self.totals.first_row = {name: x for name, x in values if not math.isnan(x)}
        self.filter = self.model.detector(self.totals.first_row)
        self.on_error = self.args.on_error or self.filter.on_error
        self.monitors = named(self.filter.requirement)
        self.thresholds = {name: for_requirement(self.threshold, name) for name in self.monitors}
        return self.filter

    def advance(self, entries: list[LogEntry]) -> Columns:
        readings, inputs = self.form.arrange([entry.values for entry in entries])
        self.trace = trace = self.filter.run(
            readings,
            inputs,
            state=self.state,
            on_error=self.policy,
            rearm=unwrap(self.thresholds) if self.rearm else None,
            record=("mean", "std"),
        )
        p_fault = {name: np.asarray(p) for name, p in named(trace.p_fault).items()}
        self.check(entries, failed=np.isnan(np.sum([*p_fault.values()], axis=0)))
        self.totals.missing += int(np.isnan(readings).reshape(len(entries), -1).any(1).sum())
        self.totals.filled += sum(not entry.line for entry in entries)
        self.totals.log_likelihood += float(trace.log_likelihood)

        columns: Columns = {}
        for name in self.monitors:
            p, watch = p_fault[name], self._watch(name)
            suffix, threshold = "" if name is None else f"_{name}", self.thresholds[name]
            above, latched = exceeds(p, threshold), watch["alarm"] is not None
            columns[f"p_fault{suffix}"] = p
            columns[f"alarm{suffix}"] = (
                above if self.rearm else np.logical_or.accumulate(np.asarray(above)) | latched
            )
            columns[f"error{suffix}"] = np.asarray(named(trace.error)[name])
            self._note(watch, entries, p, above & ~np.isnan(p))
            if getattr(self.monitors[name], "assumption_broken", None) is not None:
                broken = np.asarray(named(trace.p_assumption_broken)[name])
                columns[f"p_assumption_broken{suffix}"] = broken
                for index in np.flatnonzero(broken > threshold)[:1]:
                    watch["broken"] = watch["broken"] or self.locate(entries, index)
        for name in "mean", "std":
            parts = np.asarray(getattr(trace, name)).reshape(len(entries), -1).T
            columns |= {f"{name}_{i}" if len(parts) > 1 else name: x for i, x in enumerate(parts)}
        return columns

    def _watch(self, name: str | None) -> _Watch:
        fresh = _Watch(alarm=None, broken=None, peak=0.0, episodes=[], episode_count=0, p_fault=0.0)
        return self.totals.watches.setdefault(name or "", fresh)

    def _note(self, watch: _Watch, entries: list[LogEntry], p: Array, above: Array) -> None:
        """Add a batch to what is known of one requirement."""
        watch["p_fault"] = shortest(p[-1])
        watch["peak"] = max(watch["peak"], shortest(np.nan_to_num(p).max()))
        episodes = watch["episodes"]
        for index in np.flatnonzero(above)[: None if self.rearm else 1]:
            where, peak = self.locate(entries, index), shortest(p[index])
            watch["alarm"] = watch["alarm"] or where
            if episodes and episodes[-1]["end"]["step"] == where["step"] - 1:
                episodes[-1] |= {"end": where, "peak": max(peak, episodes[-1]["peak"])}
            elif self.rearm:
                episodes.append({"start": where, "end": where, "peak": peak})
                watch["episode_count"] += 1
        if self.live:
            del episodes[:-LIVE_EPISODES]

    def summary(self) -> tuple[dict[str, object], list[str]]:
        totals, period = self.totals, self.reader.bookmark.clock.period
        names = self.reader.bookmark.time_names
        time_name = " ".join(names)
        line = plural(totals.steps, "step")
        if not names:
            line += ", taken as evenly spaced since the log has no time column"
        elif period:
            unit = " s" if self.reader.bookmark.timeline.dated else ""
            column = f"column {time_name!r}" if time_name else "the unnamed column"
            line += f", {period:.6g}{unit} apart by {column}"
        if totals.missing:
            line += f"; {totals.missing:,} with a reading missing"
        if totals.filled:
            line += f", {totals.filled:,} of them in gaps"
        lines = [line, *(line for name in self.monitors for line in self._lines(name))]
        if self.filter.reason:
            lines.append(f"The filter was {self.filter.reason}")

        results = {name: self._result(name) for name in self.monitors}
        result = results.get(None) or _overall(results) | {"requirements": results}
        result |= {
            key: getattr(totals, key) for key in ("steps", "missing", "filled", "log_likelihood")
        }
        result |= {"time_column": time_name if names else None, "period": period}
        return result, lines

    def _result(self, name: str | None) -> Json:
        watch = self._watch(name)
        where = watch["alarm"]
        result = {
            "verdict": self._verdict(watch),
            "alarm": bool(where or self.totals.failure),
            **{f"alarm_{key}": where and where.get(key) for key in ("step", "time", "line")},
            "threshold": self.thresholds[name],
            "p_fault": watch["p_fault"],
            "peak": watch["peak"],
            "assumption_broken": watch["broken"],
        }
        if self.rearm:
            result |= {"episode_count": watch["episode_count"], "episodes": watch["episodes"]}
        return result

    def _verdict(self, watch: _Watch) -> str:
        if watch["alarm"]:
            return "alarm"
        return "unknown" if self.totals.failure or watch["broken"] else "no alarm"

    def _lines(self, name: str | None) -> Iterable[str]:
        watch = self._watch(name)
        label, threshold = "" if name is None else f"{name}: ", f"{self.thresholds[name]:g}"
        if watch["alarm"]:
            yield f"{label}ALARM at {describe(watch['alarm'])}: P(fault) passed {threshold}"
        elif self._verdict(watch) == "unknown":
            yield f"{label}UNKNOWN: the requirement could not be followed to the end of the log"
        else:
            among = " from the readings that could be used" if self.totals.skipped else ""
            yield (
                f"{label}no alarm{among}: P(fault) reached {watch['peak']:.3g}, and the threshold "
                f"is {threshold}"
            )
        if watch["broken"]:
            yield f"{label}the assumption was broken at {describe(watch['broken'])}"
        if count := watch["episode_count"]:
            shown = watch["episodes"][-_SHOWN_EPISODES:]
            yield f"{label}{plural(count, 'episode')}{', the latest' * (count > len(shown))}:"
            for each in shown:
                end = f" to {describe(each['end'])}" if each["end"] != each["start"] else ""
                yield f"  {describe(each['start'])}{end}, peak {each['peak']:.3g}"

    def draw(self, entries: list[LogEntry], path: Path) -> None:
        times = [entry.time for entry in entries] if self.reader.time else None
        values = np.transpose([entry.values for entry in entries])
        columns = dict(zip(self.form.columns, values, strict=True))
        readings = {name: columns[name] for name in as_names(self.form.readings)}
        threshold = unwrap(self.thresholds)
        fd.plot.trace(self.trace, readings, times=times, threshold=threshold).savefig(path)


def _threshold(value: float) -> float:
    if np.ndim(value) or not 0 < as_thresholds(value) < 1:
        raise ValueError(f"a threshold is one number, between 0 and 1, not {value}")
    return float(value)


def _overall(results: dict[str | None, Json]) -> Json:
    """The verdict on several requirements: the earliest alarm, or else the gravest doubt."""

    def gravity(result: Json) -> tuple[int, int]:
        return ["alarm", "unknown", "no alarm"].index(result["verdict"]), result["alarm_step"] or 0

    gravest = min(results.values(), key=gravity)
    return {key: value for key, value in gravest.items() if key.startswith(("verdict", "alarm"))}
