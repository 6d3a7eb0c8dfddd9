import jax
import numpy as np
import pandas as pd
import pytest

import jaxfd as fd
from benchmarks import facility
from jaxfd.events.scores import TOLERANCES
from tests.events.plants import line, named_log, random_problem, reference, sensors

KEY = jax.random.key(0)
PLATFORM = "s15 s16 s22 s41"
ALL_ENGINES = pytest.mark.parametrize("engine", ["dense", "sparse", "series"], indirect=True)


@pytest.fixture(scope="module")
def case(cases):
    return pd.read_csv(cases / "line_a_counts.csv")


@pytest.fixture(scope="module")
def counter():
    return fd.WindowDiagnoser(line("a"), sensors(PLATFORM), "f1", 0.25)


def live(counter, log):
    state, steps = counter.init(), []
    for symbol in log:
        state, step = counter.step(state, symbol)
        steps.append(step)
    return jax.tree.map(lambda *values: np.stack(values, -1), *steps)


def assert_matches_reference(counter, log, atol=1e-5):
    trace = counter.run(log)
    p_fault, count, log_likelihood = reference(
        counter.plant, counter.sensors, counter.special, counter.tolerance, log
    )
    np.testing.assert_allclose(trace.p_fault, p_fault, atol=atol)
    np.testing.assert_array_equal(trace.count, count)
    assert trace.log_likelihood == pytest.approx(log_likelihood, rel=atol, abs=atol)
    return trace


def test_line_a_matches_the_independent_program(counter, case):
    for result in counter.run(case.symbol), live(counter, case.symbol):
        np.testing.assert_allclose(result.p_fault, case.p_fault, atol=2e-6)
        np.testing.assert_array_equal(result.count, case["count"])
        assert not result.status.any()


def test_the_facility_as_one_automaton_matches_sparse_lu():
    plant, platform, special, log = facility.problem(["s15", "s41", "s42", "s34"])
    p_fault = facility.diagnose(plant, platform, special, log)()
    assert p_fault.max() > 0.9
    expected = facility.loop_with_splu(plant, platform, special, log, TOLERANCES[2:3])()
    np.testing.assert_allclose(p_fault[2], expected[0], atol=1e-5)


@ALL_ENGINES
def test_random_plants_match_equation_9(engine, precision):
    for seed in range(24 if engine == "dense" else 1):
        plant, platform = random_problem(seed + 2)
        if log := named_log(jax.random.key(seed), plant, platform, 80):
            counter = fd.WindowDiagnoser(plant, platform, "e0", 0.3)
            assert_matches_reference(counter, log, 1e-5 if precision == "float32" else 1e-11)


def test_a_large_plant_that_is_no_product_matches_equation_9():
    plant, platform = random_problem(1, states=400, events=5)
    counter = fd.WindowDiagnoser(plant, platform, "e0", 0.3)
    assert assert_matches_reference(counter, named_log(KEY, plant, platform, 80)).count[-1] > 0


def test_axes_run_special_event_tolerance_batch_time(engine):
    plant, platform = random_problem(2)
    log = named_log(KEY, plant, platform, 80)
    logs, tolerances = [log, log[:7], []], [0.1, 0.3, 0.6]
    counter = fd.WindowDiagnoser(plant, platform, ["e0", "e3"], tolerances)
    trace = counter.run(logs)
    assert trace.count.shape == (2, 3, 3, len(log)) and trace.status.shape == (3, len(log))
    for i, j in np.ndindex(2, 3):
        p_fault, count, _ = reference(plant, platform, counter.special[i], tolerances[j], log)
        np.testing.assert_allclose(trace.p_fault[i, j, 0], p_fault, atol=1e-5)
        assert trace.count[i, j, :, -1].tolist() == [count[-1], count[6], 0]
    np.testing.assert_allclose(live(counter, log).p_fault, trace.p_fault[:, :, 0], atol=1e-5)
    padded = counter.run([log] * 3, lengths=[len(log), 7, 0])
    np.testing.assert_array_equal(padded.p_fault, trace.p_fault)


def test_each_special_event_may_have_its_own_tolerance():
    plant, platform = random_problem(2)
    log, tolerance = named_log(KEY, plant, platform, 80), {"e3": 0.6, "e0": 0.1}
    count = fd.WindowDiagnoser(plant, platform, ["e0", "e3"], tolerance).run(log).count
    for found, name in zip(count, ["e0", "e3"], strict=True):
        np.testing.assert_array_equal(
            found, reference(plant, platform, name, tolerance[name], log)[1]
        )


def test_a_run_goes_on_from_a_state_and_reset_keeps_the_plant(counter, case):
    first = counter.run(case.symbol[:500])
    whole, second = counter.run(case.symbol), counter.run(case.symbol[500:], state=first.state)
    np.testing.assert_array_equal(second.p_fault, whole.p_fault[500:])
    again = counter.run(case.symbol[500:], state=counter.reset(first.state))
    assert again.count[0] == 0 < first.count[-1]
    assert again.log_likelihood == pytest.approx(second.log_likelihood)
    assert counter.run([]).count.shape == (0,)


