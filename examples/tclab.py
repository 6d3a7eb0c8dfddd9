"""The TCLab's two heaters, whose temperatures are hidden behind slow sensors: a model file.

    jaxfd monitor examples/tclab.py LOG.csv --plot tclab.png
    python examples/tclab.py LOG.csv [LOG.csv ...]

A log has the columns Time, T1, T2, Q1 and Q2, as those in the `data` folder of Alexander Dowling's
pyomo-doe do. The heat capacities, the power and the sensors' lag are his fit for one heater. The
other flows and the noises are ours, by maximum likelihood on his five-minute sine test. The second
heater is taken to be like the first.
"""

import argparse
from pathlib import Path

import numpy as np
import numpyro.distributions as dist

import jaxfd as fd

TO_AIR, ACROSS, TO_SENSOR = 0.0314, 0.0141, 0.0094407142  # W/K
PER_JOULE = np.repeat([0.1659093526, 5.8357556064], 2)  # K/J, of the heaters and of the sensors
WATTS_PER_PERCENT = 0.00016 * 200

# The states are the temperatures of the two heaters, and then of their sensors.
LINKS = np.zeros((4, 4))
LINKS[0, 1], LINKS[0, 2], LINKS[1, 3] = ACROSS, TO_SENSOR, TO_SENSOR
LINKS += LINKS.T
LOSSES = np.array([TO_AIR, TO_AIR, 0, 0])

readings, inputs = ["T1", "T2"], ["Q1", "Q2"]
period, hold = 1, True  # a command holds until the next, so a dropped sample is a missing reading
requirement = "G(hottest > 60 -> F[0..30] hottest <= 60)"


def system(first_row):
    air = first_row["T1"]
    return fd.LinearSystem.from_continuous(
        A=PER_JOULE[:, None] * (LINKS - np.diag(LINKS.sum(1) + LOSSES)),
        B=PER_JOULE[:, None] * WATTS_PER_PERCENT * np.eye(4, 2),
        b=PER_JOULE * LOSSES * air,
        C=np.eye(4)[2:],
        Q=np.repeat([0.036, 0.028], 2) ** 2,
        R=0.091**2,
        period=period,
        initial=dist.Normal(air, 0.3),
        signals=lambda x, u: {"hottest": x[:2].max()},
    )


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, default=Path("out"), help="the folder for pictures")
    args = parser.parse_args(arguments)
    args.out.mkdir(parents=True, exist_ok=True)

    for path in args.logs:
        log = fd.read_log(path, readings, inputs, period=period, hold=hold)
        detector = fd.filter_for(system({"T1": log.observations[0, 0]}), fd.ltl(requirement))
        trace = detector.run(log.observations, log.inputs)
        alarm = fd.alarm(trace.p_fault, 0.5)
        print(
            f"{path.name}: the sensor read up to {np.nanmax(log.observations):.1f}, the heater "
            f"reached {trace.mean[:, 0].max():.1f}, P(fault) {trace.p_fault[-1]:.2f}, "
            + (f"alarm at step {np.argmax(alarm)}" if alarm.any() else "no alarm")
        )
        fd.plot.trace(trace, log.observations).savefig(args.out / f"{path.stem}.png")


if __name__ == "__main__":
    main()
