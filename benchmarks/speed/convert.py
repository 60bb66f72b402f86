"""Time `eegdrive convert` against a pandas + `write_raw_bids` loop, on synthetic 10-minute drives.

Both run as new processes, imports included, and the better of two runs counts. The loop does less:
it checks nothing, detects no bad data, and is not safe to interrupt.
"""

import argparse
import os
import shutil
import sys
import tempfile
from pathlib import Path

from timing import print_ratio, run_python


def convert_with_mne_bids(study: Path, bids: Path) -> None:
    """Convert the study as a short script would."""
    import mne
    import pandas as pd
    from mne_bids import BIDSPath, write_raw_bids

    mne.set_log_level("error")
    sheet = pd.read_csv(study / "ratings.csv").groupby(["subject", "scenario", "complexity"])
    for path in sorted(study.glob("eeg/*.easy")):
        _, subject, scenario, complexity = path.stem.split("_")
        header = path.with_suffix(".info").read_text().splitlines()
        names = [line.split(": ")[1] for line in header if line.startswith("\tChannel")]
        table = pd.read_csv(path, sep="\t", header=None)
        volts = table.iloc[:, : len(names)].to_numpy().T * 1e-9
        raw = mne.io.RawArray(volts, mne.create_info(names, 500, "eeg"))
        rows = sheet.get_group((subject, scenario, complexity))
        raw.set_annotations(
            mne.Annotations(rows["minute"] * 60 - 120, 120, rows["fatigue"].map(str))
        )
        bids_path = BIDSPath(subject, scenario, f"drive{complexity}", root=bids)
        write_raw_bids(raw, bids_path, format="BrainVision", allow_preload=True)


def main() -> None:
    """Print the ratios and the peak memory."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--subjects", type=int, default=6, help="6 drives and 0.4 GB each")
    subjects = parser.parse_args().subjects
    with tempfile.TemporaryDirectory() as directory:
        study, bids = Path(directory, "study"), Path(directory, "bids")
        environment = {"EEGDRIVE_HOME": str(Path(directory, "home"))}
        run_python(
            "-m", "eegdrive_bids", "simulate", study, "--subjects", subjects, "--minutes", 10
        )

        def time_fresh_run(*arguments: object) -> tuple[float, float]:
            shutil.rmtree(bids, ignore_errors=True)
            os.sync()  # Exclude the previous run's pending writes from the timing.
            return run_python(*arguments, **environment)

        convert = ("-m", "eegdrive_bids", "convert", study, bids)
        rounds = [
            (time_fresh_run(__file__, "--baseline", study, bids), time_fresh_run(*convert))
            for _ in range(2)
        ]
        (baseline, baseline_peak), (parallel, parallel_peak) = map(min, zip(*rounds, strict=True))
        serial, serial_peak = time_fresh_run(*convert, "--jobs", 1)
        rerun_seconds, _ = run_python(*convert, **environment)

    drives = f"{subjects * 6} drives"
    print_ratio(f"{drives}, default ({os.cpu_count()} cores)", baseline, parallel)
    print_ratio(f"{drives}, --jobs 1", baseline, serial)
    print_ratio(f"{drives}, second run with nothing changed", baseline, rerun_seconds)
    print(
        f"peak memory: baseline {baseline_peak:.0f} MB, one worker {serial_peak:.0f} MB, "
        f"all workers together {parallel_peak:.0f} MB"
    )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--baseline"]:
        convert_with_mne_bids(*map(Path, sys.argv[2:]))
    else:
        main()
