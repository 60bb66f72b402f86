import gzip
import shutil

import mne
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from eegdrive_bids import EegdriveError, read_raw_easy
from eegdrive_bids.readers.enobio import read_info_file
from eegdrive_bids.readers.registry import read_recording
from tests.readers.vendor_files import (
    NAMES,
    SATURATION_NANOVOLTS,
    START_MS,
    generate_nanovolts,
    list_sample_annotations,
    write_easy,
    write_nedf,
)

FUZZ_SETTINGS = settings(
    max_examples=120, suppress_health_check=[HealthCheck.function_scoped_fixture]
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "[1] é" / "drive.easy"


def edit_file(path, change):
    path.write_bytes(change(path.read_bytes()))


@pytest.mark.parametrize("nic", [1, 2])
@pytest.mark.parametrize("accelerometer", [False, True])
@pytest.mark.parametrize("sensor", [False, True])
def test_easy_column_layouts(path, nic, accelerometer, sensor):
    write_easy(path, markers={250: 7}, nic=nic, accelerometer=accelerometer, sensor=sensor)
    raw = read_raw_easy(path)
    assert raw.ch_names == NAMES + ["AccX", "AccY", "AccZ"] * accelerometer + ["Sensor"] * sensor
    np.testing.assert_allclose(raw.get_data("eeg"), generate_nanovolts() * 1e-9, rtol=0, atol=1e-15)
    assert list_sample_annotations(raw) == [(250, 0, "7")]
    assert raw.info["meas_date"].timestamp() == START_MS / 1000
    assert raw.info["bads"] == []
    if accelerometer:
        assert raw.get_data("AccZ")[0, 0] == pytest.approx(9.81)


def test_easy_vendor_demo(test_data):
    path = test_data / "enobio" / "demo_recording.easy"
    raw = read_raw_easy(str(path))
    np.testing.assert_allclose(raw.get_data("eeg"), np.loadtxt(path)[:, :8].T * 1e-9)
    assert list_sample_annotations(raw) == [(500, 0, "1"), (2500, 0, "2"), (4000, 0, "1")]


def test_info_file_from_real_device(test_data):
    header = read_info_file(test_data / "enobio" / "20170807135459_W012_V1_EYC.info")
    assert (len(header.names), header.names[:2], header.names[-1]) == (32, ["P7", "P4"], "PO3")
    assert (header.sfreq, header.sample_count) == (500, 180000)
    assert (header.has_accelerometer, header.has_sensor) == (True, False)


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: text.rstrip(),
        lambda text: text + b"\n\n",
        lambda text: b"\xef\xbb\xbf" + text,
        lambda text: b"\n" + text.replace(b"\n", b"\n\n", 3),
    ],
)
def test_easy_line_endings_and_empty_rows(path, change):
    write_easy(path)
    edit_file(path, change)
    edit_file(path.with_suffix(".info"), change)
    np.testing.assert_allclose(read_raw_easy(path).get_data(), generate_nanovolts() * 1e-9)


def test_easy_gzip(tmp_path):
    path = write_easy(tmp_path / "drive.v2.easy.gz")
    np.testing.assert_allclose(read_raw_easy(path).get_data(), generate_nanovolts() * 1e-9)
    edit_file(path, lambda compressed: compressed[:-100])
    with pytest.raises(EegdriveError, match="truncated"):
        read_raw_easy(path)


def test_easy_without_info_file(path):
    write_easy(path, accelerometer=True).with_suffix(".info").unlink()
    with pytest.raises(EegdriveError, match="channel_names"):
        read_raw_easy(path)
    raw = read_raw_easy(path, channel_names=["FP1", "T3", "Cz", "Oz"])
    assert (raw.ch_names[:5], raw.info["sfreq"]) == (["Fp1", "T7", "Cz", "Oz", "AccX"], 500)


