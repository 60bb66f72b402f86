"""The arguments, dataset and empty cache that the loading benchmarks share."""

import argparse
import json
import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

from timing import run_python

type Measurements = dict[str, float]
type Variant = Callable[[Path, int], Measurements]


def run_variants(
    script: str, description: str, variants: Mapping[str, Variant]
) -> dict[str, Measurements]:
    """Run each variant in a separate process, in sequence, with one cache that starts empty.

    Returns each variant's measurements, with its peak memory as ``megabytes``.
    """
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "bids_root", nargs="?", type=Path, help="a converted study; default: simulate"
    )
    parser.add_argument("--subjects", type=int, default=31, help="31 is the paper's 186 drives")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--variant", choices=variants, help=argparse.SUPPRESS)
    parser.add_argument("--measurements", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.variant:
        measurements = variants[arguments.variant](arguments.bids_root, arguments.jobs)
        arguments.measurements.write_text(json.dumps(measurements))
        raise SystemExit

    with tempfile.TemporaryDirectory() as temporary:
        bids_root = arguments.bids_root or _simulate_dataset(Path(temporary), arguments.subjects)
        print(f"{len(list_recordings(bids_root))} recordings, {arguments.jobs} jobs")
        results, file = {}, Path(temporary, "measurements.json")
        for variant in variants:
            options = ("--variant", variant, "--jobs", arguments.jobs, "--measurements", file)
            _, megabytes = run_python(script, bids_root, *options, EEGDRIVE_HOME=temporary)
            results[variant] = json.loads(file.read_text()) | {"megabytes": megabytes}
    return results


def list_recordings(bids_root: Path) -> list[Path]:
    """List a converted study's EEG files."""
    return sorted(bids_root.glob("sub-*/**/*_eeg.vhdr"))


def _simulate_dataset(temporary: Path, subjects: int) -> Path:
    # In other processes, because a child's peak memory starts from its parent's.
    command = ("-m", "eegdrive_bids")
    run_python(*command, "simulate", temporary / "study", "--subjects", subjects, "--minutes", 10)
    run_python(*command, "convert", temporary / "study", temporary / "bids")
    return temporary / "bids"
