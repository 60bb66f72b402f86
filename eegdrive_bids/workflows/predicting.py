"""Score new recordings with a bundle."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from mne.io import BaseRaw

from eegdrive_bids.core.errors import EegdriveError, build_name_error
from eegdrive_bids.core.files import PathLike
from eegdrive_bids.core.labels import as_list
from eegdrive_bids.core.logging import logger
from eegdrive_bids.core.outputs import OutputGuard, fingerprint_file
from eegdrive_bids.core.spreadsheets import write_csv
from eegdrive_bids.evaluation.fitting import predict_expected
from eegdrive_bids.evaluation.metrics import BINARY, THRESHOLD
from eegdrive_bids.models.base import catch_model_errors
from eegdrive_bids.models.bundle import POWER_MARGIN, Bundle, BundleRecord, hash_clean_file
from eegdrive_bids.preprocessing.inputs import compute_input
from eegdrive_bids.preprocessing.normalization import MIN_SESSION_WINDOWS, prepare_inputs
from eegdrive_bids.preprocessing.pipeline import Windows, preprocess_raw
from eegdrive_bids.readers.base import LINE_PROBE_SECONDS, detect_line_frequency, get_volts_per_unit
from eegdrive_bids.readers.registry import list_recording_files, prepare_raw, read_recording


def predict(
    bundle: PathLike,
    recording: PathLike | BaseRaw | Sequence[PathLike | BaseRaw],
    out: PathLike | None = None,
    *,
    model: object = None,
    clean: str | None = None,
    rename: dict[str, str] | None = None,
    unit: str | None = None,
    overwrite: bool = False,
) -> pd.DataFrame:
    """Score a recording window by window, from its first sample, on the CPU.

    Parameters
    ----------
    bundle
        A file that `train` wrote.
    recording
        A file in any format that `convert_study` reads, or an ``mne.io.Raw``, at any rate
        and with its channels in any order. Or a list of one session's recordings in time order,
        which adaptation then treats together. A ``session`` bundle needs at least 10 windows.
    out
        A CSV file to write. A timeline is drawn beside it, as PNG.
    model
        The plug-in that the bundle was trained from. It supplies the code, if the bundle needs any.
    clean
        The ``FILE.py:FUNCTION`` that cleaned the training data, if one did.
    rename
        New channel names, by old name.
    unit
        ``nV``, ``uV``, ``mV`` or ``V``: the unit of the stored numbers, if a file states a wrong
        one or an ``mne.io.Raw`` is not in volts.
    overwrite
        Replace ``out`` even if it was modified, or written by another command or for other data.

    Returns
    -------
    DataFrame
        A row per usable window: ``recording`` (from 1), ``onset`` and ``duration`` in seconds,
        the ``probability`` of the high class, ``predicted`` (``low`` or ``high``), ``target``,
        ``adapt``, whether the model was trained on ``synthetic`` data, and whether the window's
        power is far outside the training range (``out_of_range``; missing for bundles of 0.1.0).
        A regression has the value in ``predicted``, and no ``probability``.

    Examples
    --------
    >>> table = predict("fatigue.zip", "drive.edf", out="drive.csv")
    """
    stored, sources = Bundle.read(bundle), as_list(recording)
    record = _resolve_clean_function(stored.record, clean)
    if not sources:
        raise EegdriveError("No recording was given.")
    if out is not None:
        guard = OutputGuard.for_file(out, "predict", ".csv", ".png", overwrite=overwrite)
        guard.check_source(set(map(_fingerprint_source, sources)))
    recordings = [_preprocess_recording(source, record, rename, unit) for source in sources]
    values = np.concatenate(
        [
            compute_input(record.input, windows, record.features, record.sfreq, record.raw_sfreq)
            for windows in recordings
        ]
    )
    if record.adapt == "session" and len(values) < MIN_SESSION_WINDOWS:
        raise EegdriveError(
            f"The bundle has adapt='session', which needs at least {MIN_SESSION_WINDOWS} usable "
            f"windows as its reference, but the session has {len(values)}. Give all of the "
            "session's recordings, or train with adapt='none'."
        )
    inputs = prepare_inputs(record.input, values, record.adapt, np.zeros(len(values)))
    X = inputs.transform(np.arange(len(values)), inputs.create_normalizer(stored.reference))
    with catch_model_errors(f"The model in {bundle}, trained as {record.model}, failed: "):
        outputs = predict_expected(stored.load_estimator(model, values.shape[1:]), X)
    columns = {"probability": outputs, "predicted": np.where(outputs > THRESHOLD, "high", "low")}
    if record.task_type != BINARY.name:
        columns = {"predicted": np.interp(outputs, (0, 1), record.target_range)}
    onsets = [windows.onsets for windows in recordings]
    table = pd.DataFrame(
        {
            "recording": np.repeat(np.arange(len(onsets)) + 1, list(map(len, onsets))),
            "onset": np.concatenate(onsets),
            "duration": record.features.window_seconds,
            **columns,
            "target": record.target,
            "adapt": record.adapt,
            "synthetic": record.synthetic,
            "out_of_range": _flag_out_of_range(recordings, record),
        }
    )
    if out is not None:
        with guard.write_file(Path(out).name) as temporary:
            write_csv(temporary, table)
        with guard.write_file(Path(out).with_suffix(".png").name) as temporary:
            _save_timeline(table, record, temporary)
    return table


def _resolve_clean_function(record: BundleRecord, clean: str | None) -> BundleRecord:
    """Replace the name of the bundle's cleaning function by the one that the caller gave."""
    stored = record.features.clean
    if stored in (None, "ica"):
        if clean not in (None, stored):
            raise EegdriveError(f"The bundle was trained with clean={stored!r}. Omit --clean.")
        return record
    if clean is None or clean.rpartition(":")[2] != str(stored).rpartition(":")[2]:
        raise EegdriveError(
            f"The bundle's training data was cleaned by {stored}, and a bundle never chooses code "
            "to run. Name that function with --clean FILE.py:FUNCTION."
        )
    if hash_clean_file(clean) not in (None, record.clean_digest):
        logger.warning("The file of %s differs from the one that cleaned the training data.", clean)
    features = record.features.model_copy(update={"clean": clean})
    return record.model_copy(update={"features": features})


