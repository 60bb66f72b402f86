import mne
import numpy as np
import pytest

from eegdrive_bids.core.errors import EegdriveError
from eegdrive_bids.load.dataset import open_windowed_dataset
from eegdrive_bids.preprocessing.settings import FeatureSettings
from tests.load.bids_datasets import (
    add_recording,
    build_event,
    generate_eeg,
    write_metadata,
    write_rated_dataset,
    write_tsv,
)


def test_directory_without_recordings(tmp_path):
    with pytest.raises(EegdriveError, match=r"holds no BIDS EEG recording.*eegdrive convert"):
        open_windowed_dataset(tmp_path)


@pytest.fixture
def two_subject_root(tmp_path):
    """P1 drove high (restarted) before low. P2 reported nausea in the other scenario."""
    write_metadata(tmp_path)
    ratings = [build_event(5, 10, fatigue=1, nausea=1), build_event(15, 10, fatigue=4, nausea=0)]
    drives = {"high_run-1": 1, "high_run-2": 1, "low_run-1": 2}
    scans = []
    for seed, (drive, order) in enumerate(drives.items()):
        name = f"sub-P1_ses-active_task-drive{drive}"
        add_recording(tmp_path, name, generate_eeg(seed=seed), ratings)
        scans.append({"filename": f"eeg/{name}_eeg.vhdr", "order": order})
    write_tsv(tmp_path / "sub-P1/ses-active/sub-P1_ses-active_scans.tsv", scans)
    for seed, task in enumerate(["drivelow", "drivehigh"], 5):
        add_recording(tmp_path, f"sub-P1_ses-auto_task-{task}", generate_eeg(seed=seed), ratings)
    add_recording(tmp_path, "sub-P2_ses-active_task-drivelow", events=ratings)
    nausea_events = [build_event(0, 10, fatigue=1, nausea=2)]
    add_recording(tmp_path, "sub-P2_ses-auto_task-drivelow", events=nausea_events)
    return tmp_path


def test_session_time_follows_drive_order(two_subject_root):
    dataset = open_windowed_dataset(two_subject_root)
    active, auto = (rows for _, rows in dataset.windows.groupby("scenario"))
    assert active["complexity"].tolist() == ["high"] * 4 + ["low"] * 2
    assert active["drive_order"].tolist() == [1, 1, 1, 1, 2, 2]
    assert active["session_time"].tolist() == [0, 10, 20, 30, 40, 50]
    assert auto[["drive_order", "session_time"]].isna().all(axis=None)
    assert (dataset.ratings["session_minute"][:6] * 60).round().tolist() == [10, 20, 30, 40, 50, 60]
    low = open_windowed_dataset(two_subject_root, scenario="active", complexity="low")
    assert low.windows["session_time"].tolist() == [40, 50]


def test_nausea_in_any_scenario_excludes_subject(two_subject_root, caplog):
    dataset = open_windowed_dataset(two_subject_root, scenario="active")
    assert dataset.targets == ("fatigue",)
    assert set(dataset.windows["subject"]) == set(dataset.ratings["subject"]) == {"P1"}
    assert list(dataset.exclusions) == ["P2"]
    assert "Excluding subject P2, who reported nausea 2" in caplog.text
    with pytest.raises(EegdriveError, match="excluded subjects"):
        open_windowed_dataset(two_subject_root, subject="P2")


def test_subject_digests_include_unselected_recordings(two_subject_root):
    digests = open_windowed_dataset(
        two_subject_root, scenario="auto", complexity="low"
    ).subject_digests
    assert digests == open_windowed_dataset(two_subject_root).subject_digests
    assert len(digests["P1"]) == 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"subject": "P3"}, "Unknown subject 'P3'.*Choose from: P1, P2"),
        ({"scenario": ["active", "atuo"]}, "Did you mean 'auto'"),
        ({"complexity": "medium"}, "Choose from: high, low"),
        ({"subject": "P2", "complexity": "high"}, "no recording with that"),
        ({"targets": ["fatige"]}, "Did you mean 'fatigue'.*Choose from: .*nausea"),
        ({"channels": ["Oz"]}, "Unknown channel 'Oz'"),
        ({"settings": FeatureSettings(window_seconds=11)}, "window_seconds=11"),
        ({"settings": FeatureSettings(window_seconds=0.01)}, "64 samples or more"),
        ({"jobs": 0}, "jobs must be 1 or more"),
    ],
)
def test_invalid_selection(two_subject_root, options, message):
    with pytest.raises(EegdriveError, match=message):
        open_windowed_dataset(two_subject_root, **options)


def test_incomplete_dataset(tmp_path):
    write_rated_dataset(tmp_path)
    write_metadata(tmp_path, complete=False)
    with pytest.raises(EegdriveError, match="is incomplete"):
        open_windowed_dataset(tmp_path)


@pytest.mark.parametrize(
    ("extension", "message"), [("vhdr", "but missing"), ("eeg", "eeg.eeg, which is missing")]
)
def test_missing_recording(two_subject_root, extension, message):
    next(two_subject_root.glob(f"sub-P1/ses-active/eeg/*.{extension}")).unlink()
    with pytest.raises(EegdriveError, match=message):
        open_windowed_dataset(two_subject_root)


def test_threads_preserve_results_and_mne_log_level(two_subject_root, monkeypatch, capsys):
    level, power = mne.utils.logger.level, []
    for jobs in (1, 4):
        monkeypatch.setenv("EEGDRIVE_HOME", str(two_subject_root / f"home{jobs}"))
        dataset = open_windowed_dataset(two_subject_root, jobs=jobs)
        power.append((dataset.get_band_power(), dataset.get_signals()))
    np.testing.assert_equal(*power)
    assert mne.utils.logger.level == level
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("subject", ["P1", "p1", "p01", "sub-P1", 1, ["1"]])
def test_subject_label_variants(two_subject_root, subject):
    dataset = open_windowed_dataset(two_subject_root, subject=subject)
    assert set(dataset.windows["subject"]) == {"P1"}
