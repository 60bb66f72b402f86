import numpy as np
import pytest
from scipy import stats

from eegdrive_bids import EegdriveError, FeatureSettings, Results, benchmark
from eegdrive_bids.bids.metadata import METADATA_FILE, DatasetMetadata
from eegdrive_bids.core.scales import Scale
from tests.load.bids_datasets import NAMES, add_recording, build_event, generate_eeg

OPTIONS = {"settings": FeatureSettings(window_seconds=2), "jobs": 1}
FIVE_POINT_SCALE = Scale(min=1, max=5, high_from=3)


def write_dataset(
    root, seed, *, names=NAMES, sfreq=250, scale=FIVE_POINT_SCALE, target="load", sign=1, gain=1
):
    """Write 3 subjects whose second 10 s of each drive have alpha, and are high if `sign` is 1."""
    (root / METADATA_FILE).parent.mkdir(parents=True, exist_ok=True)
    (root / METADATA_FILE).write_text(DatasetMetadata(scales={target: scale}).model_dump_json())
    ratings = [scale.high_from - 1, scale.high_from][::sign]
    events = [build_event(10 * i, 10, **{target: rating}) for i, rating in enumerate(ratings)]
    for index in range(6):
        data, times = (
            generate_eeg(20, sfreq, seed + index, len(names)),
            np.arange(20 * sfreq) / sfreq,
        )
        data += 8e-6 * np.sin(2 * np.pi * 10 * times) * (times >= 10)
        name = f"sub-{index // 2}_task-drive{'ab'[index % 2]}"
        add_recording(root, name, gain * data, events, names=names, sfreq=sfreq)
    return root


@pytest.fixture(scope="module")
def bids_root(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("test"), 0)


def test_one_fit_transfers_across_montage_rate_and_scale(bids_root, tmp_path):
    scale, names = Scale(min=1, max=9, high_from=7), ("Cz", "O1", "Fz", "Pz")
    training = [
        write_dataset(tmp_path / "first", 10, names=names, sfreq=128, scale=scale),
        write_dataset(tmp_path / "second", 20),
    ]
    out = tmp_path / "results"
    benchmark(bids_root, "logistic", train_on=training, against="majority", out=out, **OPTIONS)
    results = Results.load(out)
    summary, provenance = results.summary.set_index("model"), results.provenance
    assert (results.study.channels, results.study.sfreq) == (("Fz", "Cz", "Pz"), 128)
    assert list(summary.index) == ["logistic", "majority", "time-on-task", "artifacts"]
    assert provenance.fits["trained"] == 4
    assert summary.loc["logistic", "balanced_accuracy"] > 0.9
    assert summary.loc["logistic", ["n_subjects", "n_windows"]].tolist() == [3, 60]
    assert [dataset["name"] for dataset in provenance.training_datasets] == ["first", "second"]
    assert any("the baseline complexity" in note for note in provenance.notes)
    assert str(tmp_path) not in (out / "provenance.json").read_text()
    assert "trained on other datasets" in (out / "report.html").read_text()
    scores = results.scores.query("model == 'artifacts'")["balanced_accuracy"]
    expected = stats.ttest_1samp(scores, 0).confidence_interval().low
    assert scores.std() > 0
    assert summary.loc["artifacts", "balanced_accuracy_ci_low"] == pytest.approx(max(0, expected))


def test_stored_fits_are_keyed_on_the_training_data(bids_root, tmp_path, monkeypatch):
    monkeypatch.setattr("eegdrive_bids.report.page.write_report", lambda *args, **kwargs: None)

    def run_benchmark(seed, sign):
        root = write_dataset(tmp_path / f"{seed}_{sign}", seed, sign=sign)
        return benchmark(bids_root, "logistic", train_on=root, out=tmp_path / "out", **OPTIONS)

    run_benchmark(10, 1)
    assert run_benchmark(10, 1).provenance.fits["trained"] == 0
    assert run_benchmark(20, 1).provenance.fits["trained"] == 2  # logistic and artifacts
    assert run_benchmark(10, -1).summary["balanced_accuracy"][0] < 0.1


@pytest.mark.parametrize("adapt", ["session", "causal"])
def test_adaptation_removes_the_gain_of_a_dataset(bids_root, tmp_path, adapt):
    training = write_dataset(tmp_path, 10, gain=2)
    results = benchmark(bids_root, "logistic", train_on=training, adapt=adapt, **OPTIONS)
    assert results.summary["auc"][0] > 0.8


@pytest.mark.parametrize(
    ("dataset_options", "options", "message"),
    [
        ({"seed": 4, "gain": 2}, {}, "same data: sub-2_task-drivea and sub-0_task-drivea"),
        ({"names": ("O1", "O2")}, {}, "share no channel"),
        ({"target": "stress"}, {}, "lacks the target load"),
        ({"scale": Scale(min=1, max=9, high_from=5)}, {"as_rated": True}, "'max': 5"),
        ({}, {"protocols": "loso"}, "Omit --protocol loso"),
    ],
)
def test_invalid_transfer_is_refused(bids_root, tmp_path, dataset_options, options, message):
    training = write_dataset(tmp_path, **{"seed": 10} | dataset_options)
    with pytest.raises(EegdriveError, match=message):
        benchmark(bids_root, "logistic", train_on=training, **options, **OPTIONS)
