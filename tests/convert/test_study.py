"""Study designs and drive timing, from study.toml to the dataset."""

import json

import mne
import numpy as np
import pytest
from mne_bids import get_bids_path_from_fname, read_raw_bids

from eegdrive_bids import EegdriveError
from tests.convert.lab import HEADER, HIGH, LOW, SHEET
from tests.readers.vendor_files import SATURATION_NANOVOLTS, export_recording, generate_nanovolts


def test_unrated_recording_is_converted_with_warning(lab, caplog):
    lab.record("P03_active_low")
    assert "sub-P03_ses-active_task-drivelow_run-1" in lab.convert()
    raw = read_raw_bids(get_bids_path_from_fname(lab.find_path("sub-P03*.vhdr")), verbose="warning")
    assert (raw.n_times, list(raw.annotations.description)) == (2000, ["unrated"])
    assert (
        "P03_active_low.easy (sub-P03_ses-active_task-drivelow_run-1) has no ratings" in caplog.text
    )


def test_ratings_stay_aligned_after_lost_samples(lab):
    eeg = generate_nanovolts()
    eeg[1] = SATURATION_NANOVOLTS
    lab.record("P01_active_low", eeg=eeg, dropped=range(250, 500))
    lab.convert()
    assert lab.read_rows(f"{LOW}_events.tsv")[1:] == [
        "0.5 0.5 BAD_lost n/a n/a",
        "2 2 rated_interval 3 n/a",
    ]
    assert lab.read_table(f"{LOW}_channels.tsv")["status"].tolist() == [
        "good",
        "bad",
        "good",
        "good",
    ]
    data = mne.io.read_raw(lab.find_path(f"{LOW}_eeg.vhdr"), verbose="error").get_data()
    np.testing.assert_allclose(data[:, 500:], eeg[:, 500:] * 1e-9, rtol=0, atol=25e-9)


def test_early_end_shortens_last_interval(lab):
    lab.record("P01_active_low", eeg=generate_nanovolts(3.5))
    lab.convert()
    assert lab.read_rows(f"{LOW}_events.tsv")[-1] == "2 1.5 rated_interval 3 n/a"


def test_all_errors_are_reported_before_writing(lab):
    lab.write("ratings.csv", SHEET + "P01,active,high,0:04,9,1\nP01,active,low,0:08,1,1\n")
    lab.record("P02_autonomous_low").write_text("")
    lab.write("participants.csv", "subject,age\nP01,old\n")
    lab.configure(participants="participants.csv", line_frequency=50)
    with pytest.raises(EegdriveError, match="5 errors") as error:
        lab.convert()
    for part in (
        "row 6: cognitive_load is '9'",
        "row 7: minute 0:08 is past the end",
        "P02_autonomous_low.easy is empty",
        "participants.csv, row 2: age is 'old'",
        "Set line_frequency = 60",
    ):
        assert part in str(error.value)
    assert not lab.bids.exists()


def test_custom_scale_without_conditions(empty_lab):
    lab = empty_lab
    export_recording(lab.source / "S-7.bdf")
    lab.write("ratings.csv", "subject,minute,Work load\n7,0:04,9\n")
    lab.configure("[scales.workload]\nmin=1\nmax=9\nhigh_from=5", recordings="{subject}.bdf")
    assert lab.convert() == {"sub-S7_task-drive_run-1": "write"}
    assert lab.read_rows("*_events.tsv") == ["2 2 rated_interval 9"]
    assert len(json.loads(lab.find_path("events.json").read_text())["workload"]["Levels"]) == 9


def test_restarted_drive(lab):
    lab.record("P01_active_high_run2", 25)
    pattern = "eeg/*_{subject}_{scenario}_{complexity}"
    lab.configure(recordings=[f"{pattern}.easy", f"{pattern}_{{run}}.easy"])
    with pytest.raises(EegdriveError, match="Add a run column"):
        lab.convert()
    lab.write("ratings.csv", f"run,{HEADER},P01,active,high,0:02,1,1\n2,P01,active,high,0:02,4,4\n")
    lab.convert()
    assert lab.read_rows("*high_run-1_events.tsv") == ["0 2 rated_interval 1 1"]
    assert lab.read_rows("*high_run-2_events.tsv") == ["0 2 rated_interval 4 4"]
    assert lab.read_table("sub-P01_ses-active_scans.tsv")["order"].tolist() == ["1", "1", "2"]


def test_start_marker(empty_lab):
    lab = empty_lab
    lab.write("ratings.csv", HEADER + "P01,active,low,0:02,1,2\n")
    lab.configure(start_marker=5)
    lab.record("P01_active_low", markers={300: 5, 1900: 5})
    lab.convert()
    assert lab.read_rows(f"{LOW}_events.tsv")[0] == "0.6 2 rated_interval 1 2"
    for markers, message in [({300: 6}, "has no marker 5"), ({10: 5, 700: 5}, "more than once")]:
        lab.record("P01_active_low", markers=markers)
        with pytest.raises(EegdriveError, match=message):
            lab.convert(overwrite=True)
    lab.configure(f"[starts]\n{LOW} = 1.4", start_marker=5)
    lab.convert(overwrite=True)
    assert "1.4 2 rated_interval 1 2" in lab.read_rows(f"{LOW}_events.tsv")


def test_file_with_several_drives(empty_lab):
    lab, eeg = empty_lab, generate_nanovolts(9)
    lab.record("P01_active", eeg=eeg, markers={500: 13, 2000: 11, 2500: 7}, dropped=[3000])
    lab.write("ratings.csv", "".join(SHEET.splitlines(True)[:4]))
    markers = "[drive_markers]\nlow = 11\nmedium = 12\nhigh = 13"
    lab.configure(markers, recordings="eeg/*_{subject}_{scenario}.easy")
    assert list(lab.convert()) == [HIGH, LOW]
    assert lab.read_rows(f"{HIGH}_events.tsv") == [
        "1 2 rated_interval 5 4",
        "1 0 trigger_13 n/a n/a",
    ]
    assert lab.read_rows(f"{LOW}_events.tsv") == [
        "0 2 rated_interval 1 2",
        "0 0 trigger_11 n/a n/a",
        "1 0 trigger_7 n/a n/a",
        "2 2 rated_interval 3 n/a",
        "2 0.002 BAD_lost n/a n/a",
    ]
    assert lab.read_table("*_scans.tsv")["order"].tolist() == ["1", "2"]
    fragments = [
        mne.io.read_raw(lab.find_path(f"{n}_eeg.vhdr"), verbose="error") for n in (HIGH, LOW)
    ]
    eeg[:, 3000] = eeg[:, 2999]
    np.testing.assert_allclose(np.hstack([p.get_data() for p in fragments]), eeg * 1e-9, atol=25e-9)

    lab.write("ratings.csv", HEADER + "P01,active,medium,0:02,1,1\nP01,active,high,0:06,1,1\n")
    with pytest.raises(EegdriveError, match=r"(?s)past the end.*has no marker 12"):
        lab.convert()


@pytest.mark.parametrize(
    ("tables", "keys"),
    [
        ("", {"channel_names": ["O1", "O2", "C3", "C4"]}),
        ('[channels]\nCh1="O1"\nCh2="O2"\nCh3="C3"\nCh4="C4"', {}),
    ],
)
def test_channel_names_for_file_without_header(lab, tables, keys):
    lab.record("P01_active_high").with_suffix(".info").unlink()
    lab.configure(tables, **keys)
    lab.convert()
    assert lab.read_table(f"{HIGH}_channels.tsv")["name"].tolist() == ["O1", "O2", "C3", "C4"]
