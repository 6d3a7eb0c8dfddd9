import io
from datetime import timedelta

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxfd as fd
from jaxfd.io.form import LogFormat
from jaxfd.io.logs import StepReader
from jaxfd.io.table import Lines

NAN = np.nan
CLEAN = "time,temp,power\n0,20.5,1\n60,20.25,0\n120,,1500.5\n180,-19.125,0\n"


def read(text, readings="y", *args, **options):
    return fd.read_log(io.StringIO(text, newline=""), readings, *args, **options)


def follow(text, readings="y", *args, **options):
    lines = Lines(io.StringIO(text, newline=""), "stream", live=True)
    reader = StepReader(lines, LogFormat(readings, *args, **options))
    return np.concatenate(list(reader))


def timed(*times):
    return "time;y\n" + "".join(f"{time};{i}\n" for i, time in enumerate(times))


SPELLINGS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", " | "),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "grouped by points": CLEAN.replace(",", ";").replace(".", ",").replace("1500", "1.500"),
    "grouped by commas": CLEAN.replace("1500.5", '"1,500.5"'),
    "grouped by spaces": CLEAN.replace("1500", "1\u202f500"),
    "minus sign": CLEAN.replace("-", "\u2212"),
    "byte-order mark": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "crlf twice": CLEAN.replace("\n", "\r\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "title": 'Boiler room; 5" pipe,,\n,,\n# exported today\n' + CLEAN,
    "separator line": "sep=,\n" + CLEAN,
    "code fence": f"```csv\n{CLEAN}```\n",
    "savetxt": "# " + CLEAN,
    "units": CLEAN.replace("power\n", "power\ns,°C,m3/h\n"),
    "empty rows": CLEAN.replace("\n60", "\n\n  \n,,\n60") + ",,\n\n",
    "header case": CLEAN.replace("time,temp,power", " Time (s) , TEMP,Power "),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators below": CLEAN.replace("\n", ",\n").replace("power,", "power"),
    "n/a": CLEAN.replace(",,", ",N/A,"),
}


@pytest.mark.parametrize("text", SPELLINGS.values(), ids=SPELLINGS)
def test_every_spelling_gives_the_clean_result_from_a_file_and_a_stream(text, tmp_path):
    (tmp_path / "log.csv").write_bytes(text.encode())
    log = fd.read_log(tmp_path / "log.csv", "temp", "power")
    expected = [[20.5, 1], [20.25, 0], [NAN, 1500.5], [-19.125, 0]]
    np.testing.assert_array_equal(np.c_[log.observations, log.inputs], expected)
    assert (log.times, log.period) == (["0", "60", "120", "180"], 60)
    np.testing.assert_array_equal(follow(text, "temp", "power")["values"], expected)


