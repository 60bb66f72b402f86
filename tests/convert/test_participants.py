"""Parsing the participants sheet."""

import pytest

from eegdrive_bids.convert.config import StudyConfig
from eegdrive_bids.convert.participants import read_participants


def read_participants_text(directory, text, **keys):
    (directory / "p.csv").write_text(text, encoding="utf-8")
    config = StudyConfig(name="a", line_frequency=50, recordings="a", **keys)
    return read_participants(directory / "p.csv", config, {"p01": "P01", "p02": "P02"})


def test_participant_values_are_normalized(lab):
    rows = 'Participant;Age;Sex;Handedness;Car\n1;23,5;female;Right-handed;=1+1\np2;95;M;;"a\tb"\n'
    lab.write("participants.csv", rows)
    lab.configure(participants="participants.csv", participant_columns=["Car"])
    lab.convert()
    assert lab.read_rows("participants.tsv") == ["sub-P01 23 F R '=1+1", "sub-P02 89 M n/a a b"]


@pytest.mark.parametrize(
    ("column", "answers", "expected"),
    [
        ("sex", ("Prefer not to say", "Non-binary / third gender"), [None, "O"]),
        ("sex", ("1 - Male", "Woman"), ["M", "F"]),
        ("handedness", ("80", "-60"), ["R", "L"]),
        ("handedness", ("100", "20"), ["R", "A"]),
        ("age", ("23 years", "25-34"), [23, None]),
    ],
)
def test_usual_answers(tmp_path, column, answers, expected):
    text = f"ID,Q7\nP01,{answers[0]}\nP01,\nP02,{answers[1]}\n"
    participants, errors = read_participants_text(tmp_path, text, columns={column: "Q7"})
    assert ([values[column] for values in participants.values()], errors) == (expected, [])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("subject,handedness\nP01,1\nP02,99\n", "not their codes"),
        ("subject,sex\nP01,2\n", "not their codes"),
        ("subject,age\nP01,20\nP01,21\n", "twice, with another age"),
    ],
)
def test_ambiguous_answers_are_errors(tmp_path, text, message):
    assert message in read_participants_text(tmp_path, text)[1][0]
