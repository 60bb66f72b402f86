"""Parsing the ratings sheet."""

import datetime
from pathlib import Path

import openpyxl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from eegdrive_bids import EegdriveError
from eegdrive_bids.convert.config import StudyConfig
from eegdrive_bids.convert.discovery import Drive
from eegdrive_bids.convert.ratings import read_ratings
from eegdrive_bids.core.labels import find_subject, normalize_label

DRIVES = [
    Drive(Path("a"), "P01", "active", "low", 1),
    Drive(Path("b"), "P01", "active", "high", 1),
    Drive(Path("c"), "P02", "autonomous", "low", 1),
]
HEADER = "subject,scenario,complexity,minute,cognitive_load,nausea\n"
VALID_SHEET = HEADER + (
    "P01,active,low,2,1,0\nP01,active,low,4,3,\nP01,active,high,2,5,1\nP02,autonomous,low,2.5,2,0\n"
)
EXPECTED = {("a", 120): (1, 0), ("a", 240): (3, None), ("b", 120): (5, 1), ("c", 150): (2, 0)}
fuzz_settings = settings(
    max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture]
)


def read_ratings_file(path, **keys):
    config = StudyConfig(name="a", line_frequency=50, recordings="a", ratings=path.name, **keys)
    return read_ratings(path.parent, config, DRIVES, {"p01": "P01", "p02": "P02"})


def read_ratings_text(directory, text, **keys):
    (directory / "ratings.csv").write_text(text, encoding="utf-8", newline="")
    return read_ratings_file(directory / "ratings.csv", **keys)


def get_ratings(sheet):
    assert sheet.errors == []
    return {
        (drive.path.name, seconds): (prompt.ratings["cognitive_load"], prompt.ratings["nausea"])
        for drive, prompts in sheet.prompts.items()
        for seconds, prompt in prompts.items()
    }


