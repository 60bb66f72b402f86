import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

from eegdrive_bids import (
    EegdriveError,
    fetch_dataset,
    load_features,
    pack_dataset,
    validate_dataset,
)
from eegdrive_bids.core.files import hash_file
from eegdrive_bids.workflows.datasets import resolve_dataset


def test_resolving_directory_imports_no_heavy_module(tmp_path):
    (tmp_path / "dataset_description.json").touch()
    code = (
        "import sys; from eegdrive_bids.workflows.datasets import resolve_dataset;"
        "assert str(resolve_dataset(sys.argv[1])) == sys.argv[1];"
        "print(*{'numpy', 'pydantic', 'pooch'} & set(sys.modules));"
        "import eegdrive_bids.catalog.registry, eegdrive_bids.catalog.fetch;"
        "print(*{'numpy', 'mne', 'pooch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path]).split() == []


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("egmat", "Did you mean 'eegmat'"),
        ("my-stdy", "Did you mean 'my-study'"),
        ("my-study/bid", "no directory my-study.bid. Did you mean 'bids'"),
        ("nowhere/bids", "There is no directory"),
        ("drive.edf", "is a file"),
        ("s3://bucket/study", "a URL starts with"),
        ("seed", r"(?s)bcmi\.sjtu\.edu\.cn.*eegdrive convert DIRECTORY .* --recipe seed$"),
        ("SEED_IV", r"(?s)bcmi\.sjtu\.edu\.cn.*--recipe seed-iv$"),
        ("cl-drive", r"(?s)10\.5683/SP3/JJ2YZZ.*--recipe cl-drive$"),
    ],
)
def test_unavailable_dataset_error_message(name, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my-study" / "bids").mkdir(parents=True)
    (tmp_path / "drive.edf").touch()
    for function in (resolve_dataset, fetch_dataset):
        with pytest.raises(EegdriveError, match=message):
            function(name)


def test_real_dataset_round_trip_with_partial_fetch(eegmat_bids, eegdrive, tmp_path):
    packed = eegdrive("pack", eegmat_bids, tmp_path / "site")
    location = re.search('"(ADDRESS.*)"', packed.stdout)[1].replace(
        "ADDRESS", str(tmp_path / "site")
    )
    fetched = eegdrive("fetch", location, "--subjects", "00,05", "--out", tmp_path / "bids")
    assert fetched.returncode == 0, fetched.stderr
    assert not validate_dataset(tmp_path / "bids").errors

    local, remote = (load_features(x, subject="05") for x in (eegmat_bids, location))
    assert len(local) == len(remote) == 24
    np.testing.assert_array_equal(local[23][0], remote[23][0])

    fetch_dataset(location, tmp_path / "bids")
    assert hash_files(tmp_path / "bids") == hash_files(eegmat_bids)


def hash_files(root):
    records = (".eegdrive-fetch.json", "eegdrive-written.json")
    paths = [path for path in root.rglob("*") if path.is_file() and path.name not in records]
    return {path.relative_to(root): hash_file(path) for path in paths}


def test_text_deleted_from_dataset_is_not_packed(eegmat_bids, tmp_path):
    root = shutil.copytree(eegmat_bids, tmp_path / "bids", ignore=shutil.ignore_patterns("*.eeg"))
    description = root / "dataset_description.json"
    description.write_text(description.read_text("utf-8").replace("Tukaev", "T."), "utf-8")
    site = pack_dataset(root, tmp_path / "site").parent
    assert not any(b"Tukaev" in path.read_bytes() for path in site.iterdir())
