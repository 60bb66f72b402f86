"""What a release stored must open in every later one. Never regenerate these samples."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import eegdrive_bids as eegdrive
from eegdrive_bids.models.bundle import Bundle
from eegdrive_bids.models.device import Backend
from eegdrive_bids.models.transformer.checkpoint import Checkpoint
from eegdrive_bids.models.transformer.network import compute_embeddings

BUNDLES = Path(__file__).with_name("stored") / "v1" / "bundles"
V2 = Path(__file__).with_name("stored") / "v2"


@pytest.fixture
def v1(tmp_path):
    return shutil.copytree(Path(__file__).with_name("stored") / "v1", tmp_path / "v1")


def test_study_dataset_and_pack_give_stored_features(v1):
    eegdrive.convert_study(v1 / "study", v1 / "again")
    bids_roots = v1 / "bids", v1 / "again", eegdrive.fetch_dataset(v1 / "packed", v1 / "fetched")
    stored = eegdrive.Results.load(v1 / "results").study.band_power
    for bids_root in bids_roots:
        power, labels, _ = zip(*eegdrive.load_features(bids_root, "fatigue"), strict=True)
        np.testing.assert_allclose(power, stored, rtol=1e-4)
        assert labels == (0, 0, 1, 1) * 2


def test_results_are_reported_and_reproduced(v1):
    assert "Stored sample" in eegdrive.write_report(v1 / "results").read_text("utf-8")
    stored = eegdrive.Results.load(v1 / "results").predictions
    rerun = eegdrive.benchmark(v1 / "bids", suite=v1 / "suite.toml").predictions
    # The suite has adapt="session", whose training references now mix the classes.
    rerun = rerun[rerun["model"].isin(stored["model"])]
    np.testing.assert_allclose(rerun["probability"], stored["probability"], atol=0.02)


@pytest.mark.parametrize("name", ["summary.csv", "study/arrays.safetensors", "provenance.json"])
def test_truncated_results_are_rejected(v1, name):
    path = v1 / "results" / name
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(eegdrive.EegdriveError, match=r"corrupt|not valid"):
        eegdrive.write_report(v1 / "results")


def test_checkpoint_reproduces_stored_embedding(v1):
    checkpoint = Checkpoint.read(v1 / "encoder.safetensors")
    encoder = checkpoint.get_encoder(["Pz"], checkpoint.record.features)
    actual = compute_embeddings(encoder, np.ones((1, 5)), Backend())[0, :3]
    np.testing.assert_allclose(actual, [0.706584, -0.655475, -0.981985], atol=1e-5)


def test_recommended_bundle_reproduces_stored_probabilities(v1):
    actual = eegdrive.predict(v1 / "bundle.zip", v1 / "study" / "P01_raw.fif")["probability"]
    np.testing.assert_allclose(actual, [1.058e-27, 9.387e-26, 1, 1], rtol=0.02)


@pytest.mark.parametrize("name", sorted(path.name for path in BUNDLES.glob("*.zip")))
def test_bundle_reproduces_stored_probabilities(name):
    stored = pd.read_csv(BUNDLES / "predictions.csv").query("bundle == @name")
    recordings = [BUNDLES.with_name("study") / f"P0{number}_raw.fif" for number in (1, 2, 1)]
    model = f"{BUNDLES / 'plugin.py'}:build_network" if name.startswith("module") else None
    actual = eegdrive.predict(BUNDLES / name, recordings, model=model)
    np.testing.assert_array_equal(actual[["recording", "onset"]], stored[["recording", "onset"]])
    # Logarithms, because the probabilities of `recommended` are as small as 1e-27.
    expected = np.log(stored["probability"])
    np.testing.assert_allclose(np.log(actual["probability"]), expected, rtol=1e-4, atol=1e-5)


def test_version_1_had_no_quality_checks(v1):
    results = eegdrive.Results.load(v1 / "results")
    results.save(v1 / "saved")
    saved = eegdrive.Results.load(v1 / "saved")
    assert (results.provenance.format_version, saved.provenance.format_version) == (1, 2)
    settings = (
        saved.study.settings,
        saved.provenance.settings.features,
        Bundle.read(v1 / "bundle.zip").record.features,
    )
    assert not any(features.quality_checks for features in settings)


def test_version_2_results_and_bundle():
    results = eegdrive.Results.load(V2 / "results")
    assert results.study.settings.quality_checks and results.provenance.primary_comparison
    assert (len(results.class_ratios), len(results.hyperparameters)) == (6, 2)
    recording = BUNDLES.with_name("study") / "P01_raw.fif"
    actual, stored = eegdrive.predict(V2 / "bundle.zip", recording), pd.read_csv(V2 / "bundle.csv")
    pd.testing.assert_frame_equal(actual, stored, check_dtype=False, rtol=1e-4)
