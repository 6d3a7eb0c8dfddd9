"""Learn how often a worn sensor misses from the facility's log, and count anomalies with a band."""

import argparse
from pathlib import Path

import jax
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS

import jaxfd as fd
from jaxfd import plot

DATA = Path(__file__).parent / "data"
TRUE_MISS = 0.2  # The data sheet says 0.02.


def main(events, samples, out):
    line, pool = fd.read_automaton(DATA / "line_a.csv"), fd.read_sensors(DATA / "sensors.csv")

    def build(draw):
        worn = pool["s15"].replace(miss=draw["miss"])
        return fd.WindowDiagnoser(line, [worn, pool["s16"], pool["s41"]], "f1", tolerance=0.1)

    def model(log):
        counter = build({"miss": numpyro.sample("miss", dist.Uniform(0, 0.9))})
        numpyro.sample("log", fd.Observations(counter), obs=log)

    keys = jax.random.split(jax.random.key(0))
    run = fd.simulate_events(keys[0], line, build({"miss": TRUE_MISS}).sensors, events)
    mcmc = MCMC(
        NUTS(model),
        num_warmup=samples,
        num_samples=samples,
        num_chains=2,
        chain_method="vectorized",
        progress_bar=False,
    )
    mcmc.run(keys[1], run.log)
    mcmc.print_summary()

    count = fd.posterior_band(build, mcmc.get_samples(), run.log).count
    print(f"The true miss rate is {TRUE_MISS}, and f1 happened {run.occurrences('f1')} times.")
    print(f"The count is {count[-1]:.1f}, with a 90% band for the unknown miss rate alone.")
    figure = plot.band(count, label="count of f1")
    figure.axes[0].plot(run.true_count("f1"), "k:", label="true count")
    figure.axes[0].legend(frameon=False)
    out.mkdir(parents=True, exist_ok=True)
    figure.savefig(out / "learn_miss_rate.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=4000)
    parser.add_argument("--samples", type=int, default=300, help="for each of two chains")
    parser.add_argument("--out", type=Path, default=Path("out"))
    main(**vars(parser.parse_args()))
