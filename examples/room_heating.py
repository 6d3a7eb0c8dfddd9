"""The room of Chen and Kumar, section V: 5,000 runs of 200 steps, and Figs. 3-6.

The paper's 457 violations depend on details that it leaves out. With the heater on first, about
527 ± 21 are expected.
"""

import argparse
from pathlib import Path

import jax
import numpy as np
import numpyro.distributions as dist

import jaxfd as fd

room = fd.System(
    initial=dist.Delta(80.0),
    transition=lambda x, u: dist.Normal(x + 0.1 * (70 - x) + 3 * u, 0.4**0.5),
    observation=lambda x, u: dist.Normal(x, 0.4**0.5),
    signals=lambda x, u: {"temp": x, "heater": u},
)
FORMULA = "G(70 < temp < 90 & (heater == 1 -> F[0..2] temp > 80))"


def draw_run(detector, runs, index, title):
    """Figs. 4 and 5: the true temperature, its estimate and P(fault), around the violation."""
    when = int(np.argmax(runs.fault[index]))
    shown = slice(0, when + 40)
    readings, truth = runs.observations[index, shown], runs.states[index, shown]
    figure = fd.plot.trace(detector.run(readings, runs.inputs[shown]), readings)
    figure.axes[1].plot(truth, color="black", linewidth=0.8)
    for limit in (80, 90):
        figure.axes[1].axhline(limit, color="grey", linestyle=":")
    figure.suptitle(f"{title} at step {when} (true temperature in black)")
    return figure


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5000)
    parser.add_argument("--out", type=Path, default=Path("out"), help="the folder for pictures")
    args = parser.parse_args(arguments)
    args.out.mkdir(parents=True, exist_ok=True)

    requirement = fd.ltl(FORMULA)
    print(requirement)
    (args.out / "room_fig3_monitor.png").write_bytes(requirement.draw().pipe(format="png"))

    us = (1 + np.arange(200)) % 2
    runs = fd.simulate(jax.random.key(0), room, requirement, us, runs=args.runs)
    detector = fd.GridFilter(room, requirement, bounds=(65, 100))
    p_fault = detector.run(runs.observations, us, record=()).p_fault
    fault = np.asarray(runs.fault)
    print(f"\n{fault[:, -1].sum()} of {args.runs} runs violate the requirement.")
    print(f"The filter expects {p_fault[:, -1].sum():.0f}, from the readings alone.\n")
    print(fd.error_rates(p_fault, fault, thresholds=[0.1, 0.5, 0.9], delays=[0, 7]))

    # Of each kind of violation, show the one that the filter is surest of in the end.
    when = fault.argmax(1)
    hot = np.asarray(runs.states)[np.arange(args.runs), when] >= 90
    kinds = {"fig4_too_hot": (hot, "Too hot"), "fig5_too_slow": (~hot, "Too slow to warm up")}
    for name, (kind, title) in kinds.items():
        candidates = np.flatnonzero(kind & (when > 20) & (when < 120))
        if len(candidates):
            index = candidates[np.argmax(np.asarray(p_fault)[candidates, -1])]
            draw_run(detector, runs, index, title).savefig(args.out / f"room_{name}.png")

    # As in the paper, Fig. 6 judges each run by its last step alone.
    thresholds = np.linspace(0.05, 0.95, 19)
    rates = fd.error_rates(p_fault, fault, thresholds, delays=np.arange(21), last_step=True)
    fd.plot.error_rates(rates).savefig(args.out / "room_fig6_errors.png")
    fd.plot.calibration(fd.calibration(p_fault, fault)).savefig(args.out / "room_calibration.png")
    print(f"\nThe pictures are in {args.out}.")


if __name__ == "__main__":
    main()