REFUSALS = {
    "": "is empty",
    "t,y\n": "no rows",
    "t,z\n0,1\n": "no column 'y'.* t, z",
    "y,t,y\n1,0,2\n": "line 1: 2 columns are called 'y'",
    "t,y\n0,1\n1,2,5\n": "line 3: the row has 3 cell",
    "t,y,z\n0,1,1\n1,2,5,\n": "line 3: the row has 4 cell",
    "t,y,z\n0,1,1\n1,2": "line 3: the row has 2 cell",
    't,y\n0,"1\n1,2\n': "line 2: check the quotation marks",
    "t,y\n0,1\n1,inf\n": "line 3, column 'y': 'inf' is not a finite number",
    "t,y\n0,1\n1,1e999\n": "'1e999' is not a finite number",
    "t,y\n0,1\n1,#DIV/0!\n": "line 3, column 'y'",
    "t,y\n0,1\n1,1_0\n": "line 3, column 'y'",
    "t,y\n0,ERR\n1,1\n": "line 2, column 'y'",
    "y\nERR\n1\n": "line 2, column 'y'",
    "t;y\n0;1.234\n1;987\n": "may mean 1.234 or 1234",
    't,y\n0,"1,234"\n': "may mean 1.234 or 1234",
    "t;y\n0;1,5\n1;1.234\n": "may mean 1.234 or 1234",
    "t;y\n0;1,5\n1;2.5\n": "line 3.*decimal mark",
    "name,y\na,1\nb,2\nTotal,3\n": "line 4: 'Total' marks a row of totals",
    "y,name\n1,a\n1,Sum\n": "line 3: 'Sum' marks",
    ",y\n,1\n2024-01-02,2\n": "line 2, column 1: the first row has no time",
    "t,y\n0,1\n1,2\nEnd of export\n": "line 4.*footer",
    "t,y\n0,1\n,2\n": "line 3.*time is missing",
    "y\n1\n\n2\n": "line 3: the row is empty",
    "y\n\n1\n2\n": "line 2: the row is empty",
    "y,note\n1,\n,\n2,\n": "line 3: the row is empty",
    "time,elapsed,y\n0,0,1\n": "could each be the time",
    "Hour,y\n0,1\n0,2\n": "line 3, column 'Hour': the time repeats",
    "t,y\n0,\0\n": "not UTF-8",
    "Channels,y,u\ntime,u,y\n2024-01-01,1,20\n": "line 2: this line and line 1 could each be",
    ",y\n0,1\n60,2\n": "taken to count steps",
    timed(120058, 120059, 120100, 120101): "line 4.*may be a time of day",
    timed(1240, 1250, 1300, 1310): "line 4.*may be a time of day",
    timed("24-01-30 23:00", "24-01-31 00:00"): "line 3.*the year may come first",
    timed(0, 1, 1): "line 4.*repeats",
    timed(0, 2, 1): "line 4.*runs backwards",
    timed(0, 1, 2, 3.5, 4.5): "line 5.*not a whole number of periods",
    timed(*range(60), *np.arange(60, 130, 1.2)): "apart, and the period is",
    timed(0, 1, 2, 10**15): "line 5.*a gap may leave out 100,000",
    timed(0, 1e308, -1e308): "runs backwards",
    timed("01/02/2024", "02/02/2024"): "the day may come first, or the month",
    timed("2024-01-01 00:00Z", "2024-01-01 01:00"): "some times have a UTC offset",
    timed("2024-01-01", "2024-01-02", "soon"): "line 4.*'soon' is not a time",
    timed(*(f"2024-03-31 0{hour}:00" for hour in (0, 1, 3, 4))): "line 4.*change their clocks",
    timed(*(f"2024-10-27 0{hour}:00" for hour in (1, 2, 2, 3))): "line 4.*state the timezone",
}


@pytest.mark.parametrize(("text", "message"), REFUSALS.items(), ids=range(len(REFUSALS)))
def test_what_is_wrong_or_in_doubt_is_named_in_a_file_and_a_stream(text, message):
    with pytest.raises(ValueError, match=message):
        read(text)
    if text != "t,y\n":
        with pytest.raises(ValueError, match=message):
            follow(text)


@pytest.mark.parametrize(
    ("cells", "decimal", "expected"),
    [
        (["1.234", "2.5"], None, [1.234, 2.5]),
        (["1,234", "2,5"], None, [1.234, 2.5]),
        (["1.234", "1.234,5"], None, [1234, 1234.5]),
        (["1,234", "1,234.5"], None, [1234, 1234.5]),
        (["1.234", "0.125"], None, [1.234, 0.125]),
        (["1.234", "987"], ",", [1234, 987]),
        (["1.234", "987"], ".", [1.234, 987]),
    ],
)
def test_other_cells_or_the_user_settle_the_decimal_mark(cells, decimal, expected):
    text = "t;y\n" + "".join(f"{i};{cell}\n" for i, cell in enumerate(cells))
    assert read(text, decimal=decimal).observations.tolist() == expected


