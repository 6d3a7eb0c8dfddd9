"""A leak in one of four tanks, of which only the lower two have a gauge.

Two pumps each feed a lower tank and the upper tank above the other one. The levels are in
centimetres from their operating point, about which the plant is linear. The numbers are made up.
A leak in an upper tank looks much like one in the tank below it, and the filter says so.
"""

import argparse
from pathlib import Path

import jax
import numpy as np
import numpyro.distributions as dist

import jaxfd as fd

DRAINS = np.diag(-1 / np.array([60, 90, 25, 30])) + np.diag(1 / np.array([25, 30]), 2)  # 1/s
PUMPS = np.array([[0.08, 0], [0, 0.06], [0, 0.045], [0.03, 0]])  # cm/s for each volt
LEAK, PERIOD, CHANCE = 0.012, 5, 1e-6  # cm/s, seconds, and for each tank in one step
START = dist.Normal(np.zeros(4), 0.3)
LEAKS = {f"leak_{i + 1}": -LEAK * np.eye(4)[i] for i in range(4)}


def tanks(loss=None):
    return fd.LinearSystem.from_continuous(
        A=DRAINS, B=PUMPS, b=loss, C=np.eye(2, 4), Q=1e-4, R=0.05**2, period=PERIOD, initial=START
    )


def plant(start="sound"):
    return fd.HybridSystem(
        initial=START,
        modes={"sound": tanks()} | {name: tanks(loss) for name, loss in LEAKS.items()},
        edges=[fd.Edge("sound", name, CHANCE) for name in LEAKS],
        initial_mode=start,
        faults=list(LEAKS),
    )


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--onset", type=int, default=200, help="the step at which tank 2 leaks")
    parser.add_argument("--out", type=Path, default=Path("out"), help="the folder for pictures")
    args = parser.parse_args(arguments)
    args.out.mkdir(parents=True, exist_ok=True)

    # No simulation would draw so rare a leak, so the true plant gets it by a third input.
    steps = np.arange(args.onset + 100)
    volts = np.column_stack([0.2 * np.sin(steps / 15), 0.2 * np.cos(steps / 23)])
    sound, leaking = tanks(), tanks(LEAKS["leak_2"])
    true = sound.replace(B=np.column_stack([sound.B, leaking.b]), example_input=np.zeros(3))
    inputs = np.column_stack([volts, steps >= args.onset])
    readings = fd.simulate(jax.random.key(0), true, None, inputs).observations

    detector = fd.filter_for(plant(), None)
    trace = detector.run(readings, volts)
    print(f"This takes {detector.reason}.")
    print(f"Before the leak, P(fault) was at most {trace.p_fault[: args.onset].max():.0e}.")
    print(f"The alarm came {np.argmax(fd.alarm(trace.p_fault, 0.99)) - args.onset} steps after it.")
    for name, chance in zip(detector.system.mode_names, trace.p_mode[-1], strict=True):
        print(f"  {name}: {chance:.3f}")
    fd.plot.trace(trace, readings, threshold=0.99).savefig(args.out / "four_tanks.png")


if __name__ == "__main__":
    main()
