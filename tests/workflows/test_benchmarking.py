import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from pyriemann.estimation import Covariances
from pyriemann.tangentspace import TangentSpace
from scipy import stats
from sklearn.base import BaseEstimator
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.model_selection import GridSearchCV, LeaveOneGroupOut, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC
from threadpoolctl import threadpool_info

from eegdrive_bids import EegdriveError, ModelSpec, Results, benchmark
from eegdrive_bids.evaluation.results import are_repeat_visits
from eegdrive_bids.load.dataset import open_windowed_dataset
from eegdrive_bids.models.registry import BASELINES

OPTIONS = {"targets": "valence", "channels": ["T7", "T8", "F7", "P8"], "device": "cpu"}


def select_predictions(results, name):
    return results.predictions[results.predictions["model"] == name].reset_index(drop=True)


def test_builtin_scores_on_real_eeg(eegmat_bids):
    results = benchmark(eegmat_bids)
    summary = results.summary.set_index("model")
    assert list(summary.index) == ["logistic", "riemann", "recommended", "majority", "artifacts"]
    assert (summary["n_windows"] == 430).all()
    scores = summary["balanced_accuracy"]
    assert scores[["logistic", "riemann", "majority"]].tolist() == pytest.approx(
        [0.577, 0.673, 0.5], abs=0.01
    )
    assert scores["recommended"] > scores["riemann"]
    assert "always come in one order" in results.provenance.notes[0]
    adapted = benchmark(eegmat_bids, "recommended", adapt="session").summary.iloc[0]
    assert adapted["balanced_accuracy"] > 0.76
    assert adapted["above_chance"]
    with pytest.raises(EegdriveError, match="reveal the label"):
        benchmark(eegmat_bids, adapt="causal")
    with pytest.raises(EegdriveError, match="not in a fixed order"):
        benchmark(eegmat_bids, protocols="within-subject")


def test_predictions_match_scikit_learn_cross_validation(study_bids):
    results = benchmark(study_bids, ["logistic", "riemann"], **OPTIONS)
    study = open_windowed_dataset(study_bids, scenario="active", channels=OPTIONS["channels"])
    logistic = LogisticRegression(alpha=10, class_weight="balanced")
    references = {
        "logistic": (
            make_pipeline(StandardScaler(), logistic),
            np.log(study.get_band_power()).reshape(len(study.windows), -1),
        ),
        "riemann": (
            make_pipeline(Covariances("oas"), TangentSpace(), LogisticRegression()),
            study.get_signals().astype(float),
        ),
    }
    labels, subjects = study.get_labels("valence"), study.windows["subject"]
    for name, (pipeline, inputs) in references.items():
        expected = cross_val_predict(
            pipeline, inputs, labels, groups=subjects, cv=LeaveOneGroupOut(), method="predict_proba"
        )
        actual = select_predictions(results, name).query("test_scenario == 'active'")
        np.testing.assert_allclose(actual["probability"], expected[:, 1], atol=5e-3)
        np.testing.assert_array_equal(actual["y_true"], labels)


def test_default_run_has_every_target_and_baseline(study_bids, tmp_path):
    results = benchmark(study_bids, "logistic", protocols=["loso", "cross-scenario"], out=tmp_path)
    summary = pd.read_csv(tmp_path / "summary.csv")
    assert ",".join(summary.columns[:11]) == (
        "model,target,protocol,train_scenario,test_scenario,adapt,n_subjects,"
        "balanced_accuracy,auc,accuracy,f1_macro"
    )
    assert set(summary["target"]) == {"cognitive_load", "fatigue", "valence", "arousal"}
    assert summary["model"].value_counts().to_dict() == dict.fromkeys(
        ["logistic", "majority", "time-on-task", "complexity", "artifacts"], 16
    )
    assert summary["synthetic"].all()
    provenance = json.loads((tmp_path / "provenance.json").read_text())
    assert provenance["synthetic"]
    assert provenance["fits"] == {
        "trained": 5 * 4 * 2 * 4,
        "reused": 0,
    }  # The protocols share fits.
    assert (tmp_path / "report.html").is_file()
    loaded = Results.load(tmp_path)
    for name in ("summary", "predictions", "scores", "comparisons"):
        pd.testing.assert_frame_equal(
            getattr(loaded, name), getattr(results, name), check_dtype=False
        )


