import re

import numpy as np
import pytest

from examples import four_tanks, liveness, room_heating, tclab, two_rooms, wear

pytestmark = [pytest.mark.spot, pytest.mark.slow]


@pytest.mark.optimised
@pytest.mark.thorough
def test_the_room(tmp_path, capsys):
    room_heating.main(["--runs", "1000", "--out", str(tmp_path)])
    happened, expected = re.search(
        r"(\d+) of 1000.*\n.*expects (\d+)", capsys.readouterr().out
    ).groups()
    assert 70 < int(happened) < 140 and abs(int(happened) - int(expected)) < 25
    assert len(list(tmp_path.glob("room_*.png"))) >= 4


@pytest.mark.optimised
@pytest.mark.thorough
def test_the_papers_examples_1_and_2(tmp_path, capsys):
    liveness.main(["--runs", "400", "--out", str(tmp_path)])
    printed = capsys.readouterr().out
    assert "no finite evidence" in printed and "falls toward zero" in printed


@pytest.mark.optimised
@pytest.mark.thorough
def test_a_stuck_heater_is_found(tmp_path, capsys):
    two_rooms.main(["--steps", "20", "--out", str(tmp_path)])
    line = re.search(r"stuck +broken: step (\d+) +alarm: step (\d+)", capsys.readouterr().out)
    assert 0 <= int(line[2]) - int(line[1]) <= 8


@pytest.mark.optimised
@pytest.mark.thorough
def test_the_three_real_tclab_logs(tmp_path, capsys, shared_data):
    tclab.main([*map(str, sorted(shared_data.glob("tclab/*.csv"))), "--out", str(tmp_path)])
    lines = capsys.readouterr().out.splitlines()
    assert [line.endswith("no alarm") for line in lines] == [False, False, True]


@pytest.mark.optimised
@pytest.mark.thorough
def test_the_leak_in_four_tanks(tmp_path, capsys):
    four_tanks.main(["--onset", "60", "--out", str(tmp_path)])
    printed = capsys.readouterr().out
    assert 0 < int(re.search(r"came (\S+) steps", printed)[1]) < 40 and "sound: 0.000" in printed


@pytest.mark.optimised
@pytest.mark.thorough
def test_the_remaining_life_of_a_worn_pad(tmp_path, capsys):
    wear.main(["--out", str(tmp_path)])
    found = re.findall(r"\((\d+) to (\w+)\), and truly (\d+)", capsys.readouterr().out)
    low, high, true = np.array(found, float).T
    assert ((low < true) & (true < high)).all() and (np.diff(high - low) < 0).all()
