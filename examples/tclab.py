"""The TCLab heater, whose temperature is hidden behind a slow sensor: a model file.

    jaxfd monitor examples/tclab.py LOG.csv --plot tclab.png
    python examples/tclab.py LOG.csv [LOG.csv ...]

A log has the columns Time, T1 and Q1, as those in the `data` folder of Alexander Dowling's
pyomo-doe do. The two-state model and its parameters are his fit. The noise levels are ours.
"""

import argparse
from pathlib import Path

import jax
import numpy as np
import numpyro.distributions as dist
from scipy.linalg import expm

import jaxfd as fd

TO_AIR, TO_SENSOR = 0.0417051734, 0.0094407142  # W/K
PER_JOULE = np.array([0.1659093526, 5.8357556064])  # K/J, of the heater and of the sensor
WATTS_PER_PERCENT = 0.00016 * 200

# The exact step over one second, for the excess of (heater, sensor) over the air, and the command.
FLOWS = [[-TO_AIR - TO_SENSOR, TO_SENSOR, WATTS_PER_PERCENT], [TO_SENSOR, -TO_SENSOR, 0.0]]
STEP = expm(np.vstack([PER_JOULE[:, None] * FLOWS, np.zeros(3)]))[:2]

readings, inputs = "T1", "Q1"
period, hold = 1, True  # a command holds until the next, so a dropped sample is a missing reading
FORMULA = "G(heater > 60 -> F[0..30] heater <= 60)"


def detector(first_row):
    air = first_row["T1"]
    heater = fd.System(
        initial=dist.Normal(np.full(2, air), 0.3),
        transition=lambda x, u: dist.Normal(
            air + STEP[:, :2] @ (x - air) + STEP[:, 2] * u, np.array([0.15, 0.03])
        ),
        # Readings come in steps of 0.32 degrees, with the odd outlier.
        observation=lambda x, u: dist.StudentT(5.0, x[1], 0.15),
        signals=lambda x, u: {"heater": x[0]},
    )
    return fd.ParticleFilter(heater, fd.ltl(FORMULA), particles=5000, key=jax.random.key(0))


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, default=Path("out"), help="the folder for pictures")
    args = parser.parse_args(arguments)
    args.out.mkdir(parents=True, exist_ok=True)

    for path in args.logs:
        log = fd.read_log(path, readings, inputs, period=period, hold=hold)
        trace = detector({"T1": log.observations[0]}).run(log.observations, log.inputs)
        alarm = fd.alarm(trace.p_fault, 0.5)
        print(
            f"{path.name}: the sensor read up to {np.nanmax(log.observations):.1f}, the heater "
            f"reached {trace.mean[:, 0].max():.1f}, P(fault) {trace.p_fault[-1]:.2f}, "
            + (f"alarm at step {np.argmax(alarm)}" if alarm.any() else "no alarm")
        )
        fd.plot.trace(trace, log.observations).savefig(args.out / f"{path.stem}.png")


if __name__ == "__main__":
    main()
