"""Write a plan as a BIDS dataset: read and check everything, then update the dataset."""

import json
import shutil
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Literal, NamedTuple

from filelock import FileLock, Timeout

from eegdrive_bids.bids.metadata import METADATA_FILE, read_dataset_metadata
from eegdrive_bids.bids.tsv import MISSING
from eegdrive_bids.convert import sidecars
from eegdrive_bids.convert.manifest import (
    MANIFEST_FILE,
    Manifest,
    format_json,
    get_recording_stems,
    get_stem,
    hash_data_file,
    list_local_files,
    read_local_text,
    read_manifest,
    set_complete_flag,
)
from eegdrive_bids.convert.merging import ChangeSet, compute_changes
from eegdrive_bids.convert.plan import COMPRESSED_SUFFIX, DATA_SUFFIX, HEADER_SUFFIX, Plan
from eegdrive_bids.convert.staging import STAGING_DIRECTORY, ConvertedRecordings, StagingArea
from eegdrive_bids.core.annotations import is_bad
from eegdrive_bids.core.errors import EegdriveError, format_names
from eegdrive_bids.core.files import PathLike
from eegdrive_bids.core.logging import logger
from eegdrive_bids.core.outputs import build_output_error, is_same_source

LOCK_FILE = ".eegdrive-convert.lock"
#: Entries that this package, file managers and version control leave in an empty directory.
_IGNORED_ENTRIES = {
    *(STAGING_DIRECTORY, LOCK_FILE, ".DS_Store", "Thumbs.db", "desktop.ini"),
    *(".git", ".gitattributes", ".datalad"),
}
_MAX_REPORTED_ERRORS, _MAX_REPORTED_CODES = 500, 20


class ConversionResult(NamedTuple):
    """What a conversion did, or would do, with one recording.

    ``source`` is None for a recording of the dataset whose source is missing.
    """

    recording: str
    action: Literal["write", "keep", "remove"]
    source: Path | None = None
    minutes: float | None = None
    intervals: int | None = None


def write_plan(
    plan: Plan,
    bids_root: PathLike,
    jobs: int | None = None,
    *,
    dry_run: bool = False,
    prune: bool = False,
    overwrite: bool = False,
) -> list[ConversionResult]:
    """Write a plan as a BIDS dataset, or update a previous conversion of it.

    Every error in the plan and its recordings is reported in one `EegdriveError`, before the
    dataset changes. With ``dry_run``, everything is read and checked, and nothing is written.
    ``prune`` removes the recordings that are not in the plan. ``overwrite`` replaces another
    dataset, and edits that cannot be merged.
    """
    bids_root, dry_run = Path(bids_root), dry_run or bool(plan.errors)
    if bids_root.exists() and not bids_root.is_dir():
        raise EegdriveError(f"{bids_root} is a file. Give a new or empty directory.")
    with nullcontext() if dry_run else _lock_dataset(bids_root):
        update = _DatasetUpdate(plan, bids_root, dry_run, prune, overwrite)
        converted, errors = update.staging.read_recordings(jobs)
        errors += _check_line_frequency(plan, converted) + _check_ratings(plan, converted)
        _raise_errors([*plan.errors, *errors])
        if not converted:
            raise EegdriveError(f"{plan.name} has no recording to convert.")
        changes = update.resolve_changes(converted)
        if not dry_run:
            update.apply_changes(changes)
            update.staging.write_cache()

    written = {*map(get_stem, changes.texts), *update.staging.data_files}
    results = [
        ConversionResult(
            planned.name,
            "write" if planned.stem in written else "keep",
            planned.sources[0],
            round(summary.sidecar["RecordingDuration"] / 60, 1),
            len(summary.intervals),
        )
        for planned, summary in converted
    ]
    _log_findings(plan, converted, update.trial_types)
    removed = get_recording_stems(changes.removed)
    for stem in sorted(update.retained | removed):
        results.append(ConversionResult(Path(stem).name, "remove" if stem in removed else "keep"))
        if stem in removed:
            logger.warning("%s is no longer in the study, so it is removed.", Path(stem).name)
    for name, conflict in changes.conflicts.items():
        hint = "Resolve this, or pass --overwrite to take the study's version."
        logger.warning("%s is kept: %s. %s", bids_root / name, conflict, hint)
    return results


