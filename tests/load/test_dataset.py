import json
import subprocess
import sys

import numpy as np
import pytest

from eegdrive_bids.core.errors import EegdriveError
from eegdrive_bids.load.dataset import open_windowed_dataset
from eegdrive_bids.preprocessing.settings import FeatureSettings
from tests.load.bids_datasets import (
    BANDS,
    NAMES,
    add_recording,
    build_event,
    build_raw_array,
    compute_band_power,
    cut_windows,
    filter_eeg,
    generate_eeg,
    write_metadata,
    write_rated_dataset,
)

UNCHECKED = FeatureSettings(quality_checks=False)


def test_warnings_for_wrong_unit_and_labels_past_end(tmp_path, caplog):
    add_recording(
        tmp_path,
        "sub-1_task-x",
        generate_eeg() * 1e-6,
        [build_event(0, 10, "a"), build_event(10, 60, "b")],
    )
    assert len(open_windowed_dataset(tmp_path, targets=["trial_type=a,b"]).windows) == 4
    assert "unit of sub-1_task-x by a factor of 1e+06" in caplog.text
    open_windowed_dataset(tmp_path, require_targets=False, settings=UNCHECKED)
    assert "amplitude of sub-1_task-x is implausible" in caplog.text
    assert "Labels run past the end of sub-1_task-x" in caplog.text


def test_features_and_signals_match_scipy(tmp_path):
    write_metadata(tmp_path)
    events = [
        build_event(1.5, 25, fatigue=2),
        build_event(3, 0, "trigger"),
        build_event(26.5, 13, fatigue=3),
    ]
    add_recording(tmp_path, "sub-01_task-drive", generate_eeg()[::-1], events, names=NAMES[::-1])
    dataset = open_windowed_dataset(tmp_path)
    expected = cut_windows(filter_eeg(generate_eeg()), [1.5, 11.5, 26.5])

    assert dataset.channels == NAMES
    assert dataset.windows["drive_time"].tolist() == [0, 10, 25]
    assert dataset.windows["interval"].tolist() == [0, 0, 1]
    assert dataset.get_labels("fatigue").tolist() == [0, 0, 1]
    np.testing.assert_allclose(dataset.get_band_power(), compute_band_power(expected), rtol=1e-4)
    np.testing.assert_allclose(dataset.get_signals(), expected, atol=1e-4)
    assert isinstance(dataset.get_signals(), np.memmap)
    assert not dataset.get_signals().flags.writeable
    np.testing.assert_allclose(
        dataset.get_covariances()[:, 0],
        [np.cov(window, bias=True) for window in expected],
        rtol=1e-4,
    )
    np.testing.assert_allclose(
        np.einsum("wbcc->wcb", dataset.get_covariances(BANDS)), dataset.get_band_power(), rtol=1e-4
    )


def test_resampled_signals(tmp_path):
    waves = 2e-5 * np.cos(2 * np.pi * np.arange(5, 13)[:, None] * np.arange(10_000) / 250)
    write_rated_dataset(tmp_path, waves)
    dataset = open_windowed_dataset(tmp_path)
    np.testing.assert_allclose(dataset.get_signals(125), dataset.get_signals()[..., ::2], atol=0.5)
    assert dataset.get_signals(128).shape == (4, 8, 1280)


def test_missing_rating(tmp_path):
    write_rated_dataset(tmp_path)
    dataset = open_windowed_dataset(tmp_path)
    assert dataset.targets == ("fatigue", "valence")
    np.testing.assert_equal(dataset.get_labels("valence"), [1, 1, np.nan, np.nan])


def test_window_seconds_overrides_dataset_default(tmp_path):
    write_rated_dataset(tmp_path)
    write_metadata(tmp_path, window_seconds=4)
    assert len(open_windowed_dataset(tmp_path).windows) == 10
    assert (
        len(open_windowed_dataset(tmp_path, settings=FeatureSettings(window_seconds=20)).windows)
        == 2
    )


@pytest.mark.parametrize("corruption", ["nan", "zeros", "saturated", "marked"])
def test_bad_segment_drops_only_its_window(tmp_path, caplog, corruption):
    data, extra = generate_eeg(), []
    if corruption == "marked":
        data[:, 3000:3100] *= -5
        extra = [build_event(12, 0.4, "BAD_lost")]
    else:
        rows, value = {"nan": (2, np.nan), "zeros": (slice(None), 0), "saturated": (2, -0.4)}[
            corruption
        ]
        data[rows, 3000:3100] = value
    write_rated_dataset(tmp_path, data, extra)
    dataset = open_windowed_dataset(tmp_path)

    assert dataset.windows["onset"].tolist() == [0, 20, 30]
    assert dataset.quality[["windows", "windows_left_out"]].values.tolist() == [[3, 1]]
    assert "Dropped 1 of 4 windows" in caplog.text
    before, after = filter_eeg(generate_eeg()[:, :3000]), filter_eeg(generate_eeg()[:, 3100:])
    expected = np.concatenate([cut_windows(before, [0]), cut_windows(after, [7.6, 17.6])])
    np.testing.assert_allclose(dataset.get_band_power(), compute_band_power(expected), rtol=1e-4)


