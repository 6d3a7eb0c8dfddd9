import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.core.devices_job import results


@pytest.fixture(scope="module")
def alone():
    return results()


def launch(devices, *arguments):
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    environment |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    environment["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # It spends its time compiling.
    command = [sys.executable, "-m", "tests.core.devices_job", *map(str, arguments)]
    return subprocess.Popen(command, cwd=Path(__file__).parents[2], env=environment)


def check(jobs, alone, devices):
    try:
        assert [job.wait(400) for job in jobs.values()] == [0] * len(jobs)
    finally:
        for job in jobs.values():
            job.kill()
    for path in jobs:
        with np.load(path) as found:
            assert found["devices"] == devices
            for name, expected in alone.items():
                np.testing.assert_allclose(found[name], expected, 1e-5, 1e-5, err_msg=name)


@pytest.mark.slow
def test_four_devices_give_what_one_does(tmp_path, alone):
    path = tmp_path / "four.npz"
    check({path: launch(4, path)}, alone, 4)


@pytest.mark.slow
@pytest.mark.thorough
def test_two_processes_give_what_one_does(tmp_path, alone):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    paths = [tmp_path / f"{process}.npz" for process in range(2)]
    check({path: launch(1, path, address, i) for i, path in enumerate(paths)}, alone, 2)
