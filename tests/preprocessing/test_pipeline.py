import mne
import numpy as np
import pytest

from eegdrive_bids.core.errors import EegdriveError
from eegdrive_bids.load.dataset import open_windowed_dataset
from eegdrive_bids.preprocessing.pipeline import preprocess_raw
from eegdrive_bids.preprocessing.settings import FeatureSettings
from tests.load.bids_datasets import BANDS, NAMES, add_recording, build_raw_array, generate_eeg

DEFAULTS = {"channels": NAMES, "sfreq": 250, "line_frequency": 50, "settings": FeatureSettings()}


@pytest.mark.parametrize("sfreq", [250, 512])
def test_preprocess_raw_matches_loaded_dataset(tmp_path, sfreq):
    data = generate_eeg(45, sfreq)
    data[1], data[:, 12 * sfreq] = 0.1, np.nan
    add_recording(tmp_path, "sub-1_task-x", data, sfreq=sfreq)
    add_recording(tmp_path, "sub-2_task-x")
    study = open_windowed_dataset(tmp_path, subject="1", require_targets=False)
    raw = build_raw_array(data[::-1].copy(), sfreq, [name.upper() for name in NAMES[::-1]])

    windows = preprocess_raw(raw, **DEFAULTS)
    assert windows.onsets.tolist() == study.windows["onset"].tolist() == [0, 20, 30]
    np.testing.assert_allclose(windows.get_band_power(), study.get_band_power(), rtol=1e-5)
    np.testing.assert_allclose(
        windows.get_covariances(BANDS), study.get_covariances(BANDS), atol=1e-4
    )
    np.testing.assert_allclose(windows.get_signals(100), study.get_signals(100), atol=1e-4)
    np.testing.assert_equal(raw.get_data(), data[::-1])


def test_annotation_onsets_in_cropped_recording():
    raw = (
        build_raw_array(generate_eeg())
        .set_annotations(mne.Annotations([17], [1], ["BAD_move"]))
        .crop(10)
    )
    assert preprocess_raw(raw, **DEFAULTS).onsets.tolist() == [10, 20]


def test_drop_log_gives_reason_of_each_window():
    data = generate_eeg(50)
    data[:, 42 * 250] = np.nan
    annotations = mne.Annotations([3, 25], [1, 4], ["BAD blink", "boundary"])
    windows = preprocess_raw(build_raw_array(data).set_annotations(annotations), **DEFAULTS)
    assert windows.drop_log.tolist() == ["BAD blink", "", "boundary", "", "BAD_signal"]


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        (build_raw_array(generate_eeg()[:6], names=NAMES[:6]), "lacks the channels C4, Pz"),
        (build_raw_array(generate_eeg(9)), "window_seconds=10"),
        (build_raw_array(generate_eeg() * 0), "too many channels are bad"),
    ],
)
def test_error_without_usable_windows(raw, message):
    with pytest.raises(EegdriveError, match=message):
        preprocess_raw(raw, **DEFAULTS)