def test_no_window_crosses_boundary(tmp_path):
    write_rated_dataset(
        tmp_path, extra=[build_event(15, 100, "boundary"), build_event(30, 0, "BAD_jump")]
    )
    assert open_windowed_dataset(tmp_path).windows["onset"].tolist() == [0, 20, 30]


@pytest.mark.parametrize("defect", ["flat", "nan", "marked"])
def test_bad_channel_interpolation_matches_mne(tmp_path, caplog, defect):
    data = generate_eeg()
    if defect == "marked":
        data[2, 100:200] = np.nan
    else:
        data[2] = {"flat": -0.4, "nan": np.nan}[defect]
    write_rated_dataset(tmp_path, data, bad=["Fz"] if defect == "marked" else [])
    raw = build_raw_array(generate_eeg()).set_montage("colin27_1005")
    raw.info["bads"] = ["Fz"]
    raw.interpolate_bads(origin=(0, 0, 0.04), verbose="error")
    expected = compute_band_power(cut_windows(filter_eeg(raw.get_data()), [0, 10, 20, 30]))

    dataset = open_windowed_dataset(tmp_path, settings=UNCHECKED)
    np.testing.assert_allclose(dataset.get_band_power(), expected, rtol=1e-4)
    assert dataset.quality["bad_channels"].tolist() == ["Fz"]
    assert "Interpolated bad channels in 1 of 1" in caplog.text
    single_channel = open_windowed_dataset(tmp_path, channels=["FZ"]).get_band_power()
    np.testing.assert_allclose(
        single_channel, open_windowed_dataset(tmp_path).get_band_power()[:, [2]], rtol=1e-4
    )


def test_too_many_bad_channels(tmp_path):
    data = generate_eeg()
    data[:3] = 0.1
    write_rated_dataset(tmp_path, data)
    with pytest.raises(EegdriveError, match=r"too many channels are bad \(Fp1, F3, Fz\)"):
        open_windowed_dataset(tmp_path)
    add_recording(tmp_path, "sub-02_task-drive", events=[build_event(0, 20, fatigue=1)])
    dataset = open_windowed_dataset(tmp_path)
    assert dataset.quality["windows_left_out"].tolist() == [4, 0]
    assert set(dataset.windows["subject"]) == {"02"}
    assert len(dataset.ratings) == 3
    assert len(dataset.get_signals()) == len(dataset.get_covariances()) == 2


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("eeg.eeg", lambda old: old[:-320], "is truncated: it lasts 39.96 s"),
        ("eeg.eeg", lambda old: b"", "is truncated|cannot be read"),
        ("eeg.vhdr", lambda old: old[:200], "eeg.vhdr cannot be read"),
        ("eeg.vhdr", lambda old: b"\xff\x00" * 9, "eeg.vhdr cannot be read"),
        ("eeg.json", lambda old: old[:9], "eeg.json is not valid JSON"),
        ("eeg.json", lambda old: old.replace(b"250", b"500"), "its sidecar says 500 Hz"),
        ("channels.tsv", lambda old: old.replace(b"Cz", b"Oz"), "lacks Oz"),
        ("events.tsv", lambda old: old.replace(b"\t4", b'\t"4'), "line 2: valence is"),
        ("events.tsv", lambda old: old[:-9], "line 3: 3 cells under 5 columns"),
        ("events.tsv", lambda old: old.replace(b"\t3", b"\t7"), "line 3: fatigue is '7'"),
        ("events.tsv", lambda old: old.replace(b"\t3", b"\thigh"), "line 3: fatigue is 'high'"),
    ],
)
def test_corrupt_file_with_warm_cache(tmp_path, file, change, message):
    path = write_rated_dataset(tmp_path) / f"sub-01_task-drive_{file}"
    open_windowed_dataset(tmp_path)
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(EegdriveError, match=message):
        open_windowed_dataset(tmp_path)


def test_describe_dataset_imports_no_torch(tmp_path):
    write_rated_dataset(tmp_path)
    code = (
        "import sys, eegdrive_bids as e; e.describe_dataset(sys.argv[1]);"
        "import json; print(json.dumps(list(sys.modules)))"
    )
    modules = json.loads(subprocess.check_output([sys.executable, "-c", code, tmp_path]))
    assert not {"torch", "braindecode"} & set(modules)


def test_recording_over_size_limit(tmp_path):
    path = write_rated_dataset(tmp_path) / "sub-01_task-drive_eeg.eeg"
    with path.open("r+b") as sparse:
        sparse.truncate(5 * 10**9)
    with pytest.raises(EegdriveError, match="the limit of 1,000,000,000"):
        open_windowed_dataset(tmp_path)
