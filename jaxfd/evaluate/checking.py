"""Whether a log fits a model, by the model's own forecast of each reading."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from jaxfd.core.arrays import transforming
from jaxfd.core.names import as_names
from jaxfd.core.status import Status
from jaxfd.core.types import GivenInputs, Numbers, Readings
from jaxfd.detect.driver import Detector
from jaxfd.detect.timed import Log, Times
from jaxfd.evaluate import misfit

LEVEL = 0.01
"""The most often that a true model is said not to fit."""

SHOWN = 3
"""The problems, and the stretches, that the text gives."""

_RULED_OUT = (
    Status.IMPOSSIBLE_READING,
    Status.OUT_OF_BOUNDS,
    Status.PARTICLES_COLLAPSED,
    Status.LOST,
)


@dataclass(frozen=True, repr=False)
class ModelCheck:
    """What `check_model` found. It prints as a few sentences.

    Attributes:
        errors: each reading's error as a unit normal, with the axes (runs, time, sensors).
        names: those of the sensors.
        tests: a row for each sensor and test, with `p_value`, `failed` and `text`.
        stretches: where the log does not fit, worst first: `sensor`, `run`, the steps `start` and
            `end`, and `problem`.
        unusable: the steps whose reading the model rules out, or that came after it was lost.
        times: those of the log, if it has any.
    """

    errors: np.ndarray
    names: tuple[str, ...]
    tests: pd.DataFrame
    stretches: pd.DataFrame
    unusable: int = 0
    times: Times | None = None

    @property
    def fits(self) -> bool | None:
        """Whether it passed every test. None if no reading could be tested."""
        if self.unusable or self.tests.failed.any():
            return False
        return True if len(self.tests) else None

    @property
    def problems(self) -> list[str]:
        """What is wrong with the log as a whole, gravest first."""
        failed = self.tests[self.tests.failed & (self.tests.test != "stretch")]
        gravest = failed.sort_values("p_value", kind="stable")
        kinds = gravest.test.replace({"next": "correlation", "shape": "spread", "tails": "spread"})
        rows = gravest[~gravest.assign(test=kinds).duplicated(["sensor", "test"])]
        texts = [*dict.fromkeys(self._of(row.sensor) + row.text for row in rows.itertuples())]
        ruled_out = f"the model could not explain {self.unusable:,} of the steps"
        return [ruled_out] * bool(self.unusable) + texts

    @property
    def places(self) -> list[str]:
        """The worst `stretches`, in words."""
        found = []
        for row in self.stretches.head(SHOWN).itertuples():
            index = self.times.of(row.run) if self.times else None
            ends = (
                f"step {at}" if index is None else str(index[at]) for at in (row.start, row.end)
            )
            where = " to ".join(dict.fromkeys(ends))
            if self.times and self.times.units:
                where = f"unit {self.times.units[row.run]}, {where}"
            elif len(self.errors) > 1:
                where = f"run {row.run}, {where}"
            found.append(f"{where}: {self._of(row.sensor)}{row.problem}")
        return found

    def _of(self, sensor: str) -> str:
        return f"{sensor}: " * (len(self.names) > 1)

    def __repr__(self) -> str:
        if self.fits is None:
            return "The model could not be checked: no reading had a forecast."
        if self.fits:
            count = np.isfinite(self.errors).sum()
            return f"The log fits the model, by the forecasts of {count:,} readings."
        more = len(self.stretches) - SHOWN
        lines = self.problems[:SHOWN] + self.places + [f"and {more:,} more stretches"] * (more > 0)
        return "\n  ".join(
            ["The log does NOT fit the model, so its probabilities may be off:", *lines]
        )


def check_model(
    detector: Detector,
    observations: Readings | Log,
    us: GivenInputs | None = None,
    *,
    lengths: Numbers | None = None,
    level: float = LEVEL,
    names: str | Sequence[str] | None = None,
) -> ModelCheck:
    """Test whether a log could have come from a detector's model, and find where it could not.

    Under the true model, the errors of its one-step forecasts are independent and calibrated. They
    are tested for bias, spread, shape, tails and correlation, and stretch by stretch.

    Args:
        detector: any filter or diagnoser.
        observations, us, lengths: as for `detector.run`. A batch is judged as a whole.
        level: the most often that a true model may fail.
        names: those of the sensors.

    Example:
        >>> walk = fd.LinearSystem(A=1, C=1, Q=0.04, R=0.25, initial=0.0)
        >>> readings = fd.simulate(jax.random.key(0), walk, None, steps=500).observations
        >>> fd.check_model(fd.GaussianFilter(walk, None), readings).fits
        True
        >>> fd.check_model(fd.GaussianFilter(walk.replace(R=0.05), None), readings).fits
        False
    """
    if not isinstance(detector, Detector):
        raise ValueError(f"give a filter and then its log, not {type(detector).__name__}")
    if transforming():
        raise ValueError("a check is a table: make it outside any JAX transformation")
    trace = detector.forecasts_of(observations, us, lengths)
    symbols = getattr(detector, "symbols", ())
    return check_of(np.asarray(trace.tails), trace.status, names, trace.times, level, symbols)


def check_of(
    tails: Numbers,
    status: Numbers,
    names: str | Sequence[str] | None = None,
    times: Times | None = None,
    level: float = LEVEL,
    symbols: Sequence[str] = (),
) -> ModelCheck:
    """The check of the `tails` and the `status` of readings or `symbols`, by (runs, time)."""
    if not 0 < level < 1:
        raise ValueError(f"`level` is a probability between 0 and 1, not {level}")
    tails, status = np.asarray(tails), np.asarray(status)
    errors = misfit.errors_of(tails[:, :, :1] if symbols else tails)
    count = errors.shape[-1]
    names = as_names(names if names is not None else [f"reading {i}" for i in range(count)])
    if len(names) != count:
        raise ValueError(f"there are {len(names)} `names` for readings of {count} numbers")
    sensors = {
        name: errors[..., i] for i, name in enumerate(names) if np.isfinite(errors[..., i]).any()
    }
    each = level / (len(misfit.TESTS) + 1 + bool(symbols)) / max(len(sensors), 1)

    tests, stretches = [], []
    for name, own in sensors.items():
        findings = {test: function(own) for test, function in misfit.TESTS.items()}
        if symbols:
            counted = [*map(misfit.number_of, symbols, np.moveaxis(tails, 2, 0)[1:])]
            worst = min(counted, key=lambda finding: (not finding.material, finding.p_value))
            findings["number"] = worst._replace(p_value=worst.p_value * len(counted))
        least, found = misfit.stretches(own, each)
        findings["stretch"] = misfit.Finding(least, True, found[0].problem if found else "")
        for test, (p, material, text) in findings.items():
            text = misfit.FOR_SYMBOLS.get(test, text) if symbols else text
            tests.append((name, test, float(p), bool(p < each and material), text))
        stretches += [(*stretch, name) for stretch in found]
    table = pd.DataFrame(sorted(stretches), columns=[*misfit.Stretch._fields, "sensor"])
    if symbols:
        table["problem"] = misfit.FOR_SYMBOLS["stretch"]
    outcomes = pd.DataFrame(tests, columns=["sensor", "test", "p_value", "failed", "text"])
    return ModelCheck(
        errors,
        names,
        outcomes.astype({"failed": bool}),
        table[["sensor", "run", "start", "end", "problem"]],
        int(np.isin(status, _RULED_OUT).sum()),
        times,
    )
