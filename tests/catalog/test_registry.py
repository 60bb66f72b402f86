import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from eegdrive_bids import fetch_dataset, list_available, load_features
from eegdrive_bids.catalog.base import RemoteFile
from eegdrive_bids.catalog.registry import BUILTIN_DATASETS, find_entry, plan_recipe
from eegdrive_bids.core.errors import EegdriveError
from eegdrive_bids.core.files import hash_file


def test_file_lists_match_published_checksums(test_data):
    sums = (test_data / "eegmat" / "SHA256SUMS.txt").read_text().splitlines()
    eegmat = BUILTIN_DATASETS["eegmat"].remote_files
    assert {f"{file.checksum} {file.name}" for file in eegmat} == {
        f"sha256:{line}" for line in sums if line.endswith(".edf")
    }
    manifest = (test_data / "sadt" / "manifest.tsv").read_text().splitlines()[:62]
    sizes = (test_data / "sadt" / "sizes.tsv").read_text().splitlines()[:62]
    manifest, sizes = (
        [line for line in lines if "s04_" not in line] for lines in (manifest, sizes)
    )
    sadt = BUILTIN_DATASETS["sadt"].remote_files
    assert [f"{file.url}\t{file.name}\t{file.checksum[4:]}" for file in sadt] == manifest
    assert [f"{file.name}\t{file.size}" for file in sadt] == sizes


@pytest.mark.parametrize("name", ["eegmat", "sadt"])
def test_every_remote_file_has_a_subject(name):
    subjects = {file.subject for file in BUILTIN_DATASETS[name].remote_files}
    assert None not in subjects
    assert len(subjects) == BUILTIN_DATASETS[name].subject_count


@pytest.mark.parametrize("name", BUILTIN_DATASETS)
def test_recipe_with_empty_directory(name, tmp_path):
    with pytest.raises(EegdriveError, match="contains no file like"):
        plan_recipe(name, tmp_path)


def test_misspelled_recipe_suggestion(tmp_path):
    with pytest.raises(EegdriveError, match="Did you mean 'cl-drive'"):
        plan_recipe("cldrive", tmp_path)


def test_duplicate_recording_is_rejected(tmp_path):
    for directory in "ab":
        (tmp_path / directory).mkdir()
        (tmp_path / directory / "Subject00_1.edf").touch()
    with pytest.raises(EegdriveError, match="are the same recording"):
        plan_recipe("eegmat", tmp_path)


@pytest.fixture
def installed_plugin(tmp_path, monkeypatch):
    """Install the manual's example, an invalid entry point, and one with a built-in name."""
    manual = (Path(__file__).parents[2] / "docs" / "datasets.md").read_text("utf-8")
    (tmp_path / "my_dataset.py").write_text(
        re.search(r"(?s)# my_dataset.py\n.*?(?=```)", manual)[0]
    )
    metadata = tmp_path / "my_dataset-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: my-dataset\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(
        "[eegdrive_bids.datasets]\nMy_Dataset = my_dataset:ENTRY\n"
        "invalid = my_dataset:build_plan\neegmat = my_dataset:ENTRY\n"
    )
    monkeypatch.syspath_prepend(tmp_path)


@pytest.fixture
def source(tmp_path):
    directory = shutil.copytree(Path(__file__).parents[1] / "stored/v1/study", tmp_path / "source")
    (directory / "P01_raw.fif").rename(directory / "01_rest_raw.fif")
    (directory / "P02_raw.fif").rename(directory / "01_task_raw.fif")
    return directory


def test_entry_point_dataset_with_remote_files(installed_plugin, source, monkeypatch):
    files = [
        RemoteFile(path.name, f"sha256:{hash_file(path)}", path.stat().st_size, str(path), "01")
        for path in source.glob("*.fif")
    ]
    monkeypatch.setattr("my_dataset.ENTRY", replace(find_entry("my-dataset"), remote_files=files))
    monkeypatch.delenv("EEGDRIVE_MIRROR")
    assert len(list(fetch_dataset("my-dataset").glob("sub-01/eeg/*.eeg"))) == 2


def test_entry_point_dataset_converts_and_loads(
    source, installed_plugin, tmp_path, convert_with_recipe, home
):
    with pytest.raises(EegdriveError, match="--recipe my-dataset"):
        fetch_dataset("my-dataset")
    shutil.copytree(convert_with_recipe(source, "my-dataset"), home / "datasets" / "my-dataset")
    assert "CC0-1.0" in (tmp_path / "bids" / "dataset_description.json").read_text()
    windows = load_features("my-dataset", "cognitive_load").get_metadata()
    assert set(zip(windows["task"], windows["target"], strict=True)) == {("rest", 0), ("task", 1)}


def test_invalid_entry_point_does_not_affect_other_datasets(installed_plugin, caplog):
    datasets = list_available()["datasets"].set_index("name")
    assert list(datasets.index) == [*BUILTIN_DATASETS, "my-dataset"]
    assert datasets["license"]["eegmat"] == "ODC-By-1.0"
    assert "my_dataset:build_plan" in caplog.text
    with pytest.raises(EegdriveError, match="expected a CatalogEntry, got function"):
        fetch_dataset("invalid")
