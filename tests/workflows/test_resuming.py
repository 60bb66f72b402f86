import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest

from eegdrive_bids import EegdriveError, FeatureSettings, Results, benchmark
from eegdrive_bids.report import page

OPTIONS = {"targets": "valence", "channels": ["T7", "T8"], "epochs": 1, "device": "cpu", "jobs": 1}
FIT_COUNT = 8  # Subjects times scenarios.
SLOW = """
import os, time
from sklearn.linear_model import LogisticRegression

class Slow(LogisticRegression):
    def fit(self, X, y):
        time.sleep(float(os.environ.get("FIT_SECONDS", 0)))
        return super().fit(X, y)
"""


@pytest.fixture
def run_benchmark(study_bids, tmp_path, monkeypatch):
    monkeypatch.setattr(page, "write_report", lambda *_, **__: None)  # It dominates the duration.

    def run_in_output_directory(models="logistic", dataset=study_bids, **options):
        return benchmark(dataset, models, out=tmp_path / "out", **OPTIONS | options)

    return run_in_output_directory


def test_only_new_fits_are_trained(run_benchmark):
    first = run_benchmark()
    assert first.provenance.fits == {"trained": 5 * FIT_COUNT, "reused": 0}
    second = run_benchmark()
    assert second.provenance.fits == {"trained": 0, "reused": 5 * FIT_COUNT}
    pd.testing.assert_frame_equal(second.predictions, first.predictions, check_exact=True)
    assert run_benchmark(["logistic", "riemann"]).provenance.fits["trained"] == FIT_COUNT
    assert run_benchmark(protocols=["loso", "cross-scenario"]).provenance.fits["trained"] == 0
    assert run_benchmark(targets=["valence", "arousal"]).provenance.fits["trained"] == 5 * FIT_COUNT


@pytest.mark.parametrize(
    ("model", "change"),
    [
        ("logistic", {"models": {"logistic": "logistic(C=5)"}}),
        ("logistic", {"adapt": "session"}),
        ("logistic", {"as_rated": True}),
        ("logistic", {"settings": FeatureSettings(lowpass=40)}),
        ("logistic", {"subjects": ["P01", "P02", "P03"]}),
        ("transformer", {"seed": 1}),
        ("transformer", {"epochs": 2}),
        ("transformer", {"precision": "bf16"}),
    ],
)
def test_changed_setting_invalidates_fits(run_benchmark, study_bids, model, change):
    before = {"models": model, "precision": "float32"}
    old, new = run_benchmark(**before), run_benchmark(**before | change)
    fresh = benchmark(study_bids, **OPTIONS | before | change)
    pd.testing.assert_frame_equal(new.predictions, fresh.predictions, check_exact=True)
    assert not new.predictions.equals(old.predictions)


def test_changed_samples_labels_or_source_invalidate_fits(run_benchmark, study_bids, tmp_path):
    bids_root, plugin = shutil.copytree(study_bids, tmp_path / "bids"), tmp_path / "plugin.py"
    plugin.write_text(SLOW)

    def count_trained():
        return run_benchmark(f"{plugin}:Slow", bids_root).provenance.fits["trained"]

    assert (count_trained(), count_trained()) == (5 * FIT_COUNT, 0)
    plugin.write_text(SLOW.replace("fit(X, y)", "fit(-X, y)"))
    assert count_trained() == FIT_COUNT
    samples = next(bids_root.rglob("*.eeg"))
    (2 * np.fromfile(samples, "<f4")).tofile(samples)
    assert count_trained() == 2 * FIT_COUNT  # The plug-in and the artifacts baseline.
    path = next(bids_root.rglob("sub-*_events.tsv"))
    events = pd.read_csv(path, sep="\t")
    events["valence"] = events["valence"].map({1: 5, 2: 5, 3: 1, 4: 1, 5: 1}).astype("Int64")
    events.to_csv(path, sep="\t", index=False, na_rep="n/a")
    assert count_trained() == 5 * 3  # Only the three other subjects' folds train on those labels.


def test_corrupt_fits_are_trained_again(run_benchmark, tmp_path):
    first = run_benchmark()
    files = sorted((tmp_path / "out" / "fits").glob("*.npz"))
    content = files[0].read_bytes()
    files[0].write_bytes(content[:300] + b"\xff" * 8 + content[308:])
    files[1].write_bytes(content[:100])
    files[2].write_bytes(b"")
    second = run_benchmark()
    assert second.provenance.fits["trained"] == 3
    pd.testing.assert_frame_equal(second.predictions, first.predictions, check_exact=True)


def build_command(study_bids, directory):
    (directory / "plugin.py").write_text(SLOW)
    options = ["--target", "valence", "--channel", "T7", "--channel", "T8", "--jobs", "2"]
    arguments = [
        study_bids,
        "--model",
        f"{directory / 'plugin.py'}:Slow",
        "--out",
        directory / "out",
    ]
    return [sys.executable, "-m", "eegdrive_bids", "benchmark", *arguments, *options]


def restore_sigint():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # A shell's background job ignores it.


@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
@pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
def test_interrupted_run_resumes(run_benchmark, study_bids, tmp_path, monkeypatch, name):
    with monkeypatch.context() as patch:
        patch.setenv("FIT_SECONDS", "1")
        process = subprocess.Popen(
            build_command(study_bids, tmp_path),
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=restore_sigint,
        )
    while not list(tmp_path.glob("out/fits/[!.]*.npz")) and process.poll() is None:
        time.sleep(0.02)
    process.send_signal(getattr(signal, name))
    _, errors = process.communicate(timeout=60)  # Waits for the workers too.
    assert process.returncode != 0
    assert name == "SIGKILL" or "Traceback" not in errors
    with pytest.raises(EegdriveError, match="no finished benchmark"):
        Results.load(tmp_path / "out")

    model = f"{tmp_path / 'plugin.py'}:Slow"
    resumed, fresh = run_benchmark(model), benchmark(study_bids, model, **OPTIONS)
    assert 0 < resumed.provenance.fits["reused"] < 5 * FIT_COUNT
    pd.testing.assert_frame_equal(resumed.predictions, fresh.predictions, check_exact=True)


def test_concurrent_runs_in_one_directory(study_bids, tmp_path):
    processes = [
        subprocess.Popen([*build_command(study_bids, tmp_path), "--seed", seed]) for seed in "01"
    ]
    assert [process.wait() for process in processes] == [0, 0]
    results = Results.load(tmp_path / "out")
    assert set(results.predictions["seed"]) == set(results.provenance.seeds)
    assert len(results.predictions) == results.summary["n_windows"].sum()
