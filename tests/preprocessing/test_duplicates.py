import numpy as np
import pytest

from eegdrive_bids.load.dataset import open_windowed_dataset
from eegdrive_bids.preprocessing.duplicates import find_matching_pairs, hash_landmarks
from tests.load.bids_datasets import add_recording, generate_eeg


@pytest.mark.parametrize(
    "transform",
    [lambda x: x, lambda x: 0.01 - 1.7 * x[:, 1234:7000], lambda x: (x * 1e7).round() / 1e7],
    ids=["copied", "rescaled and cropped", "quantized"],
)
def test_duplicates_across_subjects(tmp_path, transform):
    add_recording(tmp_path, "sub-1_task-a")
    add_recording(tmp_path, "sub-2_task-a", generate_eeg(seed=1))
    add_recording(tmp_path, "sub-2_task-b", generate_eeg(seed=1))
    add_recording(tmp_path, "sub-3_task-a", transform(generate_eeg()))
    dataset = open_windowed_dataset(tmp_path, require_targets=False)
    assert dataset.find_duplicates() == [("sub-1_task-a", "sub-3_task-a")]


def test_shared_periodic_signals_are_not_duplicates():
    times, rng = np.arange(60 * 250) / 250, np.random.default_rng(0)
    common = 1000 * np.sin(2 * np.pi * 50 * times) + 5000 * (times % 3 < 0.1)
    channels = [common + rng.normal(0, scale, len(times)) for scale in [0, 0, *[1] * 100]]
    assert not find_matching_pairs([hash_landmarks(channel, 250) for channel in channels])


def test_eegmat_has_no_duplicates(eegmat_bids):
    assert not open_windowed_dataset(eegmat_bids).find_duplicates()