def loops(leave):
    """A silent loop through two states, with a way out through the special event or not."""
    rows = [("a", "spin", "b", 1 - 3 * leave), ("a", "f", "c", leave), ("a", "ok", "c", 2 * leave)]
    return fd.Automaton([*rows, ("b", "spin", "a", 1), ("c", "ping", "a", 1)])


@pytest.mark.parametrize("leave", [1e-6, 1e-12])
def test_a_silent_loop_that_is_seldom_left_is_exact_in_float32(engine, leave):
    trace = fd.WindowDiagnoser(loops(leave), [fd.Sensor("s", "ping")], "f", 0.01).run(["ping"] * 5)
    np.testing.assert_allclose(trace.p_fault, 1 - (2 / 3) ** np.arange(1, 6), rtol=2e-6)
    assert trace.log_likelihood == pytest.approx(0, abs=1e-5)


def test_a_plant_may_fall_silent_for_good(engine):
    rows = [("a", "ping", "a", 0.6), ("a", "f", "a", 0.2), ("a", "die", "b", 0.2)]
    plant = fd.Automaton([*rows, ("b", "f", "c", 1), ("c", "idle", "b", 1)])
    counter = fd.WindowDiagnoser(plant, [fd.Sensor("s", "ping")], "f", 0.25)
    trace = assert_matches_reference(counter, ["ping"] * 10)
    assert trace.log_likelihood == pytest.approx(10 * np.log(0.75))


def modes():
    """Two modes that never mix. Only the second has the special event, or can say `z`."""
    first = [("a", "x", "a", 0.9), ("a", "y", "a", 0.1)]
    second = [
        ("b", "x", "b", 0.1),
        ("b", "y", "b", 0.8),
        ("b", "z", "b", 0.05),
        ("b", "f", "b", 0.05),
    ]
    return fd.Automaton(first + second, {"a": 0.5, "b": 0.5}), [fd.Sensor("s", list("xyz"))]


def test_a_belief_too_small_for_float32_recovers(engine):
    counter = fd.WindowDiagnoser(*modes(), "f", 0.25)
    assert_matches_reference(counter, ["x"] * 200 + ["y"] * 260, 1e-4)
    log = ["x"] * 3000 + ["z"]  # The second mode falls to 1e-2800, and is then certain.
    expected = np.log(0.5) + 3000 * np.log(0.1 / 0.95) + np.log(0.05 / 0.95)
    assert counter.run(log).log_likelihood == pytest.approx(expected, rel=1e-6)
    assert live(counter, log[2600:]).count[-1] == 1


def test_a_rare_event_adds_up_over_a_long_log():
    plant = fd.Automaton([("a", "ping", "a", 1 - 1e-9), ("a", "f", "a", 1e-9)])
    trace = fd.WindowDiagnoser(plant, [fd.Sensor("s", "ping")], "f").run(np.zeros(20_000, int))
    np.testing.assert_allclose(trace.p_fault[[0, -1]], [1e-9, 2e-5], rtol=2e-3)


def test_a_special_event_that_is_seen_counts_at_any_tolerance(engine):
    plant = fd.Automaton([("a", "ping", "a", 0.7), ("a", "f", "a", 0.3)])
    counter = fd.WindowDiagnoser(plant, [fd.Sensor("s", ["ping", "f"])], "f", 1e-12)
    log = ["f", "ping", "f", "f"]
    assert counter.run(log).count.tolist() == live(counter, log).count.tolist() == [1, 1, 2, 3]


def test_with_no_sensors_every_symbol_is_impossible(engine):
    counter = fd.WindowDiagnoser(modes()[0], [], "f", on_error="nan")
    assert counter.run([None, "x"]).status.tolist() == [0, fd.Status.IMPOSSIBLE_READING]


def test_failure_policies(counter, case):
    good = list(case.symbol[:60])
    bad = [*good[:3], "s12.low", *good[3:]]
    with pytest.raises(fd.StepError, match=r"run 1, step 3 .*no sensor in use"):
        counter.run([good, bad])
    clean, failed = counter.run(good), counter.run([good, bad], on_error="nan")
    np.testing.assert_allclose(failed.p_fault[0, :60], clean.p_fault, atol=1e-6)
    assert np.isnan(failed.count[1, 3:]).all() and np.isnan(failed.p_fault[1, 3:]).all()
    assert (failed.status[1, 3:] == fd.Status.IMPOSSIBLE_READING).all()
    assert np.isnan(failed.log_likelihood).tolist() == [False, True]
    for skipped in counter.run(bad, on_error="skip"), live(counter, bad):
        assert np.flatnonzero(skipped.status).tolist() == [3]
        np.testing.assert_allclose(np.delete(skipped.p_fault, 3), clean.p_fault, atol=1e-6)
    lost = live(counter, [*["s12.low"] * 4, good[0]])
    assert np.isnan(lost.count).tolist() == [False] * 3 + [True] * 2
    assert lost.status[-1] == fd.Status.LOST


