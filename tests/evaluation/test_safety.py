"""Default settings lose no file, reuse no stale fit, leak no path and blame no model wrongly."""

import errno
import logging
import shutil
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from safetensors.numpy import save_file

from eegdrive_bids import EegdriveError, Results, benchmark, check_model
from eegdrive_bids.evaluation import runner, store
from eegdrive_bids.models.adapters import EstimatorAdapter
from eegdrive_bids.report import page
from eegdrive_bids.workflows import benchmarking

V1 = Path(__file__).parents[1] / "stored" / "v1"
PLUGIN = """
import os, subprocess, sys, time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
import safetensors.numpy
from sklearn.linear_model import LogisticRegression
CACHE = []
def get_path():
    return Path(bytes.fromhex({path!r}).decode())  # Invisible to the search for path strings.
{top_level}
class Model(LogisticRegression):
    def fit(self, X, y):
        {statement}
        return super().fit(X, y)
"""


@pytest.fixture
def bids_root(tmp_path):
    return shutil.copytree(V1 / "bids", tmp_path / "bids")


@pytest.fixture
def run_benchmark(bids_root, tmp_path, monkeypatch):
    monkeypatch.setattr(page, "write_report", Mock())

    def run(models="logistic", dataset=bids_root, **options):
        return benchmark(dataset, models, **{"out": tmp_path / "out", "jobs": 1} | options)

    return run


@pytest.fixture
def write_plugin(tmp_path):
    def write(statement="pass", top_level=""):
        (tmp_path / "data").mkdir()
        path = bytes(tmp_path / "data" / "weights").hex()
        text = PLUGIN.format(path=path, statement=statement, top_level=top_level)
        (tmp_path / "plugin.py").write_text(text)
        return f"{tmp_path / 'plugin.py'}:Model"

    return write


@pytest.mark.parametrize(
    ("statement", "top_level", "jobs"),
    [
        ("get_path().read_bytes()", "", 1),
        ("get_path().read_bytes()", "", 2),
        ("pass", "get_path().read_bytes()", 1),
        ("ThreadPoolExecutor().submit(get_path().read_bytes).result()", "", 1),
        ("CACHE or CACHE.append(get_path().read_bytes())", "", 1),
        ("os.listdir(get_path().parent)", "", 1),
        ("try: open(get_path().with_suffix('.new')).close()\n        except OSError: pass", "", 1),
        ("safetensors.numpy.load_file(Path(__file__).parent / 'data/weights')", "", 1),
    ],
    ids=["fit", "worker", "import", "thread", "cached", "listing", "missing", "native"],
)
def test_changed_data_file_invalidates_every_fit(
    run_benchmark, write_plugin, tmp_path, statement, top_level, jobs
):
    model, weights = write_plugin(statement, top_level), tmp_path / "data" / "weights"
    save_file({"weight": np.zeros(1)}, weights)
    first = run_benchmark(model, jobs=jobs)
    assert not first.failures
    assert run_benchmark(model, jobs=jobs).provenance.fits["trained"] == 0
    save_file({"weight": np.ones(1)}, weights)
    weights.with_suffix(".new").touch()
    fold_count = first.scores["subject"].nunique()
    assert run_benchmark(model, jobs=jobs).provenance.fits["trained"] == fold_count
    for path in (tmp_path / "out").rglob("*.*"):
        assert not any(
            str(tmp_path).encode(encoding) in path.read_bytes()
            for encoding in ("utf-8", "utf-32-le")
        )


def test_file_cached_by_a_factory_invalidates_every_fit(run_benchmark, write_plugin, tmp_path):
    factory = (
        "import functools\n"
        "@functools.cache\n"
        "def read_weights(): return get_path().read_bytes()\n"
        "def build_model(n_features): return read_weights() and LogisticRegression()"
    )
    model = write_plugin(top_level=factory).replace(":Model", ":build_model")
    (tmp_path / "data" / "weights").write_text("1")
    assert not run_benchmark(model).failures
    (tmp_path / "data" / "weights").write_text("2")
    assert run_benchmark(model).provenance.fits["trained"] > 0


def test_fit_with_subprocess_is_not_reused(run_benchmark, write_plugin):
    model = write_plugin("subprocess.run([sys.executable, '-V'], capture_output=True)")
    run_benchmark(model)
    assert run_benchmark(model).provenance.fits["trained"] > 0


def test_code_digest_covers_nested_modules(tmp_path, monkeypatch):
    module = tmp_path / "load" / "nested" / "module.py"
    module.parent.mkdir(parents=True)
    monkeypatch.setattr(store, "__file__", str(tmp_path / "evaluation" / "store.py"))
    module.write_text("a = 1")
    before = store.hash_package_source.__wrapped__()
    module.write_text("a = 2")
    assert store.hash_package_source.__wrapped__() != before


