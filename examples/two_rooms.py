"""Two rooms that share a wall, with a heater in the first that can stick on.

A thermostat switches the heater by the first room's thermometer. Three named requirements tell
what went wrong, and a forecast tells what is about to.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

import jaxfd as fd


def heated(power):
    def transition(x, u):
        gain = 0.05 * (12 - x) + 0.2 * (x[::-1] - x) + jnp.array([1.4 * power(u), 0.0])
        return dist.Normal(x + gain, 0.25)

    return transition


def thermometers(x, u):
    return dist.Normal(x, jnp.array([0.5, 0.8]))


house = fd.HybridSystem(
    initial=dist.Normal(jnp.array([20.0, 18.5]), 0.4),
    modes={
        "working": fd.Mode(heated(lambda u: u), thermometers),
        "stuck": fd.Mode(heated(lambda u: 1.0), thermometers),
    },
    edges=[fd.Edge("working", "stuck", guard=lambda x, u: 0.03 * u)],
    signals=lambda x, u: {"t1": x[0], "t2": x[1]},
)
FORMULAS = {
    "heater": "G !stuck",
    "balance": "G(abs(t1 - t2) < 3)",
    "comfort": "G(t1 > 25 -> F[0..2] t1 <= 25)",
}


def thermostat(reading):
    return reading[0] < 20.5


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--out", type=Path, default=Path("out"), help="the folder for pictures")
    args = parser.parse_args(arguments)
    args.out.mkdir(parents=True, exist_ok=True)

    requirements = {name: fd.ltl(formula) for name, formula in FORMULAS.items()}
    runs = fd.simulate(
        jax.random.key(0), house, requirements, thermostat, runs=50, steps=args.steps
    )
    index = np.argmin(np.abs(runs.fault["heater"].mean(1) - 0.5))  # it sticks about half-way
    readings, us = runs.observations[index], runs.inputs[index]

    detector = fd.GridFilter(house, requirements, bounds=[(14, 33), (13, 30)])
    trace = detector.run(readings, us)
    print(f"A grid of {detector.points[0]} × {detector.points[1]} nodes.")

    def first(flags):
        return f"step {np.argmax(flags)}" if flags.any() else "never"

    for name, formula in FORMULAS.items():
        broken, alarm = runs.fault[name][index], fd.alarm(trace.p_fault[name], 0.5)
        print(f"{formula:32} broken: {first(broken):9} alarm: {first(alarm)}")
    fd.plot.trace(trace, readings).savefig(args.out / "two_rooms.png")

    now = int(np.argmax(fd.alarm(trace.p_fault["heater"], 0.5))) + 1
    state = detector.run(readings[:now], us[:now]).state
    ahead = detector.forecast(state, np.zeros(15)).p_fault["comfort"]
    print(f"From step {now - 1}, with the heater switched off, P(comfort is broken) within")
    print(", ".join(f"{n} steps: {ahead[n - 1]:.2f}" for n in (5, 10, 15)))


if __name__ == "__main__":
    main()
