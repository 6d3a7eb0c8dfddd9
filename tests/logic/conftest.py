import importlib
import json

import pytest

from jaxfd.logic.compile import prefixes, spot_process


@pytest.fixture
def spot_in_process(monkeypatch):
    """Spare small formulas the start of a process each. Spot then runs without its limits."""
    for name in "buddy", "spot":
        monkeypatch.setattr(spot_process, name, importlib.import_module(name), raising=False)

    def ask_spot(jobs):
        return [
            spot_process.Translator(job["conditions"]).answer(job)
            for job in json.loads(json.dumps(jobs))
        ]

    monkeypatch.setattr(prefixes, "_ask_spot", ask_spot)