@contextmanager
def _lock_dataset(bids_root: Path) -> Iterator[None]:
    """Lock the dataset for all users, and provide an empty staging directory in it."""
    is_new, staging_directory = not bids_root.exists(), bids_root / STAGING_DIRECTORY
    lock = FileLock(bids_root / LOCK_FILE, timeout=0, mode=0o666)
    try:
        bids_root.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout as error:
        raise EegdriveError(f"Another conversion is writing {bids_root}. Wait for it.") from error
    except OSError as error:
        raise EegdriveError(
            f"Cannot write in {bids_root} ({error.strerror}). Choose another output directory."
        ) from error
    try:
        shutil.rmtree(staging_directory, ignore_errors=True)
        staging_directory.mkdir()
        yield
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)
        with suppress(OSError):  # On Windows, releasing the lock deletes the file.
            (bids_root / LOCK_FILE).unlink()
        lock.release()
        if is_new and not any(bids_root.iterdir()):
            bids_root.rmdir()


class _DatasetUpdate:
    """Applies the output rule to one conversion. The constructor refuses another dataset.

    Attributes
    ----------
    retained
        The stems of the recordings that have no source and stay in the dataset.
    trial_types
        The ``trial_type`` of each annotation description.
    """

    def __init__(
        self, plan: Plan, bids_root: Path, dry_run: bool, prune: bool, overwrite: bool
    ) -> None:
        self.plan, self.bids_root, self.prune, self.overwrite = plan, bids_root, prune, overwrite
        self.previous = read_manifest(bids_root)
        self.previous_stems = get_recording_stems(self.previous.files)
        self.retained: set[str] = set()
        self.trial_types: dict[str, str] = {}
        if not (self.previous.files or self.previous.unfinished) and bids_root.is_dir():
            self._check_unrecorded_directory()
        if not overwrite:
            read_dataset_metadata(bids_root)  # Raises if an edit made it invalid.
        self.staging = StagingArea(plan.recordings, bids_root, dry_run)
        self.is_same_study = self._check_identity(self.previous.sources, self.staging.sources)

    def resolve_changes(self, converted: ConvertedRecordings) -> ChangeSet:
        """Merge the study into the dataset, and unstage the data files that must not be moved."""
        previous, sources = self.previous, self.staging.sources
        digests = {planned.stem: summary.data_digest for planned, summary in converted}
        local_digests = self._recover_digests(digests)
        if previous.origin is None and self.is_same_study:
            self.is_same_study = self._check_identity(local_digests, digests)
        missing = sorted(self.previous_stems - digests.keys())
        self.retained = {stem for stem in missing if not self._is_prunable(stem, digests)}
        relocated = {s for s in digests if previous.sources.get(s, sources[s]) != sources[s]}
        self.trial_types = sidecars.assign_trial_types(
            converted,
            self.plan.kept_markers,
            previous.files if self.is_same_study else {},
            digests.keys() - relocated,
        )
        # Edits describe the samples that they were made on, so they do not follow swapped labels.
        swapped = {stem for stem in relocated if sources[stem] in previous.sources.values()}
        changes = self._merge_texts(converted, self.retained, swapped)
        conflicts = dict(changes.conflicts)
        if not self.overwrite:
            for name in changes.edited:
                if get_stem(name) in swapped:
                    conflicts[name] = "it was edited, and its label now belongs to another source"
            for stem in list(self.staging.data_files):
                name = stem + DATA_SUFFIX
                if not previous.is_generated(name, self.staging.local_digests[stem]):
                    conflicts[name] = "its samples are not those that `eegdrive convert` wrote"
                    del self.staging.data_files[stem]

        # A recording with a conflict is not updated at all if its samples or header would change.
        conflicting = set(map(get_stem, conflicts))
        blocked = {
            planned.stem
            for planned, summary in converted
            if planned.stem in conflicting
            and (summary.data_digest, summary.headers["eeg.vhdr"])
            != (
                previous.samples.get(planned.stem),
                previous.files.get(planned.stem + HEADER_SUFFIX),
            )
        }
        updated = digests.keys() - blocked
        if self.plan.is_whole_study:
            stale = self.retained | (blocked & relocated)
            _check_duplicates(stale, updated, (previous.sources, sources), (local_digests, digests))
        if blocked:
            remaining = [pair for pair in converted if pair[0].stem in updated]
            retained = self.retained | (blocked & self.previous_stems)
            changes = self._merge_texts(remaining, retained, swapped)
        for name, conflict in conflicts.items():
            if (stem := get_stem(name)) in blocked:
                changes.conflicts[name] = f"{conflict}, so {Path(stem).name} is not updated"
                self.staging.data_files.pop(stem, None)
            elif name.endswith(DATA_SUFFIX):
                changes.conflicts[name] = conflict

        stems = sorted(get_recording_stems(changes.manifest.files))
        sources = previous.sources | {stem: sources[stem] for stem in updated}
        digests = previous.samples | {stem: digests[stem] for stem in updated}
        changes.manifest.origin = self.plan.origin
        changes.manifest.sources = {stem: sources[stem] for stem in stems if stem in sources}
        changes.manifest.samples = {stem: digests[stem] for stem in stems if stem in digests}
        return changes

    def apply_changes(self, changes: ChangeSet) -> None:
        """Update the dataset so that a kill at any point leaves it marked incomplete."""
        bids_root, manifest = self.bids_root, changes.manifest
        data_files = {stem + DATA_SUFFIX: path for stem, path in self.staging.data_files.items()}
        if manifest == self.previous and not (changes.texts or changes.removed or data_files):
            with suppress(EegdriveError):
                if (metadata := read_dataset_metadata(bids_root)) and metadata.complete:
                    return
        texts = [
            (METADATA_FILE, set_complete_flag(changes.metadata_text, False)),
            (MANIFEST_FILE, format_json(self._build_journal(changes).model_dump())),
            *((name, text) for name, text in changes.texts.items() if name != METADATA_FILE),
            (MANIFEST_FILE, format_json(manifest.model_dump())),
            (METADATA_FILE, set_complete_flag(changes.metadata_text, True)),
        ]
        # Every file is written before the first move, so a full disk changes nothing.
        moves = []
        for index, (name, text) in enumerate(texts):
            is_staged = name.endswith(COMPRESSED_SUFFIX)
            path = bids_root / STAGING_DIRECTORY / (Path(name).name if is_staged else str(index))
            if not is_staged:
                path.write_text(text, encoding="utf-8", newline="\n")
            moves.append((name, path))
        for name, path in [*moves[:2], *data_files.items(), *moves[2:-2]]:
            (bids_root / name).parent.mkdir(parents=True, exist_ok=True)
            path.replace(bids_root / name)
        for name in changes.removed:
            (bids_root / name).unlink(missing_ok=True)
            for directory in Path(name).parents[:-1]:
                with suppress(OSError):  # The directory is not empty.
                    (bids_root / directory).rmdir()
        for name, path in moves[-2:]:
            path.replace(bids_root / name)

    def _build_journal(self, changes: ChangeSet) -> Manifest:
        """Return the manifest that describes the dataset while ``changes`` are applied.

        It keeps the previous identity, so that resuming a replacement needs the same flags. Files
        that are being deleted become unfinished, so that any later run completes the deletion.
        """
        previous, incoming = self.previous, changes.manifest
        identity = previous if previous.files else incoming
        journal = previous.model_copy(deep=True, update={"format_version": 2})
        journal.origin, journal.sources = identity.origin, identity.sources
        pending = {name: incoming.files[name] for name in changes.texts}
        pending |= {stem + DATA_SUFFIX: incoming.samples[stem] for stem in self.staging.data_files}
        pending |= {n: journal.files.pop(n) for n in changes.removed if n in journal.files}
        for name, content in pending.items():
            journal.unfinished.setdefault(name, []).append(content)
        return journal

    def _merge_texts(
        self, converted: ConvertedRecordings, retained: Collection[str], swapped: Collection[str]
    ) -> ChangeSet:
        previous, overwrite = self.previous, self.overwrite
        texts = sidecars.generate_texts(
            self.plan, converted, self.trial_types, previous.files, retained
        )
        unrelated = {name for name in texts if not self.is_same_study or get_stem(name) in swapped}
        replaced = unrelated if overwrite else ()
        return compute_changes(self.bids_root, texts, previous, retained, replaced, overwrite)

    def _check_unrecorded_directory(self) -> None:
        """Refuse a non-empty directory that no conversion wrote, such as a fetched dataset."""
        bids_root, recordings = self.bids_root, self.plan.recordings
        names = {entry.name for entry in bids_root.iterdir()} - _IGNORED_ENTRIES
        # A conversion that was killed at its first step leaves at most the metadata file.
        code_entries = set(bids_root.glob("code/*")) - {bids_root / METADATA_FILE}
        if not names or (names == {"code"} and (bids_root / "code").is_dir() and not code_entries):
            return
        reason = "is not a new or empty directory, and was not written by `eegdrive convert`"
        planned_files = {bids_root / f"{planned.stem}{DATA_SUFFIX}" for planned in recordings}
        other_files = set(bids_root.glob("sub-*/**/*_eeg.*")) - planned_files
        if any(path.suffix not in (".json", ".vhdr", ".vmrk") for path in other_files) or any(
            p.sources[0].resolve().is_relative_to(bids_root.resolve()) for p in recordings
        ):
            raise EegdriveError(
                f"{bids_root} {reason}. It holds other recordings, so choose another directory."
            )
        if not self.overwrite:
            raise build_output_error(bids_root, reason)

    def _check_identity(self, previous: Mapping[str, str], incoming: Mapping[str, str]) -> bool:
        """Compare fingerprints by stem. If they differ, raise unless the flags allow replacing."""
        is_same = self.previous.origin in (None, self.plan.origin)
        remaining = sorted(self.previous_stems - incoming.keys())
        if not self.plan.is_whole_study:
            # A recipe adds subjects in separate calls, so only common recordings are comparable.
            description = json.loads(self.previous.files.get(sidecars.DESCRIPTION_FILE, "{}"))
            is_same &= description.get("Name", self.plan.name) == self.plan.name
            previous = {stem: previous[stem] for stem in incoming if stem in previous}
            incoming = {stem: incoming[stem] for stem in previous}
        if is_same and is_same_source(set(previous.values()), set(incoming.values())):
            return True
        if not self.overwrite:
            raise build_output_error(self.bids_root, "holds another dataset")
        if remaining and not self.prune:
            raise EegdriveError(
                f"{self.bids_root} holds another dataset, and {len(remaining)} of its recordings, "
                f"such as {Path(remaining[0]).name}, would be mixed with this study. Add --prune "
                "(prune=True in Python) to delete them, or choose another output directory."
            )
        return False

    def _recover_digests(self, incoming: Mapping[str, str]) -> dict[str, str]:
        """Return the digest of each existing data file. Format version 1 recorded none.

        A file that the study reproduces is unedited, so it is added to the previous manifest.
        """
        digests = dict(self.previous.samples)
        for stem in sorted(self.previous_stems - digests.keys()):
            if self.plan.is_whole_study or self.prune or stem in incoming:
                path = self.bids_root / f"{stem}{DATA_SUFFIX}"
                if digest := self.staging.local_digests.get(stem) or hash_data_file(path):
                    digests[stem] = digest
                    if digest in incoming.values():
                        self.previous.samples[stem] = digest
        return digests

    def _is_prunable(self, stem: str, remaining: Collection[str]) -> bool:
        """Return whether the flags allow deleting a recording's files and table rows."""
        if not self.prune or self.overwrite:
            return self.prune
        names = list_local_files(self.bids_root, stem)
        edited = [name for name in names if self.previous.is_edited(self.bids_root, name)]
        remaining_keys = {key for other in remaining for key in sidecars.get_row_keys(other)}
        for table, key in sorted(set(sidecars.get_row_keys(stem)) - remaining_keys):
            local = sidecars.index_rows(read_local_text(self.bids_root, table) or "").get(key, {})
            base = sidecars.index_rows(self.previous.files.get(table, "")).get(key, {})
            if any(cell not in (base.get(column), MISSING, "") for column, cell in local.items()):
                edited.append(table)
        if edited:
            message = "%s is not pruned, because %s may hold edits. Add --overwrite to delete it."
            logger.warning(message, Path(stem).name, ", ".join(edited))
        return not edited


