"""Drafting study.toml and the ratings sheet."""

import re
import tomllib
from itertools import product

import pytest

from eegdrive_bids import EegdriveError, init_study
from eegdrive_bids.convert.config import StudyConfig
from eegdrive_bids.convert.patterns import infer_patterns
from tests.convert.lab import LOW, SHEET, append_bytes, replace_bytes
from tests.readers.vendor_files import export_recording


@pytest.mark.parametrize(
    ("layout", "pattern"),
    [
        ("eeg/2026033{n}1200_P0{s}_{a}_{c}.easy", "eeg/*_{subject}_{scenario}_{complexity}.easy"),
        ("S{s}/{a}/{c}.edf", "{subject}/{scenario}/{complexity}.edf"),
        ("P{s}/P{s}_{c}_{a}.xdf", "{subject}/{subject}_{complexity}_{scenario}.xdf"),
        ("P{s}-{a}-{c}.easy.gz", "{subject}-{scenario}-{complexity}.easy.gz"),
        ("Drive 0{s} {a} {c}.bdf", "Drive {subject} {scenario} {complexity}.bdf"),
        ("sub-0{s}_{a}_{c}_name{s}x.set", "sub-{subject}_{scenario}_{complexity}_*.set"),
        ("P{s}_{c}road.edf", "{subject}_{complexity}.edf"),
        ("P{s}_{a}day_{c}road.edf", "{subject}_{scenario}_{complexity}.edf"),
        ("P{s}.edf", "{subject}.edf"),
        ("Subject_0{s}/2020010{s}100000_Patient01.edf", "Subject_{subject}/*_Patient01.edf"),
        ("0{s}/Patient01_{c}.edf", "{subject}/Patient01_{complexity}.edf"),
        ("name{s}x/Patient01.edf", "{subject}/Patient01.edf"),
        ("P{s}/block{n}.edf", "{subject}/*.edf"),
        ("{c}group/P{s}.edf", "*/{subject}.edf"),
        ("P1_{s}.edf", "{subject}_*.edf"),
        ("day{s}/P1.edf", "{complexity}/{subject}.edf"),
        ("2023-07-1{s}-P0{s}-{c}.edf", "*-{subject}-{complexity}.edf"),
        ("P0{s} {c} 2023-07-1{s} 10-3{s}-00.edf", "{subject} {complexity} *.edf"),
        ("1{s}_07_2023_0{s}_{c}.edf", "*_{subject}_{complexity}.edf"),
        (
            "sub-P00{s}/ses-{a}/sub-P00{s}_ses-{a}_task-{c}_run-001_eeg.xdf",
            "sub-{subject}/ses-{scenario}/sub-{subject}_ses-{scenario}_task-{complexity}_{run}_eeg.xdf",
        ),
    ],
)
def test_infer_patterns(layout, pattern):
    drives = enumerate(product([1, 2, 3], ["Active", "autonomous"], ["low", "high"]))
    names = {layout.format(n=n, s=s, a=a, c=c) for n, (s, a, c) in drives}
    assert infer_patterns(sorted(names)) == [pattern]


