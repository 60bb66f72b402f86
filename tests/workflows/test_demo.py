import shutil
from pathlib import Path

import pytest

from eegdrive_bids import EegdriveError, fetch_dataset, run_demo
from eegdrive_bids.workflows import demo

STORED = Path(__file__).parents[1] / "stored" / "v1"


@pytest.mark.parametrize("origin", ["converted", "fetched"])
def test_other_dataset_in_bids_directory_needs_overwrite(origin, tmp_path, monkeypatch):
    bids_root = tmp_path / "bids"
    if origin == "converted":
        shutil.copytree(STORED / "bids", bids_root)
    else:
        fetch_dataset(STORED / "packed", bids_root)
    with pytest.raises(EegdriveError, match="was not written by `eegdrive demo`"):
        run_demo(tmp_path)
    assert not list(tmp_path.glob("study/*"))

    def interrupt_pretraining(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(demo, "_SUBJECT_COUNT", 1)
    monkeypatch.setattr(demo, "_PRETRAINING_SUBJECT_COUNT", 1)
    monkeypatch.setattr(demo, "pretrain", interrupt_pretraining)
    with pytest.raises(KeyboardInterrupt):
        run_demo(tmp_path, overwrite=True)
    assert [path.name for path in bids_root.glob("sub-*")] == ["sub-P01"]
    assert len(list(bids_root.glob("sub-P01/ses-*/eeg/*.eeg"))) == 6
    assert len(list(bids_root.glob("sourcedata/withdrawn/1/sub-*/eeg/*.eeg"))) == 2


@pytest.mark.parametrize(
    "name",
    ["results/report.html", "encoder.safetensors", "pretraining/study/ratings.csv", "bids/README"],
)
def test_every_output_is_checked_before_the_first_step(tmp_path, name):
    path = tmp_path / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("user data")
    with pytest.raises(EegdriveError, match="exists and was not written"):
        run_demo(tmp_path)
    assert [file for file in tmp_path.rglob("*") if file.is_file()] == [path]
