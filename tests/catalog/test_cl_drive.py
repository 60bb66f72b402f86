import shutil

import numpy as np
import pandas as pd
import pytest

from eegdrive_bids import EegdriveError, benchmark, convert_study, load_features, validate_dataset

LABELS = "time,lvl_1,lvl_2\n10,1,2\n20,2,3\n30,3,4\n40,5.0,5\n50,,6\n60,9,7\n70,4,8\n"


def create_muse_table(seconds):
    signal = np.random.default_rng(0).normal(0, 20, (seconds * 256, 4)).round(2)
    table = pd.DataFrame(signal, columns=["TP9", "AF7", "AF8", "TP10"])
    table.insert(0, "Timestamp", 120.5 + table.index / 256)
    return table


@pytest.fixture
def source(tmp_path):
    """One subject with one level, which has a gap at 12 s and NaN at 25 s, and ends at 60 s."""
    root = tmp_path / "CL-Drive"
    (root / "EEG" / "1030").mkdir(parents=True)
    (root / "Labels").mkdir()
    (root / "Labels" / "1030.csv").write_text(LABELS)
    drive = create_muse_table(60).drop(range(12 * 256, 15 * 256))
    drive.loc[25 * 256, "AF7"] = np.nan
    drive.loc[50 * 256 :, "TP9"] *= 3
    drive.to_csv(root / "EEG" / "1030" / "eeg_data_level_1.csv", index=False)
    create_muse_table(12).to_csv(root / "EEG" / "1030" / "eeg_baseline_level_1.csv", index=False)
    return root


def test_rating_onsets_with_timestamp_gaps(source, convert_with_recipe, caplog):
    features = load_features(
        convert_with_recipe(source, "cl-drive"), target="cognitive_load", binary=False
    )
    windows = features.get_metadata()
    assert windows[["onset", "target"]].to_numpy().tolist() == [[0, 1], [30, 5], [50, 9]]
    assert set(windows["complexity"]) == {"level1"}
    assert (features[2][0].sum(axis=1) / features[0][0].sum(axis=1)).max() == pytest.approx(9, 0.15)
    assert "1 ratings have no EEG" in caplog.text


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("Labels/1030.csv", LABELS.replace("5.0", "12"), "row 5: lvl_1 is '12'"),
        ("Labels/1030.csv", LABELS.replace("5.0", "4.5"), "row 5: lvl_1 is '4.5'"),
        ("Labels/1030.csv", LABELS.replace("20,", "10,"), "row 3: time is '10'"),
        ("Labels/1030.csv", "time,load\n10,1\n", "no rating under lvl_1"),
        ("EEG/1030/eeg_data_level_1.csv", "", "not a table of numbers"),
        (
            "EEG/1030/eeg_data_level_1.csv",
            create_muse_table(0).to_csv(index=False),
            "holds no samples",
        ),
        (
            "EEG/1030/eeg_data_level_1.csv",
            create_muse_table(20)[::2].to_csv(),
            "span 20 s.* rows 10 s",
        ),
    ],
    ids=range(7),
)
def test_invalid_file_error_message(source, tmp_path, name, text, message):
    (source / name).write_text(text)
    with pytest.raises(EegdriveError, match=message):
        convert_study(source, tmp_path / "bids", recipe="cl-drive")


def test_identical_label_files_are_not_used(source, convert_with_recipe, caplog):
    for subject, labels in (("2000", LABELS), ("3000", LABELS.replace("10,1", "10,2"))):
        shutil.copytree(source / "EEG" / "1030", source / "EEG" / subject)
        (source / "Labels" / f"{subject}.csv").write_text(labels.replace("5.0", "5"))
    features = load_features(convert_with_recipe(source, "cl-drive"), target="cognitive_load")
    assert set(features.description["subject"]) == {"3000"}
    assert "1030 has the same label file as subject 2000" in caplog.text


def test_real_files(unpack_test_data, tmp_path, caplog):
    source = unpack_test_data("cl-drive")
    convert_study(source, tmp_path / "bids", recipe="cl-drive")
    assert "1323 has the same label file as subject 1716" in caplog.text
    assert validate_dataset(tmp_path / "bids").errors == []

    results = benchmark(tmp_path / "bids", "logistic", out=tmp_path / "results")
    assert "subject 1716, who has the same" in (tmp_path / "results" / "report.html").read_text()
    windows = results.study.windows
    assert windows["subject"].nunique() == 9
    assert not windows["subject"].isin(["1323", "1716"]).any()
    complete = windows[windows["subject"] != "1744"]
    assert (complete["drive_order"] == complete["complexity"].str[-1].astype(int)).all()
    assert results.summary.set_index("model")["balanced_accuracy"]["time-on-task"] > 0.7
    figure_6 = pd.read_csv(tmp_path / "results" / "tables" / "figure-06.csv")
    assert figure_6["mean"].between(2, 7.5).all()
    assert figure_6["session_minute"].corr(figure_6["mean"]) > 0.7

    for path in [*source.glob("EEG/*/*.csv"), source / "Labels" / "1716.csv"]:
        if path.parent.name not in ("1030", "1323"):
            path.unlink()
    convert_study(source, tmp_path / "partial", recipe="cl-drive")
    partial = load_features(tmp_path / "partial", "cognitive_load")
    assert set(partial.description["subject"]) == {"1030"}


def test_drive_without_label_column_is_reported(source, convert_with_recipe, caplog):
    (source / "Labels" / "1030.csv").write_text("time,lvl_2\n10,2\n")
    convert_with_recipe(source, "cl-drive")
    assert "1030.csv has no rating for lvl_1" in caplog.text
