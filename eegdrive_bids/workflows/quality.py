"""Assess the signal quality of a dataset."""

from collections.abc import Sequence

import pandas as pd

from eegdrive_bids.core.files import PathLike
from eegdrive_bids.core.outputs import OutputGuard, fingerprint_dataset
from eegdrive_bids.load.index import Selection
from eegdrive_bids.load.quality import measure_quality
from eegdrive_bids.preprocessing.settings import FeatureSettings
from eegdrive_bids.report.quality import OUTPUT_PATTERNS, write_quality_page
from eegdrive_bids.workflows.loading import open_dataset


def assess_quality(
    dataset: PathLike,
    out: PathLike,
    target: Selection = None,
    *,
    subject: Selection = None,
    channels: Sequence[str] | None = None,
    settings: FeatureSettings | None = None,
    clean: str | None = None,
    reference: str | None = None,
    overwrite: bool = False,
    jobs: int | None = None,
) -> pd.DataFrame:
    """Write ``quality.html`` and ``quality.csv``, on the signal of each recording and channel.

    Parameters
    ----------
    dataset
        A BIDS directory, a name from the catalog, or a registry's URL.
    out
        The output directory.
    target
        The targets whose classes are compared, as in `load_windows`. None means every rated scale.
    subject, channels, settings, clean, reference, jobs
        As in `open_dataset`.
    overwrite
        Replace files even if they were modified, or written by another command or for other data.

    Returns
    -------
    DataFrame
        The content of ``quality.csv``, a row per recording and channel, worst first: ``subject``,
        ``scenario``, ``recording``, ``channel``, its ``status``, ``amplitude_uv``,
        ``line_noise_uv`` and ``muscle_uv2``, and the recording's ``windows``,
        ``windows_left_out``, their ``reasons``, ``unit_factor``, ``blinks_per_minute`` and
        ``motion``. ``attrs["findings"]`` holds the opening sentences of the page.

    Examples
    --------
    >>> table = assess_quality("bids", "quality")
    >>> table.query("status == 'bad'")
    """
    guard = OutputGuard(out, OUTPUT_PATTERNS, "quality", overwrite=overwrite)
    selection = open_dataset(
        dataset,
        subject=subject,
        channels=channels,
        settings=settings,
        clean=clean,
        reference=reference,
        jobs=jobs,
    )
    guard.check_source(fingerprint_dataset(selection.bids_root))
    windowed = selection._open_windows(target, require_windows=False)
    return write_quality_page(guard, windowed, measure_quality(windowed, jobs))
