"""Plants for the tests, and plain float64 references."""

import csv
from functools import cache
from pathlib import Path

import numpy as np

import jaxfd as fd

DATA = Path(__file__).parents[2] / "examples" / "data"


def rows_of(name):
    with open(DATA / name) as file:
        return list(csv.reader(file))[1:]


@cache
def line(letter):
    return fd.Automaton(rows_of(f"line_{letter}.csv"))


@cache
def pool():
    return {
        name: fd.Sensor(name, events.split(), cost=float(c), miss=float(m), confuse=float(x))
        for name, events, c, m, x in rows_of("sensors.csv")
    }


def sensors(names):
    return [pool()[name] for name in names.split()]