@pytest.mark.parametrize("length", [1, 3, 400])
def test_easy_gap_preserves_later_onsets(path, length):
    write_easy(path, markers={1500: 9}, dropped=range(600, 600 + length))
    raw = read_raw_easy(path)
    assert list_sample_annotations(raw) == [(600, length, "BAD_lost"), (1500, 0, "9")]
    valid_indices = np.r_[:600, 600 + length : 2000]
    np.testing.assert_allclose(
        raw.get_data()[:, valid_indices], generate_nanovolts()[:, valid_indices] * 1e-9
    )


@settings(FUZZ_SETTINGS, max_examples=25)
@given(st.sets(st.integers(1, 498), max_size=60))
def test_easy_random_lost_packets(path, dropped):
    raw = read_raw_easy(write_easy(path, generate_nanovolts(1), dropped=dropped))
    marked = {
        n for start, length, _ in list_sample_annotations(raw) for n in range(start, start + length)
    }
    assert (raw.n_times, marked) == (500, dropped)


def rewrite_times(path, change):
    table = np.loadtxt(path, dtype=np.int64)
    table[:, -1] += change(np.arange(len(table)))
    np.savetxt(path, table, "%d", "\t")


def test_easy_timestamp_jitter(path):
    rewrite_times(write_easy(path), lambda n: (n % 7 == 3) * 5 + (n % 2))
    raw = read_raw_easy(path)
    assert (raw.n_times, list_sample_annotations(raw)) == (2000, [])


def test_easy_timestamp_reset(path):
    rewrite_times(write_easy(path), lambda n: (n >= 900) * -60_000)
    raw = read_raw_easy(path)
    assert (raw.n_times, list_sample_annotations(raw)) == (2000, [(900, 1, "BAD_time_jump")])


def test_easy_gap_over_limit(path):
    rewrite_times(write_easy(path), lambda n: (n >= 900) * 10**9)
    with pytest.raises(EegdriveError, match="at sample 901"):
        read_raw_easy(path)


def test_easy_lost_sample_marker(path):
    write_easy(path, markers=dict.fromkeys(range(100, 130), 255))
    assert list_sample_annotations(read_raw_easy(path)) == [(100, 30, "BAD_lost")]


def test_easy_lost_packets_only_in_header(path, caplog):
    read_raw_easy(write_easy(path, nic=1, lost=23661))
    assert "23661 lost packets" in caplog.text


def test_easy_bad_channels_and_segments(path):
    eeg = generate_nanovolts(channels=6)
    eeg[0], eeg[5], eeg[2, 50] = SATURATION_NANOVOLTS, 12345, 987654321
    eeg[:, 1000:1050] = 0
    write_easy(path, eeg, [*NAMES, "F3", "F4"])
    edit_file(path, lambda text: text.replace(b"987654321", b"NaN"))
    raw = read_raw_easy(path)
    assert raw.info["bads"] == ["P7", "F4"]
    assert list_sample_annotations(raw) == [(50, 1, "BAD_signal"), (1000, 50, "BAD_signal")]
    assert np.isfinite(raw.get_data()).all()


@pytest.mark.parametrize("cut", [3, 20])
def test_easy_partial_last_row(path, cut):
    edit_file(write_easy(path), lambda text: text[:-cut])
    with pytest.raises(EegdriveError, match=r"drive\.easy is truncated.*middle of a row"):
        read_raw_easy(path)
    assert read_raw_easy(path, incomplete=True).n_times == 1999


def test_easy_fewer_rows_than_header(path, caplog):
    edit_file(write_easy(path), lambda text: b"".join(text.splitlines(True)[:1990]))
    assert read_raw_easy(path).n_times == 1990
    assert "1990 samples, but its header says 2000" in caplog.text
    edit_file(path, lambda text: b"".join(text.splitlines(True)[:1000]))
    with pytest.raises(EegdriveError, match="1000 samples, but its header says 2000"):
        read_raw_easy(path)


@pytest.mark.parametrize(
    ("header_options", "message"),
    [
        ({"names": ["Cz"]}, "6 columns"),
        ({"names": NAMES[:3]}, "6 columns"),
        ({"accelerometer": True}, "6 columns"),
        ({"sfreq": 250}, "timestamps give 500 Hz"),
    ],
)
def test_easy_mismatched_info_file(path, header_options, message):
    write_easy(path)
    header = write_easy(path.with_name("other.easy"), **header_options).with_suffix(".info")
    shutil.copy(header, path.with_suffix(".info"))
    with pytest.raises(EegdriveError, match=message):
        read_raw_easy(path)


