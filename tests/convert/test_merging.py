"""Converting again keeps a user's edits."""

import json

import pytest

from eegdrive_bids import validate_dataset
from tests.convert.lab import LOW, SHEET, append_bytes, read_contents, remove_source, replace_bytes
from tests.readers.vendor_files import generate_nanovolts


def test_edits_are_merged(lab):
    def edit_file(name, old, new):
        path = lab.find_path(name)
        path.write_text(path.read_text("utf-8").replace(old, new, 1), "utf-8")

    lab.convert()
    edit_file("README", "Layout", "Our protocol")
    edit_file("dataset_description.json", '"Name"', '"Funding": ["A grant"], "Name"')
    edit_file(f"{LOW}_eeg.json", '"EEGReference": "n/a"', '"EEGReference": "earlobe"')
    edit_file(f"{LOW}_channels.tsv", "good", "bad")
    edit_file(f"{LOW}_events.tsv", "1\t0\t", "0.5\t0.1\tBAD_blink\tn/a\tn/a\n1\t0\t")
    lab.find_path("participants.tsv").write_text("participant_id\tgroup\nsub-P01\ta\nsub-P02\tb\n")
    (lab.bids / "CHANGES").write_text("1.0.0")
    lab.configure('[sidecar]\nEEGGround = "neck"', name="Renamed")
    lab.record("P03_active_low")
    lab.write("ratings.csv", SHEET.replace("0:02,1,2", "0:02,4,2"))
    for _ in range(2):
        lab.convert()
        assert "Our protocol" in lab.find_path("README").read_text()
        description = json.loads(lab.find_path("dataset_description.json").read_text())
        assert (description["Name"], description["Funding"]) == ("Renamed", ["A grant"])
        sidecar = json.loads(lab.find_path(f"{LOW}_eeg.json").read_text())
        assert (sidecar["EEGReference"], sidecar["EEGGround"]) == ("earlobe", "neck")
        assert lab.read_table(f"{LOW}_channels.tsv")["status"][0] == "bad"
        assert lab.read_rows(f"{LOW}_events.tsv")[:2] == [
            "0 2 rated_interval 4 2",
            "0.5 0.1 BAD_blink n/a n/a",
        ]
        assert lab.read_rows("participants.tsv") == ["sub-P01 a", "sub-P02 b", "sub-P03 n/a"]
        assert lab.find_path("CHANGES").read_text() == "1.0.0"


@pytest.mark.parametrize(
    ("suffix", "data"),
    [
        ("eeg.vmrk", b"Mk9=Comment,blink,5,1,0\n"),
        ("eeg.vhdr", b"; comment\n"),
        ("eeg.eeg", bytes(28)),
        ("eeg.json", b"}"),
        ("channels.tsv", b"\xff"),
        ("events.tsv", b"1\t1\tx\t1\t1\textra\n"),
    ],
)
def test_unmergeable_edit_is_kept_and_named(lab, caplog, suffix, data):
    lab.convert()
    path = lab.find_path(f"{LOW}_{suffix}")
    generated, expected = path.read_bytes(), append_bytes(path, data)
    for _ in range(2):
        caplog.clear()
        lab.convert()
        assert path.read_bytes() == expected
        assert f"{path} is kept" in caplog.text
    lab.convert(overwrite=True)
    assert path.read_bytes() == generated


def test_edited_header_keeps_its_samples(lab, caplog):
    lab.convert()
    append_bytes(lab.find_path(f"{LOW}_eeg.vhdr"), b"; comment\n")
    expected = read_contents(lab.bids)
    lab.record("P01_active_low", 20, generate_nanovolts(channels=3), names=["Cz", "Pz", "Oz"])
    for _ in range(2):
        caplog.clear()
        lab.convert()
        assert read_contents(lab.bids) == expected
        assert f"{LOW} is not updated" in caplog.text
    lab.convert(overwrite=True)
    assert lab.read_table(f"{LOW}_channels.tsv")["name"].tolist() == ["Cz", "Pz", "Oz"]
    assert validate_dataset(lab.bids).errors == []


def test_added_events_with_equal_keys_are_kept(lab):
    lab.convert()
    path = lab.find_path(f"{LOW}_events.tsv")
    replace_bytes(path, b"fatigue\n", b"fatigue\teye\n")
    added = [f"3 0 blink n/a n/a {eye}" for eye in ("left", "right", "right")]
    append_bytes(path, "\n".join(added).replace(" ", "\t").encode())
    lab.write("ratings.csv", SHEET.replace("0:02,1,2", "0:02,4,2"))
    lab.convert()
    assert lab.read_rows(path.name)[0] == "0 2 rated_interval 4 2 n/a"
    assert lab.read_rows(path.name)[3:] == added


def test_conflicting_cell_and_key_are_named_until_resolved(lab, caplog):
    lab.convert()
    events, description = (
        lab.find_path(f"{LOW}_events.tsv"),
        lab.find_path("dataset_description.json"),
    )
    replace_bytes(events, b"interval\t1\t2", b"interval\t5\t2")
    replace_bytes(description, b"Simulator study", b"Edited")
    lab.configure(name="Renamed")
    for fatigue in (3, 4):
        caplog.clear()
        lab.write("ratings.csv", SHEET.replace("0:02,1,2", f"0:02,4,{fatigue}"))
        lab.convert()
        assert lab.read_rows(events.name)[0] == f"0 2 rated_interval 5 {fatigue}"
        assert json.loads(description.read_text())["Name"] == "Edited"
        assert "[cognitive_load] is '5' in your edit and '4' in the study" in caplog.text
        assert f"{description} is kept" in caplog.text
    caplog.clear()
    replace_bytes(events, b"interval\t5", b"interval\t4")
    lab.configure(name="Edited")
    lab.convert()
    assert "is kept" not in caplog.text


@pytest.mark.parametrize("suffix", ["events.tsv", "eeg.eeg", "eeg.vhdr"])
def test_user_file_at_a_new_path_is_kept(lab, caplog, suffix):
    lab.convert()
    path = lab.bids / f"sub-P03/ses-active/eeg/sub-P03_ses-active_task-drivelow_run-1_{suffix}"
    path.parent.mkdir(parents=True)
    path.write_text("user")
    lab.record("P03_active_low", 40)
    for _ in range(2):
        caplog.clear()
        lab.convert()
        assert list(path.parent.iterdir()) == [path]
        assert path.read_text() == "user"
        assert f"{path} is kept" in caplog.text
    lab.convert(overwrite=True)
    assert validate_dataset(lab.bids).errors == []


def test_deleted_column_does_not_block_row_removal(lab, caplog):
    lab.write("participants.csv", "subject,age\nP01,30\nP02,40\n")
    lab.configure(participants="participants.csv")
    lab.convert()
    lab.find_path("participants.tsv").write_text("participant_id\nsub-P01\nsub-P02\n")
    remove_source(lab, "P02_autonomous_low")
    lab.write("ratings.csv", SHEET.rpartition("P02")[0])
    lab.convert(prune=True)
    assert lab.read_rows("participants.tsv") == ["sub-P01"]
    assert "is kept" not in caplog.text
