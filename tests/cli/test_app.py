import inspect
import subprocess
import sys
from importlib.metadata import version

import pytest
import typer

import eegdrive_bids
from eegdrive_bids.cli.app import app


@pytest.mark.parametrize("name", eegdrive_bids.__all__)
def test_public_name_has_docstring_and_signature(name):
    value = getattr(eegdrive_bids, name)
    assert value.__doc__
    if inspect.isfunction(value):
        assert "Examples" in value.__doc__
        assert [
            name for name in inspect.signature(value).parameters if name not in value.__doc__
        ] == []


def test_version(eegdrive):
    assert eegdrive("--version").stdout == f"eegdrive-bids {version('eegdrive-bids')}\n"


@pytest.mark.parametrize("command", typer.main.get_command(app).commands.values(), ids=str)
def test_command_help_has_example_and_describes_options(command):
    assert f"Example: eegdrive {command.name}" in command.epilog
    assert all(parameter.help for parameter in command.params)


def test_help_imports_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "eegdrive_bids", "benchmark", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "typer" in imported
    assert imported.isdisjoint({"numpy", "pandas", "mne", "torch"})


def test_list_names_datasets_models_and_suites(eegdrive):
    process = eegdrive("list")
    for text in ("eegmat", "ODC-By", "seed-iv", "recommended", "braindecode:", "paper", "quick"):
        assert text in process.stdout


def test_failed_model_sets_exit_status(eegdrive, study_bids, tmp_path):
    (tmp_path / "mine.py").write_text("def broken():\n    raise ValueError('no luck')\n")
    models = ["--model", "mine.py:broken", "--model", "logistic"]
    process = eegdrive("benchmark", study_bids, *models, "--target", "valence", cwd=tmp_path)
    assert process.returncode == 1
    assert "FAILED: mine.py:broken: ValueError: no luck (line 2, in broken)" in process.stdout
    assert "SYNTHETIC" in process.stdout
    assert "Traceback" not in process.stderr
    assert "Warning" not in process.stderr
    assert process.stdout.splitlines()[-1].endswith("report.html")
    assert "logistic" in (tmp_path / "results" / "summary.csv").read_text()


def test_missing_checkpoint_is_reported_before_missing_dataset(eegdrive, tmp_path):
    process = eegdrive("benchmark", "no-such-directory", "--suite", "paper", cwd=tmp_path)
    assert process.returncode == 1
    assert "eegdrive pretrain" in process.stderr
    assert "Traceback" not in process.stderr
    assert not list(tmp_path.iterdir())


def test_package_in_working_directory_reaches_workers(study_bids, tmp_path):
    (tmp_path / "lab").mkdir()
    (tmp_path / "lab" / "__init__.py").write_text("")
    (tmp_path / "lab" / "base.py").write_text(
        "from sklearn.svm import SVC\nclass Base(SVC):\n    pass\n"
    )
    (tmp_path / "lab" / "nets.py").write_text(
        "from .base import Base\nclass Mine(Base):\n    pass\n"
    )
    options = ["--model", "lab.nets:Mine", "--target", "valence", "--jobs", "2"]
    # -P leaves the working directory off the path, as the installed command does.
    command = [sys.executable, "-P", "-m", "eegdrive_bids", "benchmark", study_bids, *options]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout
    assert "lab.nets:Mine" in process.stdout
