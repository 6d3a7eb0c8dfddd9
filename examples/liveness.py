"""Examples 1 and 2 of Chen and Kumar: a liveness requirement, made detectable by the plant.

The state drifts away from zero for good, so once r = 2x - 1 is not negative it never is again.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpyro.distributions as dist

import jaxfd as fd

drifting = fd.System(
    initial=dist.Normal(0.0, 0.5),
    # x + sign(x) v, with v uniform between 0 and 2
    transition=lambda x, u: dist.Uniform(x + jnp.sign(x) - 1, x + jnp.sign(x) + 1),
    observation=lambda x, u: dist.Normal(2 * x - 1, 3.0),
    signals=lambda x, u: {"r": 2 * x - 1},
)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=2000)
    parser.add_argument("--out", type=Path, default=Path("out"), help="the folder for pictures")
    args = parser.parse_args(arguments)
    args.out.mkdir(parents=True, exist_ok=True)

    try:
        fd.ltl("G F (r < 0)")
    except ValueError as refusal:
        print(f"Example 1, with no assumption:\n{refusal}\n")
    requirement = fd.ltl("G F (r < 0)", assume="G(r >= 0 -> X r >= 0)")
    print(f"With what the plant can do, Fig. 1(c):\n{requirement}\n")
    (args.out / "liveness_monitor.png").write_bytes(requirement.draw().pipe(format="png"))

    # The noise has edges and the state drifts, which would make a grid slow on so many runs.
    detector = fd.ParticleFilter(drifting, requirement, particles=2000, key=jax.random.key(0))
    evidence = fd.diagnosability(jax.random.key(1), detector, runs=args.runs, steps=24)
    print(f"Example 2:\n{evidence}")
    fd.plot.diagnosability(evidence).savefig(args.out / "liveness_diagnosability.png")


if __name__ == "__main__":
    main()