def _check_duplicates(
    stale: Collection[str], updated: Collection[str], *fingerprints: Sequence[Mapping[str, str]]
) -> None:
    """Refuse to keep a ``stale`` recording beside its relabeled copy, which leaks across folds.

    Each of ``fingerprints`` is a pair of previous and incoming values by stem.
    """
    duplicates: dict[str, str] = {}
    for previous, incoming in fingerprints:
        stems = {incoming[stem]: stem for stem in sorted(updated)}
        duplicates |= {stem: stems[previous[stem]] for stem in stale if previous.get(stem) in stems}
    if duplicates:
        lines = [f"{Path(old).name} is now {Path(new).name}" for old, new in duplicates.items()]
        message = (
            "Nothing was written, because relabeled recordings would be in the dataset twice. "
            "Restore the labels, or pass --prune (prune=True in Python) to remove the old copies. "
            "If you edited those, save your edits and add --overwrite."
        )
        raise EegdriveError("\n  ".join([message, *sorted(lines)]))


def _check_line_frequency(plan: Plan, converted: ConvertedRecordings) -> list[str]:
    counts = Counter(summary.line_frequency for _, summary in converted)
    return [
        f"line_frequency is {plan.line_frequency:g}, but {count} of {len(converted)} recordings "
        f"have line noise at {frequency} Hz and none at {plan.line_frequency:g} Hz. Set "
        f"line_frequency = {frequency} in study.toml."
        for frequency, count in counts.items()
        if frequency and plan.is_whole_study and count > counts[round(plan.line_frequency)]
    ]


