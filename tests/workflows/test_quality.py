import shutil

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from eegdrive_bids import (
    EegdriveError,
    FeatureSettings,
    assess_quality,
    benchmark,
    describe_dataset,
)
from eegdrive_bids.cli.app import app
from eegdrive_bids.load.dataset import open_windowed_dataset
from tests.load.bids_datasets import (
    add_recording,
    build_event,
    generate_eeg,
    write_metadata,
    write_rated_dataset,
)

TIMES = np.arange(40 * 250) / 250
SWINGS = 1.5e-3 * np.sin(2 * np.pi * 2 * TIMES)


@pytest.fixture(scope="module")
def bids_root(tmp_path_factory):
    """Muscle activity in the high class. Subject 2 has a noisy channel, and 3 a corrupt window."""
    root = tmp_path_factory.mktemp("quality")
    events = [build_event(0, 20, fatigue=1), build_event(20, 20, fatigue=4)]
    for subject in range(5):
        data = generate_eeg(seed=subject)
        data[0] += 20e-6 * np.sin(2 * np.pi * 40 * TIMES) * (TIMES >= 20)
        data[5] += (subject == 2) * np.random.default_rng(9).normal(0, 400e-6, len(TIMES))
        data += (subject == 3) * SWINGS * (np.abs(TIMES - 35) < 2)
        add_recording(root, f"sub-{subject}_task-drive", data, events)
    write_metadata(root)
    (root / "dataset_description.json").write_text('{"Name": "<b>Lab</b>"}')
    return root


def test_quality_command(bids_root, tmp_path):
    result = CliRunner().invoke(app, ["quality", str(bids_root), "--out", str(tmp_path)])
    assert "Dropped: 1 of 20 windows. Bad channels: in 1 of 5 recordings." in result.output
    assert "Differs by fatigue, high minus low: muscle power (dB) +" in result.output
    table = pd.read_csv(tmp_path / "quality.csv")
    assert (len(table), table["subject"].unique()[:2].tolist()) == (40, [3, 2])
    assert table["reasons"][0] == "BAD_amplitude: 1"
    assert table.loc[8, ["channel", "status"]].tolist() == ["Cz", "bad"]
    assert table["amplitude_uv"][8] == pytest.approx(400 * (44 / 125) ** 0.5, rel=0.1)
    np.testing.assert_allclose(table["line_noise_uv"].drop(8), 30 / 2**0.5, rtol=0.05)
    page = (tmp_path / "quality.html").read_text("utf-8")
    assert (page.count("<img"), "<b>Lab" in page, "&lt;b&gt;Lab" in page) == (2, False, True)

    (tmp_path / "quality.csv").write_text("edited")
    with pytest.raises(EegdriveError, match="was modified"):
        assess_quality(bids_root, tmp_path)


def test_quality_without_usable_windows(tmp_path):
    write_rated_dataset(tmp_path / "bids", generate_eeg() + SWINGS)
    table = assess_quality(tmp_path / "bids", tmp_path / "quality")
    assert set(table["reasons"]) == {"BAD_amplitude: 4"}


def test_info_counts_drops_by_class(bids_root):
    description = describe_dataset(bids_root)
    assert description.drops.values.tolist() == [["3", "BAD_amplitude", 1, "fatigue", 0, 1]]
    assert "BAD_amplitude" in str(description)


@pytest.mark.parametrize(
    ("stated", "has_line_noise", "expected"),
    [(60, 1, 50), (500, 1, 50), (500, 0, None), (60, 0, 60)],
)
def test_line_frequency_follows_evidence(tmp_path, stated, has_line_noise, expected):
    data = generate_eeg() - (1 - has_line_noise) * 30e-6 * np.sin(2 * np.pi * 50 * TIMES)
    write_rated_dataset(tmp_path, data, PowerLineFrequency=stated)
    assert open_windowed_dataset(tmp_path).line_frequency == expected
    unchecked = FeatureSettings(quality_checks=False)
    assert open_windowed_dataset(tmp_path, settings=unchecked).line_frequency == stated


def test_subject_recordings_share_bad_channels(tmp_path):
    noisy = generate_eeg()
    noisy[2] *= 100
    add_recording(tmp_path, "sub-1_task-a", noisy)
    add_recording(tmp_path, "sub-1_task-b", bad=["Cz"])
    add_recording(tmp_path, "sub-1_task-c")
    add_recording(tmp_path, "sub-2_task-a")
    signals = open_windowed_dataset(tmp_path, require_targets=False).get_signals()
    noisy, marked, good, other_subject = signals.reshape(4, 4, 8, -1)
    np.testing.assert_equal([noisy, marked], [good, good])
    assert np.flatnonzero((good != other_subject).any(axis=(0, 2))).tolist() == [2, 5]


def test_marked_channel_gives_riemann_no_gain_or_loss(eegmat_bids, tmp_path):
    root = shutil.copytree(eegmat_bids, tmp_path / "bids")

    def mark_channel(pattern):
        for path in root.rglob(f"{pattern}*_channels.tsv"):
            table = pd.read_csv(path, sep="\t", keep_default_na=False)
            table.loc[table["name"] == "C3", "status"] = "bad"
            table.to_csv(path, sep="\t", index=False)

    def score_subjects():
        scores = benchmark(root, "riemann", jobs=1).scores
        return scores.query("model == 'riemann'")["balanced_accuracy"].to_numpy()

    unmarked = score_subjects()
    mark_channel("sub-00_")
    assert score_subjects()[0] > unmarked[0] - 0.15
    mark_channel("*arithmetic")
    assert score_subjects().mean() == pytest.approx(unmarked.mean(), abs=0.05)
