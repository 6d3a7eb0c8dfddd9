import io
import json
from dataclasses import dataclass

import pytest

from jaxfd.cli import main


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def objects(self):
        """The lines of output, as strict JSON."""
        return [json.loads(line, parse_constant=pytest.fail) for line in self.out.splitlines()]

    @property
    def json(self):
        return self.objects[-1]

    @property
    def refusal(self):
        """The one line of a command that stopped."""
        assert self.status != 0
        (line,) = self.err.splitlines()
        assert line.startswith("jaxfd: error: ")
        return line


@pytest.fixture
def jaxfd(capsys, monkeypatch, tmp_path):
    """Run the command in this process, in a scratch folder."""
    monkeypatch.chdir(tmp_path)

    def run(*argv, stdin=""):
        if isinstance(stdin, str):
            stdin = io.TextIOWrapper(io.BytesIO(stdin.encode()))
        monkeypatch.setattr("sys.stdin", stdin)
        try:
            status = main([str(argument) for argument in argv])
        except SystemExit as stop:
            status = stop.code
        return Outcome(status, *capsys.readouterr())

    return run