VARIANTS = {
    "clean": VALID_SHEET,
    "tabs": VALID_SHEET.replace(",", "\t"),
    "decimal commas": VALID_SHEET.replace(",", ";").replace("2.5", "2,5").replace(";3;", ";3,0;"),
    "BOM and CRLF": "\ufeff" + VALID_SHEET.replace("\n", "\r\n"),
    "title and empty rows": '"Ratings; 5" screen\n,,,\n\n'
    + VALID_SHEET.replace("\n", "\n,,,,,\n\n"),
    "separator hint": "sep=;\n" + VALID_SHEET.replace(",", ";"),
    "column order": "\n".join(",".join(row.split(",")[::-1]) for row in VALID_SHEET.split()),
    "headings": VALID_SHEET.replace("cognitive_load", "Cognitive Load (1-5)").replace(
        "subject", "Participant ID"
    ),
    "joined heading": VALID_SHEET.replace("cognitive_load", "CognitiveLoad"),
    "case and spaces": VALID_SHEET.replace("active", "Active ").replace(",low", ",\xa0LOW"),
    "short subjects": VALID_SHEET.replace("P01", "p1").replace("P02", "2"),
    "number subjects": VALID_SHEET.replace("P01", "1.0").replace("P02", "sub-P02"),
    "floats": VALID_SHEET.replace(",3,", ",3.0,").replace(",4,", ",4.0,"),
    "words": VALID_SHEET.replace(",5,1", ",Very High,very low").replace(",1,0", ",1,None"),
    "time": VALID_SHEET.replace("low,2,", "low,2:00,")
    .replace("2.5", "0:02:30")
    .replace(",4,", ",4 min,"),
    "time saved by Excel": VALID_SHEET.replace("w,2,", "w,02:00:00,").replace("2.5", "02:30:00"),
    "merged cells": VALID_SHEET.replace("P01,active,low,4", ",,,4").replace(
        "P01,active,high", ",,high"
    ),
    "missing as text": VALID_SHEET.replace(",3,\n", ",3,N/A\n"),
    "repeated header": VALID_SHEET.replace("P02", HEADER + "P02"),
    "drafted rows": VALID_SHEET + "P07,active,low,2,,\n",
    "labeled numbers": VALID_SHEET.replace(",5,1", ",5 - Very High,Very Low (1)"),
    "dot": VALID_SHEET.replace(",3,\n", ",3,.\n"),
    "grid": VALID_SHEET.replace("cognitive_load,nausea", "State [Cognitive load],State [Nausea]"),
    "record_id": VALID_SHEET.replace("subject", "record_id"),
    "a row per scale": VALID_SHEET.replace(",2,5,1", ",2,5,\nP01,active,high,2,,1"),
    "PsychoPy": VALID_SHEET.replace("nausea", "nausea.response").replace(",3,\n", ",3,None\n"),
    "anchors": VALID_SHEET.replace("nausea", "Nausea (0 = None ... 5 = extreme)"),
    "multiline heading": VALID_SHEET.replace("nausea", '"Nausea\n(0-5)"'),
    "notes": VALID_SHEET.replace("\n", ',"a, b\nc"\n').replace('"a, b\nc"', "notes", 1),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_sheet_variants_are_equivalent(tmp_path, variant):
    assert get_ratings(read_ratings_text(tmp_path, VARIANTS[variant])) == EXPECTED


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-8"])
def test_excel_encodings(tmp_path, encoding):
    (tmp_path / "r.csv").write_bytes(VALID_SHEET.replace("nausea", "Nausée").encode(encoding))
    sheet = read_ratings_file(tmp_path / "r.csv", columns={"nausea": "Nausée"})
    assert get_ratings(sheet) == EXPECTED


def format_qualtrics(has_import_ids):
    ids = "ResponseId,DistributionChannel,Q1,Q2,Q3,Q4,Q5_1,Q5_2\n"
    texts = "Response ID,Channel,Your number,Scenario,Complexity,Minute,"
    texts += '"Now,\nrate - Cognitive load",Feeling sick?\n'
    imports = ",".join(['"{""ImportId"":""QID1""}"'] * 8) + "\n"
    rows = "".join(f"R_1,anonymous,{row}\n" for row in VALID_SHEET.split()[1:])
    return ids + texts + imports * has_import_ids + rows + "R_2,preview,P01,active,low,2,4,4\n"


@pytest.mark.parametrize("has_import_ids", [True, False])
def test_qualtrics_export(tmp_path, has_import_ids):
    text, columns = format_qualtrics(has_import_ids), {"subject": "Q1", "nausea": "Feeling sick?"}
    assert get_ratings(read_ratings_text(tmp_path, text, columns=columns)) == EXPECTED
    anonymous = text.replace("P01,active,low,4", ",active,low,4")
    assert "subject '' has no" in read_ratings_text(tmp_path, anonymous, columns=columns).errors[0]


def test_wide_sheet(tmp_path):
    text = "subject,scenario,low_load_2,low_load_4,high_load_2,low_load_2.5,"
    text += "low_n2,high_n2,low_n2.5\nP01,active,1,3,5,,0,1,\nP02,autonomous,,,,2,,,0\n"
    columns = {"cognitive_load": "{complexity}_load_{minute}", "nausea": "{complexity}_n{minute}"}
    ratings = get_ratings(read_ratings_text(tmp_path, text, columns=columns))
    assert {key: pair for key, pair in ratings.items() if pair != (None, None)} == EXPECTED


@pytest.mark.parametrize(
    ("column", "heading", "value"),
    [("prompt", "redcap_repeat_instance", 2), ("prompt", "loop.thisN", 1), ("second", "t", 240)],
)
def test_other_time_columns_in_a_file_per_subject(tmp_path, column, heading, value):
    for subject in ("P01", "P02"):
        text = f"participant,complexity,{heading},nausea\n{subject},low,{value},1\n"
        (tmp_path / f"{subject}.csv").write_text(text)
    sheet = read_ratings_file(tmp_path / "*.csv", columns={column: heading})
    assert get_ratings(sheet) == {("a", 240): (None, 1), ("c", 240): (None, 1)}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("cognitive_load", "Cognitive load (1-9)", "contradicts the scale cognitive_load"),
        ("cognitive_load", "Cognitive load (1 = low; 7 = high)", "contradicts"),
        ("cognitive_load", "Cognitive load (1 = very high; 5 = very low)", "contradicts"),
        (",5,1", ",5 - Very Low,1", "cognitive_load is '5 - Very Low'"),
        (",5,1", ",4 or 5,1", "cognitive_load is '4 or 5'"),
        ("2.5,2,0", "2.5,2,0" + "\nP02,,,3,9,0" * 4, "4 ratings (1 to 9) are outside"),
        ("cognitive_load,nausea", "Q1,Q2", "No column is a scale"),
    ],
)
def test_sheet_that_contradicts_its_scale(tmp_path, old, new, message):
    errors = read_ratings_text(tmp_path, VALID_SHEET.replace(old, new)).errors
    assert message in errors[0]
    assert "[scales." in errors[0]
    assert all("duplicate" in error for error in errors[1:])


def test_fractional_slider_and_continuous_scale(tmp_path):
    scales = {"effort": {"min": 0, "max": 100, "high_from": 50}}
    scales["delay"] = {"continuous": True, "unit": "s"}
    text = "subject;minute;effort;Delay (s)\nP02;2;12,5;0,75\n"
    sheet = read_ratings_text(tmp_path, text, scales=scales)
    ratings = sheet.prompts[DRIVES[2]][120].ratings
    assert (ratings["effort"], ratings["delay"], sheet.errors) == (12.5, 0.75, [])
    assert sheet.scales["effort"].continuous
    errors = read_ratings_text(tmp_path, text.replace("(s)", "(ms)"), scales=scales).errors
    assert "'Delay (ms)' contradicts" in errors[0]
    text = text.replace("0,75", "1,250") + "P02;4;1;850\n"
    assert "thousands separator" in read_ratings_text(tmp_path, text, scales=scales).errors[0]


def test_response_number_is_not_the_subject(tmp_path):
    with pytest.raises(EegdriveError, match='subject = "Your participant number"'):
        read_ratings_text(tmp_path, "ID,Your participant number,minute,fatigue\n1,2,2,3\n")


