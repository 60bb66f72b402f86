import mne
import numpy as np
import pytest

from eegdrive_bids import EegdriveError, benchmark, convert_study, load_features


@pytest.fixture
def source(tmp_path):
    directory = tmp_path / "STEW Dataset"
    directory.mkdir()
    generator = np.random.default_rng(0)
    for name in ("sub01_lo", "sub01_hi", "sub05_lo", "sub05_hi"):
        np.savetxt(directory / f"{name}.txt", generator.normal(4200, 20, (1280, 14)))
    (directory / "ratings.txt").write_text("1, 2, 8\n2, 1, 5\n")
    return directory


@pytest.mark.parametrize(
    "text", ["1, 2, 8\r\n", "\ufeff01;2;8\n\n", "1\t2.0\t8", '"1"," 2"," 8"', "1,2,8,"]
)
def test_ratings_and_conditions(source, convert_with_recipe, text):
    (source / "ratings.txt").write_text(text)
    bids_root = convert_with_recipe(source, "stew")
    assert [y for _, y, _ in load_features(bids_root, "cognitive_load")] == [0, 1, 0, 1]
    assert [y for _, y, _ in load_features(bids_root, "workload_rating", binary=False)] == [2, 8]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("ratings.txt", "1, 2, 8\n2, 1, 10\n", "line 2: got '2, 1, 10'"),
        ("ratings.txt", "1, 2, 8\n1, 2, 7\n", "line 2"),
        ("ratings.txt", "1, 2\n", "line 1"),
        ("ratings.txt", "", "ratings.txt is empty"),
        ("sub01_lo.txt", "1 2 3\n4 5 6\n", "sub01_lo.txt must hold 14 columns.*it has 3"),
        ("sub01_lo.txt", "\n", "sub01_lo.txt must hold 14 columns"),
    ],
)
def test_invalid_file_error_message(source, tmp_path, name, text, message):
    (source / name).write_text(text)
    with pytest.raises(EegdriveError, match=message):
        convert_study(source, tmp_path / "bids", recipe="stew")


def test_real_files(unpack_test_data, convert_with_recipe):
    source = unpack_test_data("stew")
    bids_root = convert_with_recipe(source, "stew")
    raw = mne.io.read_raw(next(bids_root.glob("sub-02/eeg/*rest*.vhdr")), verbose="error")
    expected = np.loadtxt(source / "sub02_lo.txt").T
    np.testing.assert_allclose(raw.get_data(units="uV"), expected, atol=1e-3)

    summary = benchmark(bids_root, "logistic").summary.query("model == 'logistic'")
    assert summary["n_subjects"].tolist() == [24, 22]
    assert summary["balanced_accuracy"].iloc[0] == pytest.approx(0.843, abs=0.02)


def test_subject_without_ratings_row_is_reported(source, convert_with_recipe, caplog):
    (source / "ratings.txt").write_text("2, 1, 5\n")
    convert_with_recipe(source, "stew")
    assert "has no row for the subjects [1]." in caplog.text
