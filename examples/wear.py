"""A brake pad wears at a constant rate that nobody knows. How long has it left?

The rate is a state variable with no noise, so the filter learns it. The numbers are made up.
"""

import argparse
from pathlib import Path

import jax
import numpy as np
import numpyro.distributions as dist

import jaxfd as fd

pad = fd.LinearSystem(
    A=[[1, 1], [0, 1]],
    C=[1, 0],
    Q=[0.01**2, 0],
    R=0.1**2,
    initial=dist.Normal(np.array([0, 0.01]), np.array([0.2, 0.005])),
    signals=lambda x, u: {"worn": x[0], "rate": x[1]},  # in mm, and mm a day
)
REQUIREMENTS = {"worn out": "G(worn < 6)", "wears too fast": "G(rate < 0.0125)"}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out"), help="the folder for pictures")
    args = parser.parse_args(arguments)
    args.out.mkdir(parents=True, exist_ok=True)

    monitors = {name: fd.ltl(formula) for name, formula in REQUIREMENTS.items()}
    true = fd.simulate(jax.random.key(0), pad.replace(initial=[0, 0.012]), monitors, steps=700)
    detector, end = fd.filter_for(pad, monitors), np.argmax(true.fault["worn out"])
    for day in 30, 100, 400:
        trace = detector.run(true.observations[:day])
        low, middle, high = detector.forecast(trace.state, steps=1000).time_to_fault()["worn out"]
        print(
            f"Day {day}: {middle:.0f} days left ({low:.0f} to {high:.0f}), and truly "
            f"{end + 1 - day}. P(wears too fast) is {trace.p_fault['wears too fast'][-1]:.2f}."
        )
    fd.plot.trace(detector.run(true.observations), true.observations).savefig(args.out / "wear.png")


if __name__ == "__main__":
    main()
