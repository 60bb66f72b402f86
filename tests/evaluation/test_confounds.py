"""No model is credited for a label that follows only a confound, and a brain effect still is."""

import shutil

import mne
import numpy as np
import pandas as pd
import pytest
from sklearn.svm import SVC

from eegdrive_bids import (
    EegdriveError,
    FeatureSettings,
    ModelSpec,
    benchmark,
    convert_study,
    predict,
    simulate_study,
    train,
)

VERDICTS = ["above_chance", "beats_baselines", "adds_to_baselines"]
MODELS = {
    "recommended": "recommended",
    "rbf": ModelSpec(SVC(class_weight="balanced"), input="log_band_power"),
}


def relabel_by_class_ratio(source, bids_root):
    """Make the shorter class high: arithmetic in even subjects, and 20 s of rest in odd ones."""
    shutil.copytree(source, bids_root)
    for path in bids_root.glob("sub-*[13579]/eeg/*_events.tsv"):
        rows = "0\t60\trated_interval\t0"
        if "task-rest" in path.name:
            rows = "0\t20\trated_interval\t1\n20\t200\tBAD_cropped\tn/a"
        path.write_text(f"onset\tduration\ttrial_type\tcognitive_load\n{rows}\n")
    return bids_root


def test_class_ratio_is_not_learned(eegmat_bids, tmp_path):
    bids_root = relabel_by_class_ratio(eegmat_bids, tmp_path / "bids")
    settings = FeatureSettings(window_seconds=5)
    results = benchmark(bids_root, MODELS, adapt="session", settings=settings, jobs=1)
    assert not results.failures
    assert results.summary["balanced_accuracy"].max() < 0.58
    assert not results.summary[VERDICTS].any(axis=None)
    assert results.class_ratios.groupby("model").size().to_dict() == dict.fromkeys(
        [*MODELS, "artifacts"], 3
    )


def test_session_bundle_on_one_condition(eegmat_bids, test_data, tmp_path):
    subjects = [f"{number:02}" for number in range(4, 18)]
    options = {
        "adapt": "session",
        "subjects": subjects,
        "settings": FeatureSettings(window_seconds=5),
    }
    bundle = train(eegmat_bids, "recommended", "cognitive_load", tmp_path / "b.zip", **options)
    files = [test_data / "eegmat" / f"Subject0{number}_2.edf" for number in range(4)]
    predicted = np.concatenate([predict(bundle, file)["predicted"] for file in files])
    assert 0.25 < np.mean(predicted == "high") < 0.75
    short = mne.io.read_raw(files[0], verbose="error").crop(0, 46)
    with pytest.raises(EegdriveError, match=r"at least 10 usable windows.* has 9"):
        predict(bundle, short)


def test_rescaled_duplicate_stops_the_benchmark(study_bids, tmp_path):
    bids_root = shutil.copytree(study_bids, tmp_path / "bids")
    source, copy = (
        next(bids_root.glob(f"sub-{s}/ses-active/eeg/*low*.eeg")) for s in ("P01", "P03")
    )
    (1.7 * np.fromfile(source, "<f4")).tofile(copy)
    with pytest.raises(EegdriveError, match=r"sub-P01_ses-active\S+ and sub-P03_.*--subject"):
        benchmark(bids_root, "logistic", "valence")
    assert not benchmark(bids_root, "logistic", "valence", subjects=["P01", "P02"]).failures


def test_muscle_is_not_credited_and_alpha_is(tmp_path):
    study = simulate_study(tmp_path / "study", subjects=8, minutes=2, null=True, confounds="muscle")
    convert_study(study, tmp_path / "bids")
    generator = np.random.default_rng(0)
    for path in sorted((tmp_path / "bids").rglob("*_events.tsv")):
        events = pd.read_csv(path, sep="\t").assign(arousal=(rating := generator.choice([1, 5])))
        events.to_csv(path, sep="\t", index=False, na_rep="n/a")
        data_path = path.with_name(path.name.replace("events.tsv", "eeg.eeg"))
        samples = np.fromfile(data_path, "<f4").reshape(60_000, -1)
        alpha = np.sin(2 * np.pi * 10 * np.arange(60_000) / 500)[:, None]
        samples[:, :20] += (rating == 5) * alpha * samples[:, :20].std(0)
        samples.tofile(data_path)
    targets = ["cognitive_load", "arousal"]
    summary = benchmark(tmp_path / "bids", "logistic", targets, pool_sessions=True).summary
    verdicts = summary[summary["model"] == "logistic"].set_index("target")[VERDICTS]
    assert verdicts.loc["cognitive_load"].tolist() == [True, False, False]
    assert verdicts.loc["arousal"].all()
