"""Driving measures: reading logs, aligning them, and storing them."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from eegdrive_bids import EegdriveError, FeatureSettings, load_features, open_dataset
from eegdrive_bids.convert.measures import MAX_LOG_BYTES, read_log
from tests.convert.lab import HIGH, LOW, P02, get_mtimes, read_contents
from tests.readers.vendor_files import (
    NAMES,
    START_MS,
    build_xdf_stream,
    generate_nanovolts,
    write_xdf,
)

TABLE = """
[measures.lane]
files = "car/{subject}_{complexity}.csv"
time = "t"
column = "y"
unit = "m"
"""
TIMES = np.arange(200) / 50
VALUES = np.random.default_rng(0).normal(0, 1, 200).round(4)


def write_log(lab, times=TIMES, values=VALUES, name="P01_low"):
    (lab.source / "car").mkdir(exist_ok=True)
    pd.DataFrame({"t": times, "y": values}).to_csv(lab.source / f"car/{name}.csv", index=False)


def convert_measure(lab, lines="", **keys):
    lab.configure(TABLE + lines, window_seconds=1, **keys)
    return lab.convert()


def read_events(lab, trial_type="measured_window"):
    events = pd.read_csv(lab.find_path(f"{LOW}_events.tsv"), sep="\t")
    return events[events["trial_type"] == trial_type]


@pytest.mark.parametrize("statistic", ["std", "mean", "max"])
def test_window_values_and_physio_file(lab, statistic):
    write_log(lab)
    convert_measure(lab, f"statistic = '{statistic}'")
    expected = pd.Series(VALUES).groupby(TIMES // 1).agg(statistic)
    np.testing.assert_allclose(read_events(lab)["lane"], expected, atol=1e-9)
    sidecar = json.loads(lab.find_path(f"{LOW}_recording-lane_physio.json").read_text())
    assert (sidecar["SamplingFrequency"], sidecar["StartTime"]) == (50, 0)
    np.testing.assert_array_equal(np.loadtxt(lab.find_path("*_physio.tsv.gz")), VALUES)


@pytest.mark.parametrize(
    ("lines", "times"),
    [
        ("", TIMES),
        ("time_unit = 'ms'", TIMES * 1000),
        ("time_origin = 'first_row'", TIMES + 5000),
        ("time_origin = 'recording'", TIMES + 1),
        ("time_origin = 'unix'", TIMES + 1.001 + START_MS / 1000 + 20 * 60),
    ],
)
def test_log_is_aligned_with_the_drive(lab, lines, times):
    write_log(lab, times)
    convert_measure(lab, f"{lines}\n[starts]\n{LOW} = 1", ratings=None)
    events = read_events(lab)
    assert events["onset"].tolist() == [1, 2, 3]
    np.testing.assert_allclose(events["lane"], VALUES[:150].reshape(3, 50).mean(axis=1), atol=1e-9)


def test_measures_load_as_targets(empty_lab):
    lab, times = empty_lab, np.arange(3000) / 50
    values = np.random.default_rng(0).normal(0, 1 + times / 10)
    lab.record("P01_active_low", eeg=generate_nanovolts(60))
    write_log(lab, times, values)
    lab.write("ratings.csv", "subject,minute,fatigue\nP01,0:25,1\nP01,0:45,4\n")

    def load_y(target, binary=False, **options):
        dataset = load_features(lab.bids, target, binary=binary, **options)
        return np.array([item[1] for item in dataset])

    def compute_std(onsets):
        return [values[50 * onset : 50 * onset + 500].std(ddof=1) for onset in onsets]

    lab.configure(TABLE + "statistic = 'std'\nhigh_from = 3", ratings=None)
    lab.convert()
    np.testing.assert_allclose(load_y("lane"), compute_std(range(0, 60, 10)), rtol=1e-6)
    assert load_y("lane", binary=True, complexity="low").tolist() == [0, 0, 1, 1, 1, 1]
    lab.configure(TABLE + "statistic = 'std'", rating_interval=20)
    lab.convert()
    expected = np.array(compute_std([5, 15, 25, 35, 45]))
    np.testing.assert_allclose(load_y("lane"), expected, rtol=1e-6)
    pairs = np.column_stack([[1, 1, 4, 4], expected[:4]])
    np.testing.assert_allclose(load_y(["fatigue", "lane"]), pairs, rtol=1e-6)
    *_, metadata = open_dataset(lab.bids).get_arrays(["fatigue", "lane"], binary=False)
    assert metadata["interval"].factorize()[0].tolist() == [0, 0, 1, 1]
    halves = load_y("lane", settings=FeatureSettings(window_seconds=5))
    np.testing.assert_allclose(halves, expected.repeat(2), rtol=1e-6)
    assert load_y("fatigue", settings=FeatureSettings(window_seconds=20)).tolist() == [1, 4]
    with pytest.raises(EegdriveError, match="window"):
        load_y("lane", settings=FeatureSettings(window_seconds=20))


def test_gap_is_missing(lab, caplog):
    is_kept = (TIMES < 1.2) | (TIMES >= 1.9)
    write_log(lab, TIMES[is_kept], VALUES[is_kept])
    convert_measure(lab)
    assert read_events(lab)["lane"].isna().tolist() == [False, True, False, False]
    stored = pd.read_csv(lab.find_path("*_physio.tsv.gz"), header=None)[0]
    np.testing.assert_array_equal(stored, np.where(is_kept, VALUES, np.nan))
    assert "no value in 1 of 4 windows" in caplog.text
    assert f"has no log for {HIGH}, {P02}" in caplog.text


def test_reaction_times_are_events(lab):
    write_log(lab, [0.25, 0.75, 2.5, 3.5], [0.4, 0.8, 1.5, None])
    convert_measure(lab)
    np.testing.assert_allclose(read_events(lab)["lane"], [0.6, np.nan, 1.5, np.nan])
    assert read_events(lab, "measured_lane")["measured_value"].tolist() == [0.4, 0.8, 1.5]
    assert not list(lab.bids.rglob("*_physio.*"))


def test_xdf_stream(empty_lab):
    microvolts = generate_nanovolts().T / 1000
    eeg = build_xdf_stream("EEG", "EEG", 500, 100 + np.arange(2000) / 500, microvolts, NAMES)
    car = build_xdf_stream("Car", "Sim", 50, 101.005 + TIMES, VALUES[:, None], ["y"], "m")
    write_xdf(empty_lab.source / "P01_active_low.xdf", eeg, car)
    keys = {"recordings": "{subject}_{scenario}_{complexity}.xdf", "ratings": None}
    empty_lab.configure("[measures.lane]\nstream='Car'\ncolumn='y'", window_seconds=1, **keys)
    empty_lab.convert()
    expected = [np.nan, *VALUES[:150].reshape(3, 50).mean(axis=1)]
    np.testing.assert_allclose(read_events(empty_lab)["lane"], expected, atol=1e-9)
    sidecar = json.loads(empty_lab.find_path("*_physio.json").read_text())
    assert sidecar["StartTime"] == pytest.approx(1.005)


def test_misaligned_and_ambiguous_logs_are_errors(lab):
    write_log(lab, TIMES * 1000)
    with pytest.raises(EegdriveError, match=r"0 to 3980 s .* Set time_unit"):
        convert_measure(lab)
    lab.configure(TABLE.replace("{complexity}", "*"))
    with pytest.raises(EegdriveError, match=r"P01_low\.csv matches sub-P01"):
        lab.convert()


def test_converting_again_follows_the_log(lab, caplog):
    lab.convert()
    without_measures = read_contents(lab.bids)
    write_log(lab)
    convert_measure(lab)
    mtimes, path = get_mtimes(lab.bids), lab.find_path("*_physio.tsv.gz")
    assert set(lab.convert().values()) == {"keep"}
    assert get_mtimes(lab.bids) == mtimes
    write_log(lab, values=-VALUES)
    assert lab.convert() == {HIGH: "keep", LOW: "write", P02: "keep"}
    path.write_bytes(b"edited")
    lab.convert()
    assert path.read_bytes() == b"edited"
    path.unlink()
    lab.convert()
    np.testing.assert_array_equal(np.loadtxt(path), -VALUES)
    lab.configure()
    lab.convert()
    assert read_contents(lab.bids) == without_measures


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("t,x\n0,1\n", "Unknown column 'y'"),
        ("t,y\n0,1\n1,left\n", "row 3: y is 'left'"),
        ("t,y\n0,1\n2,1\n1,1\n", "row 4: t is '1', which precedes"),
        ("t,y\n0,1\n1,0,5\n", "row 3: a cell is '5'"),
        ("t,y\n", "no value"),
    ],
)
def test_invalid_log(tmp_path, text, message):
    (tmp_path / "log.csv").write_text(text)
    with pytest.raises(EegdriveError, match=message):
        read_log(tmp_path / "log.csv", "t", "y")


def test_utf_8_is_preferred(tmp_path):
    (tmp_path / "log.csv").write_text("t,y\n0,\u22120.25\n", encoding="utf-8")
    assert read_log(tmp_path / "log.csv", "t", "y")[1].tolist() == [-0.25]


def test_oversized_log(tmp_path):
    with (tmp_path / "log.csv").open("wb") as stream:
        stream.truncate(MAX_LOG_BYTES + 1)
    with pytest.raises(EegdriveError, match="exceeds the limit"):
        read_log(tmp_path / "log.csv", "t", "y")


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=5),
    st.sampled_from([(",", "."), (";", ","), ("\t", ".")]),
    st.sampled_from(["utf-8", "utf-16", "cp1252"]),
    st.sampled_from(["", 'Fahrt "müde\r\n\r\n']),
    st.booleans(),
)
def test_log_round_trip(tmp_path, values, dialect, encoding, title, has_units):
    rows = [["Y", "other", "t"], *[["m", "", "s"]] * has_units]
    rows += [[repr(y).replace(".", dialect[1]), "a", str(t), ""] for t, y in enumerate(values)]
    text = title + "".join(dialect[0].join(row) + "\r\n" for row in rows)
    (tmp_path / "log.csv").write_bytes(text.encode(encoding))
    times, actual = read_log(tmp_path / "log.csv", "t", "y")
    assert (times.tolist(), actual.tolist()) == (list(range(len(values))), values)
