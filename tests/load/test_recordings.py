import os
import threading
import time

import numpy as np
import pytest
from scipy import signal

from eegdrive_bids import describe_cache, load_windows
from eegdrive_bids.core.errors import EegdriveError
from eegdrive_bids.load import recordings
from eegdrive_bids.load.dataset import open_windowed_dataset
from eegdrive_bids.load.recordings import compute_entries
from eegdrive_bids.preprocessing.settings import FeatureSettings
from tests.load.bids_datasets import (
    NAMES,
    add_recording,
    compute_band_power,
    cut_windows,
    filter_eeg,
    generate_eeg,
    write_rated_dataset,
)


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("EEGDRIVE_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def bids_root(tmp_path, home):
    write_rated_dataset(tmp_path / "bids")
    return tmp_path / "bids"


def load_all_features(bids_root):
    dataset = open_windowed_dataset(bids_root)
    ((path, _),) = dataset.get_signal_files().values()
    return (
        dataset.get_band_power(),
        dataset.get_covariances(),
        np.array(dataset.get_signals()),
        path.read_bytes(),
    )


def edit_file(bids_root, ending, old, new):
    path = next(bids_root.rglob(f"*{ending}"))
    path.write_bytes(path.read_bytes().replace(old, new))


def count_calls(monkeypatch, module, name):
    calls, original = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: calls.append(args) or original(*args))
    return calls


def test_cached_recording_is_not_read(bids_root, monkeypatch):
    run_calls = count_calls(monkeypatch, recordings.Pipeline, "run")
    open_windowed_dataset(bids_root).get_band_power()
    assert len(run_calls) == 1
    load_all_features(bids_root)
    run_calls.clear()
    digests = count_calls(monkeypatch, recordings, "hash_file")
    edit_file(bids_root, "events.tsv", b"\t3", b"\t5")
    load_all_features(bids_root)
    assert not run_calls
    assert not digests


def test_changed_samples_with_same_size_and_mtime(bids_root):
    before, path = open_windowed_dataset(bids_root), next(bids_root.rglob("*.eeg"))
    times = path.stat()
    (generate_eeg().T * 2e6).astype("<f4").tofile(path)
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    after = open_windowed_dataset(bids_root)
    np.testing.assert_allclose(after.get_band_power(), 4 * before.get_band_power(), rtol=1e-4)
    assert after.digest != before.digest


@pytest.mark.parametrize(
    ("ending", "old", "new"),
    [
        ("eeg.json", b": 50", b": null"),
        ("eeg.vhdr", b",,1,", b",,2,"),
        ("channels.tsv", b"Cz\tEEG\tgood", b"Cz\tEEG\tbad"),
        ("events.tsv", b"\n20\t", b"\n21\t"),
    ],
)
def test_changed_metadata_invalidates_features(bids_root, ending, old, new):
    before = open_windowed_dataset(bids_root)
    edit_file(bids_root, ending, old, new)
    after = open_windowed_dataset(bids_root)
    assert not np.array_equal(after.get_band_power(), before.get_band_power())
    assert after.digest != before.digest


def test_cache_key_includes_every_setting(bids_root):
    default = FeatureSettings()
    changes = {
        "window_seconds": 5,
        "bands": dict(reversed(default.bands.items())),
        "highpass": 2,
        "lowpass": 40,
        "filter_order": 3,
        "notch_quality": None,
        "segment_seconds": 1,
        "segment_overlap": 0,
        "quality_checks": False,
        "clean": f"{bids_root}/clean.py:halve",
        "reference": "average",
        "causal": True,
    }
    edit_file(bids_root, "channels.tsv", b"Cz\tEEG\tgood", b"Cz\tEEG\tbad")
    (bids_root / "clean.py").write_text("def halve(raw): raw.rescale(0.5)")
    assert set(changes) == set(FeatureSettings.model_fields)
    settings = [default, *(FeatureSettings(**{key: value}) for key, value in changes.items())]
    studies = [open_windowed_dataset(bids_root, settings=variant) for variant in settings]
    assert len({dataset.get_band_power().tobytes() for dataset in studies}) == len(settings)
    assert len({dataset.digest for dataset in studies}) == len(settings)


