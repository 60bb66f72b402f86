"""`riemann` on eegmat from a cold cache, against MOABB with the same pipeline (pip install moabb).

Each implementation runs in a new process with every core, from the EDF files to each subject's
score, imports included. MOABB gets the same filters and windows, so the scores must agree.
"""

import argparse
import json
import os
import statistics
import tempfile
from pathlib import Path

from timing import print_ratio, run_python


def score_with_moabb(source: Path, work_directory: Path) -> list[float]:
    """Return each subject's balanced accuracy, by MOABB."""
    import mne
    import numpy as np
    from moabb.datasets.base import BaseDataset
    from moabb.evaluations import CrossSubjectEvaluation
    from moabb.paradigms import RestingStateToP300Adapter
    from pyriemann.estimation import Covariances
    from pyriemann.tangentspace import TangentSpace
    from scipy.signal import butter, iirnotch, sosfiltfilt, tf2sos
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline

    sos = np.vstack(
        [butter(2, (1, 75), "band", fs=500, output="sos"), tf2sos(*iirnotch(50, 30, 500))]
    )
    events, tmax = {"rest": 1, "arithmetic": 2}, 10 - 1 / 500

    class Eegmat(BaseDataset):
        def data_path(self, subject: int, *_: object, **__: object) -> list[Path]:
            return [source / f"Subject{subject - 1:02}_{code}.edf" for code in events.values()]

        def _get_single_subject_data(self, subject: int) -> dict[str, dict[str, mne.io.BaseRaw]]:
            runs = {}
            for run, (name, path) in enumerate(zip(events, self.data_path(subject), strict=True)):
                raw = mne.io.read_raw_edf(path, exclude=["EEG A2-A1", "ECG ECG"], preload=True)
                onsets = np.arange((raw.n_times - 1000) // 5000) * 10
                # Like eegdrive, filter up to where the padding of the tmax 2 s is constant.
                constant_indices = np.flatnonzero(~np.diff(raw.get_data()[:, -1000:]).any(0))
                raw.crop(
                    0, raw.times[constant_indices[0] - 1001] if constant_indices.size else None
                )
                raw.apply_function(lambda volts: sosfiltfilt(sos, volts), channel_wise=False)
                runs[str(run)] = raw.set_annotations(mne.Annotations(onsets, 10, name))
            return {"0": runs}

    subjects = [int(path.name[7:9]) + 1 for path in sorted(source.glob("Subject*_1.edf"))]
    dataset = Eegmat(subjects, 1, events, "Eegmat", [0, tmax], "rstate")
    paradigm = RestingStateToP300Adapter(
        None, None, list(events), tmin=0, tmax=tmax, resample=None, scorer="balanced_accuracy"
    )
    evaluation = CrossSubjectEvaluation(
        paradigm=paradigm, datasets=[dataset], n_jobs=os.cpu_count(), hdf5_path=str(work_directory)
    )
    pipeline = make_pipeline(Covariances("oas"), TangentSpace(), LogisticRegression(max_iter=1000))
    results = evaluation.process({"riemann": pipeline})
    return results.astype({"subject": int}).sort_values("subject")["score"].tolist()


def score_with_eegdrive(source: Path, work_directory: Path) -> list[float]:
    """Return each subject's balanced accuracy, converting to BIDS first."""
    from eegdrive_bids import benchmark, convert_study

    convert_study(source, work_directory / "bids", recipe="eegmat")
    scores = benchmark(work_directory / "bids", "riemann").scores
    return scores.query("model == 'riemann'")["balanced_accuracy"].tolist()


def main() -> None:
    """Time both implementations alternately, and compare their scores."""
    sides = {"moabb": score_with_moabb, "eegdrive": score_with_eegdrive}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="a directory of eegmat's EDF files")
    parser.add_argument("--side", choices=sides, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side:
        work_directory = Path(os.environ["EEGDRIVE_HOME"])
        (work_directory / "scores.json").write_text(
            json.dumps(sides[options.side](options.source, work_directory))
        )
        return
    runs, scores = {side: [] for side in sides}, {}
    for side in [*sides] * 3:
        with tempfile.TemporaryDirectory() as work_directory:
            directories = dict.fromkeys(
                ["EEGDRIVE_HOME", "MNE_DATA", "_MNE_FAKE_HOME_DIR"], work_directory
            )
            runs[side].append(run_python(__file__, options.source, "--side", side, **directories))
            scores[side] = json.loads(Path(work_directory, "scores.json").read_text())
    (moabb_seconds, moabb_memory), (eegdrive_seconds, eegdrive_memory) = (
        sorted(runs[side])[1] for side in sides
    )
    print_ratio(
        f"riemann on {len(scores['moabb'])} subjects, median of 3", moabb_seconds, eegdrive_seconds
    )
    print(f"Largest process: MOABB {moabb_memory:.0f} MB, eegdrive {eegdrive_memory:.0f} MB")
    difference_count = sum(abs(a - b) > 1e-6 for a, b in zip(*scores.values(), strict=True))
    means = ", ".join(f"{side} {statistics.mean(scores[side]):.4f}" for side in sides)
    print(f"Mean balanced accuracy: {means}; {difference_count} subjects' scores differ")


if __name__ == "__main__":
    main()
