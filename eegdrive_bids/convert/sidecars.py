"""Generate every text file of a dataset from the plan and its recordings' summaries."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from string import Template
from typing import Any

from eegdrive_bids import __version__
from eegdrive_bids.bids.metadata import METADATA_FILE, RATED_INTERVAL, DatasetMetadata
from eegdrive_bids.bids.tsv import MISSING, escape_text, format_tsv, parse_tsv
from eegdrive_bids.convert.manifest import format_json, get_stem
from eegdrive_bids.convert.plan import HEADER_SUFFIX, Plan
from eegdrive_bids.convert.staging import ConvertedRecordings, RecordingSummary
from eegdrive_bids.core.annotations import BAD_LOST, BAD_SIGNAL, BAD_TIME_JUMP, is_bad
from eegdrive_bids.core.errors import EegdriveError
from eegdrive_bids.core.files import get_resource_path

DESCRIPTION_FILE = "dataset_description.json"
MARKER_CODE_PATTERN = re.compile(r"marker_([0-9]+)")
#: A longer number is not a trigger, and may be a date or an identifier.
_TRIGGER_PATTERN = re.compile(r"-?[0-9]{1,5}")
_SYNTHETIC_NOTICE = (
    "This dataset is synthetic: its EEG and ratings were simulated, and nobody was recorded."
)

#: Rows by the value of their first column.
type _KeyedRows = dict[str, dict[str, Any]]


def read_template(name: str) -> str:
    """Return the text of a file in bids_templates."""
    return get_resource_path(f"bids_templates/{name}").read_text(encoding="utf-8")


def generate_texts(
    plan: Plan,
    converted: ConvertedRecordings,
    trial_types: Mapping[str, str],
    previous: Mapping[str, str],
    retained: Collection[str],
) -> dict[str, str]:
    """Return the text of each file, by its path relative to the BIDS root.

    Parameters
    ----------
    plan, converted
        The dataset, and each of its recordings with its summary.
    trial_types
        From `assign_trial_types`.
    previous
        The texts that the last conversion generated.
    retained
        The stems of the recordings whose files, table rows and scales are taken from ``previous``.
    """
    texts = {name: text for name, text in previous.items() if get_stem(name) in retained}
    if retained:
        plan = _add_retained_scales(plan, previous.get(METADATA_FILE, "{}"), texts)
    for planned, summary in converted:
        sidecar: dict[str, Any] = {"TaskName": planned.task}
        if planned.task in plan.tasks:
            sidecar["TaskDescription"] = plan.tasks[planned.task]
        sidecar |= json.loads(read_template("eeg.json")) | summary.device | dict(plan.sidecar)
        sidecar["PowerLineFrequency"] = summary.line_frequency or plan.line_frequency
        files = summary.headers | {
            "eeg.json": format_json(sidecar | summary.sidecar),
            "events.tsv": _format_events(plan, summary, trial_types),
        }
        texts |= {f"{planned.stem}_{suffix}": text for suffix, text in files.items()}
    for name, rows in _build_tables(plan, converted, previous, retained).items():
        texts[name] = format_tsv(rows[key] for key in sorted(rows))
    if any(name.endswith("_sessions.tsv") for name in texts):
        texts["sessions.json"] = read_template("sessions.json")
    return texts | {
        "scans.json": read_template("scans.json"),
        "events.json": format_json(_describe_event_columns(plan)),
        "participants.json": format_json(_describe_participants(plan, texts["participants.tsv"])),
        "README": _format_readme(plan),
        "CHANGES": read_template("CHANGES"),
        DESCRIPTION_FILE: format_json(_describe_dataset(plan)),
        METADATA_FILE: format_json(plan.metadata.model_dump(mode="json")),
    }


def assign_trial_types(
    converted: ConvertedRecordings,
    kept_markers: Sequence[str] | None,
    previous: Mapping[str, str],
    unchanged_stems: Collection[str],
) -> dict[str, str]:
    """Map each annotation description to its ``trial_type``, according to `Plan.kept_markers`.

    A coded description gets the code that it has in the ``previous`` texts, or an unused one.
    Descriptions are not stored, so codes are recovered by onset from the ``unchanged_stems``.
    """
    descriptions = dict.fromkeys(a.description for _, s in converted for a in s.annotations)
    if kept_markers is None:
        return {text: text for text in descriptions}
    kept = {text.strip().casefold(): text for text in kept_markers if text != RATED_INTERVAL}
    trial_types = {}
    for text in descriptions:
        if text in (BAD_LOST, BAD_SIGNAL, BAD_TIME_JUMP):
            trial_types[text] = text
        elif _TRIGGER_PATTERN.fullmatch(text):
            trial_types[text] = f"trigger_{text}"
        elif text.casefold() in kept:
            trial_types[text] = str(escape_text(kept[text.casefold()]))
        elif is_bad(text):
            trial_types[text] = "BAD_annotated"
    coded = descriptions.keys() - trial_types.keys()
    for planned, summary in converted:
        is_incomplete = any(a.description not in trial_types for a in summary.annotations)
        if is_incomplete and planned.stem in unchanged_stems:
            events_text = previous.get(f"{planned.stem}_events.tsv", "")
            _recover_marker_codes(trial_types, coded, summary, events_text)
    tables = "".join(text for name, text in previous.items() if name.endswith("_events.tsv"))
    first_number = max(map(int, MARKER_CODE_PATTERN.findall(tables)), default=0) + 1
    new_texts = [text for text in descriptions if text not in trial_types]
    return trial_types | {text: f"marker_{n}" for n, text in enumerate(new_texts, first_number)}


def _recover_marker_codes(
    trial_types: dict[str, str], coded: Collection[str], summary: RecordingSummary, events_text: str
) -> None:
    """Add to ``trial_types`` the codes that ``events_text`` has for the ``coded`` descriptions."""
    texts_by_onset, codes_by_onset = defaultdict(list), defaultdict(list)
    for onset, _, text in summary.annotations:
        if text in coded:
            texts_by_onset[round(onset, 9)].append(text)
    for row in parse_tsv(events_text):
        if MARKER_CODE_PATTERN.fullmatch(row["trial_type"]):
            codes_by_onset[float(row["onset"])].append(row["trial_type"])
    for onset, texts in texts_by_onset.items():
        if len(texts) == len(codes_by_onset[onset]):
            for text, code in zip(texts, codes_by_onset[onset], strict=True):
                if text not in trial_types and code not in trial_types.values():
                    trial_types[text] = code


def _format_events(plan: Plan, summary: RecordingSummary, trial_types: Mapping[str, str]) -> str:
    rows: list[dict[str, Any]] = [
        {"onset": interval.onset, "duration": interval.duration, "trial_type": RATED_INTERVAL}
        | {name: interval.ratings.get(name) for name in plan.metadata.scales}
        | dict(interval.extras)
        for interval in summary.intervals
    ]
    rows += [
        {"onset": onset, "duration": duration, "trial_type": trial_types[description]}
        for onset, duration, description in summary.annotations
    ]
    rows += summary.events
    if not rows:  # The validator warns about a missing table, and mne-bids about an empty one.
        duration = summary.sidecar["RecordingDuration"]
        rows = [{"onset": 0, "duration": duration, "trial_type": "unrated"}]
    columns = ["onset", "duration", "trial_type", *plan.metadata.scales, *plan.event_columns]
    return format_tsv(sorted(rows, key=lambda row: row["onset"]), columns)


def get_row_keys(stem: str) -> list[tuple[str, str]]:
    """Return the table and key of a recording's participants, scans and sessions rows."""
    *directories, _, name = stem.split("/")
    subject = directories[0]
    scans_table = f"{'/'.join(directories)}/{'_'.join(directories)}_scans.tsv"
    sessions = [(f"{subject}/{subject}_sessions.tsv", session) for session in directories[1:]]
    return [("participants.tsv", subject), (scans_table, f"eeg/{name}{HEADER_SUFFIX}"), *sessions]


