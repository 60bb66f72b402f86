"""The Transformer's scores on real EEG in bf16 and in float32, over seeds. Prints precision.csv."""

import argparse

from eegdrive_bids import benchmark

SUBJECTS = [f"{number:02}" for number in range(9)]
METRICS = ["balanced_accuracy", "auc", "accuracy", "f1_macro"]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", help="eegmat, or a BIDS dataset converted from part of it")
    dataset = parser.parse_args().dataset
    print("seed", "precision", *METRICS, sep=",")
    for seed in range(5):
        for precision in ("bf16", "float32"):
            results = benchmark(
                dataset, "transformer", subjects=SUBJECTS, seed=seed, precision=precision
            )
            scores = [f"{score:.4f}" for score in results.summary.loc[0, METRICS]]
            print(seed, precision, *scores, sep=",", flush=True)
