import os
import shutil
import tomllib

import numpy as np
import pandas as pd
import pytest

from eegdrive_bids import EegdriveError, simulate_study, write_features
from eegdrive_bids.core.channels import PAPER_CHANNELS
from eegdrive_bids.core.files import hash_file
from eegdrive_bids.simulate.effects import BAND_STARTS
from eegdrive_bids.simulate.latent import simulate_drives


def hash_files(directory):
    return {p.relative_to(directory): hash_file(p) for p in directory.rglob("*") if p.is_file()}


@pytest.fixture
def directory(tmp_path):
    yield tmp_path / "étude 1"
    shutil.rmtree(tmp_path)


def test_study_file_formats(study_folder):
    settings = tomllib.loads((study_folder / "study.toml").read_text("utf-8"))
    assert settings["synthetic"] is True
    assert settings["channels"] == {"EXT": "Fpz"}
    assert len(pd.read_csv(study_folder / "ratings.csv")) == 4 * 2 * 3 * 2

    files = sorted(study_folder.glob("eeg/*_P01_*.easy"))
    drives = simulate_drives(4, 4)[:6]
    assert [f.stem.split("_")[2:] for f in files] == [[d.scenario, d.complexity] for d in drives]
    assert files[0].name[:8] == files[2].name[:8] != files[3].name[:8]
    rows = np.loadtxt(files[0], np.int64, delimiter="\t", max_rows=3)
    info = files[0].with_suffix(".info").read_text("utf-8")
    assert rows.shape == (3, 22)
    assert np.diff(rows[:, -1]).tolist() == [2, 2]
    assert f"(firstEEGtimestamp): {rows[0, -1]}\n" in info
    assert "\tChannel 1: P7\n" in info
    assert "\tChannel 20: EXT\n" in info


def test_band_power_recovers_simulated_gains(study_bids, tmp_path):
    table = write_features(study_bids, tmp_path / "features.csv", subject="P01")
    power = table[[f"{channel}_{band}" for channel in PAPER_CHANNELS for band in BAND_STARTS]]
    measured = np.log(power.to_numpy()).reshape(2, 6, 12, 20, 5).mean(axis=2)
    drives = sorted(simulate_drives(4, 4)[:6], key=lambda drive: (drive.scenario, drive.order))
    expected = np.concatenate([drive.log_gains for drive in drives]).reshape(2, 6, 20, 5)
    # Blinks swamp delta.
    changes = [(x - x.mean(axis=(0, 1)))[..., 1:].ravel() for x in (measured, expected)]
    assert np.corrcoef(*changes)[0, 1] > 0.9


def test_seed_determines_files_and_rerun_replaces_them(directory, eegdrive):
    simulate_study(str(directory), subjects=1, minutes=2, seed=1, jobs=1)
    first = hash_files(directory)
    (directory / "eeg" / ".tmp-left-by-a-kill.easy").touch()
    process = eegdrive("simulate", directory, "--subjects", 1, "--minutes", 3, "--null")
    assert (process.returncode, process.stderr) == (0, "")
    assert "synthetic" in process.stdout
    assert len(hash_files(directory)) == len(first)
    assert not set(hash_files(directory).values()) >= set(first.values())
    simulate_study(directory, subjects=1, minutes=2, seed=1, jobs=2)
    assert hash_files(directory) == first

    (directory / "eeg" / "real.easy").write_text("user data")
    with pytest.raises(EegdriveError, match=r"eeg/real\.easy exists and was not written"):
        simulate_study(directory, subjects=1, minutes=2)
    assert hash_files(directory).items() > first.items()


@pytest.mark.parametrize("name", ["study.toml", "ratings.csv", "eeg/a.easy"])
def test_unrelated_directory_is_unchanged(directory, name):
    (directory / name).parent.mkdir(parents=True)
    (directory / name).write_text("synthetic = true")
    before = hash_files(directory)
    with pytest.raises(EegdriveError, match="was not written"):
        simulate_study(directory)
    with pytest.raises(EegdriveError, match="Cannot write in"):
        simulate_study(directory / name)
    assert hash_files(directory) == before


@pytest.mark.parametrize("is_v1", [False, True])
def test_modified_simulation_needs_overwrite(directory, is_v1):
    simulate_study(directory, subjects=1, minutes=2, seed=1)
    info = next(directory.glob("eeg/*.info"))
    if is_v1:  # Release 0.1.0 wrote the same files, and only their names as its record.
        (directory / ".eegdrive-simulate.jsonl").unlink()
        (directory / ".simulated-v1.txt").write_text(
            "\n".join(p.as_posix() for p in hash_files(directory))
        )
    for path in (directory / "ratings.csv", info):
        original = path.read_bytes()
        path.write_bytes(original + b"edited\n")
        os.utime(path, (4e9, 4e9))
        with pytest.raises(EegdriveError, match=f"{path.name} was modified"):
            simulate_study(directory, subjects=1, minutes=2)
        assert path.read_bytes() == original + b"edited\n"
        path.write_bytes(original)
    simulate_study(directory, subjects=1, minutes=2)
    expected = hash_files(directory)
    (directory / "ratings.csv").write_text("edited")
    simulate_study(directory, subjects=1, minutes=2, overwrite=True)
    assert hash_files(directory) == expected


def test_simulation_with_insufficient_disk_space(directory, monkeypatch):
    usage = shutil.disk_usage(directory.parent)._replace(free=10**9)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(EegdriveError, match=r"12\.1 GB"):
        simulate_study(directory, subjects=33, minutes=10)
    assert not hash_files(directory)
