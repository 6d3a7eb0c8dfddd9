import numpy as np
import pandas as pd
import pytest

import jaxfd as fd

COIN = [("up", "heads", "up", 0.5), ("up", "tails", "up", 0.5)]


def test_names_stay_text_and_rows_read_back():
    plant = fd.Automaton([(1, "NA", "NA", 1), ("NA", 2, 1, 1)], {1: 0.25, "NA": 0.75})
    assert plant.transitions == [("1", "NA", "NA", 1), ("NA", "2", "1", 1)]
    assert plant.initial.tolist() == [0.25, 0.75]
    assert "NA" in plant.draw().source


def test_a_frame_is_read_by_its_column_names():
    frame = pd.DataFrame(COIN, columns=["source", "event", "target", "probability"])
    assert fd.Automaton(frame.iloc[:, ::-1]).fingerprint == fd.Automaton(COIN).fingerprint
    assert (
        fd.Automaton(COIN).with_probabilities([0.4, 0.6]).fingerprint
        != fd.Automaton(COIN).fingerprint
    )


@pytest.mark.parametrize(
    ("rows", "options", "message", "row"),
    [
        ([], {}, "at least one", None),
        ([*COIN, ("b", "e", "up", 0.9)], {}, "state 'b' sum to 0.9", 2),
        ([("a", "e", "a", 0.5), ("a", "e", "end", 0.5)], {}, "'end' is a dead end", 1),
        ([("a", "e", "a", 1.5), ("a", "f", "a", -0.5)], {}, "-0.5", 1),
        ([("a", "e", "a", np.nan)], {}, "nan", 0),
        ([("a", "e", "a", "often")], {}, "often", 0),
        ([("a", "e", "a")], {}, "a transition is", 0),
        ([("a", None, "a", 1)], {}, "lacks a name", 0),
        (COIN, {"initial": "upp"}, "Did you mean 'up'", None),
        (COIN, {"initial": {"up": 0.5}}, "sum to 0.5", None),
        (COIN, {"unobservable": ["edge"]}, "'edge'", None),
    ],
)
def test_bad_automata_are_named(rows, options, message, row):
    with pytest.raises(fd.AutomatonError, match=message) as error:
        fd.Automaton(rows, **options)
    assert error.value.row == row
