import logging
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from eegdrive_bids import EegdriveError, FeatureSettings, benchmark, pretrain
from eegdrive_bids.load.dataset import open_windowed_dataset
from eegdrive_bids.models.transformer.checkpoint import Checkpoint
from eegdrive_bids.models.transformer.training import Trainer

CHANNELS = ["T7", "T8", "Cz"]
SUBJECTS = ["P01", "P02", "P03", "P04"]
SETTINGS = FeatureSettings(window_seconds=10)


@pytest.fixture(scope="module")
def pretraining_bids(study_bids, tmp_path_factory):
    """A BIDS dataset with only P03 and P04."""
    root = tmp_path_factory.mktemp("pretraining") / "bids"
    return shutil.copytree(study_bids, root, ignore=shutil.ignore_patterns("sub-P01", "sub-P02"))


@pytest.fixture(scope="module")
def checkpoint(pretraining_bids):
    path = pretraining_bids.parent / "encoder.safetensors"
    pretrain(pretraining_bids, path, epochs=2, channels=CHANNELS, device="cpu")
    return Checkpoint.read(path)


def test_masked_loss_on_real_eeg_is_below_mean_baseline(eegmat_bids, tmp_path):
    record = pretrain(
        eegmat_bids, tmp_path / "e.safetensors", epochs=40, channels=["C3", "Cz", "C4"]
    )
    assert record.losses["masked"] < 0.9 * record.losses["mean"]
    assert (len(record.people), record.synthetic) == (18, False)


def test_multiple_datasets_use_common_channels(eegmat_bids, pretraining_bids, tmp_path):
    record = pretrain([eegmat_bids, pretraining_bids], tmp_path / "e.safetensors", epochs=1)
    assert (len(record.channels), len(record.people), record.synthetic) == (19, 20, True)


def test_resumed_pretraining_gives_identical_checkpoint(
    pretraining_bids, checkpoint, tmp_path, monkeypatch, caplog
):
    train_until, out = Trainer.train_until, tmp_path / "encoder.safetensors"

    def interrupt_second_epoch(trainer, stop):
        if trainer.completed_steps:
            raise KeyboardInterrupt
        train_until(trainer, stop)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "train_until", interrupt_second_epoch)
        pretrain(pretraining_bids, out, epochs=2, channels=CHANNELS, device="cpu")
    assert not out.exists()
    with caplog.at_level(logging.INFO):
        pretrain(pretraining_bids, out, epochs=2, channels=CHANNELS, device="cpu")
    assert "Resuming after epoch 1 of 2" in caplog.text
    assert out.read_bytes() == checkpoint.path.read_bytes()
    assert not list(tmp_path.glob("*.partial"))


def test_paper_suite_with_checkpoint(study_bids, checkpoint):
    options = {"subjects": SUBJECTS[:2], "channels": CHANNELS[:2], "epochs": 1, "jobs": 1}
    results = benchmark(study_bids, suite="paper", pretrained=checkpoint.path, **options)
    assert results.summary["model"].str.startswith("transformer").sum() == 32
    assert results.provenance.fits["trained"] == (3 + 4) * 4 * 2 * 2
    assert results.provenance.settings.overrides == {"epochs": 1}
    assert results.study.embeddings.shape == (len(results.study.windows), 64)
    cell = ["model", "target", "protocol", "test_scenario", "subject"]
    np.testing.assert_allclose(results.attention.groupby(cell)["attention"].sum(), 1, 1e-4)


@given(st.sets(st.sampled_from(SUBJECTS), min_size=1), st.sampled_from([None, "active"]))
def test_subject_overlap_is_rejected(study_bids, checkpoint, subjects, scenario):
    digests = open_windowed_dataset(
        study_bids, subject=sorted(subjects), scenario=scenario
    ).subject_digests
    if overlap := sorted(subjects & {"P03", "P04"}):
        with pytest.raises(EegdriveError, match=f"recordings of {', '.join(overlap)}, so"):
            checkpoint.check_no_subject_overlap(digests)
    else:
        checkpoint.check_no_subject_overlap(digests)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"subjects": None}, "pretrained on the recordings of P03, P04"),
        ({"channels": ["T7", "O1"]}, "has no channel O1"),
        ({"settings": FeatureSettings(window_seconds=5)}, "window_seconds = 10.0"),
        ({"settings": FeatureSettings(bands={"all": (1, 40)})}, "pretrained with bands"),
    ],
)
def test_benchmark_with_incompatible_checkpoint(study_bids, checkpoint, options, message):
    options = {"subjects": SUBJECTS[:2], "channels": CHANNELS} | options
    with pytest.raises(EegdriveError, match=message):
        benchmark(study_bids, "transformer-frozen", pretrained=checkpoint.path, **options)


def test_checkpoint_records_hyperparameters(pretraining_bids, tmp_path):
    path, size = tmp_path / "encoder.safetensors", {"layers": 1, "width": 8, "heads": 2}
    pretrain(pretraining_bids, path, epochs=1, channels=CHANNELS, learning_rate=0.01, **size)
    checkpoint = Checkpoint.read(path)
    assert (checkpoint.architecture, checkpoint.record.learning_rate) == (size, 0.01)
    assert checkpoint.weights["positions"].shape == (15, 8)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": 0}, "epochs must be"),
        ({"seed": -1}, "seed must be"),
        ({"width": 30}, "multiple of heads=4"),
        ({"learning_rate": float("nan")}, "learning_rate must be"),
        ({"learning_rate": 1e30, "epochs": 2, "channels": CHANNELS}, "diverged"),
    ],
)
def test_pretrain_with_invalid_parameters(pretraining_bids, tmp_path, options, message):
    with pytest.raises(EegdriveError, match=message):
        pretrain(pretraining_bids, tmp_path / "encoder.safetensors", **options)
    assert not list(tmp_path.iterdir())
