"""Listing source files, and the labels in their paths."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from eegdrive_bids import EegdriveError, init_study
from eegdrive_bids.convert.discovery import is_identifying
from tests.convert.lab import HEADER
from tests.readers.vendor_files import generate_nanovolts


def test_dangling_link_is_an_error(lab):
    (lab.source / "disk").symlink_to(lab.source / "unmounted")
    with pytest.raises(EegdriveError, match=r"Cannot read .*disk"):
        lab.convert()


@pytest.mark.skipif(sys.platform == "win32", reason="Uses POSIX permissions.")
def test_unreadable_source_directory_is_an_error():
    program = (
        "import os, pathlib, sys\nfrom eegdrive_bids.convert.discovery import list_files\n"
        "os.getuid() or os.setuid(65534)\nlist_files(pathlib.Path(sys.argv[1]))\n"
    )
    with tempfile.TemporaryDirectory() as directory:
        Path(directory).chmod(0o755)
        Path(directory, "eeg").mkdir(mode=0)
        command = [sys.executable, "-c", program, directory]
        stderr = subprocess.run(command, capture_output=True, text=True).stderr
    assert f"EegdriveError: Cannot read {directory}{os.sep}eeg (Permission denied)" in stderr


def test_colliding_files_give_one_short_error(lab):
    for index in range(9):
        path = lab.record("P02_autonomous_low", eeg=generate_nanovolts(line_frequency=50))
        path.rename(path.with_name(f"{index}_P02_autonomous_low.easy"))
    with pytest.raises(EegdriveError, match=r"(?s)1 error:.*7 more are the same drive") as error:
        lab.convert()
    assert len(str(error.value)) < 400


def test_text_recordings_beside_sheets(empty_lab, caplog):
    lab, rows = empty_lab, generate_nanovolts(sfreq=256).T / 1000
    text = "".join(f"{n / 256},{','.join(map(str, row))}\n" for n, row in enumerate(rows))
    lab.write("P01.csv", "timestamps,TP9,AF7,AF8,TP10\n" + text)
    lab.write("ratings.csv", "subject,minute,fatigue\nP01,0:02,1\n")
    lab.write("notes.csv", "date,note\n")
    init_study(lab.source, overwrite=True)
    assert lab.convert() == {"sub-P01_task-drive_run-1": "write"}
    assert "skipped: notes.csv." in caplog.text
    (lab.source / "notes.csv").unlink()
    lab.write("P01.csv", "t,Fz,Cz,Pz,Oz\n" + text)
    tables = "[table]\ntime = 't'\n[channel_types]\nFz = 'eog'"
    lab.configure(tables, recordings="{subject}.csv")
    lab.convert(overwrite=True)
    assert lab.read_table("*_channels.tsv")["type"].tolist() == ["EOG", "EEG", "EEG", "EEG"]


def test_label_privacy_rule():
    ordinary = "P01 S1 sub-03 subject12 participant7 pilot2 ctrl05 1030 level3 day1 2back"
    private = "Firstname7 AB910412 15Jul2023 Jul15 2023-07-15 15.7.23 P01anna Tom2 7mary 20230715"
    for is_subject in (True, False):
        flagged = [
            t for t in f"{ordinary} {private}".split() if is_identifying(t, is_subject=is_subject)
        ]
        assert flagged == private.split()


def test_private_labels_need_a_mapping(empty_lab):
    lab = empty_lab
    lab.record("Firstname7_active_15Jul2023")
    lab.write("ratings.csv", HEADER + "Firstname7,active,15Jul2023,0:02,1,2\n")
    with pytest.raises(EegdriveError, match=r"(?s)'Firstname7'.*\[subjects\].*'15Jul2023'"):
        lab.convert()
    lab.configure('[subjects]\nFirstname7 = "Firstname7"\n[conditions]\n15Jul2023 = "day1"')
    assert list(lab.convert()) == ["sub-Firstname7_ses-active_task-driveday1_run-1"]
    assert lab.read_rows("*_events.tsv") == ["0 2 rated_interval 1 2"]


def test_subject_spellings_in_file_names(lab, caplog):
    lab.record("p01_Active_Medium")
    lab.record("P01-practice")
    assert "sub-P01_ses-active_task-drivemedium_run-1" in lab.convert()
    assert "P01-practice.easy" in caplog.text
    lab.record("P1_autonomous_low")
    with pytest.raises(EegdriveError, match=r"P01 and P1 .* may be the same subject"):
        lab.convert()
