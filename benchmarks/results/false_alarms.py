"""How often a run on a null study claims that a model beats the baselines.

The studies are the simulator's, with ``null``: the ratings have trends, and the EEG is independent
of them. For speed, band power is sampled around each interval's gains instead of computed from
signals. Every later step is the code that `benchmark` runs.
"""

import argparse
from collections import Counter
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd
from joblib import Parallel, cpu_count, delayed

from eegdrive_bids.core.channels import PAPER_CHANNELS
from eegdrive_bids.core.scales import get_standard_scales
from eegdrive_bids.evaluation.executors import Executors
from eegdrive_bids.evaluation.inputs import DatasetInputs
from eegdrive_bids.evaluation.results import RunSettings
from eegdrive_bids.evaluation.runner import Runner
from eegdrive_bids.evaluation.statistics import ALPHA
from eegdrive_bids.evaluation.tasks import PredictionTask
from eegdrive_bids.models.registry import resolve_model
from eegdrive_bids.preprocessing.settings import FeatureSettings
from eegdrive_bids.simulate.latent import simulate_drives

WINDOWS_PER_RATING, WINDOW_STD = 4, 0.2
SETTINGS = FeatureSettings().with_default_window()


def simulate_dataset(subject_count: int, seed: int, null: bool, target: str) -> Any:
    """Return the attributes that the runner reads: the active scenario, with 10-minute drives."""
    drives = [
        drive
        for drive in simulate_drives(subject_count, 10, seed, null)
        if drive.scenario == "active"
    ]
    windows = pd.DataFrame(
        {"subject": drive.subject, "scenario": "active", "complexity": drive.complexity, "task": ""}
        | {"run": "1", "onset": 120 * index, "session_time": 600 * drive.order + 120 * index}
        | {target: float(rating)}
        for drive in drives
        for index, rating in enumerate(drive.ratings[target])
        for _ in range(WINDOWS_PER_RATING)
    )
    gains = np.concatenate([drive.log_gains for drive in drives]).repeat(WINDOWS_PER_RATING, 0)
    power = np.exp(np.random.default_rng(seed).normal(gains, WINDOW_STD))
    return SimpleNamespace(
        windows=windows,
        get_band_power=lambda: power,
        quality=pd.DataFrame(columns=["minutes", "windows", "windows_left_out"], dtype=float),
        channels=PAPER_CHANNELS,
        sfreq=500,
        settings=SETTINGS,
        fixed_order=(),
    )


def count_false_alarms(
    seeds: Iterable[int], subject_count: int, target: str, adapt: str = "none", null: bool = True
) -> Counter[str]:
    """Count the studies in which `logistic` beats ``every baseline``, and ``majority`` alone."""
    experiments = {
        name: ["loso"] for name in ("logistic", "majority", "time-on-task", "complexity")
    }
    settings = RunSettings(
        experiments=experiments,
        targets=[target],
        adapt=adapt,
        as_rated=False,
        epochs=None,
        features=SETTINGS,
        suite=None,
        overrides={},
    )
    alarms: Counter[str] = Counter()
    for seed in seeds:
        inputs = DatasetInputs(simulate_dataset(subject_count, seed, null, target), adapt)
        task = PredictionTask(
            target, get_standard_scales()[target], settings.task_type, inputs.windows
        )
        with Executors(1, None, "cpu", "auto") as executors:
            runner = Runner(inputs, settings, executors)
            for name in experiments:
                runner.add_model(resolve_model(name, name), [task], [0])
            runner.run_fits()
        tables = runner.build_tables()
        assert not runner.failures
        alarms["every baseline"] += int(tables["summary"]["beats_baselines"].any())
        alarms["majority"] += int(
            tables["comparisons"].query("other == 'majority'")["p"].item() <= ALPHA
        )
    return alarms


def main() -> None:
    """Print a row of counts per design."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=400)
    studies, cores = parser.parse_args().studies, cpu_count()
    print("subjects,target,adapt,studies,beats_every_baseline,beats_majority_unadjusted")
    for design in ((8, "valence", "none"), (12, "fatigue", "session"), (33, "valence", "none")):
        count = delayed(count_false_alarms)
        counters = Parallel(cores)(count(range(i, studies, cores), *design) for i in range(cores))
        alarms = sum(counters, Counter())
        subject_count = simulate_dataset(design[0], 0, True, design[1]).windows["subject"].nunique()
        print(
            subject_count,
            *design[1:],
            studies,
            alarms["every baseline"],
            alarms["majority"],
            sep=",",
        )


if __name__ == "__main__":
    main()