@pytest.mark.parametrize(
    "spelling",
    [
        "%Y-%m-%dT%H:%M:%SZ",
        "%Y/%m/%d %H:%M",
        "%d/%m/%Y %H:%M",
        "%m/%d/%Y %I:%M %p",
        "%m/%d/%y %H:%M",
        "%d.%m.%Y %H:%M:%S",
        "%d-%b-%Y %H:%M",
        "%a, %d %b %Y %H:%M:%S GMT",
        "%B %d, %Y %I:%M %p",
        "%a %b %d %H:%M:%S UTC %Y",
        "%d.%m.%y %H.%M",
        "%m/%d/%y %Hh%Mmin%Ss",
        "%Y%m%d%H%M",
        "%Y%m%d%H",
        "%Y-%m-%d %H:%M:%S.%f +0530",
    ],
)
def test_date_spellings_give_the_same_steps(spelling):
    moments = pd.date_range("2024-01-30", periods=12, freq="8h").delete(7)
    log = read(timed(*moments.strftime(spelling)))
    assert log.period == 8 * 3600
    assert np.flatnonzero(np.isnan(log.observations)).tolist() == [7]


def test_dates_and_times_of_day_may_be_two_columns_and_durations_may_pass_a_day():
    log = read("Date,Time,y\n2024-01-01,23:00,1\n2024-01-02,00:00,2\n")
    assert (log.times, log.period) == (["2024-01-01 23:00", "2024-01-02 00:00"], 3600)
    assert read(timed("23:59:30", "24:00:00", "1 days 00:00:30")).period == 30


def test_dates_in_parts_days_that_end_at_24_and_a_spreadsheets_minutes():
    log = read("Year,Month,Day,Hour,y\n2024,1,31,23,1\n2024,1,31,24,2\n2024,2,1,2,3\n")
    np.testing.assert_array_equal(log.observations, [1, 2, NAN, 3])
    assert (log.times[0], log.period) == ("2024-01-31 23:00", 3600)
    assert read(timed("Jan 24 2024 23:00", "Jan 24 2024 24:00")).period == 3600
    assert read(timed("9:59.5", "10:00.0")).period == 0.5


def test_a_change_of_the_clocks_puts_no_gap_between_days_in_doubt():
    assert len(read(timed("2024-03-29", "2024-03-30", "2024-04-02")).observations) == 5


@pytest.mark.parametrize(
    ("header", "period"),
    [("Time (min),y", "2min"), ("hour,y", "2h"), ("t_ms,y", "2ms"), ("time,y\n[d],m", "48h")],
)
def test_a_period_is_measured_in_the_time_columns_unit(header, period):
    text = header + "\n0,1\n2,2\n6,3\n"
    np.testing.assert_array_equal(read(text, period=period).observations, [1, 2, NAN, 3])
    with pytest.raises(ValueError, match="period"):
        read(text, period="2s")
    with pytest.raises(ValueError, match="taken as seconds"):
        read(timed(0, 2, 6), period=period)


def test_the_order_of_day_and_month_matters_only_where_it_changes_an_interval():
    assert read(timed("01/02/2024 10:00", "01/02/2024 11:00")).period == 3600
    days = timed("01/02/2024", "02/02/2024")
    assert read(days, dayfirst=True).period == 86400
    assert read(days, dayfirst=False).period == 31 * 86400
    assert read(timed("11/02/2024", "12/02/2024", "13/02/2024")).period == 86400
    with pytest.raises(ValueError, match="'13/02/2024' is not a time"):
        read(timed("13/02/2024"), dayfirst=False)


@pytest.mark.parametrize("start", ["2024-03-31", "2024-10-27"])
@pytest.mark.parametrize("period", ["1h", "20min"])
def test_a_change_of_the_clocks_is_no_gap_and_no_repeat(start, period):
    moments = pd.date_range(start, periods=14, freq=period, tz="Europe/Paris")
    named = [
        f"{moment:%Y-%m-%d %H:%M} UTC+{moment.utcoffset().seconds // 3600}" for moment in moments
    ]
    for times, zone in (moments, None), (named, None), (moments.tz_localize(None), "Europe/Paris"):
        log = read(timed(*times), period=period, timezone=zone)
        assert log.observations.tolist() == list(range(14))