def _flag_out_of_range(recordings: Sequence[Windows], record: BundleRecord) -> np.ndarray | None:
    if record.power_range is None:
        return None
    flags = np.concatenate([record.flag_out_of_range(w.get_band_power()) for w in recordings])
    if flags.any():
        logger.warning(
            "In %d of %d windows, a channel's power is outside the training range by a factor of "
            "over %d. Their predictions are unreliable: see the column out_of_range, and check the "
            "unit and the reference.",
            *(flags.sum(), len(flags), POWER_MARGIN),
        )
    return flags


def _fingerprint_source(source: Any) -> str:
    if not isinstance(source, str | os.PathLike):
        return hashlib.sha256(source.get_data(0).tobytes()).hexdigest()[:16]
    if not Path(source).is_file():
        return ""  # Reading it reports the error.
    largest = max(list_recording_files(Path(source)), key=lambda path: path.stat().st_size)
    return fingerprint_file(largest)


def _preprocess_recording(
    source: Any, record: BundleRecord, rename: dict[str, str] | None, unit: str | None
) -> Windows:
    if isinstance(source, str | os.PathLike):
        raw = read_recording(source, unit=unit, rename=rename)
    else:
        if (volts := get_volts_per_unit(unit or "V")) is None:
            raise build_name_error("unit", str(unit), ["nV", "uV", "mV", "V"])
        raw = source.copy().rename_channels(rename) if rename else source
        if volts != 1:
            raw = raw.copy().load_data(verbose="error").rescale({"eeg": volts}, verbose="error")
        raw = prepare_raw(raw)
    probe = raw
    if record.features.causal:
        probe = raw.copy().crop(tmax=min(LINE_PROBE_SECONDS, raw.times[-1]))
    frequency = record.line_frequency and (detect_line_frequency(probe) or record.line_frequency)
    if frequency != record.line_frequency:
        logger.warning("Using the recording's line frequency of %g Hz for the notch.", frequency)
    return preprocess_raw(
        raw,
        channels=record.channels,
        sfreq=record.sfreq,
        line_frequency=frequency,
        settings=record.features,
    )


def _save_timeline(table: pd.DataFrame, record: BundleRecord, path: Path) -> None:
    from eegdrive_bids.report.scores import plot_timeline
    from eegdrive_bids.report.style import add_panels, create_figure, escape_label, save_figure

    ends = (table["onset"] + table["duration"]).groupby(table["recording"]).max()
    concatenated = table.assign(onset=table["onset"] + table["recording"].map(ends.cumsum() - ends))
    title = f"{record.target}, by {record.model} (adapt: {record.adapt})"
    if record.task_type == BINARY.name:
        figure = plot_timeline(concatenated, title=title, synthetic=record.synthetic)
    else:
        figure = create_figure(title, record.synthetic, 9, 3.4)
        axes, starts = add_panels(figure, 1, 1).item(), concatenated["onset"] / 60
        axes.hlines(table["predicted"], starts, starts + table["duration"] / 60)
        label = record.target + (f" ({record.scale.unit})" if record.scale.unit else "")
        axes.set(xlabel="Minutes", ylabel=escape_label(label))
    save_figure(figure, path)
