"""Converting is safe to repeat and to interrupt, and never mixes two studies."""

import errno
import gzip
import itertools
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import mne
import pytest
from filelock import FileLock

from eegdrive_bids import EegdriveError, convert_study
from eegdrive_bids.bids.metadata import read_dataset_metadata
from eegdrive_bids.convert.manifest import MANIFEST_FILE, read_manifest
from eegdrive_bids.convert.study import plan_study
from eegdrive_bids.convert.writer import LOCK_FILE, write_plan
from tests.convert.lab import (
    HIGH,
    LOW,
    P02,
    SHEET,
    Lab,
    append_bytes,
    get_mtimes,
    read_contents,
    remove_source,
    replace_bytes,
)

STORED = Path(__file__).parents[1] / "stored"


def test_moved_renamed_compressed_and_extended_study_needs_no_flag(lab, tmp_path, monkeypatch):
    lab.convert()
    monkeypatch.setenv("EEGDRIVE_HOME", str(tmp_path / "new_home"))
    lab.source = lab.source.rename(tmp_path / "moved")
    for path in list(lab.source.rglob("*.easy")):
        path.with_suffix(".easy.gz").write_bytes(gzip.compress(path.read_bytes()))
        path.unlink()
    lab.configure(name="Renamed")
    lab.record("P03_active_low", 40)
    assert sorted(lab.convert().values()) == ["keep", "keep", "keep", "write"]


def test_other_study_is_refused_before_reading(lab, tmp_path):
    lab.convert()
    expected = read_contents(lab.bids)
    other = Lab(tmp_path / "other")
    other.bids = lab.bids
    other.configure(ratings=None)
    path = other.record("P01_active_low", 1)
    path.write_text("Reading this file would raise another error.")
    with pytest.raises(EegdriveError, match="holds another dataset"):
        other.convert()
    other.record("P01_active_low", 1)
    with pytest.raises(EegdriveError, match="would be mixed"):
        other.convert(overwrite=True)
    assert read_contents(lab.bids) == expected
    other.convert(overwrite=True, prune=True)
    convert_study(other.source, tmp_path / "fresh")
    assert read_contents(lab.bids) == read_contents(tmp_path / "fresh")


@pytest.mark.parametrize("is_recipe", [False, True])
def test_fetched_dataset_is_refused(lab, is_recipe):
    lab.convert()
    if is_recipe:
        replace_bytes(lab.bids / MANIFEST_FILE, b'"origin": "study"', b'"origin": "recipe"')
    else:
        (lab.bids / MANIFEST_FILE).unlink()
    expected = read_contents(lab.bids)
    with pytest.raises(EegdriveError, match="--overwrite"):
        lab.convert()
    assert read_contents(lab.bids) == expected


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_stored_dataset_accepts_only_its_study(tmp_path, version):
    study = shutil.copytree(STORED / "v1/study", tmp_path / "study")
    root = shutil.copytree(STORED / version / "bids", tmp_path / "bids")
    other, expected = shutil.copytree(study, tmp_path / "other"), read_contents(root)
    for path in other.glob("*.fif"):
        raw = mne.io.read_raw(path, preload=True, verbose="error")
        raw.apply_function(lambda data: -data).save(path, overwrite=True, verbose="error")
    with pytest.raises(EegdriveError, match="holds another dataset"):
        convert_study(other, root)
    assert read_contents(root) == expected
    convert_study(study, root)
    convert_study(study, tmp_path / "fresh")
    assert read_contents(root) == read_contents(tmp_path / "fresh")
    assert len(read_manifest(root).sources) == 2


def test_version_1_edits_of_newly_generated_values_are_not_conflicts(tmp_path, caplog):
    root = shutil.copytree(STORED / "v1/bids", tmp_path / "bids")
    channels, unedited = sorted(root.rglob("*_channels.tsv"))
    replace_bytes(channels, b"\t0\t", b"\t0.1\t")
    replace_bytes(root / "dataset_description.json", b"1.10.0", b"1.10.1")
    (root / "CHANGES").write_text("1.0.0 2026-01-01\n  - First release.\n")
    for _ in range(2):
        convert_study(STORED / "v1/study", root)
    assert "is kept" not in caplog.text
    assert "\t0.1\tn/a\t" in channels.read_text("utf-8")
    assert "\tµV\tn/a\tn/a\t" in unedited.read_text("utf-8")
    assert "First release" in (root / "CHANGES").read_text()


