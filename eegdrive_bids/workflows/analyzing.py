"""Group statistics and figures of a dataset, without a benchmark."""

import logging
from collections.abc import Callable, Sequence
from functools import partial

import pandas as pd

from eegdrive_bids.analysis.outcomes import convert_to_decibels
from eegdrive_bids.core.files import PathLike
from eegdrive_bids.core.labels import as_list
from eegdrive_bids.core.logging import logger
from eegdrive_bids.core.outputs import fingerprint_dataset
from eegdrive_bids.evaluation.results import summarize_study
from eegdrive_bids.load.dataset import WindowedDataset, open_windowed_dataset
from eegdrive_bids.load.index import Selection
from eegdrive_bids.preprocessing.artifacts import ARTIFACT_MEASURES
from eegdrive_bids.preprocessing.settings import FeatureSettings
from eegdrive_bids.preprocessing.spectra import Welch
from eegdrive_bids.report.analysis import create_analysis_guard, write_analysis
from eegdrive_bids.workflows.datasets import resolve_dataset

#: In Hz. The spectra end below both line frequencies.
_SPECTRUM_STEP, _MAX_FREQUENCY = 1.0, 45.0


def analyze(
    dataset: PathLike,
    out: PathLike,
    target: Selection = None,
    *,
    subject: Selection = None,
    scenario: Selection = None,
    complexity: Selection = None,
    channels: Sequence[str] | None = None,
    settings: FeatureSettings | None = None,
    overwrite: bool = False,
    jobs: int | None = None,
) -> pd.DataFrame:
    """Test how ratings and band power differ by scenario, complexity, time and class.

    Parameters
    ----------
    dataset
        A BIDS directory, a name from the catalog, or a registry's URL.
    out
        The directory for ``analysis.html``, ``effects.csv``, and the figures and tables.
    target
        One target or several, as in `load_windows`. None means every rated scale.
    subject, scenario, complexity
        One label or several. None means all.
    channels
        The channels, in order. None means the scalp channels that all recordings share.
    settings
        The window length, filters, bands and cleaning. None means the defaults.
    overwrite
        Replace files that were modified, or written by another program or for another dataset.
    jobs
        The number of threads that compute features. None means every core.

    Returns
    -------
    DataFrame
        The content of ``effects.csv``, a row per test. ``attrs["findings"]`` and
        ``attrs["notes"]`` hold the opening sentences of the page.

    Examples
    --------
    >>> effects = analyze("bids", "analysis")
    >>> effects.query("term == 'scenario' and p_adjusted <= 0.05")
    """
    guard = create_analysis_guard(out, overwrite)
    subjects = None if subject is None else [str(label) for label in as_list(subject)]
    bids_root = resolve_dataset(dataset, subjects, jobs, scenario)
    guard.check_source(fingerprint_dataset(bids_root))
    open_windows = partial(
        open_windowed_dataset,
        bids_root,
        targets=target,
        subject=subjects,
        scenario=scenario,
        complexity=complexity,
        channels=channels,
        require_targets=False,
        jobs=jobs,
    )
    windowed = open_windows(settings=settings)
    artifacts = pd.DataFrame(windowed.get_artifacts().astype(float), columns=ARTIFACT_MEASURES)
    spectra = _compute_spectra(windowed, open_windows)
    return write_analysis(guard, summarize_study(windowed), artifacts, spectra)


def _compute_spectra(
    windowed: WindowedDataset, open_windows: Callable[..., WindowedDataset]
) -> pd.DataFrame:
    """Return each window's mean log density over channels, in dB, with a column per frequency.

    Narrow bands go through the same preprocessing and cache as the other features.
    """
    settings, sfreq = windowed.settings, windowed.sfreq
    frequencies = Welch(
        sfreq, round(sfreq * float(settings.window_seconds or 0)), settings
    ).frequencies
    step = frequencies[1]
    bin_count = max(1, round(_SPECTRUM_STEP / step))
    maximum = min(_MAX_FREQUENCY, settings.lowpass, frequencies[-1])
    starts = frequencies[(frequencies >= settings.highpass) & (frequencies < maximum)][::bin_count]
    bands = {
        f"{low:g}": (low - step / 2, low + (bin_count - 0.5) * step) for low in starts.tolist()
    }

    def is_progress(record: logging.LogRecord) -> bool:
        return record.levelno < logging.WARNING

    logger.addFilter(is_progress)  # The warnings would repeat those for `windowed`.
    try:
        power = open_windows(settings=settings.model_copy(update={"bands": bands})).get_band_power()
    finally:
        logger.removeFilter(is_progress)
    density = convert_to_decibels(power / (bin_count * step)).mean(axis=1)
    return pd.DataFrame(density, columns=starts + (bin_count - 1) * step / 2)