def test_digest_depends_on_labels_not_path(bids_root):
    digest = open_windowed_dataset(bids_root).digest
    moved = bids_root.rename(bids_root.with_name("moved é"))
    assert open_windowed_dataset(moved).digest == digest
    edit_file(moved, "events.tsv", b"\t3", b"\t5")
    assert open_windowed_dataset(moved).digest != digest


def flip_middle(content):
    middle = len(content) // 2
    return content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]


@pytest.mark.parametrize("corruption", [lambda old: b"", lambda old: old[:-99], flip_middle])
@pytest.mark.parametrize("entries", ["*.json", "*.npz", "*.f32"])
def test_corrupt_entry_is_recomputed(bids_root, home, corruption, entries):
    expected = load_all_features(bids_root)
    paths = list(home.rglob(entries))
    assert paths
    for path in paths:
        path.write_bytes(corruption(path.read_bytes()))
    np.testing.assert_equal(load_all_features(bids_root), expected)


def test_interruption_leaves_no_entry(bids_root, home, monkeypatch):
    dataset = open_windowed_dataset(bids_root)

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(recordings.Pipeline, "run", interrupt)
    with pytest.raises(KeyboardInterrupt):
        dataset.get_signals()
    assert not list(home.rglob("*.f32"))


def test_loading_does_not_modify_dataset(bids_root):
    before = {path: path.stat().st_mtime_ns for path in bids_root.rglob("*")}
    load_all_features(bids_root)
    assert {path: path.stat().st_mtime_ns for path in bids_root.rglob("*")} == before


def test_unwritable_cache(bids_root, home):
    home.touch()
    with pytest.raises(EegdriveError, match="Set EEGDRIVE_HOME"):
        open_windowed_dataset(bids_root)


def age_files(directory, seconds):
    for path in directory.rglob("*.*"):
        status, shift = path.stat(), seconds * 10**9
        # Signal entries are validated by their modification time, so that one is moved once.
        os.utime(path, ns=(status.st_atime_ns - shift, min(status.st_mtime_ns, 10**18)))


def test_least_recently_used_entries_are_evicted(bids_root, home, monkeypatch):
    def load_window_length(seconds):
        before = set(home.glob("cache/features/*"))
        open_windowed_dataset(bids_root, settings=FeatureSettings(window_seconds=seconds))
        return set(home.glob("cache/features/*")) - before

    first, second = load_window_length(2), load_window_length(4)
    download = home / "downloads" / "eegmat" / "file.edf"
    download.parent.mkdir(parents=True)
    download.write_bytes(bytes(100_000))
    age_files(home, 7200)
    load_window_length(2)
    age_files(home, 3600)
    size = sum(path.stat().st_size for path in home.glob("cache/*/*"))
    monkeypatch.setenv("EEGDRIVE_CACHE_GB", str(size / 1e9))
    third = load_window_length(5)
    assert len(first | second | third) == 3
    assert set(home.glob("cache/features/*")) == first | third
    assert download.exists()


def test_entry_in_use_is_not_evicted(bids_root, home, monkeypatch):
    windows = load_windows(bids_root)
    expected = windows[1][0]
    age_files(home, 7200)
    monkeypatch.setenv("EEGDRIVE_CACHE_GB", "0")
    open_windowed_dataset(bids_root, settings=FeatureSettings(window_seconds=2))
    np.testing.assert_array_equal(windows[1][0], expected)
    del windows
    age_files(home, 7200)
    open_windowed_dataset(bids_root, settings=FeatureSettings(window_seconds=4))
    assert not list(home.glob("cache/signals/*"))


def test_cache_command_clears_only_derived_entries(bids_root, home, eegdrive):
    open_windowed_dataset(bids_root)
    write_rated_dataset(home / "datasets" / "eegmat")
    assert "features" in eegdrive("cache").stdout
    assert "features" not in eegdrive("cache", "--clear").stdout
    assert describe_cache()["name"].tolist() == ["eegmat"]


def test_compute_entries_waits_for_threads_after_error():
    started, finished = threading.Event(), []

    def run_task(key):
        if key == "fails":
            started.wait()
            raise KeyError(key)
        started.set()
        time.sleep(0.1)
        finished.append(key)

    with pytest.raises(KeyError):
        compute_entries(run_task, ["fails", "slow"], "Working", jobs=2)
    assert finished == ["slow"]


ONSETS = [0, 10, 20, 30]


