import json
import shutil

import edfio
import numpy as np
import pytest

from eegdrive_bids.bids.layout import Layout
from eegdrive_bids.bids.validation import find_data_errors
from eegdrive_bids.core.errors import EegdriveError
from eegdrive_bids.load.dataset import open_windowed_dataset
from eegdrive_bids.readers.registry import read_recording
from tests.load.bids_datasets import (
    NAMES,
    add_recording,
    build_event,
    compute_band_power,
    cut_windows,
    filter_eeg,
    generate_eeg,
    write_rated_dataset,
    write_tsv,
)


@pytest.mark.parametrize("file_format", ["edf", "bdf", "set"])
def test_bids_formats_load_without_output(tmp_path, file_format, capfd, caplog):
    data = generate_eeg() - generate_eeg().mean(axis=1, keepdims=True)
    add_recording(tmp_path, "sub-a_task-rest", data, file_format=file_format)
    dataset = open_windowed_dataset(tmp_path, require_targets=False)
    expected = compute_band_power(cut_windows(filter_eeg(data), [0, 10, 20, 30]))
    np.testing.assert_allclose(dataset.get_band_power(), expected, rtol=1e-3)
    assert (dataset.windows["scenario"] == "").all()
    assert capfd.readouterr() == ("", "")
    assert not caplog.text


def test_sidecar_inheritance_matches_pybids(tmp_path):
    from bids import BIDSLayout

    for name in ("sub-1_ses-a_task-x", "sub-1_ses-a_task-xy", "sub-2_ses-a_task-x_run-02"):
        (add_recording(tmp_path, name) / f"{name}_eeg.json").unlink()
    sidecars = {
        "dataset_description.json": {"Name": "Inherited", "BIDSVersion": "1.9.0"},
        "task-x_eeg.json": {"PowerLineFrequency": 50, "SamplingFrequency": 250},
        "task-xy_eeg.json": {"PowerLineFrequency": 16},
        "sub-2/sub-2_task-x_eeg.json": {"PowerLineFrequency": 60, "EEGReference": "Cz"},
        "sub-2/ses-a/eeg/sub-2_ses-a_task-x_run-02_eeg.json": {"EEGReference": "Pz"},
    }
    for name, content in sidecars.items():
        (tmp_path / name).write_text(json.dumps(content))
    write_tsv(tmp_path / "task-x_events.tsv", [build_event(0, 10, "shared")])
    write_tsv(
        tmp_path / "sub-2/ses-a/eeg/sub-2_ses-a_task-x_events.tsv", [build_event(0, 10, "local")]
    )

    reference, recordings = BIDSLayout(tmp_path), Layout(tmp_path).recordings
    assert [recording.sidecar for recording in recordings] == [
        reference.get_metadata(recording.path) for recording in recordings
    ]
    types = [
        [row["trial_type"] for row in recording.events.rows.values()] for recording in recordings
    ]
    assert types == [["shared"], [], ["local"]]
    assert recordings[2].run == 2


def test_derivatives_sourcedata_and_hidden_files_are_ignored(tmp_path):
    directory = write_rated_dataset(tmp_path)
    (directory / "._sub-01_task-drive_eeg.vhdr").write_bytes(b"\0")
    for copy in ("derivatives/clean", "sourcedata"):
        shutil.copytree(tmp_path / "sub-01", tmp_path / copy / "sub-01")
    assert len(Layout(tmp_path).recordings) == 1


@pytest.mark.parametrize(("unit", "volts_per_unit"), [("uV", 1e-6), ("nV", 1e-9), ("uv", 1e-6)])
@pytest.mark.parametrize("sidecar_sfreq", [250, 500])
def test_edf_units_and_rate_match_converter(tmp_path, caplog, unit, volts_per_unit, sidecar_sfreq):
    data = generate_eeg() - generate_eeg().mean(axis=1, keepdims=True)
    directory = add_recording(
        tmp_path, "sub-a_task-x", file_format="edf", SamplingFrequency=sidecar_sfreq
    )
    signals = [
        edfio.EdfSignal(channel / volts_per_unit, 250, label=name, physical_dimension=unit)
        for name, channel in zip(NAMES, data, strict=True)
    ]
    path = directory / "sub-a_task-x_eeg.edf"
    edfio.Edf([edfio.EdfSignal(np.arange(20_000.0), 500, label="ECG"), *signals]).write(path)
    dataset = open_windowed_dataset(tmp_path, require_targets=False)
    assert (dataset.sfreq, caplog.text, find_data_errors(tmp_path)) == (250, "", [])
    for volts in (data, read_recording(path).get_data()):
        expected = cut_windows(filter_eeg(volts), [0, 10, 20, 30])
        np.testing.assert_allclose(dataset.get_signals(), expected, atol=0.01)


def count_windows(root):
    return len(open_windowed_dataset(root, targets="trial_type=rest,drive").windows)


BLOCKS = [build_event(0, 20, "rest"), build_event(20, 20, "drive")]


@pytest.mark.parametrize(
    ("suffix", "edit", "warning"),
    [
        ("eeg.json", lambda text: text.replace(b"{", b'{"Unit": "\xb5V", '), "is not UTF-8"),
        ("channels.tsv", lambda text: b"", "is empty"),
        ("channels.tsv", lambda text: text.replace(b"Fz", b"FZ."), ""),
        ("events.tsv", lambda text: text + b'5\t0\t"go" shown\n', "has quotes"),
        ("events.tsv", lambda text: text + b"n/a\t10\tdrive\n", "1 events without an onset"),
        ("eeg.vhdr", lambda text: text.replace(b"File=sub", b"File=old"), "was renamed"),
    ],
)
def test_untidy_file(tmp_path, caplog, suffix, edit, warning):
    path = add_recording(tmp_path, "sub-1_task-x", events=BLOCKS) / f"sub-1_task-x_{suffix}"
    path.write_bytes(edit(path.read_bytes()))
    assert count_windows(tmp_path) == 4
    assert warning in caplog.text


@pytest.mark.parametrize("suffix", ["eeg.eeg", "events.tsv"])
def test_clone_without_content(tmp_path, suffix):
    path = add_recording(tmp_path, "sub-1_task-x", events=BLOCKS) / f"sub-1_task-x_{suffix}"
    path.unlink()
    path.symlink_to("../../.git/annex/objects/ab/SHA256E-s1--0")
    with pytest.raises(EegdriveError, match="datalad get"):
        count_windows(tmp_path)


def test_bdf_with_pause_and_unit_only_in_channels_tsv(tmp_path):
    directory = add_recording(tmp_path, "sub-1_task-x", events=BLOCKS, file_format="bdf")
    data = generate_eeg() - generate_eeg().mean(axis=1, keepdims=True)
    signals = [edfio.BdfSignal(row * 1e6, 250, label=n) for n, row in zip(NAMES, data, strict=True)]
    status, limits = (np.arange(10_000) // 250 % 25 == 0) * 65536.0, (-(2**23), 2**23 - 1)
    signals.append(edfio.BdfSignal(status, 250, label="Status", physical_range=limits))
    edfio.Bdf(signals).write(directory / "sub-1_task-x_eeg.bdf")
    channels = [{"name": name, "type": "EEG", "units": "µV"} for name in NAMES]
    write_tsv(directory / "sub-1_task-x_channels.tsv", channels)
    raw, _ = Layout(tmp_path).recordings[0].open_raw()
    np.testing.assert_allclose(raw.get_data("eeg"), data, atol=1e-9)
    dataset = open_windowed_dataset(tmp_path, require_targets=False)
    assert dataset.windows["onset"].tolist() == [0, 10, 30]
