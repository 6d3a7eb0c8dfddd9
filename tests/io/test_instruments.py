"""Logs as loggers, simulators and field stations write them."""

import io
import json
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import jaxfd as fd
from jaxfd.io.form import LogFormat
from jaxfd.io.logs import StepReader
from jaxfd.io.reader import Bookmark
from jaxfd.io.table import Lines
from tests.io.test_logs import follow, read, timed

NAN = np.nan
SAMPLES = Path(__file__).parent / "logs"


@pytest.mark.parametrize(
    ("name", "column", "options", "period", "expected"),
    [
        ("dotted_time.csv", "T", {}, 3600, [12.1, 11.8, 11.2, 10.9, 10.4, 10.1]),
        ("event_rows.csv", "Temp", {}, 600, [11.4, 11.5, 11.5, 11.7, 11.6, 11.8]),
        ("latin1.csv", "temp", {"encoding": "latin-1"}, 60, [11.4, 11.5, 11.5, 11.7, 11.6, 11.8]),
        ("missing_code.csv", "T", {"missing": -9999}, 1800, [10.1, 10.3, *[NAN] * 4, 10.6, 10.4]),
        ("short_rows.csv", "Zone", {}, 3600, [20.2, 20.1, 20.0, 19.9, 20.4, 20.3]),
        ("short_rows.csv", "Daily", {}, 3600, [NAN, NAN, NAN, 20.3, NAN, NAN]),
        ("short_rows.lvm", "Level", {}, 0.5, [3.1, 3.2, 3.2, 3.4, 3.3, 3.5]),
        ("two_seasons.csv", "Zone", {}, 3600, [20.1, 20, 19.9, *[NAN] * 4320, 20.4, 20.3, 20.2]),
    ],
)
def test_each_sample_is_read_with_the_option_that_it_needs(name, column, options, period, expected):
    log = fd.read_log(SAMPLES / name, column, **options)
    assert_array_equal(log.observations, expected)
    assert log.period == period
    text = (SAMPLES / name).read_text("latin-1")
    assert_array_equal(follow(text, column, **options)["values"][:, 0], expected)
    for option in options:
        with pytest.raises(ValueError, match=f"{option}=.*--{option}"):
            fd.read_log(SAMPLES / name, column)


HOBO = """"Plot Title: y (cellar)"
"#","Date Time, GMT+01:00","Y, °C (LGR S/N: 1, SEN S/N: 1)","Attached (LGR S/N: 1)","End Of File"
1,03/26/22 11:59:07 PM,,Logged,
2,03/27/22 12:00:00 AM,1.000,Logged,
3,03/27/22 01:00:00 AM,2.000
4,03/27/22 01:00:00 AM,,,Logged
5,03/27/22 03:00:00 AM,4.000,,
6,03/27/22 03:10:41 AM, ,,Logged
"""
SEGMENT = (
    "\t\nChannels\t2\nTime\t10:45:47,03\t\t10:45:47,03\nY_Unit_Label\ty\n***End_of_Header***\n"
)
SEGMENT += "X_Value\tx\tX_Value\ty\tComment\n"
LABVIEW = "LabVIEW Measurement\t\n" + "Operator\ty\n" * 10 + "***End_of_Header***\n" + SEGMENT
LABVIEW += "0,0\t9\t0,0\t1,0\tstart\n0,5\t9\t3600,0\t2,0\n" + SEGMENT + "1,0\t9\t10800,0\t4,0\n"
TOA5 = """"TOA5","Creek","CR1000","1234","CR1000.Std.32","CPU:met.CR1","5678","Hourly"
"TIMESTAMP","RECORD","y","Wind_TMx"
"TS","RN","",""
"","","Avg","TMx"
"2024-01-01 22:00:00",0,1,"2024-01-01 21:12:00"
"2024-01-01 23:00:00",1,2,"2024-01-01 22:47:10"
"2024-01-01 24:00:00",2,"NAN","2024-01-01 23:01:00"
"2024-01-02 01:00:00",3,4,"2024-01-02 00:30:00"
"""


def at(*times):
    return "time;y\n" + "".join(f"{t};{y}\n" for t, y in zip(times, (1, 2, 4), strict=True))


