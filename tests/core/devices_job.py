"""Work that must not depend on the devices. Arguments: OUT.npz [ADDRESS PROCESS]."""

import sys
from pathlib import Path

import jax
import numpy as np

import jaxfd as fd
from tests.continuous.models import room, room_monitor

DATA = Path(__file__).parents[2] / "examples" / "data"


def results():
    """Every batch is uneven: none divides by the number of devices."""
    key, us = jax.random.key(0), (1 + np.arange(30)) % 2
    system, monitor = room(), room_monitor()
    runs = fd.simulate(key, system, monitor, us, runs=13)
    grid = fd.GridFilter(system, monitor, (65, 100), points=84).run(runs.observations, us)
    particles = fd.ParticleFilter(system, monitor, 500, key=key).run(
        runs.observations[:, :3], us[:3]
    )

    line = fd.read_automaton(DATA / "line_a.csv")
    pool = [s for s in fd.read_sensors(DATA / "sensors.csv").values() if s.events[0] in line.events]
    logs = [["s15.low", "s41.transfer"] * n for n in range(1, 8)]
    counted = fd.WindowDiagnoser(line, [s for s in pool if s.name in ("s15", "s41")], "f1").run(
        logs
    )
    study = fd.CountingStudy(key, line, pool, "f1", events=20_000)
    return {
        "readings": runs.observations,
        "fault": runs.fault,
        "grid": grid.p_fault,
        "log_likelihood": grid.log_likelihood,
        "particles": particles.p_fault,
        "counted": counted.p_fault,
        "scores": study.scores([[sensor.name, "s41"] for sensor in pool[:5]]),
    }


if __name__ == "__main__":
    if len(sys.argv) > 2:
        address = sys.argv[2]
        jax.distributed.initialize(address, 2, int(sys.argv[3]), coordinator_bind_address=address)
    np.savez(sys.argv[1], devices=jax.device_count(), **results())
