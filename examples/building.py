"""A building that may not stay under 16 degrees for more than 48 hours: a model file.

    jaxfd monitor examples/building.py examples/data/building_log.csv --plot building.png

The capacity and the resistance are Csaba Zagoni's fit to the demonstration data of DarkGreyBox,
whose `demo_data.csv` this file reads as it is. Run as a script, it simulates a log.
"""

import argparse
from importlib.util import find_spec
from pathlib import Path

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd

import jaxfd as fd

CAPACITY = 448.1  # kWh per degree
RESISTANCE = 0.636576  # degrees per kW
FORMULA = "G(indoor < 16 -> F[0..48] indoor >= 16)"
SAVED = Path(__file__).parent / "data" / "building_monitor.json"  # the same, compiled

readings = "Ti"
inputs = {"heating": "Ph", "outdoor": "Ta"}
period = "1h"

requirement = fd.ltl(FORMULA) if find_spec("spot") else fd.load_monitor(SAVED)
bounds = (10, 28)


def next_hour(indoor, u):
    gain = (u["outdoor"] - indoor) / RESISTANCE + u["heating"]
    return dist.Normal(indoor + gain / CAPACITY, 0.12)


def system(first_row):
    """The building, starting from the log's first reading, or near 18 degrees if it is missing."""
    return fd.System(
        initial=dist.Delta(first_row["Ti"]) if "Ti" in first_row else dist.Normal(18.0, 1.0),
        transition=next_hour,
        observation=lambda indoor, u: dist.Normal(indoor, 0.1),
        signals=lambda indoor, u: {"indoor": indoor},
        example_input={"heating": 0.0, "outdoor": 0.0},
    )


def simulate_log(hours):
    """A cold spell, in which the heating is off from the fourth day to the eighth."""
    hour = np.arange(hours)
    outdoor = (1 - 3 * np.cos(2 * np.pi * (hour - 3) / 24)).round(1)
    schedule = np.where(hour < 8 * 24, 55.0, 130.0) * (hour % 24 >= 6) * (hour % 24 < 18)
    heating = np.where((hour >= 3 * 24) & (hour < 8 * 24), 0.0, schedule)
    us = {"heating": heating, "outdoor": outdoor}
    run = fd.simulate(jax.random.key(0), system({"Ti": 19.0}), requirement, us, runs=1)
    columns = {"Ph": heating, "Ti": np.asarray(run.observations[0], float).round(2), "Ta": outdoor}
    times = pd.date_range("2024-01-08", periods=hours, freq="h", tz="UTC", name="time")
    return pd.DataFrame(columns, times)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Simulate a log of the building.")
    parser.add_argument("--hours", type=int, default=12 * 24)
    parser.add_argument("--out", type=Path, default=Path("out"))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    simulate_log(args.hours).to_csv(args.out / "building_log.csv")
    print(f"wrote {args.out / 'building_log.csv'}")
