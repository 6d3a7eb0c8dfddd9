"""Smoothing on a grid, against the filter on the same log. The result is the last P(fault)."""

from types import SimpleNamespace

import jax
import numpy as np
import numpyro.distributions as dist

import jaxfd as fd
from benchmarks import room
from examples import building


def of_room(runs, steps):
    ys, us = room.logs(int(runs), int(steps))
    detector = fd.GridFilter(room.system(), room.monitor(), (65, 100))
    return f"the room, {int(runs):,} × {int(steps):,}", detector, ys, us


def of_building():
    """Every step has inputs of its own, and the monitor has 50 locations."""
    plant, outdoor = building.system({"Ti": 19.0}), np.random.default_rng(0).normal(3, 3, 2000)
    us = {"heating": np.full(2000, 22.0), "outdoor": outdoor}
    ys = fd.simulate(jax.random.key(0), plant, None, us, runs=1).observations
    detector = fd.GridFilter(plant, building.requirement, building.bounds)
    return "the building, 2,000 hours", detector, ys, us


def of_coupled():
    start = dist.Normal(np.zeros(2), 0.5)
    plant = fd.LinearSystem(A=[[0.8, 0.2], [0.1, 0.7]], C=[1, 0], Q=0.1, R=0.1, initial=start)
    ys = fd.simulate(jax.random.key(0), plant, None, runs=1, steps=600).observations
    detector = fd.GridFilter(plant, fd.Monitor([("ok", "x[1] < 2", "ok")]))
    return "two coupled states, 600 steps", detector, ys, None


def variant(plant, *sizes):
    title, detector, ys, us = globals()[f"of_{plant}"](*sizes)

    def work(method):
        return lambda: np.asarray(method(ys, us).p_fault)[..., -1]

    return SimpleNamespace(
        TITLE=f"Smoothing {title}",
        PEER="the filter",
        ours=lambda: work(detector.smooth),
        peer=lambda: work(detector.run),
        reference=work(detector.run),
    )