def test_a_gap_becomes_missing_readings_only_where_the_inputs_are_known():
    text = "t,y,u\n0,1,5\n1,2,6\n4,3,7\n5,4,\n"
    log = read(text)
    np.testing.assert_array_equal(log.observations, [1, 2, NAN, NAN, 3, 4])
    assert (log.times, log.lines.tolist()) == (list("012345"), [2, 3, 0, 0, 4, 5])
    assert read(text, "y", "u", hold=True).inputs.tolist() == [5, 6, 6, 6, 7, 7]
    with pytest.raises(ValueError, match=r"line 4.*2 step\(s\) of 1 are missing.*hold=True"):
        read(text, "y", "u")
    with pytest.raises(ValueError, match="line 3, column 'u': an input is missing"):
        read("y,u\n1,1\n2,\n", "y", "u")
    with pytest.raises(ValueError, match="line 2, column 'u': an input is missing"):
        read("y,u\n1,\n2,1\n", "y", "u", hold=True)


def test_a_stream_spans_a_gap_only_once_it_knows_the_period():
    text = timed(0, 1.02, 100, 101)
    with pytest.raises(ValueError, match="not known well enough"):
        follow(text)
    assert len(follow(text, period=1)) == 102


@pytest.mark.parametrize("spacing", [0.5, 0.9, 1.1, 2, 60])
@pytest.mark.parametrize("reader", [read, follow])
def test_a_log_with_another_period_is_refused(spacing, reader):
    with pytest.raises(ValueError, match="period"):
        reader(timed(*(spacing * np.arange(20)).round(2)), period=1)


def test_periods_are_numbers_or_lengths_of_time():
    for period in 60, "60", "1min", timedelta(minutes=1), np.timedelta64(1, "m"):
        assert read(CLEAN, "temp", period=period).period == 60
    for period in 0, -1, "often", NAN, [60]:
        with pytest.raises(ValueError, match="period must be"):
            read(CLEAN, "temp", period=period)
    with pytest.raises(ValueError, match="rows are about 2 apart"):
        read(timed(0, 2, 4), period=1)


def test_many_gaps_cannot_fill_the_memory(monkeypatch):
    monkeypatch.setattr("jaxfd.io.logs.MAX_FILLED", 100)
    with pytest.raises(ValueError, match=r"line 5.*Split the log"):
        read(timed(0, 1, 60, 120), period=1)


def test_a_step_column_counts_in_ones_and_can_be_set_aside():
    text = "step,y\n0,1\n1,2\n3,3\n"
    assert len(read(text, period="1h").observations) == 4
    assert read(text, time_column=False).times is None


def test_one_column_with_explicit_missing_cells_and_doubled_line_ends():
    np.testing.assert_array_equal(read('y\n1\n""\nNaN\n2,5\n\n').observations, [1, NAN, NAN, 2.5])
    assert read("y\r\r\n1\r\r\n2\r\r\n").lines.tolist() == [2, 3]


def test_first_rows_of_words_are_steps_if_their_readings_are_missing_or_switches():
    log = read("y,u,note\n,True,warming\nNA,off,warming\n3,ON,\n", "y", "u")
    np.testing.assert_array_equal([log.observations, log.inputs], [[NAN, NAN, 3], [1, 0, 1]])


def test_inputs_take_the_shape_of_their_names_and_case_tells_columns_apart():
    log = read("t,T,a,b\n0,1,2,3\n5,4,5,6\n", ["T", "a"], {"pair": ["a", "b"], "one": "b"})
    assert (log.observations.tolist(), log.period) == ([[1, 2], [4, 5]], 5)
    assert (log.inputs["pair"].tolist(), log.inputs["one"].tolist()) == ([[2, 3], [5, 6]], [3, 6])
    with pytest.raises(ValueError, match="are one column"):
        read("T\n1\n", "T", "t")


