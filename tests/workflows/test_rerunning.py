import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from eegdrive_bids import EegdriveError, FeatureSettings, Results, benchmark, rerun_benchmark
from eegdrive_bids.cli.app import app

STORED = Path(__file__).parents[1] / "stored"
PLUGIN = """
from sklearn.linear_model import LogisticRegression
model = LogisticRegression()
def clean(raw):
    return raw
"""


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("version", "models"), [("v1", None), ("v2", "sklearn.linear_model:RidgeClassifier")]
)
def test_stored_results_are_repeated_and_unchanged(version, models, tmp_path):
    directory = shutil.copytree(STORED / version / "results", tmp_path / "results")
    before = read_files(directory)
    rerun = rerun_benchmark(directory, STORED / version / "bids", models=models, jobs=1)
    assert rerun.has_same_scores
    assert rerun.results.provenance.fits["reused"] == 0
    assert read_files(directory) == before
    if version == "v1":
        assert any(line.startswith("version of numpy: 2.4.6 is") for line in rerun.differences)


@pytest.mark.parametrize(
    "options",
    [
        {"as_rated": True, "seed": [1, 2], "channels": ["Pz", "Cz"], "adapt": "causal"},
        {"subjects": ["P01", "P02", "P03"], "pool_sessions": True, "adapt": "session"},
        {"adapt": "baseline", "baseline_seconds": 60},
        {"protocols": ["few-shot", "cross-scenario"], "shots": 1},
    ],
)
def test_options_are_restored(options, study_bids, tmp_path):
    benchmark(study_bids, "logistic(C=0.5)", "valence", jobs=1, **options).save(tmp_path)
    assert rerun_benchmark(tmp_path, study_bids, jobs=1).differences == []


def test_code_runs_only_if_named_again(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(PLUGIN)
    bids_root, settings = STORED / "v2/bids", FeatureSettings(clean="mine.py:clean")
    benchmark(bids_root, "mine.py:model", "fatigue", settings=settings, jobs=1).save("results")
    with pytest.raises(EegdriveError, match="--clean"):
        rerun_benchmark("results", bids_root, models="mine.py:model")
    with pytest.raises(EegdriveError, match=r"--model, in this order: mine\.py:model"):
        rerun_benchmark("results", bids_root, clean="mine.py:clean")
    options = {"models": "mine.py:model", "clean": "mine.py:clean", "jobs": 1}
    with pytest.raises(EegdriveError, match="Name the BIDS directory"):
        rerun_benchmark("results", **options)
    assert rerun_benchmark("results", bids_root, **options).differences == []


def test_changed_scores_set_exit_status(tmp_path):
    arguments = [str(STORED / "v2/results"), f"--dataset={STORED / 'v2/bids'}", f"--out={tmp_path}"]
    options = ["--model=sklearn.dummy:DummyClassifier", "--jobs=1"]
    process = CliRunner().invoke(app, ["rerun", *arguments, *options])
    assert process.exit_code == 1
    assert "scores of ridge: 2 of 2 rows differ (balanced_accuracy by up to 0.5" in process.stdout
    assert "predictions of ridge: 8 of 8 rows differ" in process.stdout
    assert "scores of majority" not in process.stdout
    assert Results.load(tmp_path).summary.set_index("model")["balanced_accuracy"]["ridge"] == 0.5
    with pytest.raises(EegdriveError, match="Choose another --out"):
        rerun_benchmark(tmp_path, STORED / "v2/bids", out=tmp_path)


def test_missing_subject_is_a_difference(study_bids, tmp_path):
    benchmark(study_bids, "majority", "valence", jobs=1).save(tmp_path / "results")
    ignore = shutil.ignore_patterns("sub-P04")
    bids_root = shutil.copytree(study_bids, tmp_path / "bids", ignore=ignore)
    rerun = rerun_benchmark(tmp_path / "results", bids_root, jobs=1)
    assert not rerun.has_same_scores
    assert rerun.differences[0].startswith("data digest")
    assert any("in only one run" in line for line in rerun.differences)
