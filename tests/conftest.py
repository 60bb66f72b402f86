import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")
# Tests share the cores, and OpenMP threads that spin while they wait would starve each other.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


@pytest.fixture(scope="session", autouse=True)
def _isolate_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EEGDRIVE_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(scope="session")
def test_data():
    """The directory of public files that docs/contributing.md describes."""
    directory = os.environ.get("EEGDRIVE_TEST_DATA")
    if not directory:
        pytest.skip("set EEGDRIVE_TEST_DATA to the directory of public test files")
    if not Path(directory).is_dir():
        pytest.fail(f"EEGDRIVE_TEST_DATA={directory} is not a directory")
    return Path(directory)


@pytest.fixture
def unpack_test_data(test_data, tmp_path):
    """Unpack a dataset that is stored as an archive per subject, and return its directory."""

    def unpack(name):
        directory = tmp_path / name
        shutil.copytree(test_data / name, directory, ignore=shutil.ignore_patterns("*.tar.xz"))
        directory.chmod(0o755)
        for archive in sorted((test_data / name).glob("*.tar.xz")):
            shutil.unpack_archive(archive, directory)
        return directory

    return unpack


@pytest.fixture(scope="session")
def eegdrive():
    """Run the real command in a new process."""

    def run(*arguments, **options):
        command = [sys.executable, "-m", "eegdrive_bids", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, encoding="utf-8", **options)

    return run


@pytest.fixture(scope="session")
def study_folder(tmp_path_factory):
    """A small simulated study directory. Shared: copy it before changing it."""
    from eegdrive_bids import simulate_study

    directory = tmp_path_factory.mktemp("simulated") / "study"
    simulate_study(directory, subjects=4, minutes=4, seed=0)
    return directory


@pytest.fixture(scope="session")
def study_bids(study_folder):
    """The BIDS dataset of `study_folder`. Shared: copy it before changing it."""
    from eegdrive_bids import convert_study

    convert_study(study_folder, study_folder.parent / "bids")
    return study_folder.parent / "bids"


@pytest.fixture(scope="session")
def eegmat_bids(test_data, tmp_path_factory):
    """The 18 real eegmat subjects as a BIDS dataset. Shared: copy it before changing it."""
    from eegdrive_bids import convert_study

    root = tmp_path_factory.mktemp("eegmat") / "bids"
    convert_study(test_data / "eegmat", root, recipe="eegmat")
    return root
