"""The data files read back in other libraries, and only changed sources are read again."""

import os
import shutil
import warnings

import mne
import numpy as np
import pytest
from mne_bids import BIDSPath, get_bids_path_from_fname, read_raw_bids, write_raw_bids

from eegdrive_bids import convert_study, read_raw_easy, validate_dataset
from eegdrive_bids.convert.staging import get_cache_path
from tests.convert.lab import HIGH, LOW, SHEET, get_mtimes, read_contents
from tests.readers.vendor_files import NAMES, generate_nanovolts


def get_bids_path(root):
    return BIDSPath("P01", "active", "drivelow", run="1", datatype="eeg", root=root)


def test_round_trip_with_mne_bids(lab):
    lab.convert()
    raw = read_raw_bids(get_bids_path(lab.bids), verbose="warning")
    np.testing.assert_allclose(
        raw.get_data("eeg"), generate_nanovolts(seed=20) * 1e-9, rtol=0, atol=25e-9
    )
    assert raw.ch_names == [*NAMES, "AccX", "AccY", "AccZ"]
    assert raw.get_data("AccZ")[0, 0] == pytest.approx(9.81)
    assert (raw.info["line_freq"], raw.info["meas_date"], raw.get_montage()) == (60, None, None)
    assert list(raw.annotations.description) == ["rated_interval", "trigger_7", "rated_interval"]
    assert lab.read_table(f"{LOW}_channels.tsv")["units"].tolist() == ["µV"] * 4 + ["m/s^2"] * 3


def test_round_trip_with_pybids(lab):
    from bids import BIDSLayout

    lab.convert()
    layout = BIDSLayout(lab.bids)
    assert sorted(layout.get_subjects()) == ["P01", "P02"]
    events = layout.get(subject="P02", suffix="events", extension=".tsv")[0]
    assert events.get_metadata()["fatigue"]["Levels"]["5"] == "Very High"
    assert events.get_df()["fatigue"].tolist() == [5]
    sidecar = layout.get(subject="P02", extension=".vhdr")[0].get_metadata()
    assert (sidecar["Manufacturer"], sidecar["MISCChannelCount"]) == ("Neuroelectrics", 0)


def test_round_trip_with_braindecode(lab):
    with warnings.catch_warnings(action="ignore"):  # It asks MNE for a deprecated montage.
        from braindecode.datasets import BIDSDataset

    lab.convert()
    dataset = BIDSDataset(lab.bids, tasks="drivelow")
    assert sorted(recording.description["subject"] for recording in dataset.datasets) == [
        "P01",
        "P02",
    ]
    assert [len(recording) for recording in dataset.datasets] == [2000, 2000]


def test_data_file_equals_mne_bids_output(lab, tmp_path):
    lab.convert()
    raw = read_raw_easy(next(lab.source.rglob("*P01_active_low.easy")))
    with pytest.warns(UserWarning, match="non-voltage"):
        options = {"format": "BrainVision", "allow_preload": True, "verbose": "error"}
        reference = write_raw_bids(raw, get_bids_path(tmp_path / "reference"), **options)
    assert (
        lab.find_path(f"{LOW}_eeg.eeg").read_bytes()
        == reference.fpath.with_suffix(".eeg").read_bytes()
    )


def test_round_trip_of_real_eeg(test_data, tmp_path):
    source = shutil.copy(test_data / "eegmat" / "Subject03_2.edf", tmp_path)
    convert_study(tmp_path, tmp_path / "bids", recipe="eegmat")
    path = BIDSPath("03", task="arithmetic", datatype="eeg", root=tmp_path / "bids")
    raw = read_raw_bids(path, verbose="warning")
    expected = mne.io.read_raw(source, verbose="error").get_data()
    np.testing.assert_allclose(raw.get_data(), expected, rtol=0, atol=25e-9)


def test_parallel_equals_serial_and_sources_are_unchanged(lab, tmp_path):
    before, times = read_contents(lab.source), get_mtimes(lab.source)
    lab.convert(jobs=1)
    assert (read_contents(lab.source), get_mtimes(lab.source)) == (before, times)
    moved = shutil.copytree(lab.source, tmp_path / "moved", copy_function=shutil.copy)
    convert_study(str(moved), str(moved / "bids"), jobs=3)
    assert read_contents(moved / "bids") == read_contents(lab.bids)


def test_second_run_writes_only_changed_files(lab, tmp_path):
    lab.convert()
    before = get_mtimes(lab.bids)
    assert set(lab.convert().values()) == {"keep"}
    get_cache_path(lab.bids).write_text("corrupt")
    assert set(lab.convert().values()) == {"keep"}
    assert get_mtimes(lab.bids) == before

    lab.write("ratings.csv", SHEET.replace("0:02,1,2", "0:02,4,2"))
    lab.record("P01_active_high", 11)
    lab.convert()
    changed = {name for name, time in get_mtimes(lab.bids).items() if time != before[name]}
    assert changed == {
        f"{LOW}_events.tsv",
        f"{HIGH}_eeg.eeg",
        "eegdrive.json",
        "eegdrive-written.json",
    }

    lab.find_path(f"{LOW}_eeg.eeg").write_bytes(b"short")
    lab.find_path(f"{HIGH}_eeg.vhdr").unlink()
    next(lab.source.rglob("*P02*.easy")).unlink()
    lab.write("ratings.csv", SHEET.rpartition("P02")[0])
    assert sorted(lab.convert(prune=True, overwrite=True).values()) == ["remove", "write", "write"]
    convert_study(lab.source, tmp_path / "fresh")
    assert read_contents(lab.bids) == read_contents(tmp_path / "fresh")


def test_formula_channel_and_fractional_age(lab):
    lab.record("P01_active_high", 10, names=["Cz", "Pz", "Oz", "=cmd"])
    lab.write("participants.csv", "subject,age\nP01,34.5671\n")
    lab.configure(participants="participants.csv")
    lab.convert()
    assert lab.read_table(f"{HIGH}_channels.tsv")["name"][3] == "'=cmd"
    assert lab.read_rows("participants.tsv")[0] == "sub-P01 34"
    assert validate_dataset(lab.bids).errors == []
    raw = read_raw_bids(
        get_bids_path_from_fname(lab.find_path(f"{HIGH}_eeg.vhdr")), verbose="error"
    )
    assert raw.ch_names[3] == "'=cmd"


def test_data_edit_with_restored_mtime_is_detected(lab, caplog):
    lab.convert()
    path = lab.find_path(f"{LOW}_eeg.eeg")
    stat = path.stat()
    path.write_bytes(bytes(stat.st_size))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    lab.convert()
    assert f"{path} is kept" in caplog.text