@pytest.mark.parametrize("call", ["sys.exit(0)", "os._exit(0)"])
@pytest.mark.parametrize(
    ("location", "jobs"), [("statement", 1), ("statement", 2), ("top_level", 1)]
)
def test_exiting_plugin_is_a_failed_model(run_benchmark, write_plugin, call, location, jobs):
    model = write_plugin(**{location: call})
    results = run_benchmark([model, "logistic"], jobs=jobs)
    assert list(results.failures) == ["plugin.py:Model"]
    assert "logistic" in set(results.summary["model"])
    if jobs == 1:
        with pytest.raises(EegdriveError, match=r"SystemExit|exited"):
            check_model(model)


def test_blocked_fit_is_named_while_it_runs(run_benchmark, write_plugin, monkeypatch, caplog):
    monkeypatch.setattr(runner, "_LONG_RUNNING_SECONDS", 0.01)
    monkeypatch.setattr(runner.logger, "propagate", True)
    monkeypatch.setattr(sys, "captured_log", caplog, raising=False)
    caplog.set_level(logging.INFO, "eegdrive_bids")
    condition = "'Model is still running' in sys.captured_log.text or time.sleep(0.01)"
    assert not run_benchmark(write_plugin(f"assert any({condition} for _ in range(999))")).failures


def test_full_disk_is_not_a_model_failure(run_benchmark, monkeypatch):
    error = OSError(errno.ENOSPC, "No space left on device")
    monkeypatch.setattr(store, "write_atomically", Mock(side_effect=error))
    with pytest.raises(EegdriveError, match=r"Cannot store a fit.*No space left"):
        run_benchmark()


def test_failed_baseline_ends_the_run(run_benchmark, monkeypatch, tmp_path):
    monkeypatch.setattr(EstimatorAdapter, "fit", Mock(side_effect=RuntimeError))
    with pytest.raises(EegdriveError, match="The baseline majority failed"):
        run_benchmark()
    assert not (tmp_path / "out" / "summary.csv").exists()


def test_failure_message_has_no_absolute_path(run_benchmark, write_plugin):
    (message,) = run_benchmark(write_plugin("get_path().read_bytes()")).failures.values()
    assert "No such file or directory: 'weights'" in message


@pytest.mark.parametrize(
    "name", ["comparisons.csv", "provenance.json", "report.html", "figures/figure-06.png"]
)
def test_user_file_is_refused_before_filtering(run_benchmark, tmp_path, monkeypatch, name):
    path = tmp_path / "out" / name
    path.parent.mkdir(parents=True)
    path.write_text("user data")
    monkeypatch.setattr(benchmarking, "open_windowed_dataset", Mock(side_effect=AssertionError))
    with pytest.raises(EegdriveError, match=f"{name} exists and was not written"):
        run_benchmark()
    assert path.read_text() == "user data"


def test_edited_table_needs_overwrite_and_user_files_remain(run_benchmark, tmp_path):
    results, out = run_benchmark(), tmp_path / "out"
    for name in ("scores.csv", "fits/notes.npz", "fits/.lock"):
        (out / name).write_text("user data")
    for write in (run_benchmark, lambda: results.save(out)):
        with pytest.raises(EegdriveError, match=r"scores\.csv was modified"):
            write()
    run_benchmark(overwrite=True)
    Results.load(out).save(out)
    assert run_benchmark().provenance.fits["trained"] == 0
    assert (out / "fits/notes.npz").read_text() == (out / "fits/.lock").read_text() == "user data"


@pytest.mark.parametrize("origin", ["current", "v1", "saved"])
def test_results_belong_to_their_dataset(run_benchmark, bids_root, tmp_path, origin):
    out = tmp_path / "out"
    if origin == "current":
        run_benchmark()
    elif origin == "v1":
        shutil.copytree(V1 / "results", out)
    else:
        Results.load(V1 / "results").save(out)
    other = shutil.copytree(bids_root, tmp_path / "other")  # The same name, labels and ratings.
    for path in other.rglob("*.eeg"):
        (2 * np.fromfile(path, "<f4")).tofile(path)
    with pytest.raises(EegdriveError, match="another dataset"):
        run_benchmark(dataset=other)
    with pytest.raises(EegdriveError, match="another dataset"):
        run_benchmark(dataset=other, out=None).save(out)
    moved = bids_root.rename(tmp_path / "moved")
    channels = Results.load(out).study.channels[:2]
    assert "riemann" in run_benchmark("riemann", moved, channels=channels).provenance.models
    run_benchmark(dataset=other, overwrite=True)
    with pytest.raises(EegdriveError, match="another dataset"):
        run_benchmark(dataset=moved)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "model", ["logistic(C=1)", "sklearn.svm:SVC(C=10, input='log_band_power')"]
)
def test_documented_models_do_not_warn(run_benchmark, model):
    assert not run_benchmark(model).failures


def test_results_save_expands_the_home_directory(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    Results.load(V1 / "results").save("~/saved")
    assert (tmp_path / "saved" / "summary.csv").is_file()
    assert Results.load("~/saved").provenance.dataset == "Stored sample"