def index_rows(text: str) -> _KeyedRows:
    """Parse a table into rows by the value of their first column."""
    return {next(iter(row.values())): row for row in parse_tsv(text)}


def _build_tables(
    plan: Plan,
    converted: ConvertedRecordings,
    previous: Mapping[str, str],
    retained: Collection[str],
) -> dict[str, _KeyedRows]:
    """Return the rows of participants.tsv and of each scans and sessions table."""
    tables: dict[str, _KeyedRows] = defaultdict(dict, {"participants.tsv": {}})
    groups = defaultdict(list)
    for planned, summary in converted:
        (_, subject), *row_keys = get_row_keys(planned.stem)
        values = {k: escape_text(v) for k, v in plan.participants.get(planned.subject, {}).items()}
        tables["participants.tsv"][subject] = {"participant_id": subject} | values
        for table, key in row_keys:
            groups[table].append((key, (planned, summary)))

    retained_keys = {key for stem in retained for key in get_row_keys(stem)}
    previous_rows = {name: index_rows(previous.get(name, "")) for name, _ in retained_keys}
    for table, members in groups.items():
        is_scans = table.endswith("_scans.tsv")
        column, entity, attribute = (
            ("filename", "task", "order")
            if is_scans
            else ("session_id", "session", "session_order")
        )
        recordings, keys = [recording for _, recording in members], {key for key, _ in members}
        # Start times are not stored, so an order cannot be derived from part of a table.
        is_partial = any(name == table and key not in keys for name, key in retained_keys)
        orders = _get_orders(recordings, entity, attribute, can_derive=not is_partial)
        for key, (planned, _) in members:
            order = (is_scans and planned.order) or orders[getattr(planned, entity)]
            if order is None and is_partial:
                order = previous_rows[table].get(key, {}).get("order")
            tables[table][key] = {column: key, "order": order}
    for table, key in retained_keys:
        if key in previous_rows[table]:
            tables[table].setdefault(key, previous_rows[table][key])
    return tables