def test_frames_and_columns_get_the_same_checks():
    index = pd.date_range("2024-01-01", periods=5, freq="h", tz="UTC").delete(2)
    frame = pd.DataFrame({"y": [1.234, NAN, 3, 4]}, index)
    for source in frame, frame["y"], frame.reset_index():
        log = fd.read_log(source, "y")
        np.testing.assert_array_equal(log.observations, [1.234, NAN, NAN, 3, 4])
        assert log.times[2] == "2024-01-01 02:00:00+00:00"
    with pytest.raises(ValueError, match="may mean"):
        fd.read_log(pd.Series(["1,234"], name="y"), "y")


def test_files_that_are_not_text_or_not_there(tmp_path):
    (tmp_path / "wide.csv").write_text(CLEAN, encoding="utf-16")
    (tmp_path / "long.csv").write_text("y" * 2_000_000)
    for name, message in ("wide.csv", "UTF-8"), ("long.csv", "shorter"), ("no.csv", "cannot read"):
        with pytest.raises(ValueError, match=message):
            fd.read_log(tmp_path / name, "temp")
    for source in io.BytesIO(CLEAN.encode()), np.zeros(3):
        with pytest.raises(ValueError, match="opened as text"):
            fd.read_log(source, "temp")


def test_real_logs_are_read_unedited(shared_data):
    building = fd.read_log(shared_data / "building/demo_data.csv", "Ti", ["Ph", "Ta"], period="1h")
    assert building.inputs.shape == (792, 2)
    for path in (shared_data / "tclab").glob("*.csv"):
        log = fd.read_log(path, "T1", "Q1", hold=True)
        assert len(log.observations) == 901
        assert np.flatnonzero(log.lines == 0).tolist() == ([243] if "run_1" in path.name else [])
        streamed = follow(path.read_bytes().decode(), "T1", "Q1", hold=True)
        assert streamed["line"].tolist() == log.lines.tolist()


CELLS = st.one_of(
    st.text(max_size=6),
    *map(
        st.sampled_from,
        [
            [
                "",
                "0",
                "1",
                "2",
                "1,5",
                "1.234",
                "1e308",
                "-1e308",
                "5e-324",
                "NA",
                '"',
                "²",
                "Total",
                "#",
            ],
            [
                "2024-01-01",
                "0001-01-01 00:00+01:00",
                "9999-12-31 23:59",
                "1/2/2024",
                "13.1.24 1:00",
            ],
            ["10:00", "99999 days 1:00", "1:00 +99:99", "20240230", "May 1 2024 1:00 CET"],
        ],
    ),
)


@settings(max_examples=400)
@given(
    st.sampled_from(["t,y", "y", "Date,Time,y", ",y,u"]),
    st.lists(st.lists(CELLS, min_size=1, max_size=3), max_size=5),
    st.sampled_from(",;\t"),
    st.sampled_from([None, "Europe/Paris"]),
)
def test_any_text_gives_a_log_or_a_value_error(header, rows, separator, timezone):
    width = header.count(",") + 1
    lines = [header.split(","), *([*row, "1", "1"][:width] for row in rows)]
    try:
        log = read("\n".join(map(separator.join, lines)), timezone=timezone)
    except ValueError as error:
        assert "the table" in str(error)
    else:
        assert not np.isinf(log.observations).any()


@settings(max_examples=60)
@given(
    st.lists(st.floats(allow_infinity=False), min_size=8, max_size=20),
    st.sampled_from([(",", "."), (";", ","), ("\t", ",")]),
    st.integers(0, 2**31),
)
def test_a_jittered_log_with_dropped_rows_reads_back_the_same(values, dialect, seed):
    rng = np.random.default_rng(seed)
    times = (np.arange(len(values)) + rng.uniform(-0.02, 0.02, len(values))).round(2)
    dropped = rng.integers(2, len(values) - 1)
    frame = pd.DataFrame({"time": times, "y": values}).drop(dropped)
    text = frame.to_csv(sep=dialect[0], decimal=dialect[1], index=False)
    values[dropped] = NAN
    np.testing.assert_array_equal(read(text, decimal=dialect[1], missing=[]).observations, values)
    streamed = follow(text, decimal=dialect[1], missing=[])
    np.testing.assert_array_equal(streamed["values"][:, 0], values)
