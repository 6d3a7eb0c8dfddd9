"""`jaxfd monitor --incidents`."""

import argparse
import math
import sys
from collections import deque
from pathlib import Path
from typing import Self

import numpy as np

from jaxfd.cli import output
from jaxfd.cli.log_command import BadStep
from jaxfd.cli.model_command import Model, ModelCommand, ModelTotals
from jaxfd.continuous.filter import Filter
from jaxfd.core.types import Json
from jaxfd.evaluate.alarms import Name, unwrap
from jaxfd.evaluate.grouping import NO_READINGS, Incident
from jaxfd.evaluate.incident_stream import IncidentStream
from jaxfd.evaluate.incidents import TIMES, Survey, surveys
from jaxfd.io.steps import Steps
from jaxfd.io.table import Verbatim

LIVE_ROWS, SHOWN_ROWS = 1000, 50
"""The latest rows that a stream's summary keeps, and the most that a summary prints as text."""


class IncidentsCommand(ModelCommand):
    """Lists a file's incidents at its end, and a stream's as each is over."""

    def __init__(self, args: argparse.Namespace, model: Model | None = None):
        if args.state or args.rearm is not None or args.on_error not in (None, "skip"):
            raise ValueError(
                "--incidents looks back over the log, and restarts by itself. It takes no --state "
                "or --rearm, and no --on-error but skip"
            )
        super().__init__(args, model)
        self.totals = ModelTotals()
        self._begin()

    def for_unit(self, unit: str) -> Self:
        """With incidents of its own."""
        own = super().for_unit(unit)
        own._begin()
        return own

    def _begin(self) -> None:
        self._counts = {"incident_count": 0, "unknown_count": 0}
        self._rows: deque[Json] = deque(maxlen=LIVE_ROWS if self.live else None)
        self._entries: dict[int, np.void] = {}
        self._streams: dict[Name, IncidentStream] = {}
        self._announced: dict[Name, bool] = {}
        self._survey: Survey | None = None
        self._oldest = 0

    def build(self, first_batch: Steps | None) -> Filter:
        """With `--on-error skip`, readings that are skipped go unlisted."""
        if super().build(first_batch).on_error != self.on_error:
            self.filter = self.filter._with(on_error=self.on_error)
        for index, (name, level) in enumerate(self.thresholds.items() if self.live else ()):
            self._streams[name] = IncidentStream(self.filter, index, level, tails=not index)
        return self.filter

    def take(self, entries: Steps) -> None:
        """Look for incidents, and write those that are over."""
        log, first = self.count(entries), self.totals.steps
        self._entries |= enumerate(entries, first)
        if not first:
            self.write_header(self._record(next(iter(self.thresholds)), Incident.unknown(0, 0, "")))
            sys.stdout.flush()
        if not self.live and np.isnan(log.observations).all():
            self._tell(
                next(iter(self.thresholds)), Incident.unknown(0, len(entries) - 1, NO_READINGS)
            )
            return
        if not self.live:
            (self._survey,) = surveys(self.filter, log, None, unwrap(self.thresholds), tails=True)
            self._note(
                first, entries, next(iter(self._survey.findings.values())).curves.get("tails")
            )
            for row in self.rows_of(self._survey):
                self._tell(*row)
            return
        batch, _ = self.filter.read(log.observations, log.inputs)
        for name, stream in self._streams.items():
            for incident in stream.add(batch):
                self._tell(name, incident)
            if stream.ongoing and not self._announced.get(name):
                line = _line(self._record(name, stream.ongoing[-1]))
                print(output.printable(f"under way: {line}"), file=sys.stderr, flush=True)
            self._announced[name] = bool(stream.ongoing)
        self._forget_entries()

    def rows_of(self, survey: Survey) -> list[tuple[Name, Incident]]:
        """Those to list for a file."""
        return survey.rows()

    def finish(self) -> None:
        """Write what is left, and note a plant that is still lost."""
        for name, stream in self._streams.items():
            for incident in stream.close():
                self._tell(name, incident)
            if stream.tails is not None:
                steps = range(
                    max(self.totals.steps - len(stream.tails), stream.first), self.totals.steps
                )
                entries = np.array([self._entries[step] for step in steps])
                self._note(steps[0], entries, stream.tails[-len(steps) :])
        for row in self._rows:
            if row["note"].startswith("lost") and row["end_step"] == self.totals.steps - 1:
                time = row["start"] if self.reader.table.time else None
                line = int(self._entries[row["start_step"]]["line"]) or None
                self.totals.failure = BadStep(
                    step=row["start_step"], time=time, line=line, status="lost", message=row["note"]
                )

    def _note(self, first: int, entries: Steps, tails: np.ndarray | None) -> None:
        """Steps that failed have no tails, and are listed as unknown."""
        self.note_forecasts(first, entries, tails, np.zeros(len(entries), int))

    def _forget_entries(self) -> None:
        oldest = min(stream.first for stream in self._streams.values())
        if oldest > self._oldest:
            self._oldest = oldest
            ongoing = [each for stream in self._streams.values() for each in stream.ongoing]
            needed = {getattr(each, name) for each in ongoing for name in TIMES}
            self._entries = {k: v for k, v in self._entries.items() if k >= oldest or k in needed}

    def _record(self, name: Name, incident: Incident) -> Json:
        record = ({} if name is None else {"requirement": name}) | incident._asdict()
        if self.reader.table.time:
            steps = {key: self._entries[getattr(incident, key)] for key in TIMES}
            record |= {key: Verbatim(step["time"]) for key, step in steps.items()}
        record |= {key: float(f"{record[key]:.6g}") for key in ("probability", "error")}
        return record | {"start_step": incident.start, "end_step": incident.end}

    def _tell(self, name: Name, incident: Incident) -> None:
        self._counts["unknown_count" if math.isnan(incident.probability) else "incident_count"] += 1
        self._rows.append(record := self._record(name, incident))
        self.write_row(record.values())
        if self.live and self.args.json:
            print(output.to_json(record))
        sys.stdout.flush()

    def brief(self) -> tuple[str, str]:
        """The number of incidents, with a line for each."""
        result, lines = self.summary()
        told = [line for line in lines[1:] if not line.startswith("The filter was")]
        return str(result["verdict"]), "\n    ".join(line.strip() for line in told)

    def summary(self) -> tuple[dict[str, object], list[str]]:
        """The rows, and the likeliest of what stayed under the threshold."""
        (result, line), (found, unknown) = self.about_log(), self._counts.values()
        counts = output.plural(found, "incident") if found else "no incident"
        if unknown:
            counts += f" and {unknown:,} unknown stretch{'es' * (unknown > 1)}"
        shown = [] if self.live else [*self._rows][:SHOWN_ROWS]
        lines = [line, counts + ":" * bool(shown), *(f"  {_line(row)}" for row in shown)]
        if shown and len(self._rows) > SHOWN_ROWS:
            lines.append(f"  and {len(self._rows) - SHOWN_ROWS:,} more, which --out writes")
        near, doubtful = self._near_misses(), self._adds_up()
        if near:
            likeliest = _line(max(near, key=lambda row: row["probability"]))
            lines.append(f"{len(near):,} under the threshold. The likeliest: {likeliest}")
        if doubtful and not (found or unknown):
            lines.append("UNKNOWN: the near misses add up to more than the threshold")
        if self.filter.reason:
            lines.append(f"The filter was {self.filter.reason}")
        verdict = "alarm" if found else "unknown" if unknown or doubtful else "no alarm"
        told = {
            "verdict": verdict,
            "threshold": unwrap(self.thresholds),
            "incidents": [*self._rows],
        }
        return told | self._counts | {"near_misses": near} | result, lines

    def _adds_up(self) -> bool:
        """Whether all that was found, taken together, could pass a threshold."""
        findings = self._survey.findings.items() if self._survey else ()
        sums = {name: np.nansum([i.probability for i in own.incidents]) for name, own in findings}
        return any(total > self.thresholds[name] for name, total in sums.items())

    def _near_misses(self) -> list[Json]:
        findings = self._survey.findings.items() if self._survey else ()
        return [
            self._record(name, each)
            for name, own in findings
            for each in own.incidents
            if 0.05 < each.probability <= self.thresholds[name]
        ]

    def draw(self, entries: Steps, path: Path) -> None:
        """Save the picture of the incidents."""
        from jaxfd.plot.incidents import picture

        assert self._survey is not None
        picture(self.filter, self._survey, names=self.reading_names).savefig(path)


def _line(row: Json) -> str:
    start, end = (f"step {t}" if isinstance(t, int) else t for t in (row["start"], row["end"]))
    text = f"{row['requirement']}: " if "requirement" in row else ""
    text += start if start == end else f"{start} to {end}"
    if math.isnan(row["probability"]):
        return f"{text}, UNKNOWN ({row['note']})"
    note = f" ({row['note']})" if row["note"] else ""
    also = f", and then {row['also']}" if row["also"] else ""
    return f"{text}, P = {row['probability']:.3g}: {row['cause']}{note}{also}"
