"""Continuous and ordinal targets, from the dataset to a bundle's predictions."""

import json
import shutil

import mne
import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import spearmanr
from sklearn.linear_model import Ridge
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from eegdrive_bids import EegdriveError, ModelSpec, Results, benchmark, predict, train
from eegdrive_bids.load.dataset import open_windowed_dataset

CHANNELS = ["T7", "T8", "F7", "P8"]
OPTIONS = {"channels": CHANNELS, "device": "cpu", "jobs": 1, "pool_sessions": True}
RIDGE = ModelSpec(Ridge(30), "log_band_power")


def build_network(n_features):
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(n_features, 1))


def add_latency(bids_root, subject="*", factor=1):
    """Write a continuous scale of about 300 to 700 ms, which follows the valence rating."""
    generator = np.random.default_rng(0)
    for path in sorted(bids_root.glob(f"sub-{subject}/*/eeg/*_events.tsv")):
        events = pd.read_csv(path, sep="\t")
        latency = factor * generator.normal(200 + 100 * events["valence"].fillna(0), 10)
        events["latency"] = pd.Series(latency).where(events["valence"].notna())
        events.to_csv(path, sep="\t", index=False, na_rep="n/a")


@pytest.fixture(scope="module")
def bids_root(study_bids, tmp_path_factory):
    root = shutil.copytree(study_bids, tmp_path_factory.mktemp("continuous") / "bids")
    add_latency(root)
    metadata = json.loads((root / "code" / "eegdrive.json").read_text())
    scales = {
        "latency": {"continuous": True, "unit": "ms"},
        "valence": metadata["scales"]["valence"],
    }
    (root / "code" / "eegdrive.json").write_text(json.dumps(metadata | {"scales": scales}))
    return root


def test_default_run_has_a_regression_beside_a_binary_target(bids_root, tmp_path):
    benchmark(bids_root, {"ridge": RIDGE}, **OPTIONS).save(tmp_path)
    binary, regression = Results.load(tmp_path).split_by_metrics()
    assert (binary.metrics[0], set(binary.summary["target"])) == ("balanced_accuracy", {"valence"})
    assert regression.metrics == ("spearman", "mae")
    assert "majority" not in set(regression.summary["model"]) and "auc" not in regression.summary

    study = open_windowed_dataset(bids_root, targets="latency", channels=CHANNELS)
    y, subjects = study.windows["latency"], study.windows["subject"]
    X = np.log(study.get_band_power()).reshape(len(y), -1)
    pipeline = make_pipeline(StandardScaler(), Ridge(30))
    expected = cross_val_predict(pipeline, X, y, groups=subjects, cv=LeaveOneGroupOut())
    is_test, scores = subjects == "P02", regression.scores.set_index(["model", "subject"])
    expected = expected[is_test].clip(y[~is_test].min(), y[~is_test].max())
    assert scores.loc[("ridge", "P02"), ["spearman", "mae"]].tolist() == pytest.approx(
        [spearmanr(y[is_test], expected).statistic, np.abs(y[is_test] - expected).mean()], rel=1e-3
    )
    median_error = np.abs(y[is_test] - y[~is_test].median()).mean()
    assert scores.loc[("median", "P02"), "mae"] == pytest.approx(median_error)


def test_every_type_of_model_learns_and_ignores_the_test_range(bids_root, tmp_path):
    models = {name: name for name in ("logistic", "riemann", "recommended")} | {
        "module": ModelSpec(build_network, "log_band_power", params={"lr": 0.02, "epochs": 4}),
        "transformer": "transformer(layers=1, width=16, epochs=2, learning_rate=0.01)",
    }
    changed_root = shutil.copytree(bids_root, tmp_path / "bids")
    add_latency(changed_root, "P01", factor=100)
    before, after = (
        benchmark(root, models, "latency", **OPTIONS) for root in (bids_root, changed_root)
    )
    assert before.summary.set_index("model").loc[list(models), "spearman"].min() > 0.3
    np.testing.assert_array_equal(
        *(results.predictions.query("subject == 'P01'")["predicted"] for results in (before, after))
    )


@pytest.mark.parametrize(
    ("model", "target"), [(RIDGE, "latency"), ("logistic", "latency"), (RIDGE, "valence")]
)
def test_regression_bundle_matches_benchmark(bids_root, tmp_path, model, target):
    predictions = benchmark(bids_root, {"m": model}, target, as_rated=True, **OPTIONS).predictions
    expected = predictions.query(
        "model == 'm' and subject == 'P01' and session == 'active' and task == 'drivelow'"
    )
    options = {"subjects": ["P02", "P03", "P04"], "channels": CHANNELS, "as_rated": True}
    bundle = train(bids_root, model, target, tmp_path / "bundle.zip", **options)
    (path,) = bids_root.glob("sub-P01/ses-active/eeg/*task-drivelow*.vhdr")
    actual = predict(bundle, mne.io.read_raw(path, verbose="error"), tmp_path / "out.csv")
    np.testing.assert_allclose(actual["predicted"], expected["predicted"], rtol=2e-3)
    assert "probability" not in actual and (tmp_path / "out.png").is_file()


def test_task_or_session_as_the_target(bids_root):
    summary = benchmark(bids_root, "logistic", "task=drivelow,drivehigh", **OPTIONS).summary
    assert "complexity" not in set(summary["model"]) and not summary["n_one_class"].any()
    target = "session=active,autonomous"
    summary = benchmark(bids_root, "logistic", target, channels=CHANNELS).summary
    assert set(summary["test_scenario"]) == {""} and not summary["n_one_class"].any()
    with pytest.raises(EegdriveError, match="one value in each session"):
        benchmark(bids_root, "logistic", target, channels=CHANNELS, adapt="session")
