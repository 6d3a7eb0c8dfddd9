"""A stream that is stopped after any row, and started again on rows that it may have seen."""

from pathlib import Path

import numpy as np
import pytest

PLANT = "source,event,target,probability\nok,hum,ok,0.8\nok,leak,wet,0.2\nwet,drip,ok,1\n"
MODEL = """
from tests.cli.tank import grid_filter
readings, inputs, detector, rearm = "level", "inflow", grid_filter(0.0), True
"""
LEVELS = np.random.default_rng(0).normal(1.5, 1.5, 100).round(3)
SYMBOLS = np.random.default_rng(0).choice(["hum", "drip"], 100, p=[0.7, 0.3])
LOGS = {
    "timed": ("time,level,inflow", [f"{60 * k},{y},1" for k, y in enumerate(LEVELS)]),
    "dated": (
        "time,level,inflow",
        [f"2024-03-{13 + k // 24} {k % 24:02}:00,{y},1" for k, y in enumerate(LEVELS)],
    ),
    "untimed": ("level,inflow", [f"{y},1" for y in LEVELS]),
    "symbols": ("time,symbol", [f"{k // 2},{y}" for k, y in enumerate(SYMBOLS)]),
    "untimed symbols": ("symbol", list(SYMBOLS)),
}


@pytest.fixture
def feed(jaxfd):
    Path("model.py").write_text(MODEL)
    Path("plant.csv").write_text(PLANT)
    Path("sensors.csv").write_text("sensor,events,miss\near,hum drip,0.1\n")

    def run(kind, rows, state="state"):
        text = "\n".join([LOGS[kind][0], *rows, ""])
        count = "count", "plant.csv", "-", "--sensors", "sensors.csv", "--special", "leak"
        words = count if "symbols" in kind else ("monitor", "model.py", "-")
        return jaxfd(*words, "--json", "--state", state, stdin=text)

    return run


def without_lines(summary):
    if isinstance(summary, dict):
        return {key: without_lines(value) for key, value in summary.items() if "line" not in key}
    if isinstance(summary, list):
        return list(map(without_lines, summary))
    return float(f"{summary:.5g}") if isinstance(summary, float) else summary


@pytest.mark.parametrize(
    ("kind", "parts"),
    [
        ("timed", [(0, 1), (0, 40), (40, 80), (0, 100)]),
        ("timed", [(0, 90), (3, 100), (100, 100), (0, 100)]),
        ("dated", [(0, 90), (5, 95), (94, 100)]),
        ("untimed", [(0, 5), (0, 70), (70, 80), (70, 90), (82, 100), (0, 100)]),
        ("symbols", [(0, 91), (5, 95), (0, 96), (96, 100)]),
        ("untimed symbols", [(0, 70), (0, 80), (80, 100)]),
    ],
)
def test_each_row_counts_once(feed, kind, parts):
    rows = LOGS[kind][1]
    expected, answered = feed(kind, rows, "other").json, 0
    for first, end in parts:
        *answers, summary = feed(kind, rows[first:end]).objects
        answered += len(answers)
    assert answered == 100
    assert without_lines(summary) == without_lines(expected)


@pytest.mark.parametrize(
    ("kind", "seen", "again", "message"),
    [
        ("timed", 50, lambda rows: [row + "0" for row in rows], "last row again"),
        ("timed", 50, lambda rows: rows[:20], "ends before"),
        ("untimed", 90, lambda rows: [*rows[:80], "0,1", *rows[81:]], "differs from"),
        ("untimed", 1, lambda rows: rows, "nothing shows"),
        ("untimed symbols", 9, lambda rows: rows, "nothing shows"),
    ],
)
def test_what_cannot_be_told_is_refused(feed, kind, seen, again, message):
    rows = LOGS[kind][1]
    feed(kind, rows[:seen])
    assert message in feed(kind, again(rows)).refusal
    summary = feed(kind, rows[seen:]).json
    assert summary.get("steps", summary.get("symbols")) == 100
