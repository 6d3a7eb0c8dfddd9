"""`jaxfd monitor`."""

import argparse
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

import jaxfd as fd
from jaxfd.cli.log_command import Columns, LogCommand, configure_log, describe, shortest
from jaxfd.cli.output import plural
from jaxfd.evaluate.alarms import as_thresholds, exceeds, for_requirement, named, unwrap
from jaxfd.io.model import ModelFile
from jaxfd.io.readers import Entry, StepReader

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


def run(args: argparse.Namespace) -> int:
    """Run the command, and give its exit status."""
    return _Monitor(args).run()


class _Monitor(LogCommand):
    reader_type = StepReader

    def __init__(self, args: argparse.Namespace):
        self.model = model = ModelFile(args.model)
        given = model.threshold if args.threshold is None else args.threshold
        self.threshold = unwrap({name: _threshold(p) for name, p in named(given).items()})
        self.rearm = model.rearm if args.rearm is None else args.rearm
        super().__init__(args, model.form, {"threshold": self.threshold, "rearm": self.rearm})
        self.tally |= {"missing": 0, "filled": 0, "log_likelihood": 0.0, "watches": {}}

    def begin(self, entries: list[Entry]) -> None:
        if not self.live and np.isnan(self.form.arrange([each.value for each in entries])[0]).all():
            raise ValueError(f"{self.args.log} has no value at all for {self.form.readings!r}")
        values = zip(self.form.columns, entries[0].value, strict=True)
        self.tally["first_row"] = {name: value for name, value in values if not math.isnan(value)}

    def build(self) -> Any:
        detector = self.model.detector(self.tally["first_row"])
        self.on_error = self.args.on_error or detector.on_error
        self.monitors = named(detector.requirement)
        self.thresholds = {name: for_requirement(self.threshold, name) for name in self.monitors}
        return detector

    def inputs(self) -> Iterable[str]:
        return self.model.files

    def advance(self, entries: list[Entry]) -> Columns:
        readings, inputs = self.form.arrange([entry.value for entry in entries])
        missing = np.isnan(readings).reshape(len(entries), -1)
        trace = self.detector.run(
            readings,
            inputs,
            state=self.state,
            on_error=self.policy,
            rearm=unwrap(self.thresholds) if self.rearm else None,
            record=("mean", "std"),
        )
        p_fault = {name: np.asarray(p) for name, p in named(trace.p_fault).items()}
        self.check(entries, np.asarray(trace.status), np.isnan(np.sum([*p_fault.values()], 0)))
        self.state, self.trace, self.readings = trace.state, trace, readings
        self.tally["missing"] += int(missing.any(1).sum())
        self.tally["filled"] += sum(not entry.line for entry in entries)
        self.tally["log_likelihood"] += float(trace.log_likelihood)

        columns: Columns = {}
        for name in self.monitors:
            p, watch = p_fault[name], self._watch(name)
            suffix, threshold = "" if name is None else f"_{name}", self.thresholds[name]
            above, latched = exceeds(p, threshold), watch["alarm"] is not None
            columns[f"p_fault{suffix}"] = p
            columns[f"alarm{suffix}"] = above if self.rearm else fd.alarm(p, threshold) | latched
            self._note(watch, entries, p, above & ~np.isnan(p))
            if getattr(self.monitors[name], "assumption_broken", None) is not None:
                broken = np.asarray(named(trace.p_assumption_broken)[name])
                columns[f"p_assumption_broken{suffix}"] = broken
                for index in np.flatnonzero(broken > threshold)[:1]:
                    watch["broken"] = watch["broken"] or self.locate(entries, index)
        for field in "mean", "std":
            parts = np.asarray(getattr(trace, field)).reshape(len(entries), -1).T
            columns |= {f"{field}_{i}" if len(parts) > 1 else field: x for i, x in enumerate(parts)}
        return columns

    def _watch(self, name: str | None) -> dict[str, Any]:
        """What is known of one requirement so far."""
        return self.tally["watches"].setdefault(
            name or "",
            {"alarm": None, "broken": None, "peak": 0.0, "episodes": [], "episode_count": 0},
        )

    def _note(
        self, watch: dict[str, Any], entries: list[Entry], p: np.ndarray, above: np.ndarray
    ) -> None:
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

    def summary(self) -> tuple[dict[str, Any], list[str]]:
        tally, period = self.tally, self.reader.place.clock.period
        watches = {name: self._watch(name) for name in self.monitors}
        results = {item[0]: self._result(*item) for item in watches.items()}
        line = plural(tally["steps"], "step")
        if not self.reader.time:
            line += ", taken as evenly spaced since the log has no time column"
        elif period:
            unit = " s" if self.reader.place.timeline.dated else ""
            column = f"column {name!r}" if (name := self.reader.time_name) else "the unnamed column"
            line += f", {period:.6g}{unit} apart by {column}"
        if tally["missing"]:
            line += f"; {tally['missing']:,} with a reading missing"
        if tally["filled"]:
            line += f", {tally['filled']:,} of them in gaps"
        lines = [line, *(line for item in watches.items() for line in self._lines(*item))]

        result = results.get(None) or _overall(results) | {"requirements": results}
        result |= {key: tally[key] for key in ("steps", "missing", "filled", "log_likelihood")}
        return result | {"time_column": self.reader.time_name, "period": period}, lines

    def _result(self, name: str | None, watch: dict[str, Any]) -> dict[str, Any]:
        where = watch["alarm"] or {}
        result = {
            "verdict": self._verdict(watch),
            "alarm": bool(where or self.tally["failure"]),
            **{f"alarm_{field}": where.get(field) for field in ("step", "time", "line")},
            "threshold": self.thresholds[name],
            "p_fault": watch["p_fault"],
            "peak": watch["peak"],
            "assumption_broken": watch["broken"],
        }
        if self.rearm:
            result |= {field: watch[field] for field in ("episode_count", "episodes")}
        return result

    def _verdict(self, watch: dict[str, Any]) -> str:
        if watch["alarm"]:
            return "alarm"
        return "unknown" if self.tally["failure"] or watch["broken"] else "no alarm"

    def _lines(self, name: str | None, watch: dict[str, Any]) -> Iterable[str]:
        label, threshold = "" if name is None else f"{name}: ", f"{self.thresholds[name]:g}"
        if watch["alarm"]:
            yield f"{label}ALARM at {describe(watch['alarm'])}: P(fault) passed {threshold}"
        elif self._verdict(watch) == "unknown":
            yield f"{label}UNKNOWN: the requirement could not be followed to the end of the log"
        else:
            among = " from the readings that could be used" if self.tally["skipped"] else ""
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

    def figure(self, entries: list[Entry]) -> Any:
        times = [entry.time for entry in entries] if self.reader.time else None
        names = self.form.readings
        parts = self.readings.reshape(len(entries), -1).T
        readings = dict(zip([names] if isinstance(names, str) else names, parts, strict=True))
        from jaxfd import plot

        return plot.trace(self.trace, readings, times=times, threshold=unwrap(self.thresholds))


def _threshold(value: Any) -> float:
    if np.ndim(value) or not 0 < as_thresholds(value) < 1:
        raise ValueError(f"a threshold is one number, between 0 and 1, not {value}")
    return float(value)


def _overall(results: Mapping[Any, dict[str, Any]]) -> dict[str, Any]:
    """The verdict on several requirements: the earliest alarm, or else the gravest doubt."""

    def gravity(result: dict[str, Any]) -> tuple:
        return ["alarm", "unknown", "no alarm"].index(result["verdict"]), result["alarm_step"] or 0

    gravest = min(results.values(), key=gravity)
    return {key: value for key, value in gravest.items() if key.startswith(("verdict", "alarm"))}
