import pytest

from eegdrive_bids import EegdriveError, validate_dataset
from eegdrive_bids.bids.validation import find_data_errors, list_submission_gaps
from tests.convert.lab import LOW, Lab


@pytest.fixture
def lab(tmp_path):
    return Lab(tmp_path).fill()


def test_converted_dataset_is_valid(lab):
    lab.record("P03_active_low", dropped=[7])
    lab.record("P04_active_low")
    lab.write("P02.csv", "t,v\n" + "".join(f"{n / 10},{n}\n" for n in range(40) if not 9 < n < 19))
    lab.write("subjects.csv", "subject,age,sex,handedness,car\nP01,23,f,left,van\n")
    lab.configure(
        "[scales.workload]\nmin=-3\nmax=3\nhigh_from=0\n[sidecar]\nEEGReference='earlobe'\n"
        "[measures.speed]\nfiles='{subject}.csv'\ntime='t'\ncolumn='v'\nunit='m/s'",
        window_seconds=2,
        authors=["Driving lab", "Sleep lab"],
        participants="subjects.csv",
        participant_columns=["car"],
        license="CC0",
    )
    lab.write("ratings.csv", "subject,minute,workload,fatigue\nP02,0:02,-3.0,\nP02,0:04,,Low\n")
    lab.convert()
    report = validate_dataset(lab.bids)
    assert report.errors == []
    assert [warning for warning in report.warnings if "_KEY_RECOMMENDED" not in warning] == []


def test_submission_gaps(lab):
    lab.configure(name="Driving study", authors=[])
    lab.convert()
    assert "License" not in lab.find_path("dataset_description.json").read_text()
    (lab.bids / "CHANGES").unlink()
    scans = lab.find_path("sub-P02*_scans.tsv")
    scans.write_text(scans.read_text().replace("order", "acq_time").replace("\t1", "\t2026-03-30"))
    expected = ["name", "authors", "CC0", "CHANGES", "acq_time", "EEGReference"]
    for word, gap in zip(expected, list_submission_gaps(lab.bids), strict=True):
        assert word in gap


def test_command_reports_validator_and_data_errors(lab, eegdrive):
    lab.convert()
    lab.find_path("dataset_description.json").write_text("{}")
    lab.find_path(f"{LOW}_eeg.eeg").write_bytes(bytes(2800))
    result = eegdrive("validate", lab.bids)
    assert result.returncode == 1
    assert "JSON_KEY_REQUIRED" in result.stdout
    assert "truncated" in result.stdout


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (f"{LOW}_eeg.eeg", lambda data: data[:-28000], "lasts 2 s, but its sidecar says 4 s"),
        (f"{LOW}_eeg.eeg", lambda data: data[:-3], "middle of a sample"),
        (f"{LOW}_eeg.eeg", None, "which is missing"),
        (f"{LOW}_eeg.vhdr", None, "no header"),
        (f"{LOW}_events.tsv", None, "events.tsv is missing"),
        (f"{LOW}_eeg.json", lambda text: text.replace(b"500.0", b"250"), "says 250 Hz"),
        (f"{LOW}_channels.tsv", lambda text: text.replace(b"Cz", b"Pz"), "lacks Pz"),
        (
            f"{LOW}_events.tsv",
            lambda text: text.replace(b"\n2\t2", b"\n1.5\t2"),
            "lines 2 and 4 overlap",
        ),
        (f"{LOW}_events.tsv", lambda text: text.replace(b"\n2\t2", b"\n3\t2"), "lies outside"),
        (f"{LOW}_events.tsv", lambda text: text.replace(b"val\t1", b"val\t6"), "off its scale"),
        ("eegdrive.json", lambda text: text.replace(b"true", b"false"), "interrupted"),
    ],
)
def test_data_errors(lab, name, change, message):
    lab.convert()
    path = lab.find_path(name)
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    expected_files = [path.relative_to(lab.bids).as_posix()]
    assert message in " ".join(find_data_errors(lab.bids, expected_files))


def test_directory_without_dataset(tmp_path):
    for directory, message in [
        (tmp_path, "not a BIDS dataset"),
        (tmp_path / "x", "no directory|does not exist"),
    ]:
        with pytest.raises(EegdriveError, match=message):
            validate_dataset(directory)
