"""Tune the room's threshold, a schedule of thresholds, its sensor, and a diagnoser's tolerance.

Every figure is the hard detector's, on runs that the tuning never saw.
"""

import argparse
from pathlib import Path

import jax
import numpy as np
import numpyro.distributions as dist
from scipy import stats

import jaxfd as fd
from jaxfd.plot.style import panels

DATA = Path(__file__).parent / "data"
HEATER = (1 + np.arange(60)) % 2
OBJECTIVE = fd.Objective(false_alarm=10, miss=0, late_step=1)


def build(design, points=160):
    room = fd.System(
        initial=dist.Normal(85.0, 1.5),
        transition=lambda x, u: dist.Normal(x + 0.1 * (70 - x) + 3 * u, 0.4**0.5),
        observation=lambda x, u: dist.Normal(x, design["noise"]),
        signals=lambda x, u: {"temp": x},
    )
    return fd.GridFilter(room, fd.ltl("G(temp < 88.5)"), bounds=(73, 97), points=points)


def thresholds(key, runs, iterations, out):
    detector = build({"noise": 0.4**0.5}, points=None)
    found = fd.simulate(key, detector.system, detector.requirement, HEATER, runs=runs)
    p_fault = detector.run(found.observations, HEATER, record=()).p_fault
    single, schedule = (
        fd.tune_threshold(p_fault, found.fault, OBJECTIVE, knots=knots, iterations=iterations)
        for knots in (1, 12)
    )
    held_out = p_fault[-single.rates.runs :], found.fault[-single.rates.runs :]
    sweep = np.linspace(0.005, 0.995, 199)
    rates = fd.error_rates(*held_out, sweep, delays=np.arange(len(HEATER)))
    costs = (OBJECTIVE.false_alarm * rates.false_alarms + rates.misses.sum(1)) / rates.runs
    best = sweep[costs.argmin()]
    print(f"The best of a sweep, {best:.3f}, costs {costs.min():.4f} a run.")
    print(f"The tuned threshold, {single.threshold:.3f}, costs {single.cost:.4f}.")
    saved = OBJECTIVE.costs(*held_out, best) - OBJECTIVE.costs(*held_out, schedule.threshold)
    print(
        f"A schedule of 12 knots costs {schedule.cost:.4f}. On the same runs it saves "
        f"{saved.mean():.4f} ± {1.96 * stats.sem(saved):.4f} against the best of the sweep."
    )
    figure, (panel,) = panels()
    panel.plot(schedule.threshold, label="tuned schedule")
    panel.plot(np.full(len(HEATER), single.threshold), label="tuned single threshold")
    panel.set(xlabel="step", ylabel="threshold", ylim=(0, 1))
    panel.legend(frameon=False)
    figure.savefig(out / "tune_thresholds.png")


def sensor(key, runs, iterations):
    tuned = fd.tune_design(
        key,
        build,
        {"noise": (0.35, 2.0)},
        OBJECTIVE,
        HEATER,
        price=lambda design: 0.3 / design["noise"] ** 2,
        batch=128,
        runs=runs // 4,
        iterations=iterations,
    )
    print(
        f"At a price of 0.3 / noise², the best sensor has noise {tuned.parameters['noise']:.2f}: "
        f"with threshold {tuned.threshold:.3f} all costs come to {tuned.cost:.3f}."
    )


def tolerance(key, runs, iterations):
    line, pool = fd.read_automaton(DATA / "line_a.csv"), fd.read_sensors(DATA / "sensors.csv")
    sensors, half = [pool["s15"], pool["s41"]], max(runs // 100, 2)
    found = fd.simulate_events(key, line, sensors, 2000, runs=2 * half)
    counter = fd.WindowDiagnoser(line, sensors, "f1")
    tuned = fd.tune_tolerance(counter, found, iterations=iterations // 2)
    sweep = np.linspace(0.01, 0.99, 99)
    held_out = fd.simulate_events(key, line, sensors, 2000, runs=half, first_run=half)
    errors = fd.counting_errors(fd.WindowDiagnoser(line, sensors, "f1", sweep), held_out).errors
    print(
        f"The tuned tolerance, {tuned.tolerance:.3f}, makes {tuned.cost:.4f} errors an occurrence. "
        f"The best of a sweep, {sweep[errors.argmin()]:.2f}, makes {errors.min():.4f}."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20_000)
    parser.add_argument("--iterations", type=int, default=100)
    parser.add_argument("--out", type=Path, default=Path("out"))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    keys = jax.random.split(jax.random.key(0), 3)
    thresholds(keys[0], args.runs, args.iterations, args.out)
    sensor(keys[1], args.runs, args.iterations)
    tolerance(keys[2], args.runs, args.iterations)