def test_workbook_ratings_are_not_skipped(tmp_path):
    workbook, path = openpyxl.Workbook(), tmp_path / "ratings.xlsx"
    workbook.active.append(["subject", "minute", "fatigue"])
    workbook.active.append(["P02", 2, "=1+1"])
    workbook.save(path)
    assert "row 2: fatigue is the formula '=1+1'" in read_ratings_file(path).errors[0]
    workbook.create_sheet("Second").append(["subject", "time", "fatigue"])
    workbook.save(path)
    with pytest.raises(EegdriveError, match="sheet 'Second' has no header row"):
        read_ratings_file(path)


@pytest.mark.parametrize(
    "make_cell",
    [
        lambda minutes: minutes,
        lambda minutes: datetime.time(int(minutes), int(minutes % 1 * 60)),  # Typed as 2:00.
        lambda minutes: datetime.timedelta(minutes=minutes),
    ],
)
def test_workbook_with_merged_cells(tmp_path, make_cell):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Read me first"])
    sheet = workbook.create_sheet("Ratings")
    sheet.append(["Driving study"])
    sheet.append(["Subject", "Scenario", "Complexity", "Minute", "Cognitive Load", "Nausea"])
    sheet.append([1, "Active", "Low", make_cell(2), 1, 0])
    sheet.append([None, None, None, make_cell(4), 3.0])
    sheet.append([None, None, "High", make_cell(2), "Very High", 1])
    sheet.append(["P02", "Autonomous", "Low", make_cell(2.5), 2, 0])
    sheet.merge_cells("A3:A5")
    workbook.save(tmp_path / "ratings.xlsx")
    assert get_ratings(read_ratings_file(tmp_path / "ratings.xlsx")) == EXPECTED


def test_errors_name_row_and_value(tmp_path):
    invalid_rows = {
        "P01,active,low,6,7,0": "cognitive_load is '7'",
        "P01,active,low,8,2.5,0": "cognitive_load is '2.5'",
        "P01,active,low,10,1,tired": "nausea is 'tired'",
        "P01,active,low,2:00,1,0": "duplicate of row 2",
        "P03,active,low,2,1,0": "subject 'P03' has no recording",
        "P02,active,low,2,1,0": "scenario is 'active'",
        "P01,active,,2,1,0": "complexity is ''",
        "P01,active,low,soon,1,0": "minute is 'soon'",
    }
    errors = read_ratings_text(tmp_path, VALID_SHEET + "\n".join(invalid_rows)).errors
    assert len(errors) == len(invalid_rows)
    for row, (error, expected) in enumerate(zip(errors, invalid_rows.values(), strict=True), 6):
        assert f"ratings.csv, row {row}: " in error
        assert expected in error


def test_unknown_scale_column_is_reported(tmp_path, caplog):
    assert (
        "Did you mean 'nausea'"
        in read_ratings_text(tmp_path, VALID_SHEET.replace("nausea", "nausia")).errors[0]
    )
    read_ratings_text(tmp_path, VALID_SHEET.replace("nausea", "trust"))
    assert "[scales.trust]" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("r.csv", b"", "no header row"),
        ("r.csv", b"name,score\na,1\n", "no header row"),
        ("r.csv", (VALID_SHEET + "P01,active,low,6,5,1,0\n").encode(), "row 6: '0' is after"),
        ("r.csv", (VALID_SHEET + '"P01,active').encode(), "quotes"),
        ("r.csv", VALID_SHEET.replace("nausea", "Minute").encode(), "two columns"),
        ("r.xlsx", VALID_SHEET.encode(), "not a readable"),
    ],
)
def test_invalid_sheet_is_rejected(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(EegdriveError, match=message):
        read_ratings_file(tmp_path / name)


def test_abbreviated_subject_must_be_unambiguous():
    labels = {normalize_label(label): label for label in ["P01", "C01", "P10", "P100"]}
    subjects = [find_subject(text, labels) for text in ("p1", "10", "100", "S1", "")]
    assert subjects == ["P01", "P10", "P100", None, None]
    with pytest.raises(EegdriveError, match="could be P01 or C01"):
        find_subject("1", labels)


fragments = st.sampled_from(
    [*',;\t\n\r":.-0\0²٣', "9" * 5000, "1e9", "inf", "Very High", "subject"]
)
splices = st.tuples(
    st.integers(0, len(VALID_SHEET)), st.integers(0, 9), fragments | st.text(max_size=3)
)


@fuzz_settings
@given(st.lists(splices, min_size=1, max_size=4))
def test_fuzzed_sheet_gives_valid_ratings_or_error(tmp_path, changes):
    text = VALID_SHEET
    for start, length, fragment in changes:
        text = text[:start] + fragment + text[start + length :]
    try:
        sheet = read_ratings_text(tmp_path, text)
    except EegdriveError as error:
        assert "ratings.csv" in str(error)
        return
    for prompt in (prompt for prompts in sheet.prompts.values() for prompt in prompts.values()):
        assert prompt.seconds >= 0
        assert prompt.ratings.get("cognitive_load") in (None, 1, 2, 3, 4, 5)