def _check_ratings(plan: Plan, converted: ConvertedRecordings) -> list[str]:
    return [
        f"{planned.sources[0]}: {name} is {value:g} at {interval.onset:g} s of {planned.name}, "
        f"which is not on its scale from {scale.min} to {scale.max}."
        for planned, summary in converted
        for interval in summary.intervals
        for name, scale in plan.metadata.scales.items()
        if (value := interval.ratings.get(name)) is not None and not scale.contains(value)
    ]


def _raise_errors(errors: Sequence[str]) -> None:
    if errors := [*dict.fromkeys(errors)]:
        heading = f"Nothing was written, because of {len(errors)} error{'s' * (len(errors) > 1)}:"
        ellipsis = ["..."] * (len(errors) > _MAX_REPORTED_ERRORS)
        raise EegdriveError("\n  ".join([heading, *errors[:_MAX_REPORTED_ERRORS], *ellipsis]))


def _log_findings(plan: Plan, converted: ConvertedRecordings, types: Mapping[str, str]) -> None:
    for planned, summary in converted:
        name, frequency = planned.name, summary.line_frequency
        for message in summary.messages:
            logger.warning("%s", message)
        if frequency not in (None, plan.line_frequency):
            logger.warning("%s has line noise at %d Hz, which its sidecar states.", name, frequency)
        if summary.bad_channels:
            logger.warning("%s: bad channels: %s.", name, ", ".join(summary.bad_channels))
        durations = [a.duration for a in summary.annotations if is_bad(types[a.description])]
        if durations and plan.is_whole_study:
            logger.warning("%s: %.3g s are annotated as BAD.", name, sum(durations))
    channels = dict.fromkeys(name for _, s in converted for name in s.channels_without_position)
    if channels and plan.is_whole_study:
        logger.warning(
            "Under [channels], give the positions of: %s.", format_names([*channels], 12)
        )
    is_code = sidecars.MARKER_CODE_PATTERN.fullmatch
    if codes := [f"{code} = {text!r:.60}" for text, code in types.items() if is_code(code)]:
        message = "Marker text that [markers] keep does not list became %d codes: %s."
        logger.info(message, len(codes), ", ".join(codes[:_MAX_REPORTED_CODES]))
