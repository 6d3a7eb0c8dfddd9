import os
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

import jaxfd as fd
from tests.select.tables import random_problem

SEED, OPTIONS = 5, {"weights": 60}


def interrupt(study, calls, stop):
    """Record each chunk of work, and call `stop` in the middle of one."""
    work = []

    def watched(name):
        method = getattr(study, name)

        def call(module, platforms, *shares):
            work.append({(module, *each) for each in zip(platforms, *shares, strict=True)})
            if len(work) == calls:
                stop()
            return method(module, platforms, *shares)

        return call

    study.estimate, study.floors = watched("estimate"), watched("floors")
    return work


def stop():
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    "options", [{}, {"method": "greedy"}, {"max_platforms": 2}], ids=["exact", "greedy", "local"]
)
def test_an_interrupted_search_resumes_and_repeats_one_chunk_at_most(tmp_path, options):
    study, _ = random_problem(SEED)
    whole = interrupt(study, 0, stop)
    expected = fd.select_sensors(study, **OPTIONS, **options).to_dict()
    assert len(whole) > 4
    for calls in 1, 2, len(whole) // 2, len(whole):
        cache, (first, _), (second, _) = tmp_path / f"{calls}", *map(random_problem, [SEED] * 2)
        before, after = interrupt(first, calls, stop), interrupt(second, 0, stop)
        with pytest.raises(KeyboardInterrupt):
            fd.select_sensors(first, **OPTIONS, **options, cache=cache)
        assert fd.select_sensors(second, **OPTIONS, **options, cache=cache).to_dict() == expected
        assert set().union(*before) & set().union(*after) <= before[-1]


@pytest.mark.slow
def test_a_process_killed_while_writing_loses_only_that_chunk(tmp_path):
    cache = tmp_path / "cache"
    child = subprocess.run([sys.executable, "-m", "tests.select.test_cache", cache], timeout=120)
    assert child.returncode == -signal.SIGKILL
    (resumed, _), (anew, _) = random_problem(SEED), random_problem(SEED)
    answer = fd.select_sensors(resumed, **OPTIONS, cache=cache)
    assert answer.to_dict() == fd.select_sensors(anew, **OPTIONS).to_dict()
    assert len(resumed.asked) < len(anew.asked)


def test_a_cache_serves_other_questions_about_the_same_study(tmp_path):
    cache = tmp_path / "cache"
    cache.touch()
    fd.sensor_front(random_problem(SEED)[0], cache=cache)
    for options in OPTIONS, {"weights": 5, "method": "greedy"}, {"max_platforms": 2}:
        cached = fd.select_sensors(random_problem(SEED)[0], **options, cache=cache)
        assert cached.to_dict() == fd.select_sensors(random_problem(SEED)[0], **options).to_dict()


def test_other_files_are_refused_and_left_alone(tmp_path):
    study, _ = random_problem(SEED)
    for name in "other", "newer":
        fd.select_sensors(study, cache=tmp_path / name)
    for name, change in ("newer", "UPDATE about SET version = 3"), ("db", "CREATE TABLE t (x)"):
        with closing(sqlite3.connect(tmp_path / name)) as file, file:
            file.execute(change)
    (tmp_path / "text").write_text("sensor,cost\n")
    study.fingerprint = "another"
    for name, message in {
        "other": "another study",
        "newer": "version",
        "db": "",
        "text": "",
    }.items():
        before = (tmp_path / name).read_bytes()
        with pytest.raises(ValueError, match=f"{message}.*name another file"):
            fd.select_sensors(study, cache=tmp_path / name)
        assert (tmp_path / name).read_bytes() == before
    with pytest.raises(ValueError, match="folder does not exist"):
        fd.select_sensors(study, cache=tmp_path / "absent" / "cache")


def die_in_a_commit(path):
    """Search, and be killed when the sixth chunk is written but not committed."""
    connect, commits = sqlite3.connect, []

    def trace(statement):
        commits.extend([statement] * (statement == "COMMIT"))
        if len(commits) == 7:
            os.kill(os.getpid(), signal.SIGKILL)

    def traced(*arguments, **options):
        file = connect(*arguments, **options)
        file.set_trace_callback(trace)
        return file

    sqlite3.connect = traced
    fd.select_sensors(random_problem(SEED)[0], **OPTIONS, cache=path)


if __name__ == "__main__":
    die_in_a_commit(sys.argv[1])
