"""One shuffled epoch of 10 s windows from disk, against braindecode's own lazy windows.

braindecode serves the dataset's unfiltered samples, and `load_windows` its cache of filtered ones.
Filling that cache is timed separately. Each variant's second epoch counts, so both read
from the page cache.
"""

from pathlib import Path
from typing import Any

from loading import Measurements, list_recordings, run_variants
from timing import measure_seconds, print_ratio


def measure_epoch(dataset: Any) -> float:
    """Time a pass through a shuffled DataLoader, after one that is not timed."""
    from torch.utils.data import DataLoader

    def run_epoch() -> None:
        for _ in DataLoader(dataset, batch_size=64, shuffle=True):
            pass

    run_epoch()
    return measure_seconds(run_epoch)


def measure_braindecode(bids_root: Path, jobs: int) -> Measurements:
    """Time braindecode's windows over Raw objects that are not preloaded."""
    import mne
    from braindecode.datasets import BaseConcatDataset, RawDataset
    from braindecode.preprocessing import create_fixed_length_windows

    mne.set_log_level("error")
    raws = [mne.io.read_raw(file).pick("eeg") for file in list_recordings(bids_root)]
    length = round(10 * raws[0].info["sfreq"])
    dataset = create_fixed_length_windows(
        BaseConcatDataset([RawDataset(raw) for raw in raws]),
        window_size_samples=length,
        window_stride_samples=length,
        on_last_window="drop",
        preload=False,
    )
    return {"seconds": measure_epoch(dataset), "windows": len(dataset)}


def measure_first_load(bids_root: Path, jobs: int) -> Measurements:
    """Time the first `load_windows`, without imports."""
    import eegdrive_bids.load.braindecode_datasets  # noqa: F401
    from eegdrive_bids import load_windows

    return {"seconds": measure_seconds(lambda: load_windows(bids_root, jobs=jobs))}


def measure_eegdrive(bids_root: Path, jobs: int) -> Measurements:
    """Time the windows of `load_windows`."""
    from eegdrive_bids import load_windows

    dataset = load_windows(bids_root, jobs=jobs)
    return {"seconds": measure_epoch(dataset), "windows": len(dataset)}


if __name__ == "__main__":
    variants = {
        "braindecode": measure_braindecode,
        "fill": measure_first_load,
        "eegdrive": measure_eegdrive,
    }
    results = run_variants(__file__, __doc__, variants)
    first_load = results.pop("fill")
    print(
        f"Filling the cache, once: {first_load['seconds']:.3g} s, {first_load['megabytes']:.0f} MB"
    )
    for variant, measurements in results.items():
        print(f"{variant}: {measurements['windows']} windows, {measurements['megabytes']:.0f} MB")
    baseline, actual = (1000 * run["seconds"] / run["windows"] for run in results.values())
    print_ratio("1,000 shuffled windows against braindecode's lazy ones", baseline, actual)