def test_unmodified_draft_converts(lab, caplog):
    for name in ("study.toml", "ratings.csv"):
        (lab.source / name).unlink()
    lab.record("P01_active_low_2", 21, names=["Cz", "Pz", "Oz", "EXT"]).with_suffix(".nedf").touch()
    lab.write("participants.csv", "subject,age\nP01,30\n")
    settings = tomllib.loads(init_study(str(lab.source)).read_text("utf-8"))
    assert (settings["line_frequency"], settings["participants"]) == (60, "participants.csv")
    assert "positions of: EXT" in caplog.text
    assert (lab.source / "ratings.csv").read_text().splitlines()[:4] == [
        "subject,scenario,complexity,run,minute,cognitive_load,fatigue,valence,arousal,nausea",
        "P01,active,high,1,2,,,,,",
        "P01,active,low,1,2,,,,,",
        "P01,active,low,2,2,,,,,",
    ]
    assert len(lab.convert()) == 4
    assert lab.find_path(f"{LOW}_eeg.vhdr").exists()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "Timestamp,Your participant number,Minutes driven,Rate your fatigue\n"
            "x,1,0.25,1\nx,1,0.5,2\n",
            {"subject": "Your participant number", "minute": "Minutes driven"}
            | {"fatigue": "Rate your fatigue"},
        ),
        ("ID,Fatigue (0:15),Fatigue (0:30)\n1,1,2\n", {"fatigue": "Fatigue ({minute})"}),
        (
            "ID,Driver age,Time (min),KSS\n1,,0.25,1\n1,,0.5,1\n",
            {"minute": "Time (min)", "age": "Driver age"},
        ),
        ("ID,fatigue_0.25,fatigue_0.5\n1,1,2\n", {"fatigue": "fatigue_{minute}"}),
        (
            "participant,Time (s),fatigueSlider.response,fatigueSlider.rt\n1,15,1,3\n1,30,2,4\n",
            {"second": "Time (s)", "fatigue": "fatigueSlider.response"},
        ),
    ],
)
def test_columns_and_interval_are_drafted(tmp_path, text, expected):
    export_recording(tmp_path / "P01.edf")
    (tmp_path / "export.csv").write_text(text)
    settings = tomllib.loads(init_study(tmp_path).read_text("utf-8"))
    assert (settings["ratings"], settings["rating_interval"]) == ("export.csv", 15)
    assert settings["columns"] == expected


def test_backups_and_motion_files_are_not_drafted(tmp_path, caplog):
    for name in ("P1_1230", "P1_1230.md", "P1_1230_old1", "P2_1245", "P2_1245.md"):
        export_recording(tmp_path / f"{name}.edf")
    assert 'recordings = "{subject}_*.edf"' in init_study(tmp_path).read_text("utf-8")
    assert ".md." not in caplog.text


def test_existing_files_are_never_replaced(lab):
    with pytest.raises(EegdriveError, match="was not written by `eegdrive init`"):
        init_study(lab.source)
    (lab.source / "study.toml").unlink()
    (lab.source / "ratings.csv").rename(lab.source / "scores.csv")
    assert 'ratings = "scores.csv"' in init_study(lab.source).read_text("utf-8")
    assert (lab.source / "scores.csv").read_text() == SHEET
    assert not (lab.source / "ratings.csv").exists()


def test_draft_examples_are_valid(lab):
    (lab.source / "study.toml").unlink()
    text = init_study(lab.source).read_text("utf-8")
    uncommented = tomllib.loads(re.sub(r"(?m)^# (?=[\w-]+ = |\[[\w.]+\]$)", "", text))
    assert StudyConfig.model_validate(uncommented).drive_markers == {"low": 11, "high": 13}


def test_directory_without_recordings(tmp_path):
    with pytest.raises(EegdriveError, match="contains no recording"):
        init_study(tmp_path)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["Firstname7", "Othername8"], "'Firstname7' in a file's path may be a name"),
        (["AB910412", "CD880101"], "No subject label was detected"),
        (["P01_15Jul2023", "P01_16Jul2023", "P02_15Jul2023"], 'recordings = "{subject}_*.edf"'),
    ],
)
def test_init_reports_private_labels(tmp_path, caplog, names, expected):
    for name in names:
        export_recording(tmp_path / f"{name}.edf")
    assert expected in init_study(tmp_path).read_text() + caplog.text


def test_init_follows_the_output_rule(lab):
    study, sheet = lab.source / "study.toml", lab.source / "ratings.csv"
    init_study(lab.source, overwrite=True)
    assert sheet.read_text() == SHEET
    sheet.unlink()
    init_study(lab.source)
    lab.record("P03_active_low", 40)
    init_study(lab.source)
    assert "P03" in sheet.read_text()
    replace_bytes(sheet, b"2,,", b"2,3,")
    expected = sheet.read_bytes()
    append_bytes(study, b"# comment\n")
    with pytest.raises(EegdriveError, match="was modified"):
        init_study(lab.source)
    init_study(lab.source, overwrite=True)
    assert sheet.read_bytes() == expected
