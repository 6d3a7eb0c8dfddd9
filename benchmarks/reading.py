"""Reading a log of a million rows, with all its checks, beside pandas with none."""

import atexit
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import jaxfd as fd

TITLE, PEER = "Reading a log with dates, rows", "`pandas.read_csv`"
OURS_UNITS = PEER_UNITS = ROWS = 1_000_000


def write_log():
    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp())
    rng, times = np.random.default_rng(0), pd.date_range("2024", periods=ROWS, freq="min")
    columns = {"temp": rng.normal(20, 2, ROWS).round(3), "heater": rng.integers(2, size=ROWS)}
    pd.DataFrame(columns, times.rename("time")).to_csv(path := Path(folder, "log.csv"))
    return path


def ours():
    path = write_log()
    return lambda: fd.read_log(path, "temp", "heater").observations


def peer():
    path = write_log()
    return lambda: pd.read_csv(path, parse_dates=["time"]).temp