class Spy(BaseEstimator):
    """Saves its arguments."""

    def __init__(self, directory=None):
        self.directory = directory

    def fit(self, X, y, groups):
        self.name_ = f"{self.directory}/{abs(hash(X.tobytes()))}"
        np.savez(self.name_, X=X, y=y, groups=groups)
        return self

    def predict(self, X):
        np.save(self.name_, X)
        return np.zeros(len(X))


def test_model_gets_shuffled_windows_and_anonymous_groups(study_bids, tmp_path):
    spy = ModelSpec(Spy(str(tmp_path)), input="raw", sfreq=10, groups=True)
    assert not benchmark(study_bids, {"spy": spy}, jobs=1, **OPTIONS).failures
    study = open_windowed_dataset(study_bids, targets=["valence"], channels=OPTIONS["channels"])
    index_by_content = {window.tobytes(): row for row, window in enumerate(study.get_signals(10))}
    files = list(tmp_path.glob("*.npz"))
    assert files
    for file in files:
        with np.load(file) as arguments:
            training, labels, groups = arguments["X"], arguments["y"], arguments["groups"]
        training, test = (
            [index_by_content[window.tobytes()] for window in windows]
            for windows in (training, np.load(file.with_suffix(".npy")))
        )
        subjects = study.windows["subject"]
        (held_out,) = set(subjects[test])
        assert held_out not in set(subjects[training])
        np.testing.assert_array_equal(labels, study.get_labels("valence")[training])
        np.testing.assert_array_equal(groups, pd.factorize(subjects[training])[0])
        for rows in (training, test):
            assert np.mean(np.diff(rows) == 1) < 0.1


class Transductive(LogisticRegression):
    def predict_proba(self, X):
        return super().predict_proba(X - X.mean(0))


class Raises(LogisticRegression):
    def fit(self, X, y):
        raise RuntimeError("fit failed")


class NotANumber(LogisticRegression):
    def predict_proba(self, X):
        return np.full((len(X), 2), np.nan)


def test_failing_models_do_not_stop_the_others(study_bids):
    failing_models = [Transductive, Raises, NotANumber]
    results = benchmark(study_bids, [*failing_models, LinearSVC()], jobs=1, **OPTIONS)
    assert "with the other windows in its batch" in results.failures["Transductive"]
    assert results.failures["Raises"].startswith("RuntimeError: fit failed (line ")
    assert "not a probability" in results.failures["NotANumber"]
    assert set(results.summary["model"]) - set(BASELINES) == {"LinearSVC"}


def test_worker_crash_does_not_stop_the_next_model(study_bids, tmp_path):
    (tmp_path / "crash.py").write_text(
        "import os\nclass Crash:\n    def fit(self, X, y):\n        os._exit(3)\n"
    )
    models = {"crash": f"{tmp_path / 'crash.py'}:Crash", "next": LogisticRegression()}
    results = benchmark(study_bids, models, jobs=2, **OPTIONS)
    assert list(results.failures) == ["crash"]
    assert "next" in set(results.summary["model"])


def build_network(n_features, hidden=8):
    layers = torch.nn.Linear(n_features, hidden), torch.nn.Dropout(), torch.nn.Linear(hidden, 2)
    return torch.nn.Sequential(torch.nn.Flatten(), *layers)


def test_seed_determines_predictions_and_global_state_is_restored(study_bids):
    def get_global_settings():
        threads = {pool["filepath"]: pool["num_threads"] for pool in threadpool_info()}
        return torch.get_num_threads(), torch.get_rng_state().tolist(), threads

    models, before = {"transformer": "transformer", "net": build_network}, get_global_settings()
    serial = benchmark(study_bids, models, epochs=1, seed=[0, 1], jobs=1, **OPTIONS)
    assert get_global_settings() == before
    parallel = benchmark(study_bids, models, epochs=1, seed=1, jobs=2, **OPTIONS)
    for name in models:
        first, second = (
            select_predictions(serial, name).query(f"seed == {seed}") for seed in (0, 1)
        )
        assert (
            second["probability"].tolist()
            == select_predictions(parallel, name)["probability"].tolist()
        )
        assert second["probability"].tolist() != first["probability"].tolist()
    predictions = select_predictions(serial, "net").query(
        "subject == 'P01' and test_scenario == 'active'"
    )
    score = serial.scores.query("model == 'net' and subject == 'P01'")["accuracy"].iloc[0]
    assert score == pytest.approx(
        ((predictions["probability"] > 0.5) == predictions["y_true"]).mean()
    )


