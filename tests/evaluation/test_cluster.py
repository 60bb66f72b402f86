import subprocess
import sys
from unittest.mock import patch

import pandas as pd
import pytest
from distributed import Client

from eegdrive_bids import EegdriveError, benchmark

PLUGIN = """
import os, pathlib
from sklearn.linear_model import LogisticRegression

class Fragile(LogisticRegression):
    def fit(self, X, y):
        try:
            pathlib.Path("kill-me").unlink()
        except FileNotFoundError:
            return super().fit(X, y)
        os._exit(1)
"""


@pytest.fixture
def scheduler(tmp_path):
    """A scheduler and two workers on loopback, whose directories do not hold the plug-in."""
    dask, file = [sys.executable, "-m", "dask"], tmp_path / "scheduler.json"
    common = ["--scheduler-file", file, "--host", "127.0.0.1", "--no-dashboard"]
    common += ["--dashboard-address", "127.0.0.1:0"]
    commands = {"scheduler": ["scheduler", "--port", "0"]}
    commands |= {name: ["worker", "--nthreads", "1", "--no-nanny"] for name in ("one", "two")}
    processes = {}
    for name, command in commands.items():
        (tmp_path / name).mkdir()
        processes[name] = subprocess.Popen(
            [*dask, *command, *common], cwd=tmp_path / name, stderr=subprocess.DEVNULL
        )
    try:
        with Client(scheduler_file=file, timeout=60, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=60)
            yield client, processes
    finally:
        for process in processes.values():
            process.kill()
            process.wait()


def test_cluster_matches_local_predictions_when_a_worker_exits(scheduler, study_bids, tmp_path):
    client, processes = scheduler
    (tmp_path / "plugin.py").write_text(PLUGIN)
    models = ["riemann", f"{tmp_path / 'plugin.py'}:Fragile", "transformer"]
    options = {"targets": "valence", "epochs": 1, "channels": ["T7", "T8", "Cz"], "device": "cpu"}
    local = benchmark(study_bids, models, jobs=1, **options)

    (tmp_path / "one" / "kill-me").touch()
    remote = benchmark(study_bids, models, scheduler=client.scheduler.address, **options)
    assert [processes[name].poll() for name in ("one", "two")] == [1, None]
    assert not remote.failures
    pd.testing.assert_frame_equal(remote.predictions, local.predictions, check_exact=True)

    second_run = benchmark(study_bids, "riemann", scheduler=client, **options)
    assert second_run.summary.iloc[0]["auc"] == local.summary.iloc[0]["auc"]
    remaining_plugins = client.run(
        lambda dask_worker: [n for n in dask_worker.plugins if "eegdrive" in n]
    )
    assert list(remaining_plugins.values()) == [[]]


def test_fit_reuse_depends_on_the_files_of_every_worker(scheduler, study_bids, tmp_path):
    client, _ = scheduler
    source = PLUGIN.replace(
        'pathlib.Path("kill-me").unlink()', 'open(str(7) + "." + "txt").close()'
    )
    (tmp_path / "plugin.py").write_text(source.replace("os._exit(1)", "return super().fit(-X, y)"))

    def count_trained():
        model, options = f"{tmp_path / 'plugin.py'}:Fragile", {"channels": ["T7", "T8"]}
        results = benchmark(
            study_bids, model, "valence", out=tmp_path / "out", scheduler=client, **options
        )
        return results.provenance.fits["trained"]

    with patch("eegdrive_bids.report.page.write_report"):
        assert (count_trained(), count_trained()) == (40, 0)
        (tmp_path / "two" / "7.txt").touch()
        assert count_trained() == 8


def test_invalid_scheduler_address(study_bids):
    with pytest.raises(EegdriveError, match="No Dask scheduler answers"):
        benchmark(study_bids, "logistic", scheduler="nonsense://127.0.0.1:1")
