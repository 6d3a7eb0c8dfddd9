"""Count the facility's two anomalies, with all sensors and with the paper's platform (19).

Draws pictures like Figs. 2, 5 and 6 of Lin, Garcia and Yoo, and prints a table like Table III.
The transition probabilities are not the paper's, so neither are the figures.
"""

import argparse
from pathlib import Path

import jax
import pandas as pd

import jaxfd as fd
from jaxfd import plot
from jaxfd.evaluate.counting import TOLERANCES

DATA = Path(__file__).parent / "data"
PLATFORM_19 = ["s15", "s16", "s22", "s41", "s31", "s34", "s51", "s52"]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=100_000, help="events of a line in a run")
    parser.add_argument("--out", type=Path, default=Path("out"), help="the folder for pictures")
    args = parser.parse_args(arguments)
    args.out.mkdir(parents=True, exist_ok=True)

    pool = fd.read_sensors(DATA / "sensors.csv")
    platforms = {"all sensors": list(pool), "platform (19)": PLATFORM_19}
    table = {label: {"cost": sum(pool[s].cost for s in used)} for label, used in platforms.items()}

    # The lines share no event and no sensor, so each anomaly is counted on its own line.
    for seed, (special, file) in enumerate({"f1": "line_a.csv", "f2": "line_b.csv"}.items()):
        line = fd.read_automaton(DATA / file)
        on_line = [sensor for sensor in pool.values() if sensor.events[0] in line.events]
        trial, fresh = (
            fd.simulate_events(key, line, on_line, args.events)
            for key in jax.random.split(jax.random.key(seed))
        )
        sweeps, counters = {}, {}
        for label, used in platforms.items():
            sensors = [sensor for sensor in on_line if sensor.name in used]
            sweep = fd.WindowDiagnoser(line, sensors, special, TOLERANCES)
            sweeps[label] = fd.counting_errors(sweep, trial)

            # As in the paper, take the tolerance with the least ANE. Judge it on another run.
            tolerance = TOLERANCES[sweeps[label].ane.argmin()]
            counters[label] = fd.WindowDiagnoser(line, sensors, special, tolerance)
            errors = fd.counting_errors(counters[label], fresh)
            table[label] |= {
                f"{special}: tolerance": tolerance,
                f"{special}: ANE": errors.ane,
                f"{special}: errors per occurrence": errors.errors,
                f"{special}: counted": errors.totals.windows,
                f"{special}: happened": errors.totals.occurrences,
            }
        plot.tradeoff(sweeps).savefig(args.out / f"facility_tradeoff_{special}.png")
        shown = fd.simulate_events(jax.random.key(2 + seed), line, on_line, args.events // 10)
        plot.estimates(shown, counters).savefig(args.out / f"facility_counts_{special}.png")

    print(pd.DataFrame(table).astype(float).to_string(float_format="{:.3g}".format))
    full, chosen = (column["cost"] for column in table.values())
    print(f"Platform (19) saves {1 - chosen / full:.1%} of the cost. Pictures are in {args.out}.")


if __name__ == "__main__":
    main()
