"""Choose thermometers for the room of Chen and Kumar.

Run it as `python examples/thermometers.py`.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpyro.distributions as dist

import jaxfd as fd
import jaxfd.plot

room = fd.System(
    initial=dist.Delta(80.0),
    transition=lambda x, u: dist.Normal(x + 0.1 * (70 - x) + 3 * u, 0.4**0.5),
    observation=lambda x, u: dist.Normal(x, 0.4**0.5),
    signals=lambda x, u: {"temp": x, "heater": u},
)
thermometers = [
    fd.Instrument("strip", lambda x, u: dist.Normal(x, 1.5), cost=1),
    # This one hangs by the heater, which makes it read high and wander while it is on.
    fd.Instrument("by_heater", lambda x, u: dist.Normal(x + 2 * u, 0.5 + u), cost=2),
    fd.Instrument("wall", lambda x, u: dist.Normal(x, 0.4**0.5), cost=3),
    fd.Instrument("infrared", lambda x, u: dist.StudentT(3.0, x, 0.4), cost=6),
    fd.Instrument("platinum", lambda x, u: dist.Normal(x, 0.3), cost=12),
]


def main(runs, steps, out):
    requirement = fd.ltl("G(70 < temp < 90 & (heater == 1 -> F[0..2] temp > 80))")
    us = jnp.arange(steps) % 2
    study = fd.MonitoringStudy(
        jax.random.key(0), room, requirement, thermometers, us, bounds=(65, 100), runs=runs, delay=7
    )
    best = fd.select_sensors(study, weights=30, budget=15)
    front = fd.sensor_front(study)
    print(f"{best}\n\nThe best at each cost:\n{front}")
    out.mkdir(parents=True, exist_ok=True)
    fd.plot.cost_front(front, best).savefig(out / "thermometers.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=2000)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--out", type=Path, default=Path("out"), help="folder for the picture")
    main(**vars(parser.parse_args()))