SAME = {
    "HOBO": HOBO,
    "HOBO, date and time apart": HOBO.replace("Date Time", 'Date","Time').replace("/22 ", "/22,"),
    "LabVIEW": LABVIEW,
    "TOA5": TOA5,
    "new year": at("12/31  23:00:00", "12/31  24:00:00", "01/01  02:00:00"),
    "no leap day": at("02/28  23:00:00", "02/28  24:00:00", "03/01  02:00:00"),
    "leap day": at("02/28  23:00:00", "02/28  24:00:00", "02/29  02:00:00"),
    "after a leap day": at("02/29  23:00:00", "02/29  24:00:00", "03/01  02:00:00"),
    "dots alone": at("20.00.00", "21.00.00", "23.00.00"),
    "dots twice": "Datum;Zeit;y\n01.02.21;20.10.10;1\n01.02.21;21.10.10;2\n01.02.21;23.10.10;4\n",
    "a date alone at midnight": at("2024-01-01 23:00", "2024-01-02", "2024-01-02 02:00:00.0"),
    "a title with the name": "y (cellar)\nTest Time [s],y [C](Hourly)\n0,1\n3600,2\n10800,4\n",
}


@pytest.mark.parametrize("text", SAME.values(), ids=SAME)
def test_each_kind_of_file_gives_the_same_steps(text):
    log = read(text)
    assert_array_equal(log.observations, [1, 2, NAN, 4])
    assert log.period == 3600
    assert_array_equal(follow(text)["values"][:, 0], [1, 2, NAN, 4])


def test_labview_without_times():
    assert read(LABVIEW.split("X_Value")[0] + "X_Value\ty\tComment\n\t1,5\n\t2,5\n").times is None


def test_a_name_finds_a_column_with_a_unit_only_if_nothing_is_better():
    assert read("y (°C),y\n1,2\n").observations.tolist() == [2]
    assert read("T (K) offset,5\nt (s),T (K)\n0,2\n", "T").observations.tolist() == [2]
    assert read("y max,y_degC\n1,2\n").observations.tolist() == [2]
    with pytest.raises(ValueError, match="no column 'events'"):
        fd.read_sensors(io.StringIO("sensor,events (all)\ns,a\n"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("y (°C),y (°F)\n1,2\n", "2 columns are called 'y'.*whole name"),
        ("t,y\n0,1.25\n1,1.50\n2,1.75\n3,1.", "line 5.*'1.' may have been cut short"),
        ("t,y\n0,10.25\n1,10.5\n2,10.75\n3,1", "line 5.*cut short"),
        ("t,y,z\n0,1.25,0\n1,1.50,0\n2,1.75,0\n3,1.2\n4,1.25,0\n", "line 5.*cut short"),
        ("x,y,note\n0,1\n1,2\nend,\n1\n", "line 5: the row has 1 cell"),
        ("x,z,y\n0,1,1\n1,2\n", "line 3: the row has 2 cell"),
        ("time,z, °C,y\n0,1,2\n", "line 2: the row has 3 cell"),
        ("t,y\n0,-9999\n1,5\n", r"line 2.*missing=\[-9999\]"),
        ("t,y\n0,5\n1,6\n2,999.9\n", r"line 4.*missing=\[999.9\].*--missing none"),
        ("t,y\n0,5\n1,---\n", "line 3.*--missing"),
        (timed(0, 1, 2, 3.5), "--resample"),
        (timed("07/21  24:00:00", "01/21  01:00:00"), "runs backwards.*--no-time-column"),
        (timed("03/01 23:00", "03/02 00:00"), "--dayfirst"),
    ],
)
def test_each_refusal_names_the_cause_and_the_remedy(text, message):
    for reader in read, follow:
        with pytest.raises(ValueError, match=message):
            reader(text)


def test_codes_are_numbers_or_words_and_a_number_among_its_like_is_no_code():
    text = "y\n5\n-9999.0\n---\n-6999\n"
    assert_array_equal(read(text, missing=[-9999, "---", -6999]).observations, [5, NAN, NAN, NAN])
    assert read("y\n5\n-9999\n", missing=[]).observations.tolist() == [5, -9999]
    for reader in read, follow:
        reader("y\n999.9\n1003.5\n999\n")


