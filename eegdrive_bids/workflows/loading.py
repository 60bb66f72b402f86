"""Load a dataset that is given as a directory, a catalog name or a URL."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from pydantic import ValidationError

from eegdrive_bids.core.errors import EegdriveError, build_name_error
from eegdrive_bids.core.files import PathLike
from eegdrive_bids.core.labels import as_list
from eegdrive_bids.core.outputs import OutputGuard, fingerprint_dataset
from eegdrive_bids.core.spreadsheets import write_csv
from eegdrive_bids.load.dataset import WindowedDataset, open_windowed_dataset
from eegdrive_bids.load.description import Description, build_description
from eegdrive_bids.load.index import Selection
from eegdrive_bids.preprocessing.inputs import INPUT_TYPES, compute_input
from eegdrive_bids.preprocessing.settings import FeatureSettings
from eegdrive_bids.workflows.datasets import resolve_dataset

if TYPE_CHECKING:
    from bids import BIDSLayout
    from braindecode.datasets import BaseConcatDataset


@dataclass(frozen=True)
class EegDataset:
    """A BIDS dataset with a selection and settings, as `open_dataset` returns it.

    Attributes
    ----------
    bids_root
        The dataset's directory.
    subject, scenario, complexity, channels, settings, jobs
        The arguments of `open_dataset`.

    Examples
    --------
    >>> dataset = open_dataset("bids")
    >>> dataset.layout.get_subjects()
    """

    bids_root: Path
    subject: Selection = None
    scenario: Selection = None
    complexity: Selection = None
    channels: Sequence[str] | None = None
    settings: FeatureSettings | None = None
    jobs: int | None = None

    @cached_property
    def layout(self) -> "BIDSLayout":  # noqa: UP037
        """The pybids index of the whole dataset, regardless of the selection."""
        from bids import BIDSLayout

        return BIDSLayout(self.bids_root, validate=False)

    def get_arrays(
        self,
        target: Selection = None,
        input: str = "band_power",
        *,
        binary: bool = True,
        sfreq: float | None = None,
    ) -> tuple[np.ndarray, np.ndarray, pd.DataFrame]:
        """Return the unnormalized inputs, labels and metadata of the windows that have a label.

        Parameters
        ----------
        target
            One target, a list or None, as in `load_windows`.
        input
            ``band_power`` in µV² or ``log_band_power``, shape (windows, channels, bands);
            ``covariances`` in µV², shape (windows, channels, channels); ``log_covariances``, which
            before normalization are covariances per band, shape (windows, bands, channels,
            channels); ``descriptors``, the input of ``recommended``, shape (windows, channels,
            descriptors); or ``raw``, the filtered EEG in µV, shape (windows, channels, samples).
        binary
            Whether ``y`` is the class (0 low, 1 high; int64) or the rating as given (float32).
        sfreq
            The rate in Hz to which ``raw`` is resampled. None keeps the dataset's.

        Returns
        -------
        X : ndarray, shape (windows, ...)
            For ``raw``, a read-only memory map of the cache, unless windows were omitted.
        y : ndarray, shape (windows,) or (windows, targets)
        metadata : DataFrame
            A row per window, with ``subject``, ``scenario``, ``task``, ``onset`` (s) and more.

        Examples
        --------
        >>> X, y, metadata = open_dataset("bids").get_arrays("fatigue", "log_band_power")
        >>> folds = LeaveOneGroupOut().split(X, y, groups=metadata["subject"])
        """
        if input not in INPUT_TYPES:
            raise build_name_error("input", input, INPUT_TYPES)
        dataset = self._open_windows(target)
        y, labeled_mask = dataset.get_y(target, binary)
        values = compute_input(input, dataset, dataset.settings, dataset.sfreq, sfreq)
        metadata = dataset.windows[labeled_mask].reset_index(drop=True)
        return values if labeled_mask.all() else values[labeled_mask], y[labeled_mask], metadata

    def _open_windows(self, target: Selection, require_windows: bool = True) -> WindowedDataset:
        return open_windowed_dataset(
            self.bids_root,
            targets=target,
            subject=self.subject,
            scenario=self.scenario,
            complexity=self.complexity,
            channels=self.channels,
            settings=self.settings,
            require_targets=False,
            require_windows=require_windows,
            jobs=self.jobs,
        )


def open_dataset(
    dataset: PathLike,
    *,
    subject: Selection = None,
    scenario: Selection = None,
    complexity: Selection = None,
    channels: Sequence[str] | None = None,
    settings: FeatureSettings | None = None,
    clean: str | None = None,
    reference: str | None = None,
    jobs: int | None = None,
) -> EegDataset:
    """Open a dataset for queries and for your own cross-validation. No EEG is read yet.

    Parameters
    ----------
    dataset
        A BIDS directory, a name from the catalog, or a registry's URL.
    subject, scenario, complexity
        One label or several. None means all.
    channels
        The channels, in order. None means the scalp channels that all recordings share.
    settings
        The window length, filters and bands. None means the paper's.
    clean, reference
        ``"ica"`` or ``"FILE.py:FUNCTION"``, and ``"average"``. They replace those of ``settings``.
    jobs
        The number of threads. None means every core, or fewer for long recordings.

    Returns
    -------
    EegDataset
        Its ``layout`` is a pybids ``BIDSLayout``, and ``get_arrays`` returns NumPy arrays.

    Examples
    --------
    >>> dataset = open_dataset("bids", scenario="active")
    >>> X, y, metadata = dataset.get_arrays(target="fatigue", input="log_band_power")
    """
    settings = _merge_settings(settings, clean=clean, reference=reference)
    return _resolve_selection(dataset, subject, scenario, complexity, channels, settings, jobs)


def load_windows(
    dataset: PathLike,
    target: Selection = None,
    *,
    binary: bool = True,
    subject: Selection = None,
    scenario: Selection = None,
    complexity: Selection = None,
    channels: Sequence[str] | None = None,
    sfreq: float | None = None,
    settings: FeatureSettings | None = None,
    clean: str | None = None,
    reference: str | None = None,
    jobs: int | None = None,
) -> "BaseConcatDataset":  # noqa: UP037
    """Load filtered EEG windows as a braindecode dataset that reads them from disk on demand.

    Parameters
    ----------
    dataset
        A BIDS directory, a name from the catalog, or a registry's URL.
    target
        A scale such as ``"fatigue"``, two classes such as ``"trial_type=rest,drive"`` or
        ``"task=rest,drive"`` (low first), or a threshold such as ``"reaction_time>=0.8"``.
        A list makes ``y`` a vector. Windows without a label are omitted. With None, ``y`` is -1.
    binary
        Whether ``y`` is the class (0 low, 1 high; int) or the rating as given (float32).
    subject, scenario, complexity
        One label or several. None means all.
    channels
        The channels, in order. None means the scalp channels that all recordings share.
    sfreq
        The rate in Hz to which the filtered windows are resampled. None keeps the dataset's.
    settings
        The window length, filters and bands. None means the paper's.
    clean, reference
        ``"ica"`` or ``"FILE.py:FUNCTION"``, and ``"average"``. They replace those of ``settings``.
    jobs
        The number of threads. None means every core, or fewer for long recordings.

    Returns
    -------
    braindecode.datasets.BaseConcatDataset
        A dataset per recording. ``X`` is float32 in µV, shape (channels, samples).

    Examples
    --------
    >>> x, y, _ = load_windows("bids", target="fatigue", sfreq=128)[0]
    """
    from eegdrive_bids.load.braindecode_datasets import build_window_dataset

    settings = _merge_settings(settings, clean=clean, reference=reference)
    selection = _resolve_selection(dataset, subject, scenario, complexity, channels, settings, jobs)
    windowed = selection._open_windows(target)
    return build_window_dataset(windowed, *windowed.get_y(target, binary), sfreq)


def load_features(
    dataset: PathLike,
    target: Selection = None,
    *,
    binary: bool = True,
    subject: Selection = None,
    scenario: Selection = None,
    complexity: Selection = None,
    channels: Sequence[str] | None = None,
    settings: FeatureSettings | None = None,
    clean: str | None = None,
    reference: str | None = None,
    jobs: int | None = None,
) -> "BaseConcatDataset":  # noqa: UP037
    """Load band power as a braindecode dataset.

    Parameters
    ----------
    dataset
        A BIDS directory, a name from the catalog, or a registry's URL.
    target
        A scale such as ``"fatigue"``, two classes such as ``"trial_type=rest,drive"`` or
        ``"task=rest,drive"`` (low first), or a threshold such as ``"reaction_time>=0.8"``.
        A list makes ``y`` a vector. Windows without a label are omitted. With None, ``y`` is -1.
    binary
        Whether ``y`` is the class (0 low, 1 high; int) or the rating as given (float32).
    subject, scenario, complexity
        One label or several. None means all.
    channels
        The channels, in order. None means the scalp channels that all recordings share.
    settings
        The window length, filters and bands. None means the paper's.
    clean, reference
        ``"ica"`` or ``"FILE.py:FUNCTION"``, and ``"average"``. They replace those of ``settings``.
    jobs
        The number of threads. None means every core, or fewer for long recordings.

    Returns
    -------
    braindecode.datasets.BaseConcatDataset
        A dataset per recording. ``X`` is float32 in µV², shape (channels, bands), not normalized.

    Examples
    --------
    >>> by_subject = load_features("bids", target="fatigue").split("subject")
    """
    from eegdrive_bids.load.braindecode_datasets import build_feature_dataset

    settings = _merge_settings(settings, clean=clean, reference=reference)
    selection = _resolve_selection(dataset, subject, scenario, complexity, channels, settings, jobs)
    windowed = selection._open_windows(target)
    return build_feature_dataset(windowed, *windowed.get_y(target, binary))


def write_features(
    dataset: PathLike,
    out: PathLike,
    target: Selection = None,
    *,
    subject: Selection = None,
    scenario: Selection = None,
    complexity: Selection = None,
    channels: Sequence[str] | None = None,
    settings: FeatureSettings | None = None,
    clean: str | None = None,
    reference: str | None = None,
    overwrite: bool = False,
    jobs: int | None = None,
) -> pd.DataFrame:
    """Write band power to a CSV file.

    Parameters
    ----------
    dataset
        A BIDS directory, a name from the catalog, or a registry's URL.
    out
        The CSV file to write.
    target
        One target or several, as in `load_windows`. None means every rated scale.
    subject, scenario, complexity
        One label or several. None means all.
    channels
        The channels, in order. None means the scalp channels that all recordings share.
    settings
        The window length, filters and bands. None means the paper's.
    clean, reference
        ``"ica"`` or ``"FILE.py:FUNCTION"``, and ``"average"``. They replace those of ``settings``.
    overwrite
        Replace ``out`` even if it was modified, or written by another command or for other data.
    jobs
        The number of threads. None means every core, or fewer for long recordings.

    Returns
    -------
    DataFrame
        The written table, a row per window: ``subject``, ``scenario``, ``task``, ``onset`` (s),
        the targets as rated, then ``Fp1_delta`` and so on, in µV². ``run`` is added if a drive has
        several, and ``synthetic`` marks simulated data.

    Examples
    --------
    >>> table = write_features("bids", "features.csv", subject="P01")
    """
    guard = OutputGuard.for_file(out, "features", ".csv", overwrite=overwrite)
    settings = _merge_settings(settings, clean=clean, reference=reference)
    selection = _resolve_selection(dataset, subject, scenario, complexity, channels, settings, jobs)
    guard.check_source(fingerprint_dataset(selection.bids_root))
    windowed = selection._open_windows(target)
    windows, bands = windowed.windows, windowed.settings.bands
    run = ["run"] if (windows["run"] != 1).any() else []
    labels = windows[["subject", "scenario", "task", "onset", *run, *windowed.targets]]
    labels = labels.astype({n: "Int64" for n, s in windowed.scales.items() if not s.continuous})
    if windowed.synthetic:
        labels = labels.assign(synthetic=True)
    names = [f"{channel}_{band}" for channel in windowed.channels for band in bands]
    power = pd.DataFrame(windowed.get_band_power().reshape(len(windows), -1), columns=names)
    table = pd.concat([labels, power], axis=1)
    with guard.write_file(Path(out).name) as temporary:
        write_csv(temporary, table)
    return table


def describe_dataset(
    dataset: PathLike,
    target: Selection = None,
    *,
    subject: Selection = None,
    channels: Sequence[str] | None = None,
    settings: FeatureSettings | None = None,
    clean: str | None = None,
    reference: str | None = None,
    jobs: int | None = None,
) -> Description:
    """Count a dataset's subjects, drives, usable minutes, bad channels, exclusions and classes.

    Parameters
    ----------
    dataset
        A BIDS directory, a name from the catalog, or a registry's URL.
    target
        One target or several, as in `load_windows`. None means every rated scale.
    subject
        One label or several. None means all.
    channels
        The channels, in order. None means the scalp channels that all recordings share.
    settings
        The window length, filters and bands. None means the paper's.
    clean, reference
        ``"ica"`` or ``"FILE.py:FUNCTION"``, and ``"average"``. They replace those of ``settings``.
    jobs
        The number of threads. None means every core, or fewer for long recordings.

    Returns
    -------
    Description
        Printable, with the tables ``people`` (a row per subject), ``classes``, ``recordings``
        and ``drops``.

    Examples
    --------
    >>> print(describe_dataset("bids"))
    """
    settings = _merge_settings(settings, clean=clean, reference=reference)
    selection = _resolve_selection(dataset, subject, None, None, channels, settings, jobs)
    return build_description(selection._open_windows(target))


def _merge_settings(
    settings: FeatureSettings | None, **fields: str | None
) -> FeatureSettings | None:
    if not (given := {name: value for name, value in fields.items() if value is not None}):
        return settings
    try:
        return FeatureSettings.model_validate(dict(settings or ()) | given)
    except ValidationError as error:
        raise EegdriveError(f"{given} is invalid: {error.errors()[0]['msg']}.") from error


def _resolve_selection(
    dataset: PathLike,
    subject: Selection,
    scenario: Selection,
    complexity: Selection,
    channels: Sequence[str] | None,
    settings: FeatureSettings | None,
    jobs: int | None,
) -> EegDataset:
    subjects = None if subject is None else [str(label) for label in as_list(subject)]
    bids_root = resolve_dataset(dataset, subjects, jobs, scenario)
    return EegDataset(bids_root, subjects, scenario, complexity, channels, settings, jobs)
