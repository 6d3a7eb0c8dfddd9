"""`jaxfd check` on a real machine's log, and on its first tenth.

Cold is what a user waits for, less two seconds of imports. The result is the number of incidents.
"""

import atexit
import contextlib
import io
import json
import shutil
import tempfile
from pathlib import Path

from jaxfd.cli import main

DATA_NEEDS = Path(__file__).parents[2] / "shared/data/nab/machine_temperature_system_failure.csv"
TITLE, PEER = "`jaxfd check` on a real machine's log, rows", "a tenth of them"
OURS_UNITS, PEER_UNITS = 22_695, 2_270
OPTIONS = "--resample", "--period", "5min", "--require", "G(value < 60 -> F[0..4h] value >= 60)"


def check(rows):
    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp())
    path = Path(folder, "log.csv")
    path.write_text("".join(DATA_NEEDS.read_text().splitlines(keepends=True)[: rows + 1]))

    def work():
        with contextlib.redirect_stdout(io.StringIO()) as out:
            main(["check", str(path), *OPTIONS, "--json"])
        return json.loads(out.getvalue())["incident_count"]

    return work


def ours():
    return check(OURS_UNITS)


def peer():
    return check(PEER_UNITS)
