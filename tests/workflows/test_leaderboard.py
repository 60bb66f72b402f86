import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm
from statsmodels.stats.multitest import multipletests
from typer.testing import CliRunner

from eegdrive_bids import (
    EegdriveError,
    FeatureSettings,
    Results,
    benchmark,
    benchmark_datasets,
    build_leaderboard,
)
from eegdrive_bids.cli.app import app
from eegdrive_bids.core.files import get_resource_path

MODELS = ["logistic", "logistic(C=0.01)"]


@pytest.fixture(scope="module")
def eegmat_results(eegmat_bids):
    return benchmark(eegmat_bids, {"mine": "logistic"}, suite="standard", jobs=1)


def get_reference_scores(results):
    table = build_leaderboard(results)
    return table[table["source"] == "reference"].set_index("model")["score"].to_dict()


def test_tests_are_combined_over_datasets(study_bids):
    datasets = [study_bids, Path(__file__).parents[1] / "stored/v2/bids"]
    options = {"against": "majority", "pool_sessions": True, "jobs": 1}
    leaderboard = benchmark_datasets(datasets, MODELS, "fatigue", **options)
    table = leaderboard.table.set_index("model")
    assert list(leaderboard.results) == ["bids", "bids-2"]
    assert set(table["source"]) == {"run"}
    z_sum = primary_z_sum = 0
    for name, results in leaderboard.results.items():
        scores = results.summary.set_index("model")["balanced_accuracy"]
        assert table[name].dropna().to_dict() == pytest.approx(scores.to_dict())
        tests = results.comparisons[~results.comparisons["other"].isin(MODELS)]
        z_sum += norm.isf(tests.groupby("model")["p"].max()[MODELS])  # majority scores chance.
        primary_z_sum += norm.isf(results.provenance.primary_comparison["p"])
    expected = multipletests(norm.sf(z_sum / np.sqrt(2)), method="holm")[1]
    assert table.loc[MODELS, "p_baselines"].tolist() == pytest.approx(expected)
    expected_mean = ((table["bids"] + table["bids-2"]) / 2).tolist()
    assert table["mean"].tolist() == pytest.approx(expected_mean, nan_ok=True)
    assert table["mean"].dropna().is_monotonic_decreasing
    assert leaderboard.notes[0].endswith(f"p = {norm.sf(primary_z_sum / np.sqrt(2)):.2g}.")

    first, second = leaderboard.results.values()
    second = replace(second, scores=second.scores[second.scores["model"] != "logistic"])
    partial = build_leaderboard({"first": first, "second": second}).set_index("model")
    assert partial.loc["logistic", ["second", "mean", "p_baselines"]].isna().all()
    with pytest.raises(EegdriveError, match="share recordings"):
        build_leaderboard({"first": first, "copy": replace(first, fingerprints=frozenset())})


def test_standard_suite_without_cached_dataset_downloads_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("EEGDRIVE_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("EEGDRIVE_MIRROR", str(tmp_path))
    with pytest.raises(
        EegdriveError, match=r"(?s)eegmat is not in.*--recipe cl-drive.*recipe stew"
    ):
        benchmark_datasets(suite="standard", out=tmp_path / "out")
    with pytest.raises(EegdriveError, match="Name a dataset"):
        benchmark_datasets(suite="quick")
    assert not (tmp_path / "out").exists()


def test_standard_suite_runs_cached_dataset(eegmat_bids, tmp_path, monkeypatch):
    monkeypatch.setenv("EEGDRIVE_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("EEGDRIVE_MIRROR", str(tmp_path))
    shutil.copytree(eegmat_bids, tmp_path / "home/datasets/eegmat")
    out = tmp_path / "out"
    arguments = ["benchmark", "--suite=standard", "--model=logistic", "--jobs=1", f"--out={out}"]
    process = CliRunner().invoke(app, arguments)
    assert process.exit_code == 0, process.exception
    assert "--recipe stew" in process.stdout
    assert "braindecode:EEGNet" in process.stdout
    table = pd.read_csv(out / "leaderboard.csv").set_index("model")
    assert table.loc[["logistic", "riemann"], "source"].tolist() == ["run", "reference"]
    summary = Results.load(out / "eegmat").summary.set_index("model")
    assert table.loc["logistic", "eegmat"] == pytest.approx(
        summary["balanced_accuracy"]["logistic"]
    )
    assert pd.read_csv(out / "summary.csv")["dataset"].tolist() == ["eegmat"] * len(summary)
    assert CliRunner().invoke(app, ["rerun", str(out / "eegmat"), "--jobs=1"]).exit_code == 0

    (out / "leaderboard.csv").write_text("edited")
    assert "was modified" in str(CliRunner().invoke(app, arguments).exception)
    assert (out / "leaderboard.csv").read_text() == "edited"


def test_reference_scores_match_a_new_conversion(eegmat_results):
    references = get_reference_scores(eegmat_results)
    shipped = pd.read_csv(get_resource_path("benchmarks/results/real_data.csv"))
    shipped = shipped.set_index(["dataset", "model"])["balanced_accuracy"]
    assert references["riemann"] == shipped["eegmat", "riemann"]
    score = eegmat_results.summary["balanced_accuracy"][0]
    assert references["logistic"] == pytest.approx(score, abs=1e-4)
    assert references.keys() >= {"recommended", "transformer", "braindecode:EEGNet"}
    assert "transformer-frozen" not in references


def test_other_data_or_settings_match_no_reference(eegmat_results):
    study, provenance = eegmat_results.study, eegmat_results.provenance
    band_power, windows = study.band_power.copy(), study.windows.copy()
    band_power[windows["recording"] == windows["recording"][0], 0] *= 1.1
    windows.loc[0, "cognitive_load"] = 1 - windows.loc[0, "cognitive_load"]
    for change in {"band_power": band_power}, {"windows": windows}:
        assert not get_reference_scores(replace(eegmat_results, study=replace(study, **change)))

    def change_settings(**update):
        settings = provenance.settings.model_copy(update=update)
        changed = provenance.model_copy(update={"settings": settings})
        return get_reference_scores(replace(eegmat_results, provenance=changed))

    assert not change_settings(adapt="session")
    assert not change_settings(features=FeatureSettings(window_seconds=10, clean="ica"))
    assert change_settings(epochs=3).keys() & {"riemann", "transformer"} == {"riemann"}
