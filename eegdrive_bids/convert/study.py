"""Plan the conversion of a study directory, and align each drive's ratings with its samples."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import mne
from mne.io import BaseRaw

from eegdrive_bids.bids.metadata import DRIVE_TASK, RATED_INTERVAL, DatasetMetadata
from eegdrive_bids.bids.tsv import MISSING, parse_tsv
from eegdrive_bids.convert.config import STUDY_FILE, StudyConfig, read_config
from eegdrive_bids.convert.discovery import Drive, check_label_privacy, find_drives
from eegdrive_bids.convert.measures import (
    VALUE_COLUMN,
    MeasureSource,
    add_measures,
    find_measure_sources,
)
from eegdrive_bids.convert.participants import read_participants
from eegdrive_bids.convert.plan import Plan, PlannedRecording, RatedInterval, RatedRecording
from eegdrive_bids.convert.ratings import Prompt, RatingSheet, read_ratings
from eegdrive_bids.core.annotations import is_bad, list_annotations
from eegdrive_bids.core.errors import EegdriveError, suggest_name
from eegdrive_bids.core.labels import make_bids_label, normalize_label
from eegdrive_bids.core.logging import logger
from eegdrive_bids.readers.registry import (
    list_recording_files,
    read_device_metadata,
    read_recording,
)

_EVENTS_PATH_PATTERN = re.compile(
    rf".*/sub-([^_]+)(?:_ses-([^_]+))?_task-{DRIVE_TASK}([^_]+)?_run-(\d+)_events\.tsv"
)
#: A drive may end this long before its last prompt, or half an interval if that is shorter.
_MAX_EARLY_END_SECONDS = 30
#: Repetitions of a marker within this time count as one.
_DEBOUNCE_SECONDS = 1.0
_VALUE_DESCRIPTION = (
    "In a measured_NAME row, one observation of the measure NAME, in its units. A measured_window "
    "row holds the statistic of each measure over that window."
)


def plan_study(directory: Path, previous: Mapping[str, str] | None = None) -> Plan:
    """Read study.toml and the sheets, without opening a recording.

    ``previous`` has the texts of the last conversion, by path. The sheets may still list its
    recordings whose source is missing.
    """
    config = read_config(directory / STUDY_FILE)
    drives, errors = find_drives(directory, config)
    baselines = [drive for drive in drives if drive.is_baseline]
    drives = [drive for drive in drives if not drive.is_baseline]
    missing = _find_missing_drives(drives, previous or {})
    errors += _check_missing_labels(missing, config)
    labels = index_subject_labels([*missing, *baselines, *drives], config)
    sheet, participants = RatingSheet(), dict[str, dict[str, object]]()
    try:
        if config.ratings:
            sheet = read_ratings(directory, config, [*drives, *missing], labels)
            errors += _check_missing_ratings(missing, sheet)
    except EegdriveError as error:
        errors.append(str(error))
    try:
        if config.participants:
            path = directory / config.participants
            participants, participant_errors = read_participants(path, config, labels)
            errors += participant_errors
    except EegdriveError as error:
        errors.append(str(error))
    if baselines and sheet.orders:
        logger.warning(
            "The ratings sheet's order column gives no order to the baselines, so --adapt baseline "
            "cannot use them. Remove the column, to order all recordings by their start times."
        )
    names = [drive.name for drive in [*drives, *missing]]
    errors += [
        f"{directory / STUDY_FILE}: [starts] has no drive {name}.{suggest_name(name, names)}"
        for name in config.starts
        if name not in names
    ]

    sources, measure_errors = find_measure_sources(directory, config, drives, labels)
    scales = sheet.scales | {name: config.get_measure_scale(name) for name in config.measures}
    has_window = config.measures or "window_seconds" in config.model_fields_set
    by_path = defaultdict(list)
    for drive in drives:
        by_path[drive.path].append(drive)
    return Plan(
        name=config.name,
        line_frequency=config.line_frequency,
        recordings=[
            _plan_drive(d, by_path[d.path], sheet, sources.get(d, []), config)
            for d in drives
            if not d.is_ambiguous
        ]
        + [
            replace(
                _plan_drive(d, [], sheet, [], config),
                order=None,
                read=partial(_read_baseline, d.path, config.synthetic),
            )
            for d in baselines
            if not d.is_ambiguous
        ],
        metadata=DatasetMetadata(
            synthetic=config.synthetic,
            scales=scales,
            window_seconds=config.window_seconds if has_window else None,
        ),
        authors=config.authors,
        license=config.license,
        description=config.description,
        participants=participants,
        event_columns={VALUE_COLUMN: {"Description": _VALUE_DESCRIPTION}}
        if config.measures
        else {},
        sidecar=config.sidecar,
        tasks={
            d.task: f"Driving, at the complexity '{d.complexity}'." if d.complexity else "Driving."
            for d in drives
        }
        | {d.task: "Rest, without ratings." for d in baselines},
        kept_markers=config.markers.keep,
        is_whole_study=True,
        errors=[*errors, *sheet.errors, *measure_errors],
    )


def _read_baseline(path: Path, is_synthetic: bool, raw: BaseRaw) -> RatedRecording:
    date, device = raw.info["meas_date"], {} if is_synthetic else read_device_metadata(path)
    return RatedRecording(raw, start_time=date.timestamp() if date else None, device=device)


def _find_missing_drives(drives: list[Drive], previous: Mapping[str, str]) -> dict[Drive, str]:
    """Return the events table of each previously converted drive that has no source now."""
    converted = {
        Drive(Path(path), match[1], match[2], match[3], int(match[4])): text
        for path, text in previous.items()
        if (match := _EVENTS_PATH_PATTERN.fullmatch(path))
    }
    names = {drive.name.casefold() for drive in drives}  # Sheets ignore letter case.
    return {drive: text for drive, text in converted.items() if drive.name.casefold() not in names}


def _check_missing_labels(missing: Mapping[Drive, str], config: StudyConfig) -> list[str]:
    """Apply the privacy check to labels that only the dataset still has."""
    subjects = {drive.subject for drive in missing}
    conditions = {text for d in missing for text in (d.scenario, d.complexity) if text}
    errors = []
    for texts, mapping in ((subjects, config.subjects), (conditions, config.conditions)):
        confirmed = mapping | {label: label for label in mapping.values()}
        errors += check_label_privacy(texts, confirmed, is_subject=texts is subjects)
    return errors


def _check_missing_ratings(missing: Mapping[Drive, str], sheet: RatingSheet) -> list[str]:
    """Report changed ratings of drives without a source, which cannot be converted again."""
    errors = []
    for drive, events_text in missing.items():
        prompts = [prompt for _, prompt in sorted(sheet.prompts[drive].items()) if prompt.is_rated]
        current = [{k: round(v, 9) for k, v in p.ratings.items() if v is not None} for p in prompts]
        stored = [
            {column: float(cell) for column, cell in list(row.items())[3:] if cell != MISSING}
            for row in parse_tsv(events_text)
            if row["trial_type"] == RATED_INTERVAL
        ]
        if prompts and current != list(filter(None, stored)):
            errors.append(
                f"{prompts[0].location}: the ratings of {drive.name} changed, but its source is "
                "missing. Restore the file, or delete its rows to keep the converted ratings."
            )
    return errors


def index_subject_labels(drives: list[Drive], config: StudyConfig) -> dict[str, str]:
    """Return each label by its `normalize_label` key, and by that of the text which it replaces."""
    labels = {normalize_label(drive.subject): drive.subject for drive in drives}
    keys = {old: normalize_label(make_bids_label(new)) for old, new in config.subjects.items()}
    return labels | {normalize_label(old): labels[k] for old, k in keys.items() if k in labels}


def _plan_drive(
    drive: Drive,
    file_drives: list[Drive],
    sheet: RatingSheet,
    measures: list[MeasureSource],
    config: StudyConfig,
) -> PlannedRecording:
    markers = {
        normalize_label(config.map_condition(name)): str(marker)
        for name, marker in config.drive_markers.items()
    }
    timing = _DriveTiming(
        path=drive.path,
        name=drive.name,
        prompts=[prompt for _, prompt in sorted(sheet.prompts[drive].items())],
        interval_seconds=config.rating_interval,
        start_marker=None if config.start_marker is None else str(config.start_marker),
        drive_markers={d.name: markers[d.complexity or ""] for d in file_drives if markers},
        starts={d.name: config.starts[d.name] for d in file_drives if d.name in config.starts},
        measures=measures,
        is_synthetic=config.synthetic,
        window_seconds=config.window_seconds,
    )
    # Renaming Ch1, Ch2, ... also names the columns of a file without a header.
    numbered_count = sum(bool(re.fullmatch(r"(?i)ch\d+", name)) for name in config.channels)
    return PlannedRecording(
        subject=drive.subject,
        session=drive.scenario,
        task=drive.task,
        run=drive.run,
        order=sheet.orders.get((drive.subject, drive.scenario, drive.complexity)),
        sources=list_recording_files(drive.path),
        read=partial(_DriveTiming.extract_drive, timing),
        shared=partial(
            read_recording,
            drive.path,
            unit=config.unit,
            channel_names=config.channel_names or [f"Ch{n + 1}" for n in range(numbered_count)],
            rename=config.channels,
            stream=config.stream,
            channel_types=config.channel_types,
            table=config.table,
            incomplete=any(Path(name).name == drive.path.name for name in config.incomplete),
        ),
    )


@dataclass(frozen=True)
class _DriveTiming:
    """The settings that locate one drive and its rated intervals in a file.

    Attributes
    ----------
    path, name
        The file, and the drive's name in the dataset.
    prompts, interval_seconds
        The sheet's rows for this drive in time order, and the duration that each covers.
    start_marker
        The marker that ``minute`` counts from, if any.
    drive_markers
        In a file of several drives, the marker that starts each, by name.
    starts
        Start times in seconds into the file, by name. They take precedence over markers.
    measures, window_seconds
        The sources of the drive's measures, and the length of the windows that they describe.
    is_synthetic
        Whether the file was simulated, so that the device in its header recorded nothing.
    """

    path: Path
    name: str
    prompts: Sequence[Prompt]
    interval_seconds: float
    start_marker: str | None
    drive_markers: Mapping[str, str]
    starts: Mapping[str, float]
    measures: Sequence[MeasureSource]
    window_seconds: float
    is_synthetic: bool

    @property
    def tolerance_seconds(self) -> float:
        return min(_MAX_EARLY_END_SECONDS, self.interval_seconds / 2)

    def extract_drive(self, raw: BaseRaw) -> RatedRecording | None:
        """Extract the drive from its file's Raw. Return None if it is absent and unrated."""
        sfreq, is_rated = raw.info["sfreq"], any(prompt.is_rated for prompt in self.prompts)
        start, stop, origin = 0.0, raw.n_times / sfreq, self.starts.get(self.name, 0.0)
        if self.drive_markers:
            onsets = self._find_drive_onsets(raw)
            if self.name not in onsets:
                if is_rated or not onsets:
                    raise self._build_missing_marker_error(raw, self.drive_markers[self.name])
                return None
            origin = onsets[self.name]
            # The first drive includes the samples before it, so that the drives cover the file.
            start = origin if origin > min(onsets.values()) else start
            stop = min((onset for onset in onsets.values() if onset > origin), default=stop)
        if self.start_marker is not None and self.name not in self.starts:
            origin = self._find_start_marker(raw, self.start_marker, origin, stop)
        if origin >= stop:
            raise EegdriveError(f"{self.path} ends before {self.name} starts, at {origin:g} s.")
        date = raw.info["meas_date"]
        recording = RatedRecording(
            _crop_raw(raw, round(start * sfreq), round(stop * sfreq)),
            self._build_intervals(origin - start, stop - start),
            start_time=date.timestamp() if date else None,
            offset=origin,
            device={} if self.is_synthetic else read_device_metadata(self.path),
        )
        if self.measures:
            return add_measures(recording, self.measures, raw, start, self.window_seconds)
        return replace(
            recording, messages=[] if is_rated else [f"{self.path} ({self.name}) has no ratings."]
        )

    def _find_drive_onsets(self, raw: BaseRaw) -> dict[str, float]:
        drive_onsets = dict(self.starts)
        for name, marker in self.drive_markers.items():
            if name not in self.starts and (onsets := _find_marker_onsets(raw, marker)):
                self._check_unambiguous(name, marker, onsets)
                drive_onsets[name] = onsets[0]
        return drive_onsets

    def _find_start_marker(self, raw: BaseRaw, marker: str, start: float, stop: float) -> float:
        onsets = [onset for onset in _find_marker_onsets(raw, marker) if start <= onset < stop]
        if rated_times := [prompt.seconds for prompt in self.prompts if prompt.is_rated]:
            if not onsets:
                raise self._build_missing_marker_error(raw, marker)
            # Some labs repeat the marker at the end, too late for the ratings to follow it.
            latest = stop + self.tolerance_seconds - max(rated_times)
            self._check_unambiguous(self.name, marker, [t for t in onsets if t <= latest])
        return onsets[0] if onsets else start

    def _check_unambiguous(self, name: str, marker: str, onsets: list[float]) -> None:
        if len(onsets) > 1:
            times = ", ".join(f"{onset:.3f}" for onset in onsets[:10])
            raise EegdriveError(
                f"{self.path} has the marker {marker} more than once, at {times} s. Give the "
                f"drive's start in study.toml, under [starts]: {name} = {onsets[-1]:.3f}."
            )

    def _build_missing_marker_error(self, raw: BaseRaw, marker: str) -> EegdriveError:
        markers = sorted({text[:40] for text in raw.annotations.description if not is_bad(text)})
        return EegdriveError(
            f"{self.path} has no marker {marker} to start {self.name}; its markers are "
            f"{markers[:10]}. Correct the marker in study.toml, or give the start in seconds "
            f"there, under [starts]: {self.name} = 0."
        )

    def _build_intervals(self, origin: float, duration: float) -> list[RatedInterval]:
        """Give each prompt the interval before it, bounded by the previous prompt or ``origin``."""
        intervals, errors, previous_end = [], [], origin
        for prompt in self.prompts:
            end = origin + prompt.seconds
            if end <= duration + self.tolerance_seconds:
                onset = min(max(end - self.interval_seconds, previous_end), duration)
                intervals.append(RatedInterval(onset, min(end, duration) - onset, prompt.ratings))
            elif prompt.is_rated:
                errors.append(
                    f"{prompt.location}: {prompt.time_text} is past the end of "
                    f"{self.path}, where this drive lasts {(duration - origin) / 60:.1f} minutes. "
                    "Correct or delete the row."
                )
            previous_end = end
        if errors:
            raise EegdriveError("\n".join(errors))
        return intervals


def _find_marker_onsets(raw: BaseRaw, marker: str) -> list[float]:
    key = marker.strip().casefold()
    onsets = [onset for onset, _, text in list_annotations(raw) if text.casefold() == key]
    return [t for i, t in enumerate(onsets) if i == 0 or t - onsets[i - 1] > _DEBOUNCE_SECONDS]


def _crop_raw(raw: BaseRaw, start: int, stop: int) -> BaseRaw:
    """Extract a range of samples without copying all of them, as `Raw.copy().crop()` would."""
    if (start, stop) == (0, raw.n_times):
        return raw
    annotations, sfreq = raw.annotations, raw.info["sfreq"]
    onsets = annotations.onset - start / sfreq
    ends, half_sample = annotations.onset + annotations.duration - start / sfreq, 0.5 / sfreq
    mask = (onsets > -half_sample) | (ends > half_sample)
    mask &= onsets < (stop - start) / sfreq - half_sample
    onsets = onsets.clip(min=0)
    durations = (ends - onsets).clip(min=0)
    return mne.io.RawArray(raw.get_data(start=start, stop=stop), raw.info).set_annotations(
        mne.Annotations(onsets[mask], durations[mask], annotations.description[mask])
    )