def test_relabeling_a_version_1_dataset_is_refused(tmp_path):
    study = shutil.copytree(STORED / "v1/study", tmp_path / "study")
    root = shutil.copytree(STORED / "v1/bids", tmp_path / "bids")
    append_bytes(study / "study.toml", b'\n[subjects]\nP01 = "S8"\nP02 = "S9"\n')
    with pytest.raises(EegdriveError, match="twice"):
        convert_study(study, root)
    convert_study(study, root, prune=True)
    assert sorted(path.name for path in root.glob("sub-*")) == ["sub-S8", "sub-S9"]


@pytest.mark.parametrize("name", ["P01_active_high", "P02_autonomous_low"])
@pytest.mark.parametrize("are_rows_deleted", [False, True])
def test_recording_without_source_is_retained(lab, caplog, name, are_rows_deleted):
    lab.convert()
    expected = read_contents(lab.bids)
    remove_source(lab, name)
    if are_rows_deleted:
        rows = [row for row in SHEET.splitlines(True) if name.replace("_", ",") not in row]
        lab.write("ratings.csv", "".join(rows))
    assert list(lab.convert().values()) == ["keep"] * 3
    assert read_contents(lab.bids) == expected
    assert (HIGH if "high" in name else P02) in caplog.text.partition("no source")[2]


@pytest.mark.parametrize("target", ["eeg.eeg", "eeg.vmrk", "events.tsv", "notes.txt", "row"])
def test_prune_deletes_user_data_only_with_overwrite(lab, caplog, target):
    lab.convert()
    if target == "row":
        lab.find_path("participants.tsv").write_text(
            "participant_id\tgroup\nsub-P01\ta\nsub-P02\tb\n"
        )
    else:
        with lab.find_path(f"{P02}_eeg.vhdr").with_name(f"{P02}_{target}").open("ab") as stream:
            stream.write(b"user")
    expected = read_contents(lab.bids)
    remove_source(lab, "P02_autonomous_low")
    lab.write("ratings.csv", SHEET.rpartition("P02")[0])
    assert lab.convert(prune=True)[P02] == "keep"
    assert read_contents(lab.bids) == expected
    assert f"{P02} is not pruned" in caplog.text
    assert lab.convert(prune=True, overwrite=True)[P02] == "remove"
    assert not (lab.bids / "sub-P02").exists()
    assert lab.read_table("participants.tsv")["participant_id"].tolist() == ["sub-P01"]


def test_relabeled_subject_is_never_duplicated(lab):
    lab.convert()
    expected = read_contents(lab.bids)
    lab.configure('[subjects]\nP02 = "P07"')
    with pytest.raises(EegdriveError, match=f"(?s)twice.*--prune.*{P02} is now sub-P07"):
        lab.convert()
    assert read_contents(lab.bids) == expected
    assert lab.convert(prune=True)[P02] == "remove"
    assert lab.read_rows("participants.tsv") == ["sub-P01", "sub-P07"]


@pytest.mark.parametrize("deleted_count", [0, 1, 3, 6])
def test_interrupted_prune_is_completed_without_flag(lab, tmp_path, monkeypatch, deleted_count):
    lab.convert()
    remove_source(lab, "P02_autonomous_low")
    lab.write("ratings.csv", SHEET.rpartition("P02")[0])
    unlink, deletions = Path.unlink, itertools.count()

    def interrupt_unlink(path, **options):
        if path.name.startswith("sub-") and next(deletions) == deleted_count:
            raise KeyboardInterrupt
        unlink(path, **options)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "unlink", interrupt_unlink)
        lab.convert(prune=True)
    lab.convert()
    convert_study(lab.source, tmp_path / "fresh")
    assert read_contents(lab.bids) == read_contents(tmp_path / "fresh")


def test_swapped_labels_never_duplicate_an_edited_recording(lab, tmp_path):
    lab.record("P03_autonomous_low", 40)
    lab.configure(ratings=None)
    lab.convert()
    append_bytes(lab.find_path(f"{P02}_events.tsv"), b"1\t0\tblink\n")
    expected = read_contents(lab.bids)
    lab.configure('[subjects]\nP02 = "P03"\nP03 = "P02"', ratings=None)
    with pytest.raises(EegdriveError, match=f"(?s)twice.*{P02} is now sub-P03"):
        lab.convert()
    assert read_contents(lab.bids) == expected
    lab.convert(overwrite=True)
    convert_study(lab.source, tmp_path / "fresh")
    assert read_contents(lab.bids) == read_contents(tmp_path / "fresh")


