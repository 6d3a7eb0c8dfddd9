import json
import pickle

import jax
import numpy as np
import numpyro.distributions as dist
import pytest

import jaxfd as fd
from tests.marks import thorough

READINGS = [0.1, 1.2, np.nan, 2.5, 1.9, 0.3]
SYMBOLS = ["hum", "drip", "hum", "hum", "drip", "hum"]


def counter(miss=0.05):
    rows = [
        ("sound", "hum", "sound", 0.9),
        ("sound", "leak", "wet", 0.1),
        ("wet", "drip", "sound", 1),
    ]
    return fd.WindowDiagnoser(
        fd.Automaton(rows), [fd.Sensor("ear", ["hum", "drip"], miss=miss)], "leak"
    )


def tank(noise):
    system = fd.System(
        initial=dist.Normal(0.0, 1.0),
        transition=lambda x, u: dist.Normal(0.5 * x, 1.0),
        observation=lambda x, u: dist.Normal(x, 0.5 + noise),
        signals=lambda x, u: {"level": x},
    )
    return system, fd.Monitor([("ok", "level < 2", "ok")])


def grid(noise=0.05):
    return fd.GridFilter(*tank(noise), bounds=(-9, 9))


def particles(noise=0.05):
    return fd.ParticleFilter(*tank(noise), particles=500, key=jax.random.key(0))


def follow(detector, state, log):
    p_fault = []
    for reading in log:
        state, step = detector.step(state, reading)
        p_fault.append(float(step.p_fault))
    return state, p_fault


@pytest.mark.parametrize(
    ("build", "log"), [(counter, SYMBOLS), (grid, READINGS), thorough(particles, READINGS)]
)
@pytest.mark.slow
def test_stopped_and_restored_gives_the_same_as_running_through(build, log, tmp_path):
    first, path = build(), tmp_path / "state"
    _, expected = follow(first, first.init(), log)
    state, before = follow(first, first.init(), log[:3])
    fd.save_state(path, first, state)
    _, after = follow(first, fd.load_state(path, build()), log[3:])
    assert before + after == expected
    with pytest.raises(ValueError, match="another model"):
        fd.load_state(path, build(0.06))


def plain(move):
    plant = fd.System(0.0, lambda x, u: dist.Normal(move(x, u)), lambda x, u: dist.Normal(x))
    return fd.ParticleFilter(plant, None, key=jax.random.key(0)).fingerprint


def test_a_fingerprint_sees_a_special_input_and_not_how_it_is_written():
    def band(x, u):
        return x / 2 + (abs(u - 1234.56) < 0.01)

    ordinary = plain(lambda x, u: x / 2)
    assert len({ordinary, plain(band), plain(lambda x, u: x / 2 + (u == 713.3))}) == 3
    assert ordinary == plain(lambda x, u: 0.5 * x + 0 * 17.7)


def test_a_counters_state_may_come_out_of_jit(tmp_path):
    detector = counter()
    state = jax.jit(detector.run)(detector.encode(SYMBOLS[:3])).state
    fd.save_state(tmp_path / "state", detector, state)
    _, after = follow(detector, fd.load_state(tmp_path / "state", detector), SYMBOLS[3:])
    np.testing.assert_allclose(after, detector.run(SYMBOLS).p_fault[3:], atol=1e-6)


def test_a_state_of_another_precision_is_refused(saved):
    with jax.enable_x64(True), pytest.raises(ValueError, match="precision"):
        fd.load_state(saved[0], counter())


@pytest.fixture
def saved(tmp_path):
    detector = counter()
    fd.save_state(tmp_path / "state", detector, follow(detector, detector.init(), SYMBOLS)[0])
    return tmp_path / "state", detector


def test_a_small_file_is_not_unpacked_into_a_large_array(saved):
    path, detector = saved
    with np.load(path) as archive:
        arrays = dict(archive) | {"belief_counts": np.zeros(2**20)}
    with path.open("wb") as file:
        np.savez_compressed(file, **arrays)
    with pytest.raises(ValueError, match="not a saved state"):
        fd.load_state(path, detector)


def test_damage_is_refused_or_harmless(saved):
    path, detector = saved
    good, expected = path.read_bytes(), jax.tree.leaves(fd.load_state(path, detector))
    rng, refused = np.random.default_rng(0), 0
    for place in rng.integers(len(good), size=200):
        flipped = good[:place] + bytes([good[place] ^ 1 << rng.integers(8)]) + good[place + 1 :]
        for damaged in good[:place], flipped:
            path.write_bytes(damaged)
            try:
                np.testing.assert_equal(
                    [*map(np.asarray, jax.tree.leaves(fd.load_state(path, detector)))],
                    [*map(np.asarray, expected)],
                )
            except ValueError:
                refused += 1
    assert refused > 300


def test_pickles_other_versions_and_absent_files_are_refused(saved):
    path, detector = saved
    with path.open("wb") as file:
        np.savez(file, header=json.dumps({"format": "jaxfd state", "version": 3}))
    with pytest.raises(ValueError, match="version 3"):
        fd.load_state(path, detector)
    path.write_bytes(pickle.dumps(detector.init()))
    with pytest.raises(ValueError, match="not a saved state"):
        fd.load_state(path, detector)
    with pytest.raises(ValueError, match="cannot read"):
        fd.load_state(path.with_name("absent"), detector)


def test_a_save_that_fails_leaves_the_old_state(saved, monkeypatch):
    path, detector = saved
    good = path.read_bytes()
    with pytest.raises(ValueError, match="not a live state"):
        fd.save_state(path, detector, detector.step(detector.init(), "hum"))

    def fill_the_disk(file, *arrays, **named):
        file.write(b"half")
        raise OSError("no space left")

    monkeypatch.setattr(np, "savez", fill_the_disk)
    with pytest.raises(OSError, match="no space"):
        fd.save_state(path, detector, detector.init())
    assert (path.read_bytes(), list(path.parent.iterdir())) == (good, [path])
