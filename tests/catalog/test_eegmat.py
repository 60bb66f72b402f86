import re

import mne
import numpy as np
import pytest

from eegdrive_bids import EegdriveError, convert_study, load_features
from eegdrive_bids.bids.metadata import read_dataset_metadata


def test_window_counts_of_real_files(eegmat_bids):
    features = load_features(eegmat_bids, target="cognitive_load")
    labels = features.get_metadata()["target"]
    assert (len(labels), labels.sum()) == (430, 108)
    assert features[0][0].shape == (19, 5)
    assert read_dataset_metadata(eegmat_bids).fixed_order == ("cognitive_load",)
    scans = (eegmat_bids / "sub-00" / "sub-00_scans.tsv").read_text()
    assert "task-rest_eeg.vhdr\t1" in scans
    assert "task-arithmetic_eeg.vhdr\t2" in scans


def test_conversion_keeps_signal_and_removes_identifiers(eegmat_bids, test_data, read_files):
    source = mne.io.read_raw_edf(test_data / "eegmat" / "Subject00_2.edf", verbose="error")
    header = eegmat_bids / "sub-00" / "eeg" / "sub-00_task-arithmetic_eeg.vhdr"
    written = mne.io.read_raw_brainvision(header, verbose="error")
    np.testing.assert_allclose(written.get_data(), source.get_data(), atol=1e-10)
    for name, content in read_files(eegmat_bids / "sub-00").items():
        assert name.endswith(".eeg") or not re.search(rb"Subject0|20[01]\d-?01-?01", content)


def test_truncated_file_error_message(test_data, tmp_path):
    whole = (test_data / "eegmat" / "Subject00_2.edf").read_bytes()
    (tmp_path / "Subject00_2.edf").write_bytes(whole[:500_000])
    with pytest.raises(EegdriveError, match=r"Subject00_2\.edf is truncated"):
        convert_study(tmp_path, tmp_path / "bids", recipe="eegmat")