def test_torch_plugin_learns(study_bids):
    spec = ModelSpec(build_network, "log_band_power", params={"hidden": 16, "lr": 0.01})
    assert benchmark(study_bids, spec, jobs=1, **OPTIONS).summary["auc"][:2].mean() > 0.75


def test_causal_predictions_are_independent_of_later_samples(study_bids, tmp_path):
    bids_root = shutil.copytree(study_bids, tmp_path / "bids")
    windows = open_windowed_dataset(bids_root, subject="P01", scenario="active").windows
    last_task = windows["task"].iloc[-1]
    (file,) = bids_root.glob(f"sub-P01/ses-active/eeg/*task-{last_task}_*.eeg")
    sidecar = json.loads(file.with_suffix(".json").read_text())
    names = pd.read_csv(str(file).replace("eeg.eeg", "channels.tsv"), sep="\t")["name"]
    samples = np.fromfile(file, "<f4").reshape(-1, len(names))
    future = samples[round(60 * sidecar["SamplingFrequency"]) :]
    future *= 2
    future[:, list(names).index("T7")] = 0  # Flat for most of the recording.
    samples.tofile(file)
    models = ["logistic", "recommended", "transformer"]
    for adapt in ("causal", "session"):
        before, after = (
            benchmark(root, models, adapt=adapt, epochs=1, jobs=1, **OPTIONS).predictions.query(
                "subject == 'P01' and test_scenario == 'active' and model in @models"
            )
            for root in (study_bids, bids_root)
        )
        both = before.merge(after, on=["model", "task", "onset"])
        is_changed = (both["probability_x"] - both["probability_y"]).abs() > 1e-12
        is_later = (both["task"] == last_task) & (both["onset"] >= 60)
        earlier_count = ((before["task"] != last_task) | (before["onset"] < 60)).sum()
        assert (~is_later).sum() == earlier_count or adapt == "session"
        assert is_changed[is_later].mean() > 0.9
        assert is_changed[~is_later].any() == (adapt == "session")


def test_as_rated_scores(study_bids):
    results = benchmark(study_bids, ["logistic", "recommended"], as_rated=True, **OPTIONS)
    means = results.summary.groupby("model")[["spearman", "mae"]].mean()
    assert means.loc[["logistic", "recommended"], "spearman"].min() > 0.3
    assert means.loc["majority", "spearman"] == means.loc["median", "spearman"] == 0
    assert results.predictions["y_true"].max() > 2
    assert results.predictions["predicted"].between(1, 5).all()


def test_cross_scenario_tests_subjects_with_one_scenario(study_bids, tmp_path):
    bids_root = shutil.copytree(study_bids, tmp_path / "bids")
    shutil.rmtree(bids_root / "sub-P02" / "ses-active")
    protocols = ["cross-scenario", "cross-scenario-shared"]
    results = benchmark(bids_root, "logistic", protocols=protocols, **OPTIONS)
    subjects = results.summary.groupby("test_scenario")["n_subjects"].unique()
    assert subjects.map(list).to_dict() == {"active": [3], "autonomous": [4]}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"subjects": ["P01"]}, "at least two subjects"),
        ({"targets": "fatige"}, "Did you mean 'fatigue'"),
        ({"targets": "nausea"}, "only one class"),
        ({"protocols": "cross"}, "Unknown protocol"),
        ({"protocols": "within-subject", "adapt": "session"}, "would use the test labels"),
        ({"protocols": "few-shot", "shots": 3}, "more rated intervals of each class"),
        ({"against": "logistic"}, "compares the first --model"),
        ({"against": "median"}, "--against needs logistic and median"),
        ({"shots": 1}, "applies to --protocol few-shot"),
        ({"adapt": "sesion"}, "Did you mean 'session'"),
        ({"suite": "paper"}, "eegdrive pretrain"),
        ({"suite": "papr"}, "Did you mean 'paper'"),
        ({"epochs": 0}, "greater than 0"),
        ({"device": "gpu"}, "Unknown device"),
        ({"precision": "fp16"}, "Unknown precision"),
        ({"jobs": 0}, "jobs must be"),
        ({"models": []}, "No model"),
        ({"models": {"majority": "logistic"}}, "belongs to a baseline"),
        ({"models": [LinearSVC(C=1), LinearSVC(C=2)]}, "same name"),
    ],
)
def test_invalid_options(study_bids, options, message):
    with pytest.raises(EegdriveError, match=message):
        benchmark(study_bids, **options)


