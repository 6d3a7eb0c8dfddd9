import random
import subprocess

import numpy as np
import pytest

import jaxfd as fd
from tests.logic import reference

RESPONSE = """HOA: v1 /* after p, q */ name: "G(p -> Xq)" States: 2 Start: 1
AP: 2 "p" "q" Alias: @calm !0
acc-name: all Acceptance: 0 t properties: trans-labels explicit-labels
--BODY--
State: 0 "waiting" [@calm & 1] 1 [!(@calm | !1)] 0
State: 1 [@calm] 1 [0] 0
--END--"""


def hoa(body, acceptance="1 Inf(0)"):
    return f'HOA: v1 Start: 0 AP: 1 "p" Acceptance: {acceptance} --BODY-- {body} --END--'


def test_propositions_become_comparisons(tmp_path):
    (tmp_path / "m.hoa").write_text(RESPONSE)
    monitor = fd.read_hoa(tmp_path / "m.hoa", {"q": "temp > warm"}, warm=80)
    signals = {"p": [1, 0, 1, 0], "temp": [0, 81, 0, 80]}
    assert reference.run(monitor, signals).tolist() == [1, 0, 1, 2]
    monitor.save(tmp_path / "m.json")
    assert fd.load_monitor(tmp_path / "m.json").fingerprint == monitor.fingerprint


def test_a_state_with_no_future_is_already_a_fault():
    expected = [("l0", "!p", "l0"), ("l0", "p", "fault"), ("fault", "true", "fault")]
    assert fd.read_hoa(RESPONSE, {"q": "x > 1 & x < 0"}).edges() == expected
    assert fd.read_hoa(hoa("State: 0 {0} [!0] 0 [0] 1 State: 1 [t] 1")).edges() == expected
    assert fd.read_hoa(hoa("State: 0 [!0] 0 {0} [0] 1 {0}")).edges() == expected
    with pytest.warns(UserWarning, match="never be met"):
        fd.read_hoa(hoa("State: 0 [t] 0"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (hoa("State: 0 [0] 0 {0} [!0] 0"), "no finite evidence"),
        (hoa("State: 0 [t] 0 [0] 1 State: 1 [0] 1", "0 t"), "must be deterministic"),
        (hoa("State: 0 [t] 0", "1 Fin(0)"), "neither t nor Büchi"),
        (hoa("State: 0 [t] 0&0"), "line 1, column"),
        (hoa("State: 0 0 0"), "no \\[label\\]"),
        (hoa("State: 0 [3] 0"), "uses 3"),
        (hoa("State: 0 [t] 0", "0 t Start: 1"), "one Start"),
        (hoa("State: 0 [@a] 0", "0 t Alias: @a !@a"), "limits"),
        (hoa("State: 0 [t] 0") * 2, "one non-alternating"),
    ],
    ids=range(9),
)
def test_refusals(text, message):
    with pytest.raises(ValueError, match=message):
        fd.read_hoa(text)


@pytest.mark.filterwarnings("ignore:this requirement can never")
def test_damaged_text_gives_a_monitor_or_a_value_error():
    rng, outcomes = random.Random(0), set()
    for at in range(RESPONSE.index("--BODY")):
        text = RESPONSE[:at] + rng.choice(["", "0", '"', "&", " "]) + RESPONSE[at + 1 :]
        try:
            outcomes.add(type(fd.read_hoa(text)))
        except ValueError:
            outcomes.add(ValueError)
    assert outcomes == {fd.Monitor, ValueError}


@pytest.mark.spot
def test_spots_own_output(spot_in_process):
    import spot

    text = 'G(a -> F[0..3] "x > 1") & (a R "x < 5")'
    read = fd.read_hoa(spot.translate(text, "buchi", "det", "complete").to_str())
    compiled = fd.ltl(text.replace('"', ""))
    rng = np.random.default_rng(0)
    signals = {"a": rng.random((500, 12)) < 0.3, "x": rng.exponential(1.5, (500, 12))}
    faults = [reference.run(m, signals) == m.fault for m in (read, compiled)]
    np.testing.assert_array_equal(*faults)
    assert 0.1 < faults[0][:, -1].mean() < 0.9


def test_nested_comments_and_version_1_1():
    text = RESPONSE.replace("v1 /* after p, q */", 'v1.1 /* a /* "b */ c */ spot.note: "/*"')
    assert fd.read_hoa(text).fingerprint == fd.read_hoa(RESPONSE).fingerprint


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("AP: 2", "AP: 3", "followed by 2 names"),
        ("[0] 0", "[0] 2", "uses state 2"),
        ("Start: 1", "Start: 5", "uses state 5"),
        ("q */", "q /* */", "never closed"),
    ],
)
def test_a_header_that_disagrees_with_the_body_is_refused(old, new, message):
    with pytest.raises(ValueError, match=message):
        fd.read_hoa(RESPONSE.replace(old, new))


@pytest.mark.spot
def test_the_manuals_recipe_keeps_what_cannot_be_monitored_in_sight():
    def written(formula):
        command = ["ltl2tgba", "--buchi", "--deterministic", formula]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    assert len(fd.read_hoa(written("G(a -> X b)")).locations) == 3
    with pytest.raises(ValueError, match="no finite evidence"):
        fd.read_hoa(written("G(!c) & G(a -> F b)"))