def test_mixed_rates_use_lowest_for_any_selection(tmp_path, caplog):
    data = generate_eeg(sfreq=500)
    add_recording(tmp_path, "sub-1_task-x", data, sfreq=500)
    add_recording(tmp_path, "sub-2_task-x", sfreq=200)
    dataset = open_windowed_dataset(tmp_path, subject="1", require_targets=False)
    resampled = signal.resample_poly(data - data.mean(axis=1, keepdims=True), 2, 5, axis=1)
    expected = compute_band_power(cut_windows(filter_eeg(resampled, 200), ONSETS, 200), 200)
    assert dataset.sfreq == 200
    np.testing.assert_allclose(dataset.get_band_power()[1:3], expected[1:3], rtol=1e-4)
    assert len(dataset.windows) == 4
    assert "mixes rates (200, 500 Hz)" in caplog.text


def test_band_above_nyquist(tmp_path, caplog):
    add_recording(tmp_path, "sub-1_task-x", sfreq=128)
    expected = compute_band_power(
        cut_windows(filter_eeg(generate_eeg(sfreq=128), 128), ONSETS, 128), 128
    )
    power = open_windowed_dataset(tmp_path, require_targets=False).get_band_power()
    np.testing.assert_allclose(power, expected, rtol=1e-4)
    assert "bands end at 64 Hz" in caplog.text


def test_unknown_line_frequency(tmp_path, caplog):
    add_recording(tmp_path, "sub-1_task-x", PowerLineFrequency="n/a")
    dataset = open_windowed_dataset(tmp_path, require_targets=False)
    expected = compute_band_power(
        cut_windows(filter_eeg(generate_eeg(), line_frequencies=(50, 60)), ONSETS)
    )
    np.testing.assert_allclose(dataset.get_band_power(), expected, rtol=1e-4)
    assert dataset.line_frequency is None
    assert "both 50 and 60 Hz" in caplog.text


def test_common_scalp_channels_by_normalized_name(tmp_path, caplog):
    add_recording(
        tmp_path, "sub-1_task-x", generate_eeg()[:5], names=["T7", "Fp1", "Cz", "O1", "A1"]
    )
    names = ["A2-A1", "cz", "EEG FP1-REF", "T3"]
    add_recording(tmp_path, "sub-2_task-x", generate_eeg()[[7, 2, 1, 0]], names=names)
    dataset = open_windowed_dataset(tmp_path, require_targets=False)
    assert dataset.channels == ("Fp1", "T7", "Cz")
    np.testing.assert_equal(dataset.get_band_power()[:4], dataset.get_band_power()[4:])
    assert "O1: not in sub-2_task-x" in caplog.text
    with pytest.raises(EegdriveError, match="O1: not in sub-2_task-x"):
        open_windowed_dataset(tmp_path, channels=["O1"], require_targets=False)


def test_too_few_common_channels(tmp_path):
    add_recording(tmp_path, "sub-1_task-x")
    add_recording(tmp_path, "sub-2_task-x", names=["Cz", "O1", "O2"])
    with pytest.raises(EegdriveError, match=r"(?s)share only 1 of 10.*O1, O2: not in sub-1"):
        open_windowed_dataset(tmp_path, require_targets=False)
    assert (
        open_windowed_dataset(tmp_path, subject="1", channels=NAMES, require_targets=False).channels
        == NAMES
    )


def test_nonstandard_channel_names(tmp_path):
    data = generate_eeg(channels=4)
    data[3] = 0
    directory = add_recording(tmp_path, "sub-1_task-x", data, names=["E10", "E2", "E1", "Cz"])
    (directory / "sub-1_task-x_channels.tsv").unlink()
    settings = FeatureSettings(quality_checks=False)
    dataset = open_windowed_dataset(tmp_path, require_targets=False, settings=settings)
    assert dataset.channels == ("Cz", "E1", "E2", "E10")
    np.testing.assert_allclose(
        dataset.get_signals()[:, 0], dataset.get_signals()[:, 1:].mean(1), atol=1e-4
    )


def test_duplicate_channel_positions(tmp_path):
    add_recording(tmp_path, "sub-1_task-x", names=["T3", "T7"])
    with pytest.raises(EegdriveError, match="'T3' and 'T7' are both at T7"):
        open_windowed_dataset(tmp_path, require_targets=False)
