"""Validate a dataset with the official validator, and check the data, which that never opens."""

import json
import math
import os
import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise, product
from pathlib import Path
from typing import Any

from eegdrive_bids.bids.layout import BidsRecording, Layout, read_json
from eegdrive_bids.bids.metadata import DRAFT_NAME, DatasetMetadata, read_dataset_metadata
from eegdrive_bids.bids.tsv import MISSING
from eegdrive_bids.core.errors import EegdriveError, format_names
from eegdrive_bids.core.parallel import track_progress
from eegdrive_bids.core.scales import Scale
from eegdrive_bids.readers.mne_formats import detect_brainvision_truncation

_VALIDATOR_PROGRAM = "from bids_validator_deno import cli; cli()"


@dataclass(frozen=True)
class ValidationReport:
    """A dataset's errors, and its warnings about BIDS recommendations and OpenNeuro submission."""

    errors: list[str]
    warnings: list[str]


def validate_bids(bids_root: Path, expected_files: Collection[str] = ()) -> ValidationReport:
    """Check a dataset with the official validator and, concurrently, with `find_data_errors`."""
    if not any(bids_root.glob("sub-*")) and read_dataset_metadata(bids_root) is None:
        raise EegdriveError(f"{bids_root} is not a BIDS dataset: it has no sub-* directory.")
    with ThreadPoolExecutor(1) as pool:
        official = pool.submit(_run_validator, bids_root)
        errors = find_data_errors(bids_root, expected_files)
        missing = [f"OpenNeuro: {text}" for text in list_submission_gaps(bids_root)]
        return ValidationReport(
            official.result().errors + errors, official.result().warnings + missing
        )


def _run_validator(bids_root: Path) -> ValidationReport:
    """Run the official validator, and return one message per issue code."""
    process = subprocess.run(
        [sys.executable, "-c", _VALIDATOR_PROGRAM, str(bids_root.resolve()), "--format", "json"],
        capture_output=True,
        encoding="utf-8",
        env=os.environ | {"NO_COLOR": "1", "DENO_NO_UPDATE_CHECK": "1"},
    )
    try:
        report = json.loads(process.stdout)["issues"]
    except json.JSONDecodeError:
        return ValidationReport([f"The BIDS validator failed: {process.stderr.strip()[-500:]}"], [])
    groups, messages = defaultdict(list), defaultdict(list)
    for issue in report["issues"]:
        groups[issue["severity"], issue["code"]].append(issue)
    for (severity, code), issues in groups.items():
        messages[severity].append(
            _format_issues(code, report["codeMessages"].get(code, ""), issues)
        )
    return ValidationReport(messages["error"], messages["warning"])


def _format_issues(code: str, message: str, issues: list[dict[str, Any]]) -> str:
    text = f"{code}: {message}"
    if keys := dict.fromkeys(issue["subCode"] for issue in issues if "subCode" in issue):
        text += f" ({', '.join(keys)})"
    if issues[0]["severity"] == "error":
        text += f" {issues[0].get('issueMessage', '')[:300]}"
    if files := dict.fromkeys(issue["location"] for issue in issues if "location" in issue):
        text += f" In {format_names([name.lstrip('/') for name in files])}"
    return " ".join(text.split())


def list_submission_gaps(bids_root: Path) -> Iterator[str]:
    """List what an OpenNeuro submission needs beyond valid BIDS."""
    try:
        description = read_json(bids_root / "dataset_description.json")
        recordings = Layout(bids_root).recordings
        dated = [r.name for r in recordings if r.scan.get("acq_time", "")[:4] > "1925"]
        unreferenced = [r.name for r in recordings if r.sidecar.get("EEGReference") == MISSING]
    except EegdriveError, OSError:
        return  # These are reported as errors.
    if str(description.get("Name", "")).strip() in ("", DRAFT_NAME):
        yield "the dataset needs a name of its own. Set name in study.toml."
    if not (description.get("Authors") or (bids_root / "CITATION.cff").exists()):
        yield "the dataset needs authors. Set authors in study.toml."
    if not re.match(r"(?i)cc[ -]?0", str(license_name := description.get("License"))):
        yield (
            f"datasets are published under CC0, but the license is {license_name or 'missing'}. If "
            'your subjects\' consent and your rights allow it, set license = "CC0" in study.toml.'
        )
    for name in ("README", "CHANGES"):
        if not any(bids_root.glob(f"{name}*")):
            yield f"the dataset has no {name} file."
    if dated:
        yield f"dates identify subjects. Shift or remove the acq_time of {format_names(dated)}."
    if unreferenced:
        yield (
            f"readers need the reference electrode, which is n/a in {format_names(unreferenced)}. "
            "Set EEGReference under [sidecar] in study.toml."
        )


def find_data_errors(bids_root: Path, expected_files: Collection[str] = ()) -> list[str]:
    """Find missing or truncated data, sidecars that contradict it, and invalid events."""
    missing = [name for name in expected_files if not (bids_root / name).exists()]
    errors = [f"{name} is missing." for name in missing if name.startswith("sub-")]
    try:
        metadata = read_dataset_metadata(bids_root) or DatasetMetadata()
        recordings = Layout(bids_root).recordings
    except EegdriveError as error:
        return [*errors, str(error)]
    if not metadata.complete:
        errors.append("The conversion was interrupted. Run `eegdrive convert` again.")
    files = bids_root.glob("sub-*/**/eeg/sub-*_eeg.*")
    stems = {path.with_suffix("") for path in files if path.suffix != ".json"}
    for stem in sorted(stems - {recording.path.with_suffix("") for recording in recordings}):
        errors.append(f"{stem.relative_to(bids_root).as_posix()} has no header file.")
    for recording in track_progress(recordings, "Checking recordings", len(recordings)):
        name = recording.path.relative_to(bids_root).with_suffix("").as_posix()
        try:
            errors += (
                f"{name}: {error}." for error in _check_recording(recording, metadata.scales)
            )
        except EegdriveError as error:
            errors.append(str(error))
        except Exception as error:  # MNE raises any exception type for a corrupt file.
            errors.append(f"{name} cannot be read ({type(error).__name__}: {error}).")
    return errors


def _check_recording(recording: BidsRecording, scales: Mapping[str, Scale]) -> Iterator[str]:
    raw, header = recording.open_raw()
    path, events, period = recording.path, recording.events, 1 / header.sfreq
    if path.suffix == ".vhdr" and (reason := detect_brainvision_truncation(path, raw)):
        yield reason
    yield from (
        f"the data {conflict}" for conflict in recording.find_conflicts(header, strict=True)
    )
    spans = {}
    for line in events.rows:
        onset, duration = events.get_number(line, "onset"), events.get_number(line, "duration")
        if not math.isnan(onset):
            spans[line] = onset, onset + (0 if math.isnan(duration) else duration)
    for line, (onset, end) in spans.items():
        if onset < -period or end > header.duration + period:
            yield (
                f"events.tsv line {line} ({onset:g} to {end:g} s) lies outside the recording, "
                f"which lasts {header.duration:g} s"
            )
    for line, (name, scale) in product(spans, scales.items()):
        try:
            events.get_rating(line, name, scale)
        except EegdriveError:
            text = events.rows[line][name]
            yield f"events.tsv line {line} has {name} {text!r}, which is off its scale"
    rated = sorted((*spans[line], line) for line in recording.rated_lines if line in spans)
    for (_, end, first), (onset, _, second) in pairwise(rated):
        if onset < end - period / 2:
            yield f"the rated intervals in events.tsv lines {first} and {second} overlap"
