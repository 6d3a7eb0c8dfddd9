"""A command that follows a model file through a log: what the two forms of `monitor` share."""

import argparse
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from jaxfd.cli.forecasts import Forecasts
from jaxfd.cli.log_command import BadStep, LogCommand, Totals
from jaxfd.cli.output import plural
from jaxfd.continuous.filter import Filter
from jaxfd.core.durations import in_words
from jaxfd.core.names import as_names
from jaxfd.detect.timed import Log
from jaxfd.evaluate.alarms import PerRequirement, as_thresholds, for_requirement, named, unwrap
from jaxfd.io.form import LogFormat
from jaxfd.io.logs import StepReader
from jaxfd.io.model import ModelFile
from jaxfd.io.steps import Steps


class Model(Protocol):
    """What a command needs of a `ModelFile`, or of what stands in for one."""

    form: LogFormat
    threshold: PerRequirement[float]
    rearm: bool
    uses_first_row: bool

    @property
    def files(self) -> Collection[str]:
        """Those that it has read, which no output may replace."""

    def detector(self, first: Mapping[str, float], period: str | None = None) -> Filter:
        """The filter, for a log whose first row has these values, and its period."""


@dataclass
class ModelTotals(Totals):
    """With the first row and the period that the filter was built for."""

    missing: int = 0
    filled: int = 0
    first_row: dict[str, float] = field(default_factory=dict)
    interval: str | None = None


class ModelCommand(LogCommand):
    """It reads steps, and builds the filter of a model: by default, the file in `args.model`."""

    reader_type = StepReader
    reader: StepReader
    totals: ModelTotals

    def __init__(self, args: argparse.Namespace, model: Model | None = None):
        self.model = model = model or ModelFile(args.model)
        given = model.threshold if args.threshold is None else args.threshold
        self.threshold = unwrap({name: _threshold(p) for name, p in named(given).items()})
        self.rearm = model.rearm if args.rearm is None else args.rearm
        settings = {"threshold": self.threshold, "rearm": self.rearm}
        super().__init__(args, model.form, settings, model.files)
        self.forecasts = Forecasts(self.live, self.reading_names)

    def build(self, first_batch: Steps | None) -> Filter:
        """The model's filter, for the log's first row and its period."""
        totals = self.totals
        if first_batch is not None:
            readings, _ = self.form.arrange(first_batch["values"])
            if not self.live and np.isnan(readings).all():
                message = f"{self.source} has no value at all for {self.form.readings!r}"
                if self.unit is None:
                    raise ValueError(message)
                where = self.locate(first_batch, 0)
                totals.failure = BadStep(**where, status="no_readings", message=message)
            values = zip(self.form.columns, first_batch["values"][0].tolist(), strict=True)
            totals.first_row = {name: x for name, x in values if not math.isnan(x)}
            totals.interval = self.reader.interval and in_words(self.reader.interval)
        if self.detector is None or self.model.uses_first_row:
            self.filter = self.model.detector(totals.first_row, totals.interval)
        self.on_error = self.args.on_error or self.filter.on_error
        self.monitors = named(self.filter.requirement)
        self.thresholds = {name: for_requirement(self.threshold, name) for name in self.monitors}
        return self.filter

    def count(self, entries: Steps) -> Log:
        """Add some entries to the totals, and give them as a log."""
        self.reader.expect(self.filter.model.period)
        log = self.reader.log(entries)
        self.totals.missing += int(
            np.isnan(log.observations).reshape(len(entries), -1).any(1).sum()
        )
        self.totals.filled += int((entries["line"] == 0).sum())
        return log

    @property
    def reading_names(self) -> list[str]:
        """The columns of the readings."""
        return list(as_names(self.form.readings))

    def about_log(self) -> tuple[dict[str, object], str]:
        """What was read, for JSON and as a line of text."""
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
        if self.form.resample:
            line += ", resampled to the mean of the rows nearest to each"
        if totals.missing:
            line += f"; {totals.missing:,} with a reading missing"
        if totals.filled:
            line += f", {totals.filled:,} of them in gaps"
        result = {key: getattr(totals, key) for key in ("steps", "missing", "filled")}
        result["resampled"] = self.form.resample
        return result | {"time_column": time_name if names else None, "period": period}, line


def _threshold(value: float) -> float:
    if np.ndim(value) or not 0 < as_thresholds(value) < 1:
        raise ValueError(f"a threshold is one number, between 0 and 1, not {value}")
    return float(value)
