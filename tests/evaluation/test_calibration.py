import numpy as np
import pytest

from eegdrive_bids import EegdriveError, FeatureSettings, Results, benchmark, train
from eegdrive_bids.evaluation.inputs import DatasetInputs
from eegdrive_bids.load.dataset import open_windowed_dataset
from tests.load.bids_datasets import (
    add_recording,
    build_event,
    generate_eeg,
    write_metadata,
    write_tsv,
)

SETTINGS = FeatureSettings(window_seconds=2)
OPTIONS = {"settings": SETTINGS, "adapt": "baseline", "jobs": 1}
TASKS = ("baselinea", "drivea", "baselineb", "driveb")


def write_dataset(root, tasks=TASKS, change_from=np.inf, seed=0, **metadata):
    """Write 3 subjects of different gain, with recordings of 20 s, and alpha when fatigue is high.

    The last subject's samples are doubled from `change_from` seconds of the session on.
    """
    write_metadata(root, **metadata)
    times, events = (
        np.arange(5000) / 250,
        [build_event(0, 10, fatigue=1), build_event(10, 10, fatigue=5)],
    )
    for subject in range(3):
        for index, task in enumerate(tasks):
            data, is_drive = generate_eeg(20, seed=seed + 10 * subject + index), "drive" in task
            data -= data.mean(axis=1, keepdims=True)
            data += 8e-6 * np.sin(2 * np.pi * 10 * times) * (times >= 10) * is_drive
            data[:, (20 * index + times >= change_from) & (subject == 2)] *= 2
            add_recording(
                root, f"sub-{subject}_task-{task}", data * 0.5**subject, events * is_drive
            )
        rows = [
            {"filename": f"eeg/sub-{subject}_task-{task}_eeg.vhdr", "order": order}
            for order, task in enumerate(tasks, 1)
        ]
        write_tsv(root / f"sub-{subject}/sub-{subject}_scans.tsv", rows)
    return root


@pytest.fixture(scope="module")
def bids_root(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("rest"))


def test_reference_is_the_preceding_rest(tmp_path):
    root = write_dataset(tmp_path, ("drivec", *TASKS, "baselinec"))
    dataset = open_windowed_dataset(root, settings=SETTINGS, subject="1")
    dataset_inputs = DatasetInputs(dataset, "baseline")
    inputs, _ = dataset_inputs.prepare("band_power", None)
    assert dataset_inputs.windows["fatigue"].isna().tolist() == [True] * 10 + [False] * 20
    for task, baselines in ("drivea", TASKS[:1]), ("driveb", TASKS[::2]):
        names = [f"sub-1_task-{name}" for name in baselines]
        recordings = [r for r in dataset.index.recordings if r.name in names]
        rest = dataset.open_whole_recordings(recordings).get_band_power()
        indices = np.flatnonzero(dataset.windows["task"] == task)
        expected = (dataset.get_band_power()[indices] - rest.mean(0)) / rest.std(0)
        actual = inputs.transform(indices, inputs.fit_normalizer(indices))
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(("baseline_seconds", "first_onset"), [(None, 0), (10, 10)])
def test_predictions_use_no_later_sample(bids_root, tmp_path, baseline_seconds, first_onset):
    before, after = (
        benchmark(
            root, ["logistic", "riemann"], baseline_seconds=baseline_seconds, **OPTIONS
        ).predictions.query("subject == '2' and model in ['logistic', 'riemann', 'artifacts']")
        for root in (bids_root, write_dataset(tmp_path, change_from=34))
    )
    is_earlier = (before["task"] == "drivea") & (before["onset"] < 14)
    assert before["onset"][is_earlier].min() == first_onset
    assert (before["probability"] == after["probability"]).equals(is_earlier)


def test_baseline_removes_subject_gain_across_datasets(bids_root, tmp_path):
    training = write_dataset(tmp_path / "training", TASKS[:2], seed=100)
    benchmark(bids_root, "logistic", train_on=training, out=tmp_path / "out", **OPTIONS)
    results = Results.load(tmp_path / "out")
    assert results.summary["balanced_accuracy"][0] > 0.9
    assert results.class_ratios.empty
    assert "0 of 60 windows follow no usable reference" in results.provenance.notes[0]


def test_unsupported_designs_are_refused(bids_root, tmp_path):
    root = write_dataset(tmp_path, ("drivea", "baselinea"), fixed_order=("fatigue",))
    for dataset, options, message in [
        (root, {}, "rest recordings that precede"),
        (root, {"baseline_seconds": 10}, "always come in one order"),
        (bids_root, {"baseline_seconds": 9}, "needs 5 usable reference windows"),
        (bids_root, {"baseline_seconds": 40}, "a later labeled window"),
        (bids_root, {"baseline_seconds": 10, "adapt": "none"}, "--adapt baseline only"),
    ]:
        with pytest.raises(EegdriveError, match=message):
            benchmark(dataset, "logistic", **OPTIONS | options)
    with pytest.raises(EegdriveError, match="Only `benchmark` supports"):
        train(bids_root, "logistic", "fatigue", tmp_path / "model.zip", adapt="baseline")
