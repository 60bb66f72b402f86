import numpy as np
import pytest
import pyxdf

from eegdrive_bids import EegdriveError
from eegdrive_bids.readers.registry import read_recording
from eegdrive_bids.readers.xdf import read_xdf_stream
from tests.readers.vendor_files import (
    NAMES,
    build_xdf_stream,
    generate_nanovolts,
    list_sample_annotations,
    write_xdf,
)

MICROVOLTS = np.ascontiguousarray(generate_nanovolts(8, sfreq=250).T / 1000)
TIMES = 5000 + np.arange(2000) / 250


def build_eeg_stream(name="amp", valid_indices=slice(None), times=TIMES, **options):
    return build_xdf_stream(
        name, "EEG", 250, times[valid_indices], MICROVOLTS[valid_indices], **options
    )


def test_real_recording_with_markers(test_data):
    path = test_data / "xdf" / "bciessentials_switch_example.xdf"
    streams = {s["info"]["name"][0]: s for s in pyxdf.load_xdf(path)[0]}
    signal, markers = streams["g.USBamp-1"], streams["UnityMarkerStream"]
    raw = read_recording(path)
    assert (raw.ch_names[:2], raw.info["sfreq"]) == (["F3", "Fz"], 256)
    np.testing.assert_allclose(raw.get_data(), signal["time_series"].T * 1e-6, rtol=1e-6)
    first = next(
        onset for onset, _, text in list_sample_annotations(raw) if text == "Trial Started"
    )
    assert abs(first - np.searchsorted(signal["time_stamps"], markers["time_stamps"][0])) <= 3


def test_official_example_files(test_data):
    assert read_recording(test_data / "xdf" / "minimal.xdf").ch_names == ["Ch1", "Ch2", "Ch3"]
    reset = read_recording(test_data / "xdf" / "clock_resets.xdf")
    assert list(reset.annotations.description).count("BAD_lost") == 1
    assert reset.times[-1] == pytest.approx(1383.18 - 810.03, abs=1)
    with pytest.raises(EegdriveError, match="0 EEG streams"):
        read_recording(test_data / "xdf" / "empty_streams.xdf")


def test_marker_onsets_with_gap_and_jitter(tmp_path):
    jittered = TIMES + np.random.default_rng(0).uniform(0, 0.001, 2000)
    stream = build_eeg_stream(valid_indices=np.r_[:500, 600:2000], times=jittered, labels=NAMES)
    empty = build_xdf_stream("amp", "EEG", 250, [], np.empty((0, 4)))
    markers = build_xdf_stream("sim", "Events", 0, [TIMES[1500]], ["brake"])
    raw = read_recording(write_xdf(tmp_path / "a.xdf", empty, stream, markers))
    assert list_sample_annotations(raw) == [(500, 100, "BAD_lost"), (1500, 0, "brake")]
    np.testing.assert_allclose(raw.get_data()[:, 600:], MICROVOLTS[600:].T * 1e-6)


def test_several_eeg_streams(tmp_path):
    path = write_xdf(
        tmp_path / "a.xdf", build_eeg_stream("one"), build_eeg_stream("two", labels=NAMES)
    )
    with pytest.raises(EegdriveError, match="stream = "):
        read_recording(path)
    assert read_recording(path, stream="two").ch_names == NAMES
    with pytest.raises(EegdriveError, match="Did you mean 'two'"):
        read_recording(path, stream="twoo")


def test_truncated_file(tmp_path):
    path = write_xdf(tmp_path / "a.xdf", build_eeg_stream())
    path.write_bytes(path.read_bytes()[:-53])
    with pytest.raises(EegdriveError, match="truncated"):
        read_recording(path)


@pytest.mark.parametrize(
    ("sfreq", "times", "samples"),
    [
        (1000, TIMES[[500, 1500]], np.ones((2, 1))),
        (0, TIMES[[500, 1500]], ["1@500", "1@1500"]),
        (250, TIMES, (np.arange(2000)[:, None] % 1000 // 10 == 50) * 1.0),
    ],
)
def test_marker_forms(tmp_path, sfreq, times, samples):
    markers = build_xdf_stream("port", "Markers", sfreq, times, samples)
    raw = read_recording(write_xdf(tmp_path / "a.xdf", build_eeg_stream(), markers))
    assert list_sample_annotations(raw) == [(500, 0, "1"), (1500, 0, "1")]


def test_unlabeled_auxiliary_channels(tmp_path, caplog):
    sensors = [MICROVOLTS[:, 0] % 1 / 10, np.full(2000, 93.0), np.arange(2000.0)]
    stream = build_xdf_stream("amp", "EEG", 250, TIMES, np.column_stack([MICROVOLTS, *sensors]))
    path = write_xdf(tmp_path / "a.xdf", stream)
    assert read_recording(path).get_channel_types() == ["eeg"] * 4 + ["misc"] * 3
    assert "Ch5, Ch6, Ch7 look like counters or sensors" in caplog.text
    raw = read_recording(path, rename={"Ch1": "Cz"}, channel_types={"ch1": "EOG", "Ch5": "eeg"})
    assert raw.get_channel_types() == ["eog"] + ["eeg"] * 4 + ["misc"] * 2


def test_other_stream_on_time_axis_with_filled_gap(tmp_path):
    eeg = build_eeg_stream(valid_indices=np.r_[:500, 600:2000])
    vehicle = build_xdf_stream(
        "car", "Sim", 0, TIMES[[250, 1000]], np.array([[0.5], [1.5]]), ["lane"]
    )
    path = write_xdf(tmp_path / "a.xdf", eeg, vehicle)
    table = read_xdf_stream(path, "car")
    np.testing.assert_allclose([table.index, table["lane"]], [[1, 4], [0.5, 1.5]])
    assert list_sample_annotations(read_recording(path)) == [(500, 100, "BAD_lost")]


def test_reconnected_stream(tmp_path):
    parts = [build_eeg_stream(valid_indices=part) for part in (slice(500), slice(900, None))]
    raw = read_recording(write_xdf(tmp_path / "a.xdf", *parts))
    assert (raw.n_times, list_sample_annotations(raw)) == (2000, [(500, 400, "BAD_lost")])