def test_a_symbol_out_of_order_is_impossible(engine):
    plant = fd.Automaton([("a", "tick", "b", 1), ("b", "tock", "a", 1)])
    counter = fd.WindowDiagnoser(plant, [fd.Sensor("s", plant.events)], "tock")
    with pytest.raises(fd.StepError, match=r"step 1 \('tick'\)"):
        counter.run(["tick", "tick"])
    assert live(counter, ["tick", "tick", "tock"]).count.tolist() == [0, 0, 1]


def test_counts_are_integers_until_a_run_fails(counter, case):
    log = [*case.symbol[:200], None]
    for result in counter.run(log), counter.run(log, on_error="skip"), live(counter, log):
        assert result.count.dtype == np.int32
        assert len(range(result.count[-1])) == case["count"][199] > 0
    assert counter.run(log, on_error="nan").count.dtype.kind == "f"


def test_an_unknown_name_follows_a_lenient_policy(counter, case):
    good = list(case.symbol[:20])
    bad, expected = [*good[:3], "#garbled", *good[3:]], counter.run(good).p_fault
    lenient = fd.WindowDiagnoser(counter.plant, counter.sensors, "f1", on_error="skip")
    for result in lenient.run(bad), live(lenient, bad):
        assert np.flatnonzero(result.status).tolist() == [3]
        np.testing.assert_allclose(np.delete(result.p_fault, 3), expected, atol=1e-6)
    assert np.isnan(counter.run(bad, on_error="nan").count).tolist() == [False] * 3 + [True] * 18


def test_a_table_may_hold_the_sensors_of_another_line(counter):
    table = {sensor.name: sensor for sensor in [*counter.sensors, *sensors("s31")]}
    with pytest.warns(UserWarning, match="s31, which are left out"):
        assert fd.WindowDiagnoser(counter.plant, table, "f1").fingerprint == counter.fingerprint


def test_logs_come_in_many_forms(counter, case):
    log = list(case.symbol[:20])
    expected = counter.encode(log).tolist()
    for form in case[:20], np.array(log), iter(log), case.symbol[:20].astype("category"), expected:
        assert counter.encode(form).tolist() == expected
    assert counter.encode(pd.Series([log, []])).tolist() == [expected, [-1] * 20]
    assert counter.encode([None, "", np.nan, pd.NA, log[0]]).tolist() == [-1] * 4 + expected[:1]


def test_names_like_numbers_are_never_taken_for_indices():
    plant = fd.Automaton([("a", 1, "a", 0.5), ("a", 0, "a", 0.5)])
    counter = fd.WindowDiagnoser(plant, [fd.Sensor("s", [1, 0])], 1)
    assert counter.run(["1", "1", "0"]).count.tolist() == [1, 2, 2]
    for call in lambda: counter.run([1, 1, 0]), lambda: counter.step(counter.init(), 1):
        with pytest.raises(ValueError, match="as text"):
            call()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c: c.run(["s15.low", "s15.lwo"]), "step 1.*mean 's15.low'"),
        (lambda c: c.step(c.init(), "s15.lwo"), "neither a symbol"),
        (lambda c: c.run("s15.low"), "use step"),
        (lambda c: fd.Sensor("s", range(20_000)), "past the limit"),
        (lambda c: c.run(np.zeros((0, 4), int)), "batch is empty"),
        (lambda c: c.run([99]), "not the index"),
        (lambda c: c.run([[0], [0]], lengths=[1, 2]), "length"),
        (lambda c: c.run([0], on_error="ignore"), "on_error"),
        (lambda c: c.run([0], state=fd.WindowDiagnoser(*modes(), "f").init()), "another"),
        (lambda c: fd.WindowDiagnoser(c.plant, c.sensors, "f2"), "'f2' is not an event"),
        (lambda c: fd.WindowDiagnoser(c.plant, c.sensors, "f1", 1), "between 0 and 1"),
        (lambda c: fd.WindowDiagnoser(c.plant, c.sensors, "f1", []), "between 0 and 1"),
        (lambda c: fd.WindowDiagnoser(c.plant, c.sensors * 2, "f1"), "both see"),
        (lambda c: fd.WindowDiagnoser(c.plant, sensors("s31"), "f1"), "sensor 's31'"),
        (lambda c: fd.WindowDiagnoser(c.plant, ["s15"], "f1"), "not their names"),
    ],
)
def test_bad_input_is_named(counter, call, message):
    with pytest.raises(ValueError, match=message):
        call(counter)


def test_other_lengths_and_platforms_compile_nothing(counter, case, caplog):
    counter.run(case.symbol[:10])
    with jax.log_compiles():
        for length in 1, 300, 1000:
            counter.run(case.symbol[:length])
        for names in "s42", "s12 s13 s14 s15 s16 s21 s22 s23 s25 s41 s42":
            fd.WindowDiagnoser(line("a"), sensors(names), "f1", 0.4).run([0])
    assert "Compiling" not in caplog.text
