import mne
import numpy as np
import pytest

from eegdrive_bids import EegdriveError
from eegdrive_bids.readers.base import detect_line_frequency, get_filter_cutoffs
from eegdrive_bids.readers.registry import prepare_raw, read_recording
from tests.readers.vendor_files import (
    NAMES,
    export_recording,
    generate_nanovolts,
    list_sample_annotations,
    write_easy,
)


def test_boundary_annotations(tmp_path):
    export_recording(tmp_path / "a.set", annotations=[(0, 0, "boundary"), (2, 0.5, "boundary")])
    assert list_sample_annotations(read_recording(tmp_path / "a.set")) == [
        (1000, 1, "BAD_time_jump")
    ]


def test_stim_channel_in_cropped_recording(tmp_path):
    def add_triggers(raw):
        codes = np.full((1, raw.n_times), 2.0**20)
        codes[0, 700:710] += 11
        raw.add_channels([mne.io.RawArray(codes, mne.create_info(["STI"], 500, "stim"))], True)
        raw.info["bads"] = ["Cz"]
        raw.crop(1)

    export_recording(tmp_path / "a_eeg.fif", annotations=[(2.0, 0, "go")], edit=add_triggers)
    raw = read_recording(tmp_path / "a_eeg.fif")
    assert (raw.ch_names, raw.info["bads"]) == (NAMES, ["Cz"])
    assert list_sample_annotations(raw) == [(200, 0, "11"), (500, 0, "go")]


def test_rename_channels(tmp_path):
    path = write_easy(tmp_path / "a.easy", names=["Ch1", "Ch2", "T3", "EXT"])
    raw = read_recording(path, rename={"ext": "FPZ", "Ch1": "Cz"})
    assert raw.ch_names == ["Cz", "Ch2", "T7", "Fpz"]
    assert set(raw.get_channel_types()) == {"eeg"}
    with pytest.raises(EegdriveError, match=r"\['T3', 'EXT'\] would all be 'T7'"):
        read_recording(path, rename={"EXT": "T7"})


@pytest.mark.parametrize(("line_frequency", "expected"), [(50, 50), (60, 60), (0, None)])
def test_detect_line_frequency(tmp_path, line_frequency, expected):
    raw = read_recording(
        write_easy(tmp_path / "a.easy", generate_nanovolts(line_frequency=line_frequency))
    )
    assert detect_line_frequency(raw) == expected


def test_passband_is_preserved():
    with mne.use_log_level("error"):
        raw = mne.io.RawArray(generate_nanovolts() * 1e-9, mne.create_info(NAMES, 500, "eeg"))
        raw.filter(2, 70, method="iir")
    info = prepare_raw(raw).info
    assert (info["highpass"], info["lowpass"]) == (2, 70)


def test_biosemi_electrode_names_are_eeg(tmp_path):
    export_recording(tmp_path / "a.bdf", ["A1", "A3", "B12", "C3", "GSR1"])
    assert read_recording(tmp_path / "a.bdf").get_channel_types() == ["eeg"] * 4 + ["misc"]


def list_triggers(channels):
    names, eeg = [*NAMES, *channels], generate_nanovolts() * 1e-9
    info = mne.create_info(names, 500, "eeg")
    raw = prepare_raw(mne.io.RawArray(np.vstack([eeg, *channels.values()]), info, verbose="error"))
    return [(onset, text) for onset, _, text in list_sample_annotations(raw)]


def build_runs(*values_and_lengths):
    values, lengths = values_and_lengths[::2], values_and_lengths[1::2]
    return np.repeat(values, [*lengths, 2000 - sum(lengths)])


@pytest.mark.parametrize(
    ("channels", "expected"),
    [
        ({"Status": build_runs(0xFF00, 900, 0xFF00 + 202, 5, 0xFF00)}, [(900, "202")]),
        ({"Status": build_runs(0xFF01, 900, 0xFF03)}, [(0, "1"), (900, "3")]),
        ({"Status": build_runs(1 << 16, 500, 0, 500, 1 << 16, 500, 0)}, [(1000, "BAD_time_jump")]),
        ({"TRG": build_runs(0, 900, 1, 1, 3, 5, 2, 1, 0)}, [(900, "3")]),
        ({"MARKER": build_runs(0, 900, 4e-6, 1, 0)}, [(900, "4")]),
        ({"Trigger": build_runs(128)}, []),
        ({"Trigger": np.random.default_rng(0).integers(39_950, 40_050, 2000)}, []),
        (
            {"STI1": build_runs(0, 100, 1, 5, 0), "STI2": build_runs(0, 200, 1, 5, 0)},
            [(100, "STI1"), (200, "STI2")],
        ),
    ],
)
def test_trigger_channels(channels, expected):
    assert list_triggers(channels) == expected


def test_unknown_filter_cutoffs():
    with mne.use_log_level("error"):
        raw = mne.io.RawArray(generate_nanovolts() * 1e-9, mne.create_info(NAMES, 500, "eeg"))
        assert get_filter_cutoffs(raw) == (None, None)
        assert get_filter_cutoffs(raw.filter(2, 70, method="iir")) == (2, 70)
