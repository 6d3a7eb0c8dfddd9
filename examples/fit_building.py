"""Fit a building's model to its log by SVI, then monitor the log with a credible band.

The log has hourly rows of heating power `Ph`, indoor temperature `Ti` and outdoor temperature
`Ta`, as DarkGreyBox's `demo_data.csv` does. Without one, a simulated log is used.
"""

import argparse
from pathlib import Path

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
from numpyro.infer import SVI, Trace_ELBO, init_to_median
from numpyro.infer.autoguide import AutoMultivariateNormal

import jaxfd as fd
from jaxfd import plot

SENSOR_NOISE = 0.1  # degrees
LEAST_NOISE = 0.08
PRIORS = {
    "capacity": dist.LogNormal(np.log(450.0), 0.5),  # kWh per degree
    "resistance": dist.LogNormal(np.log(0.6), 0.5),  # degrees per kW
    "process_noise": dist.Uniform(LEAST_NOISE, 0.25),  # degrees in an hour
}


def builder(readings):
    """A function from parameters to a detector whose grid suits this log."""
    requirement = fd.ltl("G(indoor < 16 -> F[0..48] indoor >= 16)")
    bounds = (np.nanmin(readings) - 1, np.nanmax(readings) + 1)
    first = readings[~np.isnan(readings)][0]

    def system(capacity, resistance, process_noise):
        def next_hour(indoor, u):
            gain = (u["outdoor"] - indoor) / resistance + u["heating"]
            return dist.Normal(indoor + gain / capacity, process_noise)

        return fd.System(
            initial=dist.Normal(first, 0.2),
            transition=next_hour,
            observation=lambda indoor, u: dist.Normal(indoor, SENSOR_NOISE),
            signals=lambda indoor, u: {"indoor": indoor},
            example_input={"heating": 0.0, "outdoor": 0.0},
        )

    # A filter cannot choose its nodes for traced parameters, so it chooses for the least noise.
    points = fd.GridFilter(system(450.0, 0.6, LEAST_NOISE), requirement, bounds).points
    return lambda draw: fd.GridFilter(system(**draw), requirement, bounds, points=points)


def main(log, rows, iterations, draws, out):
    log = fd.read_log(log, readings="Ti", inputs={"heating": "Ph", "outdoor": "Ta"}, period="1h")
    readings, times = np.asarray(log.observations)[:rows], log.times[:rows]
    inputs = {name: values[:rows] for name, values in log.inputs.items()}
    build = builder(readings)

    def model():
        detector = build({name: numpyro.sample(name, prior) for name, prior in PRIORS.items()})
        numpyro.sample("readings", fd.Observations(detector, inputs), obs=readings)

    keys = jax.random.split(jax.random.key(0))
    guide = AutoMultivariateNormal(model, init_loc_fn=init_to_median)
    optimizer = optax.adam(optax.cosine_decay_schedule(0.06, iterations), b2=0.9)
    fit = SVI(model, guide, optimizer, Trace_ELBO()).run(keys[0], iterations, progress_bar=False)
    posterior = guide.sample_posterior(keys[1], fit.params, sample_shape=(draws,))
    print(f"ELBO {-fit.losses[-20:].mean():.1f}")
    for name, values in posterior.items():
        print(f"{name}: {values.mean():.4g} ± {values.std():.2g}")

    band = fd.posterior_band(build, posterior, readings, inputs).p_fault
    raised = np.flatnonzero(fd.alarm(band.value))
    if len(raised):
        step = raised[0]
        print(f"The alarm rises at step {step}, {times[step]}, with P(fault) {band[step]:.3f}.")
    else:
        print(f"No alarm. P(fault) ends at {band[-1]:.3f}.")
    out.mkdir(parents=True, exist_ok=True)
    plot.band(band, times).savefig(out / "fit_building.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    simulated = Path(__file__).parent / "data" / "building_log.csv"
    parser.add_argument("log", type=Path, nargs="?", default=simulated)
    parser.add_argument("--rows", type=int, help="use only the first rows")
    parser.add_argument("--iterations", type=int, default=150)
    parser.add_argument("--draws", type=int, default=64)
    parser.add_argument("--out", type=Path, default=Path("out"))
    main(**vars(parser.parse_args()))
