"""The output rule, through each command that writes a single file."""

import shutil
from pathlib import Path

import pytest

import eegdrive_bids as eegdrive
from eegdrive_bids import EegdriveError
from eegdrive_bids.core.outputs import OutputGuard

STORED = Path(__file__).parents[1] / "stored" / "v1"
COMMANDS = {
    "features": lambda bids, out, **options: eegdrive.write_features(bids, out, **options),
    "train": lambda bids, out, **options: eegdrive.train(
        bids, "logistic", "fatigue", out, **options
    ),
    "pretrain": lambda bids, out, **options: eegdrive.pretrain(bids, out, epochs=1, **options),
    "predict": lambda bids, out, **options: eegdrive.predict(
        STORED / "bundle.zip", next(bids.glob("sub-P01/eeg/*.vhdr")), out, **options
    ),
}


@pytest.fixture
def other_bids(tmp_path):
    """The stored dataset, with the same name, labels and ratings but other samples."""
    bids_root = shutil.copytree(STORED / "bids", tmp_path / "other")
    for path in bids_root.rglob("*.eeg"):
        samples = path.read_bytes()
        path.write_bytes(samples[len(samples) // 2 :] + samples[: len(samples) // 2])
    return bids_root


@pytest.mark.parametrize("command", COMMANDS)
def test_only_own_unmodified_output_is_replaced(command, other_bids, tmp_path):
    run, out = COMMANDS[command], tmp_path / "out.csv"
    out.write_text("ratings")
    with pytest.raises(EegdriveError, match=r"out\.csv exists and was not written by.*--overwrite"):
        run(STORED / "bids", out)
    assert out.read_text() == "ratings"

    run(STORED / "bids", out, overwrite=True)
    run(shutil.copytree(STORED / "bids", tmp_path / "moved"), out)
    written = out.read_bytes()
    with pytest.raises(EegdriveError, match="another dataset"):
        run(other_bids, out)
    other_command = COMMANDS["train" if command == "features" else "features"]
    with pytest.raises(EegdriveError, match="was not written by"):
        other_command(STORED / "bids", out)
    assert out.read_bytes() == written

    out.write_bytes(written + b"note")
    with pytest.raises(EegdriveError, match="was modified"):
        run(STORED / "bids", out)
    assert out.read_bytes() == written + b"note"


def test_predict_keeps_image_with_same_stem(tmp_path):
    (tmp_path / "drive[1].png").write_text("photo")
    with pytest.raises(EegdriveError, match=r"drive\[1\]\.png exists"):
        COMMANDS["predict"](STORED / "bids", tmp_path / "drive[1].csv")
    assert [path.name for path in tmp_path.iterdir()] == ["drive[1].png"]


def test_file_created_during_work_is_kept(tmp_path):
    guard = OutputGuard.for_file(tmp_path / "out", "train")
    (tmp_path / "out").write_text("notes")
    with pytest.raises(EegdriveError, match="not replaced"), guard.write_file("out") as temporary:
        temporary.write_text("model")
    assert (tmp_path / "out").read_text() == "notes"


def test_remove_stale_files_keeps_modified_ones(tmp_path):
    def write_files(*names):
        guard = OutputGuard(tmp_path, ["*.txt"], "report", overwrite=True)
        for name in names:
            with guard.write_file(name) as temporary:
                temporary.write_text(name)
        guard.remove_stale_files()

    write_files("a.txt", "b.txt", "c.txt")
    (tmp_path / "b.txt").write_text("edited")
    write_files("c.txt")
    assert sorted(path.name for path in tmp_path.glob("*.txt")) == ["b.txt", "c.txt"]
