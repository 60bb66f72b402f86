"""Band power of a whole study: cold against plain MNE, and warm against cold.

Both variants use the same cores and files in the page cache. Imports are not timed.
"""

import json
from pathlib import Path

import numpy as np
from loading import Measurements, list_recordings, run_variants
from timing import measure_seconds, print_ratio

BANDS = ((1, 4), (4, 8), (8, 12), (12, 31), (31, 75))


def compute_mne_band_power(file: Path) -> np.ndarray:
    """Read, filter, notch, epoch and compute_psd, with the same filters and Welch settings."""
    import mne
    import pandas as pd
    from scipy.signal import iirnotch

    mne.set_log_level("error")
    raw = mne.io.read_raw(file, preload=True).pick("eeg")
    sfreq = raw.info["sfreq"]
    line_frequency = json.loads(file.with_suffix(".json").read_bytes())["PowerLineFrequency"]
    raw.filter(1, 75, method="iir", iir_params={"order": 2, "ftype": "butter"})
    notch = dict(zip("ba", iirnotch(line_frequency, 30, sfreq), strict=True))
    raw.notch_filter(line_frequency, method="iir", iir_params=notch)
    events = pd.read_csv(str(file).replace("_eeg.vhdr", "_events.tsv"), sep="\t")
    rated = events[events["trial_type"] == "rated_interval"]
    starts = [
        [round((row.onset + 10 * index) * sfreq), 0, 1]
        for row in rated.itertuples()
        for index in range(int(row.duration // 10))
    ]
    epochs = mne.Epochs(raw, np.array(starts), tmin=0, tmax=10 - 1 / sfreq, baseline=None)
    size = round(2 * sfreq)
    spectrum = epochs.compute_psd("welch", 1, 75, n_fft=size, n_overlap=size // 2, window="hann")
    density, frequencies = spectrum.get_data(return_freqs=True)
    power = [
        density[..., (frequencies >= low) & (frequencies < high)].sum(-1) for low, high in BANDS
    ]
    return np.stack(power, -1) * 0.5 * 1e12


def measure_mne(bids_root: Path, jobs: int) -> Measurements:
    """Time plain MNE, with a process per core."""
    from joblib import Parallel, delayed

    files = list_recordings(bids_root)
    for file in files:
        file.with_suffix(".eeg").read_bytes()
    with Parallel(jobs) as pool:
        pool(
            delayed(compute_mne_band_power)(file) for file in files[: 2 * jobs]
        )  # start the workers
        power: list[np.ndarray] = []
        cold = measure_seconds(
            lambda: power.extend(pool(map(delayed(compute_mne_band_power), files)))
        )
    windows = np.concatenate(power)
    return {"seconds": cold, "windows": len(windows), "median": float(np.median(windows))}


def measure_eegdrive(bids_root: Path, jobs: int) -> Measurements:
    """Time `load_features`, with the cache in its current state."""
    import mne.io.brainvision  # noqa: F401
    import scipy.signal  # noqa: F401

    import eegdrive_bids.load.braindecode_datasets  # noqa: F401
    from eegdrive_bids import load_features

    loaded = []
    elapsed = measure_seconds(lambda: loaded.append(load_features(bids_root, jobs=jobs)))
    windows = [window for window, _, _ in loaded[0]]
    return {"seconds": elapsed, "windows": len(windows), "median": float(np.median(windows))}


if __name__ == "__main__":
    variants = {"mne": measure_mne, "cold": measure_eegdrive, "warm": measure_eegdrive}
    results = run_variants(__file__, __doc__, variants)
    for variant, run in results.items():
        print(
            f"{variant}: {run['windows']} windows, median power {run['median']:.3f} µV², "
            f"largest process {run['megabytes']:.0f} MB"
        )
    baseline, cold, warm = (measurements["seconds"] for measurements in results.values())
    print_ratio("Cold features against plain MNE", baseline, cold)
    print_ratio("Warm features against the cold run", cold, warm)
