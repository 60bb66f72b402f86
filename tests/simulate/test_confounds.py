import numpy as np
import pandas as pd
import pytest

from eegdrive_bids import EegdriveError, FeatureSettings, simulate_study
from eegdrive_bids.core.channels import PAPER_CHANNELS
from eegdrive_bids.preprocessing.artifacts import ARTIFACT_MEASURES
from eegdrive_bids.preprocessing.pipeline import preprocess_raw
from eegdrive_bids.readers.registry import read_recording
from eegdrive_bids.simulate.confounds import add_artifacts, plant_class_ratio
from eegdrive_bids.simulate.latent import simulate_drives
from eegdrive_bids.simulate.signals import synthesize_signal
from tests.load.bids_datasets import build_raw_array


def measure_artifacts(confound, rating):
    drive, rng = simulate_drives(1, 2, null=True)[0], np.random.default_rng(0)
    drive.ratings["cognitive_load"][:] = rating
    nanovolts = synthesize_signal(drive.log_gains, 2, rng)
    add_artifacts(nanovolts, drive, [confound], rng)
    raw = build_raw_array(nanovolts * 1e-9, 500, PAPER_CHANNELS)
    options = {"sfreq": 500, "line_frequency": 60, "settings": FeatureSettings()}
    artifacts = preprocess_raw(raw, channels=PAPER_CHANNELS, **options).get_artifacts()
    return pd.DataFrame(artifacts, columns=ARTIFACT_MEASURES).mean()


@pytest.mark.parametrize(
    ("confound", "measure"),
    [("muscle",) * 2, ("blink",) * 2, ("motion",) * 2, ("bad_channel", "bad_channels")],
)
def test_artifact_grows_with_rating(confound, measure):
    assert measure_artifacts(confound, 4)[measure] > measure_artifacts(confound, 1)[measure] + 0.8


def test_class_ratio_alternates_state_of_rare_class():
    drives = simulate_drives(2, 10, null=True)
    planted = plant_class_ratio(drives)
    is_high = np.reshape([drive.ratings["cognitive_load"] >= 3 for drive in planted], (2, 2, 15))
    gains = [new.log_gains - old.log_gains for new, old in zip(planted, drives, strict=True)]
    has_more_alpha = np.array(gains)[:, :, 0, 2].reshape(2, 2, 15) > 0
    assert (is_high.sum(axis=-1) == 5).all()
    np.testing.assert_equal(has_more_alpha, [~is_high[0], is_high[1]])


def test_duplicate_is_rescaled_copy(tmp_path):
    simulate_study(tmp_path, subjects=2, minutes=2, confounds=["duplicate"])
    first, *_, last = sorted(tmp_path.glob("eeg/*.easy"))
    assert ("P01" in first.name, "P02" in last.name) == (True, True)
    np.testing.assert_equal(read_recording(last).get_data(), 2 * read_recording(first).get_data())
    assert "--confound duplicate" in (tmp_path / "study.toml").read_text()


@pytest.mark.parametrize(("name", "message"), [("mucsle", "muscle"), ("duplicate", "2 subjects")])
def test_invalid_confound(tmp_path, name, message):
    with pytest.raises(EegdriveError, match=message):
        simulate_study(tmp_path, subjects=1, confounds=[name])