def test_partial_plan_adds_only_its_subjects(lab, tmp_path):
    plan = replace(plan_study(lab.source), is_whole_study=False)
    write_plan(replace(plan, recordings=plan.recordings[2:]), lab.bids)
    before = get_mtimes(lab.bids / "sub-P02")
    write_plan(replace(plan, recordings=plan.recordings[:2]), lab.bids)
    write_plan(plan, tmp_path / "whole")
    assert get_mtimes(lab.bids / "sub-P02") == before
    assert read_contents(lab.bids) == read_contents(tmp_path / "whole")


def test_unrelated_output_is_refused(lab):
    lab.bids.mkdir()
    (lab.bids / "thesis.tex").write_text("Years of work")
    for directory in (lab.bids, lab.source, lab.bids / "thesis.tex"):
        with pytest.raises(EegdriveError, match="new or empty directory"):
            convert_study(lab.source, directory)
    assert read_contents(lab.bids) == {"thesis.tex": b"Years of work"}


def test_concurrent_conversion_is_refused(lab):
    lab.bids.mkdir()
    lock = FileLock(lab.bids / LOCK_FILE)
    with lock, pytest.raises(EegdriveError, match="Another conversion"):
        lab.convert()


@pytest.mark.parametrize("is_update", [False, True])
def test_interrupt_at_any_move_marks_dataset_incomplete(
    empty_lab, tmp_path, monkeypatch, is_update
):
    lab, start = empty_lab, tmp_path / "start"
    lab.configure(ratings=None)
    lab.record("P01_active_low")
    start.mkdir()
    if is_update:
        removed_source = lab.record("P02_active_low", 2)
        lab.record("P03_active_low", 3)
        convert_study(lab.source, start)
        removed_source.unlink()
        lab.record("P01_active_low", 1, markers={9: 9})
    convert_study(lab.source, tmp_path / "uninterrupted")
    move = Path.replace

    def interrupt_move(path, target):
        if lab.bids in target.parents and next(moves) == stop:
            raise KeyboardInterrupt
        return move(path, target)

    for stop in itertools.count():
        shutil.rmtree(lab.bids, ignore_errors=True)
        shutil.copytree(start, lab.bids)
        moves = itertools.count()
        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", interrupt_move)
            try:
                lab.convert(prune=True)
                break
            except KeyboardInterrupt:
                assert stop == 0 or not read_dataset_metadata(lab.bids).complete
        lab.convert(prune=True)
        assert read_contents(lab.bids) == read_contents(tmp_path / "uninterrupted")
    assert stop >= 7


def test_conversion_resumes_after_process_exit(lab, tmp_path):
    program = (
        "import os, sys\nfrom eegdrive_bids import convert_study\n"
        "sys.addaudithook(lambda event, args: event == 'os.rename'"
        " and str(args[1]).endswith('.vhdr') and os._exit(9))\n"
        "convert_study(*sys.argv[1:])\n"
    )
    assert subprocess.run([sys.executable, "-c", program, lab.source, lab.bids]).returncode == 9
    assert not read_dataset_metadata(lab.bids).complete
    lab.convert()
    convert_study(lab.source, tmp_path / "uninterrupted")
    assert read_contents(lab.bids) == read_contents(tmp_path / "uninterrupted")


def test_full_disk_leaves_dataset_unchanged(lab):
    resource = pytest.importorskip("resource")
    lab.convert()
    before = read_contents(lab.bids)
    lab.record("P01_active_high", 11)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(OSError, match=str(errno.EFBIG)):
            lab.convert(jobs=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert read_contents(lab.bids) == before
    assert lab.convert()[HIGH] == "write"


def test_command_output_of_dry_run_and_conversion(lab, eegdrive):
    planned = eegdrive("convert", lab.source, lab.bids, "--dry-run")
    assert LOW in planned.stdout
    assert "P01_active_low.easy" in planned.stdout
    assert not lab.bids.exists()
    completed = eegdrive("convert", lab.source, lab.bids)
    assert (completed.returncode, completed.stderr) == (0, "")
    assert "3 recordings written" in completed.stdout
