"""The plan of recordings that every source yields, and that `writer.write_plan` writes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from eegdrive_bids.bids.metadata import DatasetMetadata

if TYPE_CHECKING:
    from mne.io import BaseRaw

DATA_SUFFIX, HEADER_SUFFIX = "_eeg.eeg", "_eeg.vhdr"
#: Wherever files are compared or recorded, such a file's SHA-256 stands for its text.
COMPRESSED_SUFFIX = ".tsv.gz"


def format_recording_name(subject: str, session: str | None, task: str, run: int | None) -> str:
    """Join BIDS entities into the prefix of a file name."""
    entities = {"sub": subject, "ses": session, "task": task, "run": run}
    return "_".join(f"{key}-{label}" for key, label in entities.items() if label is not None)


@dataclass(frozen=True)
class RatedInterval:
    """An interval of a recording, and its labels.

    Attributes
    ----------
    onset, duration
        Seconds. The onset is relative to the recording's first sample.
    ratings
        The value on each scale of `Plan.metadata`, which `Scale.contains` must accept. None, or no
        entry, is a missing value.
    extras
        Additional numbers for ``events.tsv``, such as a reaction time. `Plan.event_columns`
        describes them.
    """

    onset: float
    duration: float
    ratings: Mapping[str, float | None]
    extras: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class RatedRecording:
    """The result of reading a planned recording.

    Attributes
    ----------
    raw
        EEG in volts, normally from `readers.registry.prepare_raw`. The writer uses only its
        samples, sampling rate, channel names and types, bad channels and annotations. Annotation
        descriptions are written to ``events.tsv`` (see `Plan.kept_markers`).
    intervals
        The rated intervals.
    start_time, offset
        The source file's start in Unix seconds, and the drive's start in seconds into that file.
        They order the drives and sessions that have no order in the plan, and are never written.
    messages
        Warnings to log about this recording.
    events
        Additional rows of ``events.tsv``, each with its onset, duration and ``trial_type``.
    attachments
        Additional files, by the end of their name, such as ``recording-speed_physio.json``. Those
        that end in `COMPRESSED_SUFFIX` are bytes.
    device
        Keys of ``_eeg.json`` that the source states. `Plan.sidecar` takes precedence.
    """

    raw: BaseRaw
    intervals: Sequence[RatedInterval] = ()
    start_time: float | None = None
    offset: float = 0.0
    messages: Sequence[str] = ()
    events: Sequence[Mapping[str, Any]] = ()
    attachments: Mapping[str, str | bytes] = field(default_factory=dict)
    device: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class PlannedRecording:
    """One recording of the dataset, before it is read.

    Attributes
    ----------
    subject, task, session, run
        BIDS entities, without their prefixes. Labels contain only letters and digits.
    sources
        Every file that ``read`` depends on.
    read
        A `functools.partial` of a module-level function, so that it can be pickled. The recording
        is converted again when its arguments or its sources change. It raises `EegdriveError`
        for an invalid file, and returns None if the file does not contain the recording.
    shared
        Another such partial, which runs once for all recordings with the same sources. Its
        result is the argument of ``read``.
    order, session_order
        The 1-based index of the drive in its session, and of the session among the subject's.
        Restarted runs have the same order. None derives it from `RatedRecording.start_time`.
    """

    subject: str
    task: str
    sources: tuple[Path, ...]
    read: Callable[..., RatedRecording | None]
    session: str | None = None
    run: int | None = None
    order: int | None = None
    session_order: int | None = None
    shared: Callable[[], Any] | None = None

    @property
    def directory(self) -> str:
        """The directory of the session, or else of the subject, relative to the BIDS root."""
        return f"sub-{self.subject}" + (f"/ses-{self.session}" if self.session else "")

    @property
    def name(self) -> str:
        """The prefix of the recording's file names, such as ``sub-P01_ses-active_task-drive``."""
        return format_recording_name(self.subject, self.session, self.task, self.run)

    @property
    def stem(self) -> str:
        """The path of the recording's files relative to the BIDS root, without their suffix."""
        return f"{self.directory}/eeg/{self.name}"


@dataclass(frozen=True)
class Plan:
    """The description of a dataset to write.

    Attributes
    ----------
    name, authors, license, citation, doi
        For ``dataset_description.json`` and the README. ``doi`` is that of the source dataset.
    line_frequency
        The power line frequency in Hz.
    recordings
        The recordings to write. Others in the dataset are retained, unless they are pruned.
    metadata
        The content of ``code/eegdrive.json``, including the rating scales.
    description
        Paragraphs for the README.
    participants
        Values by subject label, then by column: ``age``, ``sex`` (M, F, O), ``handedness``
        (L, R, A) or any other. All of them are written.
    participant_columns, event_columns
        BIDS descriptions of additional columns, such as ``{"Description": ..., "Units": "s"}``.
    sidecar
        Keys for every ``_eeg.json``, such as ``Manufacturer`` or ``EEGReference``.
    tasks
        The description of each task label.
    kept_markers
        If not None, the only marker descriptions that may be written. A number then becomes
        ``trigger_5``, and any other description a code such as ``marker_1``.
    is_whole_study
        Whether the plan is a user's complete study. Then its recordings identify the dataset,
        and a ``line_frequency`` that most recordings contradict is an error.
    errors
        Errors detected during planning. The writer adds those in the recordings, reports them
        all, and writes nothing.
    """

    name: str
    line_frequency: float
    recordings: Sequence[PlannedRecording]
    metadata: DatasetMetadata = field(default_factory=DatasetMetadata)
    authors: Sequence[str] = ()
    license: str | None = None
    citation: str | None = None
    doi: str | None = None
    description: str = ""
    participants: Mapping[str, Mapping[str, object]] = field(default_factory=dict)
    participant_columns: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    event_columns: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    sidecar: Mapping[str, Any] = field(default_factory=dict)
    tasks: Mapping[str, str] = field(default_factory=dict)
    kept_markers: Sequence[str] | None = None
    is_whole_study: bool = False
    errors: Sequence[str] = ()

    @property
    def origin(self) -> Literal["study", "recipe"]:
        """Whether the plan comes from a study.toml or from a recipe."""
        return "study" if self.is_whole_study else "recipe"
