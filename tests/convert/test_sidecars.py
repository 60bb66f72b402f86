"""Events, order tables and sidecars, and their privacy."""

import json

import pytest

from eegdrive_bids import EegdriveError
from eegdrive_bids.bids.metadata import read_dataset_metadata
from tests.convert.lab import HEADER, HIGH, LOW, P02, SHEET, read_contents, remove_source
from tests.readers.vendor_files import export_recording, generate_nanovolts


def test_ratings_triggers_and_order(lab):
    lab.record("P01_autonomous_low", 0)
    lab.convert()
    assert lab.read_rows(f"{LOW}_events.tsv") == [
        "0 2 rated_interval 1 2",
        "1 0 trigger_7 n/a n/a",
        "2 2 rated_interval 3 n/a",
    ]
    assert lab.read_rows("sub-P01_ses-active_scans.tsv") == [
        f"eeg/{HIGH}_eeg.vhdr 1",
        f"eeg/{LOW}_eeg.vhdr 2",
    ]
    assert lab.read_rows("sub-P01_sessions.tsv") == ["ses-active 2", "ses-autonomous 1"]
    assert lab.read_rows("sub-P02_sessions.tsv") == ["ses-autonomous 1"]
    assert list(read_dataset_metadata(lab.bids).scales) == ["cognitive_load", "fatigue"]


def test_order_column_overrides_start_times(lab):
    lab.write("ratings.csv", f"order,{HEADER}1,P01,active,low,0:02,1,1\n2,P01,active,high,0:02,,\n")
    lab.convert()
    assert lab.read_table("sub-P01_ses-active_scans.tsv")["order"].tolist() == ["2", "1"]
    assert lab.read_rows(f"{HIGH}_events.tsv") == ["0 2 rated_interval n/a n/a"]


def test_equal_anonymized_dates_give_no_order(empty_lab):
    for name in ("low", "high"):
        export_recording(
            empty_lab.source / f"P1_{name}.edf", annotations=[(len(name) / 2, 0, "go")]
        )
    empty_lab.configure(recordings="{subject}_{complexity}.edf", ratings=None, start_marker="go")
    empty_lab.convert()
    assert empty_lab.read_table("*_scans.tsv")["order"].tolist() == ["n/a", "n/a"]


def test_device_metadata(lab):
    lab.configure("[sidecar]\nManufacturersModelName = 'Prototype'")
    lab.convert()
    sidecar = json.loads(lab.find_path(f"{LOW}_eeg.json").read_text())
    assert (sidecar["Manufacturer"], sidecar["ManufacturersModelName"]) == (
        "Neuroelectrics",
        "Prototype",
    )
    assert sidecar["SoftwareVersions"] in next(lab.source.rglob("*.info")).read_text()
    assert set(lab.read_table(f"{LOW}_channels.tsv")["high_cutoff"]) == {"n/a"}


def test_sidecar_states_measured_line_frequency(lab, caplog):
    lab.record("P01_active_low", eeg=generate_nanovolts(line_frequency=50))
    lab.convert()
    sidecars = [json.loads(lab.find_path(f"{name}_eeg.json").read_text()) for name in (LOW, HIGH)]
    assert [sidecar["PowerLineFrequency"] for sidecar in sidecars] == [50, 60]
    assert "line noise at 50 Hz" in caplog.text


def test_dataset_contains_no_private_text(lab):
    def add_personal_data(raw):
        raw.info["subject_info"] = {"first_name": "Ignatius", "last_name": "Okonkwo"}
        raw.info["experimenter"] = raw.info["description"] = "Thaddeus"

    texts = ["Okonkwo sneezed", "Brake", "BAD Okonkwo moved", "Okonkwo sneezed", "20260330"]
    annotations = [(0.5 * n, 0.5 * ("BAD" in text), text) for n, text in enumerate(texts)]
    for number, suffix in enumerate([".edf", ".fif", ".set"], 3):
        export_recording(
            lab.source / f"eeg/Ignatius_P0{number}_active_low{suffix}",
            annotations=annotations,
            edit=add_personal_data,
        )
    lab.record("zebedee_active_low")
    lab.write(
        "participants.csv", "subject,name,age,born,notes\nzebedee,Okonkwo,30,1996-01-02,Thaddeus\n"
    )
    lab.write("ratings.csv", SHEET.replace("\n", ",Thaddeus\n").replace("Thaddeus", "notes", 1))
    pattern = "eeg/*_{subject}_{scenario}_{complexity}"
    keys = {
        "recordings": [pattern + suffix for suffix in (".easy", ".edf", ".fif", ".set")],
        "participants": "participants.csv",
    }
    lab.configure(**keys)
    with pytest.raises(EegdriveError, match="'zebedee' in a file's path may be a name"):
        lab.convert()
    lab.configure('[markers]\nkeep = ["brake"]\n[subjects]\nzebedee = "P09"', **keys)
    lab.convert()

    assert "sub-P09 30" in lab.read_rows("participants.tsv")
    for subject in ("P03", "P04", "P05"):
        types = lab.read_table(f"sub-{subject}_*events.tsv")["trial_type"].tolist()
        assert types == ["marker_1", "brake", "BAD_annotated", "marker_1", "marker_2"]
    dataset_bytes = b"".join(
        name.encode() + (data or b"") for name, data in read_contents(lab.bids).items()
    )
    private_words = (
        "ignatius okonkwo thaddeus zebedee rosalind marguerite 00:07:80 2026 1996 17748 12:36 "
        f"123659 .easy étude {lab.source.parent.name}"
    )
    assert [word for word in private_words.split() if word.encode() in dataset_bytes.lower()] == []


def test_marker_codes_are_stable(empty_lab, tmp_path, monkeypatch):
    lab = empty_lab
    export_recording(lab.source / "P1.edf", annotations=[(1, 0, "brake"), (2, 0, "horn")])
    export_recording(
        lab.source / "P2.fif", annotations=[(1, 0, "horn")], edit=lambda raw: raw.crop(0, 3)
    )
    lab.configure(recordings=["{subject}.edf", "{subject}.fif"], ratings=None)
    lab.convert()
    (lab.source / "P1.edf").unlink()
    export_recording(
        lab.source / "P0.fif",
        annotations=[(1, 0, "lane"), (2, 0, "horn")],
        edit=lambda raw: raw.crop(0, 2.5),
    )
    monkeypatch.setenv("EEGDRIVE_HOME", str(tmp_path / "new_home"))
    lab.convert()
    codes = [lab.read_table(f"sub-P{n}_*events.tsv")["trial_type"].tolist() for n in range(3)]
    assert codes == [["marker_3", "marker_2"], ["marker_1", "marker_2"], ["marker_2"]]


def test_scales_and_ratings_of_recording_without_source(lab):
    lab.convert()
    remove_source(lab, "P02_autonomous_low")
    lab.write("ratings.csv", SHEET.replace("0:04,2,5", "0:04,2,4"))
    with pytest.raises(EegdriveError, match=f"ratings of {P02} changed"):
        lab.convert()
    lab.write("ratings.csv", HEADER + "P01,active,low,0:02,1,\n")
    lab.convert()
    assert list(read_dataset_metadata(lab.bids).scales) == ["cognitive_load", "fatigue"]
    lab.configure("[scales.cognitive_load]\nmin=1\nmax=9\nhigh_from=5")
    with pytest.raises(EegdriveError, match="from 1 to 5, not 1 to 9"):
        lab.convert()
