"""Small BIDS datasets written without the converter, and the method in plain SciPy."""

import json

import mne
import numpy as np
import pandas as pd
import pybv
from scipy import signal

from eegdrive_bids.bids.metadata import METADATA_FILE, DatasetMetadata
from eegdrive_bids.core.scales import get_standard_scales

NAMES = ("Fp1", "F3", "Fz", "F4", "C3", "Cz", "C4", "Pz")
BANDS = [(1, 4), (4, 8), (8, 12), (12, 31), (31, 75)]


def generate_eeg(seconds=40, sfreq=250, seed=0, channels=8):
    """Volts that float32 µV hold exactly: red noise, a common source, line noise, offsets."""
    random = np.random.default_rng(seed)
    samples = round(seconds * sfreq)
    noise = signal.lfilter([1], [1, -0.9], random.normal(size=(channels + 1, samples)))
    line_noise = 30 * np.sin(2 * np.pi * 50 * np.arange(samples) / sfreq)
    microvolts = (
        2 * noise[1:] + 5 * noise[0] + line_noise + random.uniform(-2e4, 2e4, (channels, 1))
    )
    return microvolts.astype(np.float32).astype(float) * 1e-6


def write_tsv(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    pd.DataFrame(rows, dtype=object).to_csv(path, sep="\t", index=False, na_rep="n/a")


def build_event(onset, duration, trial_type="rated_interval", **columns):
    return {"onset": onset, "duration": duration, "trial_type": trial_type, **columns}


def add_recording(
    root,
    name,
    data=None,
    events=(),
    *,
    sfreq=250,
    names=NAMES,
    bad=(),
    file_format="vhdr",
    **sidecar,
):
    """Write `name`, such as sub-01_task-drive, with its sidecars. Return its directory."""
    data = generate_eeg(sfreq=sfreq, channels=len(names)) if data is None else data
    directory = root.joinpath(*(p for p in name.split("_") if p[:4] in ("sub-", "ses-")), "eeg")
    directory.mkdir(parents=True, exist_ok=True)
    if file_format == "vhdr":
        finite = np.nan_to_num(data)
        pybv.write_brainvision(
            data=finite,
            sfreq=sfreq,
            ch_names=list(names),
            fname_base=f"{name}_eeg",
            folder_out=directory,
            resolution=1,
            overwrite=True,
        )
        (data.T * 1e6).astype("<f4").tofile(directory / f"{name}_eeg.eeg")
    else:
        build_raw_array(data, sfreq, names).export(
            directory / f"{name}_eeg.{file_format}", verbose="error"
        )
    defaults = {
        "SamplingFrequency": sfreq,
        "PowerLineFrequency": 50,
        "RecordingDuration": data.shape[1] / sfreq,
    }
    (directory / f"{name}_eeg.json").write_text(json.dumps(defaults | sidecar))
    write_tsv(
        directory / f"{name}_channels.tsv",
        [{"name": n, "type": "EEG", "status": "bad" if n in bad else "good"} for n in names],
    )
    if events:
        write_tsv(directory / f"{name}_events.tsv", list(events))
    return directory


def write_metadata(root, **fields):
    (root / METADATA_FILE).parent.mkdir(parents=True, exist_ok=True)
    (root / METADATA_FILE).write_text(
        DatasetMetadata(scales=get_standard_scales(), **fields).model_dump_json()
    )


def write_rated_dataset(root, data=None, extra=(), **options):
    """One 40 s drive with two rated intervals."""
    events = [
        build_event(0, 20, fatigue=1, valence=4),
        build_event(20, 20, fatigue=3, valence=None),
        *extra,
    ]
    write_metadata(root)
    return add_recording(root, "sub-01_task-drive", data, events, **options)


def build_raw_array(data, sfreq=250, names=NAMES):
    return mne.io.RawArray(data, mne.create_info(list(names), sfreq, "eeg"), verbose="error")


def filter_eeg(data, sfreq=250, line_frequencies=(50,)):
    """Filter volts as the paper does, and return µV."""
    edges, filter_type = ([1, 75], "bandpass") if sfreq > 150 else (1, "highpass")
    sections = [signal.butter(2, edges, filter_type, fs=sfreq, output="sos")]
    sections += [
        signal.tf2sos(*signal.iirnotch(frequency, 30, fs=sfreq)) for frequency in line_frequencies
    ]
    return signal.sosfiltfilt(np.vstack(sections), data * 1e6)


def cut_windows(data, onsets, sfreq=250, seconds=10):
    starts = [round(onset * sfreq) for onset in onsets]
    return np.stack([data[:, start : start + round(seconds * sfreq)] for start in starts])


def compute_band_power(windows, sfreq=250):
    frequencies, density = signal.welch(windows, sfreq, "hann", nperseg=round(2 * sfreq))
    inside = [(frequencies >= low) & (frequencies < min(high, sfreq / 2)) for low, high in BANDS]
    return np.stack([density[..., bins].sum(-1) * frequencies[1] for bins in inside], -1)