@pytest.mark.parametrize("row", [b"1\t2\tx\t4\t0\t5", b"1\t2\t3", b"1\t2\t3\t4\t5\t0\t7"])
def test_easy_invalid_row(path, row):
    lines = write_easy(path).read_bytes().splitlines()
    path.write_bytes(b"\n".join([*lines[:41], row, *lines[42:]]))
    with pytest.raises(EegdriveError, match="row 42"):
        read_raw_easy(path)


@pytest.mark.parametrize("content", [b"", b"\n", b"%PDF\x00\xff", b"1,2,3\n", gzip.compress(b"1")])
def test_easy_invalid_content(path, content):
    write_easy(path).write_bytes(content)
    with pytest.raises(EegdriveError, match=r"not a \.easy file"):
        read_raw_easy(path)


FRAGMENTS = st.sampled_from(
    [b"\t", b"\n", b"\r", b"-", b"0", b".", b":", b"9" * 25, b"nan", b"inf"]
)
SPLICES = st.tuples(st.floats(0, 1), st.integers(0, 30), FRAGMENTS | st.binary(max_size=4))


@FUZZ_SETTINGS
@given(st.sampled_from([".easy", ".info"]), st.lists(SPLICES, min_size=1, max_size=3))
def test_easy_fuzzed_files(path, suffix, changes):
    write_easy(path, generate_nanovolts(0.1), accelerometer=True)
    content = bytearray(path.with_suffix(suffix).read_bytes())
    for position, length, fragment in changes:
        start = int(position * len(content))
        content[start : start + length] = fragment
    path.with_suffix(suffix).write_bytes(content)
    try:
        assert np.isfinite(read_raw_easy(path).get_data()).all()
    except EegdriveError as error:
        assert "drive." in str(error)


STEPS = generate_nanovolts()[:, :1003] // 48
MARKERS = np.where(np.arange(1003) == 42, 7, 0)


@pytest.mark.parametrize("accelerometer", [True, False])
def test_nedf_matches_mne(tmp_path, accelerometer):
    reference = write_nedf(tmp_path / "reference.nedf", STEPS, MARKERS)
    expected = mne.io.read_raw_nedf(reference, preload=True, verbose="error").get_data("eeg")
    raw = read_recording(
        write_nedf(tmp_path / "a.nedf", STEPS, MARKERS, accelerometer=accelerometer)
    )
    assert raw.ch_names == NAMES + ["AccX", "AccY", "AccZ"] * accelerometer
    np.testing.assert_allclose(raw.get_data("eeg"), expected, rtol=1e-12)
    assert list_sample_annotations(raw) == [(42, 0, "7")]
    if accelerometer:
        np.testing.assert_allclose(raw.get_data("misc")[:, -1], [-0.005, 0.2, 9.81])


def test_nedf_minimum_value(tmp_path):
    steps = STEPS.copy()
    steps[1] = -(2**23)
    raw = read_recording(write_nedf(tmp_path / "a.nedf", steps, MARKERS))
    assert raw.info["bads"] == ["Cz"]
    assert raw.get_data("Cz")[0, 0] == pytest.approx(-0.400000047, abs=1e-9)


def test_nedf_additional_sensor(tmp_path):
    with pytest.raises(EegdriveError, match=r"Use the \.easy"):
        read_recording(write_nedf(tmp_path / "a.nedf", STEPS, MARKERS, sensor="ON"))


def test_nedf_truncated(tmp_path):
    path = write_nedf(tmp_path / "a.nedf", STEPS, MARKERS)
    path.write_bytes(path.read_bytes()[: 10240 + 86 * 100 + 6 + 16 * 2 + 5])
    with pytest.raises(EegdriveError, match="502 samples, but its header says 1003"):
        read_recording(path)
    assert read_recording(path, incomplete=True).n_times == 502
