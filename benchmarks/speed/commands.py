"""Time every command, each in a new process, on a synthetic study of a chosen size.

The commands run in order on one cache, so only the first to need features computes them. Networks
train for one epoch: transformer.py times their training.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

from timing import run_python


def time_commands(directory: Path, subjects: int, minutes: int) -> None:
    """Print each command's seconds and peak memory, and keep the dataset ``directory / "bids"``."""
    study, bids, out, bundle = (directory / name for name in ("study", "bids", "out", "bundle.zip"))

    def time_command(label: str, *arguments: object) -> None:
        seconds, megabytes = run_python(
            "-m", "eegdrive_bids", *arguments, EEGDRIVE_HOME=str(directory)
        )
        print(f"{label}: {seconds:.2f} s, {megabytes:.0f} MB", flush=True)

    print(f"{subjects} subjects, drives of {minutes} minutes")
    time_command("--help", "--help")
    time_command("list", "list")
    time_command("check-model recommended", "check-model", "recommended")
    time_command("simulate", "simulate", study, "--subjects", subjects, "--minutes", minutes)
    time_command("convert", "convert", study, bids)
    time_command("convert, nothing changed", "convert", study, bids)
    (study / "study.toml").unlink()
    time_command("init", "init", study)
    time_command("validate", "validate", bids)
    time_command("features, cold", "features", bids, "--out", directory / "features.csv")
    time_command("info", "info", bids)
    single_model = ("benchmark", bids, "--model", "logistic", "--target", "fatigue", "--out", out)
    time_command("benchmark, logistic and one target", *single_model)
    time_command("the same, all fits stored", *single_model)
    if subjects < 100:  # leaving each subject out costs the square of their number
        time_command(
            "benchmark --suite quick",
            "benchmark",
            bids,
            "--suite",
            "quick",
            "--out",
            directory / "q",
        )
    time_command("report", "report", out)
    time_command(
        "pretrain --epochs 1", "pretrain", bids, "--epochs", 1, "--out", directory / "encoder"
    )
    time_command(
        "train", "train", bids, "--model", "recommended", "--target", "fatigue", "--out", bundle
    )
    drive = next(study.rglob("*.easy"))
    time_command(
        "predict", "predict", bundle, drive, "--rename", "EXT=Fpz", "--out", directory / "drive.csv"
    )
    shutil.rmtree(study)
    time_command("pack", "pack", bids, directory / "site")
    time_command(
        "fetch, from a directory", "fetch", directory / "site", "--out", directory / "fetched"
    )
    for name in ("site", "fetched"):
        shutil.rmtree(directory / name)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--subjects", type=int, default=6)
    parser.add_argument("--minutes", type=int, default=4)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        time_commands(Path(scratch), options.subjects, options.minutes)
