"""Learn the room's leak and noise by NUTS, then monitor a new run with a credible band."""

import argparse
from pathlib import Path

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS, init_to_median

import jaxfd as fd
from jaxfd import plot

TRUTH = {"leak": 0.1, "process_noise": 0.4**0.5, "sensor_noise": 0.4**0.5}

# The grid has to serve every value that the priors allow, so they keep the noise away from 0.
PRIORS = {
    "leak": dist.Uniform(0.05, 0.2),
    "process_noise": dist.Uniform(0.4, 1.2),
    "sensor_noise": dist.Uniform(0.4, 1.2),
}


def build(parameters):
    leak, process_noise, sensor_noise = (parameters[name] for name in PRIORS)
    room = fd.System(
        initial=dist.Delta(80.0),
        transition=lambda x, u: dist.Normal(x + leak * (70 - x) + 3 * u, process_noise),
        observation=lambda x, u: dist.Normal(x, sensor_noise),
        signals=lambda x, u: {"temp": x, "heater": u},
    )
    requirement = fd.ltl("G(70 < temp < 90 & (heater == 1 -> F[0..2] temp > 80))")
    return fd.GridFilter(room, requirement, bounds=(68, 96), points=112)


def model(readings, heater):
    detector = build({name: numpyro.sample(name, prior) for name, prior in PRIORS.items()})
    numpyro.sample("readings", fd.Observations(detector, heater), obs=readings)


def main(steps, samples, out):
    keys = jax.random.split(jax.random.key(0), 3)
    truth, heater = build(TRUTH), (1 + np.arange(steps)) % 2
    log = fd.simulate(keys[0], truth.system, None, heater).observations

    mcmc = MCMC(
        NUTS(model, init_strategy=init_to_median, dense_mass=True),
        num_warmup=samples,
        num_samples=samples,
        num_chains=2,
        chain_method="vectorized",
        progress_bar=False,
    )
    mcmc.run(keys[1], log, heater)
    mcmc.print_summary()
    print("The truth:", ", ".join(f"{name} {value:.3f}" for name, value in TRUTH.items()))

    runs = fd.simulate(keys[2], truth.system, truth.requirement, heater[:200], runs=100)
    run = np.argmax(runs.fault[:, -1])
    band = fd.posterior_band(build, mcmc.get_samples(), runs.observations[run], heater[:200])
    print(f"A new run ends with P(fault) {band.p_fault[-1]:.2f}, a 90% credible band.")
    figure = plot.band(band.p_fault)
    figure.axes[0].plot(runs.fault[run], "k:", label="faulty")
    figure.axes[0].legend(frameon=False)
    out.mkdir(parents=True, exist_ok=True)
    figure.savefig(out / "learn_room.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--steps", type=int, default=300, help="the length of the log to learn from"
    )
    parser.add_argument("--samples", type=int, default=250, help="for each of two chains")
    parser.add_argument("--out", type=Path, default=Path("out"))
    main(**vars(parser.parse_args()))