def test_resampling_takes_the_mean_of_readings_and_the_last_of_inputs():
    text = "t,y,u\n0,1,0\n11,4,1\n9,2,0\n11,,1\n20,5,0\n42,7,1\n"
    log = read(text, "y", "u", resample=True, period=10, hold=True)
    assert_array_equal([log.observations, log.inputs], [[1, 3, 5, NAN, 7], [0, 1, 0, 0, 1]])
    assert (log.times, log.lines.tolist()) == (["0", "10", "20", "30", "40"], [2, 4, 6, 0, 7])
    with pytest.raises(ValueError, match="hold=True"):
        read(text, "y", "u", resample=True, period=10)
    with pytest.raises(ValueError, match="needs the whole log"):
        follow(text, resample=True)
    with pytest.raises(ValueError, match="add the dates"):
        read(timed("23:00", "00:00"), resample=True)


def test_resampling_keeps_the_usual_interval_where_a_clock_steps_back():
    times = pd.date_range("2024-01-01", periods=4, freq="5min")
    log = read(timed(*times[[0, 1, 2, 1, 2, 3]]), resample=True)
    assert (log.observations.tolist(), log.index.tolist()) == ([0, 2, 3, 5], times.tolist())


def test_the_real_machine_whose_clock_steps_back(shared_data):
    path = shared_data / "nab/machine_temperature_system_failure.csv"
    log = fd.read_log(path, "value", period="5min", resample=True)
    expected = pd.read_csv(path).groupby("timestamp").value.mean()
    np.testing.assert_allclose(log.observations, expected, rtol=1e-12)


@pytest.mark.parametrize(("suffix", "package"), [(".parquet", "pyarrow"), (".xlsx", "openpyxl")])
def test_parquet_and_excel(suffix, package, tmp_path):
    pytest.importorskip(package)
    times = pd.date_range("2024-01-01 23:00", periods=3, freq="h", name="when")
    frame, path = pd.DataFrame({"y": [1.234, NAN, 1 / 8]}, times), tmp_path / f"log{suffix}"
    frame.to_parquet(path) if suffix == ".parquet" else frame.to_excel(path, startrow=2)
    log = fd.read_log(path, "y")
    assert_array_equal(log.observations, frame.y)
    assert log.index.tolist() == times.tolist()
    path.write_text("time,y\n")
    with pytest.raises(ValueError, match="cannot read"):
        fd.read_log(path, "y")


def test_an_older_bookmark_goes_on_in_the_hour_that_is_lived_twice():
    latest = dict.fromkeys(["True", "False"], "2024-10-27T02:00:00+01:00")
    calendar = {"orders": [True, False], "timezone": "Europe/Paris", "latest": latest}
    saved = asdict(Bookmark()) | {"covered": {}}
    saved["timeline"] = {"calendar": calendar, "dated": True, "label": "2024-10-27 02:00"}
    saved["timeline"]["number"] = None
    form = LogFormat("y", period="30min", timezone="Europe/Paris")
    for time in "02:30", "03:00":
        lines = Lines(io.StringIO(timed(f"2024-10-27 {time}")), "log")
        (steps,) = reader = StepReader(lines, form, Bookmark.restore(saved))
        assert len(steps) == 1
        saved = json.loads(json.dumps(asdict(reader.bookmark)))
    assert reader.bookmark.clock.steps == 2


def test_numbers_that_may_be_a_spreadsheets_days_are_not_taken_for_seconds():
    rows = "45810.25,1\n45810.5,2\n45810.75,3\n"
    assert fd.read_log(io.StringIO("time,y\n" + rows), "y").interval is None
    assert fd.read_log(io.StringIO("time (d),y\n" + rows), "y").interval == pd.Timedelta("6h")


@pytest.mark.parametrize("codes", ["%G-W%V-%uT%H:%M", "%Y-%j %H:%M", "%Y-%m-%d_%H-%M-%S"])
def test_weeks_days_of_the_year_and_times_with_dashes(codes):
    times = pd.date_range("2024-12-29 22:00", periods=60, freq="h")
    assert fd.read_log(io.StringIO(timed(*times.strftime(codes))), "y").index.tolist() == [*times]


def test_months_and_spaces_are_refused_by_name_and_epoch_milliseconds_are_no_seconds():
    with pytest.raises(ValueError, match="looks like a month"):
        fd.read_log(io.StringIO(timed("200010", "200011", "200012", "200101")), "y")
    with pytest.raises(ValueError, match="by spaces"):
        fd.read_log(io.StringIO("time y\n0 1\n"), "y")
    log = fd.read_log(io.StringIO(timed("1700000000000", "1700000060000")), "y")
    assert log.interval == pd.Timedelta("1min")
