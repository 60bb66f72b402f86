"""The Transformer on a CPU against plain PyTorch: per fit, in a loso run, in the paper's suite.

Per fit, the folds have the paper's size. The runs call `benchmark` on a synthetic study of six
subjects, with one target and fewer epochs. Their time includes starting workers, the baselines
and scoring; that of plain PyTorch includes only its fits.
"""

import argparse
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch
from plain import fit_plain
from timing import measure_seconds, print_ratio

import eegdrive_bids
from eegdrive_bids.core.parallel import resolve_worker_count
from eegdrive_bids.models.device import Backend, select_backend
from eegdrive_bids.models.transformer.training import TrainingConfig, train_classifiers

TARGET = "cognitive_load"


def compare_epochs(precision: str, round_count: int) -> None:
    """Time an epoch of 5,400 windows, interleaved, and print the round with the median ratio."""
    generator, core_count = np.random.default_rng(0), resolve_worker_count(None)
    inputs = generator.normal(size=(5400, 100)).astype(np.float32)
    labels = generator.integers(2, size=5400).astype(np.float32)
    configs = [TrainingConfig(1, Backend("cpu", precision))] * core_count
    fit_baseline = partial(fit_plain, torch.from_numpy(inputs), torch.from_numpy(labels), 1)
    with ProcessPoolExecutor(core_count, get_context("spawn"), torch.set_num_threads, (1,)) as pool:

        def fit_on_all_cores() -> None:
            list(pool.map(partial(train_classifiers, [(inputs, labels, 0)]), configs))

        fit_on_all_cores()
        fit_plain(torch.randn(128, 100), torch.zeros(128), 1)
        times = [
            (measure_seconds(fit_baseline), measure_seconds(fit_on_all_cores) / core_count)
            for _ in range(round_count)
        ]
    ratios = [baseline / optimized for baseline, optimized in times]
    print_ratio(f"Per fit, {precision}", *times[ratios.index(statistics.median_low(ratios))])
    print(f"  over {round_count} rounds: {min(ratios):.2f}x to {max(ratios):.2f}x")


def run_plain_folds(results: eegdrive_bids.Results, epochs: int) -> None:
    """Train and test plain PyTorch on each Transformer fold of ``results``, sequentially."""
    windows, power = results.study.windows, results.study.band_power
    inputs = torch.from_numpy(power.reshape(len(power), -1))
    labels = torch.tensor((windows[TARGET] >= 3).to_numpy(), dtype=torch.float32)
    for fold in results.scores[results.scores["model"].str.startswith("transformer")].itertuples():
        is_held_out = windows["subject"] == fold.subject
        train_indices = np.flatnonzero((windows["scenario"] == fold.train_scenario) & ~is_held_out)
        test_indices = np.flatnonzero((windows["scenario"] == fold.test_scenario) & is_held_out)
        z_scores = (inputs - inputs[train_indices].mean(0)) / inputs[train_indices].std(0)
        frozen = fold.model == "transformer-frozen"
        model = fit_plain(z_scores[train_indices], labels[train_indices], epochs, frozen)
        with torch.no_grad():
            model(z_scores[test_indices])


def compare_runs(label: str, bids_root: Path, epochs: int, **options: object) -> None:
    """Time `benchmark`, then plain PyTorch on the same folds."""
    results = []
    run = partial(eegdrive_bids.benchmark, bids_root, targets=TARGET, epochs=epochs, device="cpu")
    run_seconds = measure_seconds(lambda: results.append(run(**options)))
    print_ratio(label, measure_seconds(lambda: run_plain_folds(results[0], epochs)), run_seconds)


def main() -> None:
    """Run the comparisons."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--epochs", type=int, default=12, help="0 skips the complete runs")
    options = parser.parse_args()
    for precision in dict.fromkeys([select_backend("cpu").precision, "float32"]):
        compare_epochs(precision, options.rounds)
    if not options.epochs:
        return
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        for study, subject_count, seed in (("test", 6, 0), ("pretraining", 2, 1)):
            eegdrive_bids.simulate_study(directory / study, subjects=subject_count, seed=seed)
            eegdrive_bids.convert_study(directory / study, directory / f"{study}-bids")
        bids_root, encoder = directory / "test-bids", directory / "encoder.safetensors"
        eegdrive_bids.pretrain(directory / "pretraining-bids", encoder, epochs=1, device="cpu")
        eegdrive_bids.describe_dataset(bids_root)  # both sides start from cached features
        compare_runs("loso", bids_root, options.epochs, models="transformer")
        compare_runs("Paper suite", bids_root, options.epochs, suite="paper", pretrained=encoder)


if __name__ == "__main__":
    main()
