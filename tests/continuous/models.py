"""Plants and requirements that several tests share. None of them needs Spot."""

from pathlib import Path

import numpy as np
import numpyro.distributions as dist
import pandas as pd

import jaxfd as fd

ROOT = Path(__file__).parents[2]


def room(leak=0.1, process=0.4**0.5, sensor=0.4**0.5, initial=80.0):
    return fd.System(
        initial=initial,
        transition=lambda x, u: dist.Normal(x + leak * (70 - x) + 3 * u, process),
        observation=lambda x, u: dist.Normal(x, sensor),
        signals=lambda x, u: {"temp": x, "heater": u},
    )


def room_monitor():
    return fd.load_monitor(ROOT / "examples" / "data" / "room_monitor.json")


def room_case():
    """The readings, the inputs and the exact P(fault) of three runs."""
    case = pd.read_csv(ROOT / "tests" / "cases" / "room.csv")
    ys, us, exact = (np.array(case[c]).reshape(3, -1) for c in ("reading", "heater", "p_fault"))
    return ys, us[0], exact


def always(condition, **constants):
    return fd.Monitor([("ok", condition, "ok")], **constants)
