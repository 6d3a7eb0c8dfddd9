import pytest

from jaxfd.plot.style import label_steps, panels


def test_an_axis_of_steps_shows_the_time_of_day_under_the_date_and_keeps_text_as_text():
    _, (panel,) = panels()
    label_steps(panel, ["2024-01-31 08:00", "$5"], 2)
    tick = panel.xaxis.get_major_formatter()
    assert [tick(step) for step in (-1, 0, 1, 2)] == ["", "2024-01-31\n08:00", r"\$5", ""]
    with pytest.raises(ValueError, match="2 times for 3 steps"):
        label_steps(panel, ["a", "b"], 3)