def test_subject_selection_is_recorded(study_bids):
    subset, whole = (
        benchmark(study_bids, "majority", subjects=subjects, **OPTIONS).provenance
        for subjects in (["p03", "P01"], ["P01", "P02", "P03", "P04"])
    )
    assert subset.settings.subjects == ["P01", "P03"]
    assert "2 of the 4 subjects (P01, P03)" in subset.notes[-1]
    assert (whole.settings.subjects, whole.notes) == (None, [])


def test_repeat_visits_are_pooled(study_bids, tmp_path):
    assert are_repeat_visits(["day1", "Day2"]) and not are_repeat_visits(["level1", "level2"])
    names = "pre", "post"

    def rename(text):
        return text.replace("ses-active", f"ses-{names[0]}").replace(
            "ses-autonomous", f"ses-{names[1]}"
        )

    for path in filter(Path.is_file, study_bids.rglob("*")):
        target = tmp_path / rename(str(path.relative_to(study_bids)))
        target.parent.mkdir(parents=True, exist_ok=True)
        is_data = path.suffix == ".eeg"
        target.write_bytes(path.read_bytes() if is_data else rename(path.read_text()).encode())
    pooled = benchmark(tmp_path, "logistic", **OPTIONS)
    assert set(pooled.summary["test_scenario"]) == set(pooled.study.windows["scenario"]) == {""}
    assert set(pooled.predictions["session"]) == set(names)
    on_request = benchmark(study_bids, "logistic", pool_sessions=True, **OPTIONS)
    assert pooled.summary["auc"][0] == pytest.approx(on_request.summary["auc"][0], abs=0.01)
    for options in ({"pool_sessions": False}, {"protocols": "cross-scenario"}):
        separate = benchmark(tmp_path, "majority", **options, **OPTIONS)
        assert set(separate.summary["test_scenario"]) == set(names)


def test_protocols_that_train_on_the_test_subject(study_bids):
    protocols, options = ["loso", "within-subject", "few-shot"], OPTIONS | {"pool_sessions": True}
    results = benchmark(study_bids, "logistic", protocols=protocols, shots=1, **options)
    summary = results.summary.query("model == 'logistic'").set_index("protocol")
    assert summary["shots"].to_dict() == dict.fromkeys(protocols[:2], 0) | {
        "few-shot-0": 0,
        "few-shot-1": 1,
    }
    assert summary["auc"].min() > 0.7
    probabilities = select_predictions(results, "logistic").pivot(
        index=["subject", "session", "task", "onset"], columns="protocol", values="probability"
    )
    tested = probabilities.dropna(subset="few-shot-1")
    assert tested["few-shot-0"].equals(tested["loso"])
    assert (tested["few-shot-1"] != tested["loso"]).all()


def test_chosen_hyperparameters_are_stored_and_resumed(study_bids, tmp_path, monkeypatch):
    monkeypatch.setattr("eegdrive_bids.report.page.write_report", lambda *_, **__: None)
    search = GridSearchCV(LogisticRegression(), {"fit_intercept": [True], "max_iter": [77]}, cv=2)
    models = {"search": search, "ridge": make_pipeline(StandardScaler(), RidgeCV([0.25]))}
    for _ in range(2):
        benchmark(study_bids, models, out=tmp_path, pool_sessions=True, jobs=1, **OPTIONS)
    loaded = Results.load(tmp_path)
    assert loaded.provenance.fits["trained"] == 0
    assert loaded.hyperparameters.groupby(["parameter", "value"])[
        "subject"
    ].nunique().to_dict() == {
        ("fit_intercept", "True"): 4,
        ("max_iter", "77"): 4,
        ("ridgecv__alpha", "0.25"): 4,
    }


def test_primary_comparison_is_one_uncorrected_test_over_all_cells(study_bids):
    results = benchmark(study_bids, "logistic", against="complexity", **OPTIONS)
    scores = results.scores.groupby(["model", "subject"])["balanced_accuracy"].mean()
    differences = (scores["logistic"] - scores["complexity"]).dropna()
    statistic = stats.ttest_1samp(differences, 0).statistic / np.sqrt(1 + 4 / 3)
    test = results.provenance.primary_comparison
    assert (test["n_subjects"], test["difference"]) == (4, pytest.approx(differences.mean()))
    assert test["p"] == pytest.approx(max(stats.t.sf(statistic, 3), 0.5**4))
    assert results.provenance.notes[-1].startswith("Primary comparison: logistic minus complexity")