def _get_orders(
    recordings: ConvertedRecordings, entity: str, attribute: str, can_derive: bool
) -> dict[str, int | None]:
    """Order the labels of ``entity`` by the plan's ``attribute``, or else by start time."""
    orders: dict[str, int | None] = {}
    for planned, _ in recordings:
        if orders.get(getattr(planned, entity)) is None:
            orders[getattr(planned, entity)] = getattr(planned, attribute)
    start_times = {planned.sources: summary.start_time for planned, summary in recordings}
    # Anonymized files have no date, or all have the same one.
    is_dated = len(set(start_times.values()) - {None}) == len(start_times)
    is_known = is_dated or len(start_times) == 1 or len(orders) == 1
    if not (can_derive and is_known) or any(order is not None for order in orders.values()):
        return orders
    by_time = sorted(recordings, key=lambda pair: (pair[1].start_time or 0, pair[1].offset))
    labels = dict.fromkeys(getattr(planned, entity) for planned, _ in by_time)
    return {label: order for order, label in enumerate(labels, 1)}


def _add_retained_scales(plan: Plan, metadata_text: str, retained_texts: Mapping[str, str]) -> Plan:
    previous = DatasetMetadata.model_validate_json(metadata_text).scales
    scales = dict(plan.metadata.scales)
    for name, text in retained_texts.items():
        rows = parse_tsv(text) if name.endswith("_events.tsv") else []
        for column, scale in previous.items():
            if all(row.get(column, MISSING) == MISSING for row in rows):
                continue
            current = scales.setdefault(column, scale)
            if (current.min, current.max) != (scale.min, scale.max):
                raise EegdriveError(
                    f"{name} cannot be converted again, and rates {column} from {scale.min} to "
                    f"{scale.max}, not {current.min} to {current.max}. Restore its source or the "
                    "scale, or pass --prune (--overwrite if you edited the recording)."
                )
    ordered = {name: scales[name] for name in previous | scales if name in scales}
    return replace(plan, metadata=plan.metadata.model_copy(update={"scales": ordered}))


def _describe_event_columns(plan: Plan) -> dict[str, Any]:
    columns = json.loads(read_template("events.json"))
    for name, scale in plan.metadata.scales.items():
        levels = {str(n): scale.levels.get(n, str(n)) for n in scale.ratings}
        description = scale.description or name.replace("_", " ").capitalize()
        details = {"Levels": levels, "Units": scale.unit}
        columns[name] = {"Description": description} | {k: v for k, v in details.items() if v}
    return columns | {name: dict(column) for name, column in plan.event_columns.items()}


def _describe_participants(plan: Plan, table_text: str) -> dict[str, Any]:
    known = json.loads(read_template("participants.json")) | dict(plan.participant_columns)
    return {
        column: dict(known.get(column, {"Description": column.replace("_", " ").capitalize()}))
        for column in table_text.partition("\n")[0].split("\t")
    }


def _describe_dataset(plan: Plan) -> dict[str, Any]:
    generator = {"Name": "eegdrive-bids", "Version": __version__}
    if plan.metadata.synthetic:
        generator["Description"] = _SYNTHETIC_NOTICE
    optional = {
        "Authors": list(plan.authors),
        "License": plan.license,
        "HowToAcknowledge": plan.citation and f"Please cite {plan.citation}",
        "SourceDatasets": plan.doi and [{"DOI": f"doi:{plan.doi}"}],
        "Keywords": plan.metadata.synthetic and ["synthetic"],
        "GeneratedBy": [generator],
    }
    required = {"Name": plan.name} | json.loads(read_template(DESCRIPTION_FILE))
    return required | {key: value for key, value in optional.items() if value}


def _format_readme(plan: Plan) -> str:
    # A change to this text conflicts with every README that a user has edited.
    paragraphs = [
        plan.metadata.synthetic and _SYNTHETIC_NOTICE,
        plan.description or "EEG of drivers, with ratings of their state.",
        plan.citation and f"Source: {plan.citation}",
        plan.license and f"Licence: {plan.license}",
    ]
    return Template(read_template("README.txt")).substitute(
        heading=f"{plan.name}\n{'=' * len(plan.name)}",
        about="\n\n".join(str(paragraph) for paragraph in paragraphs if paragraph),
    )
