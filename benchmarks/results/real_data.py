"""Score the built-in models on real datasets, and write real_data.csv.

With --networks, score the Transformer and EEGNet without the quality checks, and write
real_data_networks.csv. Beside each table, a JSON file holds the signature of each dataset, by
which a leaderboard matches a user's run. An interrupted run resumes from the work directory.
"""

import argparse
import json
from pathlib import Path

import pandas as pd

from eegdrive_bids import FeatureSettings, benchmark, convert_study, pretrain, simulate_study
from eegdrive_bids.workflows.leaderboard import REFERENCE_TARGET, compute_signature

MODELS = ["logistic", "riemann", "covariance-ridge", "recommended"]
NETWORKS = ["transformer", "braindecode:EEGNet"]
NETWORK_COLUMNS = ["model", "n_subjects", "n_windows", "balanced_accuracy"]
NETWORK_COLUMNS += ["balanced_accuracy_ci_low", "balanced_accuracy_ci_high", "auc"]
#: The synthetic encoder knows only the paper's channels, of which eegmat has a subset.
PRETRAINED_MODELS = {"eegmat": ["transformer-frozen", "transformer-finetuned"]}


def pretrain_synthetic_encoder(directory: Path) -> Path:
    """Pretrain on simulated subjects, since the paper's pretraining data needs an application."""
    encoder = directory / "encoder.safetensors"
    if not encoder.is_file():
        simulate_study(directory / "study", subjects=4)
        convert_study(directory / "study", directory / "bids")
        pretrain(directory / "bids", encoder)
    return encoder


def main() -> None:
    """Run every benchmark, and write the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work_directory", type=Path)
    parser.add_argument("datasets", nargs="+", type=Path, help="BIDS directories, named as recipes")
    parser.add_argument("--networks", action="store_true")
    arguments = parser.parse_args()
    name, summaries = "real_data_networks" if arguments.networks else "real_data", {}
    signatures = {}
    for bids_root in arguments.datasets:
        extra_models = PRETRAINED_MODELS.get(bids_root.name, []) if arguments.networks else []
        encoder = pretrain_synthetic_encoder(arguments.work_directory) if extra_models else None
        results = benchmark(
            bids_root,
            NETWORKS + extra_models if arguments.networks else MODELS,
            REFERENCE_TARGET,
            pretrained=encoder,
            settings=FeatureSettings(quality_checks=not arguments.networks),
            out=arguments.work_directory / name / bids_root.name,
        )
        summary, signatures[bids_root.name] = results.summary, compute_signature(results)
        if arguments.networks:
            summary = summary[summary["model"].isin(NETWORKS + extra_models)][NETWORK_COLUMNS]
        summaries[bids_root.name] = summary
    table = pd.concat(summaries, names=["dataset"]).reset_index("dataset")
    table.to_csv(Path(__file__).with_name(f"{name}.csv"), index=False, float_format="%.4g")
    Path(__file__).with_name(f"{name}.json").write_text(json.dumps(signatures) + "\n")


if __name__ == "__main__":
    main()
