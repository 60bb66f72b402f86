"""Transfer between datasets: their common pipeline and targets, and their joined inputs."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from eegdrive_bids.core.errors import EegdriveError, format_names
from eegdrive_bids.core.files import hash_json
from eegdrive_bids.evaluation.inputs import RECORDED_INPUT_TYPES, DatasetInputs
from eegdrive_bids.evaluation.metrics import BINARY, select_task_type
from eegdrive_bids.evaluation.protocols import IS_TRAINING
from eegdrive_bids.load.dataset import DatasetPlan, WindowedDataset, plan_dataset
from eegdrive_bids.load.index import DatasetIndex
from eegdrive_bids.load.targets import parse_targets
from eegdrive_bids.preprocessing.duplicates import find_matching_pairs
from eegdrive_bids.preprocessing.normalization import Inputs


def select_shared_targets(
    test_root: Path, training_roots: Sequence[Path], targets: Sequence[str] | None, notes: list[str]
) -> list[str]:
    """Omit the targets that a training dataset lacks, with a note.

    That is an error if ``targets`` names them, or if none remains.
    """
    names, errors = list(targets or DatasetIndex(test_root).default_targets), {}
    for index in map(DatasetIndex, training_roots):
        for name in names:
            try:
                parse_targets([name], index.recordings, index.scales)
            except EegdriveError:
                errors[name] = f"The training dataset {index.name!r} lacks the target {name}."
    if errors and (targets or len(errors) == len(names)):
        raise EegdriveError(f"{' '.join(errors.values())} Choose a target that all datasets have.")
    notes += [f"Left out: {error}" for error in errors.values()]
    return [name for name in names if name not in errors]


def open_transfer_datasets(
    test_plan: DatasetPlan,
    training_roots: Sequence[Path],
    targets: Sequence[str],
    channels: Sequence[str] | None,
    jobs: int | None,
) -> list[WindowedDataset]:
    """Open the test dataset and then the training datasets, all with the same pipeline."""
    pipeline, plans = test_plan.pipeline, [test_plan]
    for root in training_roots:
        plan = plan_dataset(root, targets, channels=channels, settings=pipeline.settings, jobs=jobs)
        other = plan.pipeline
        if not (shared := tuple(name for name in pipeline.channels if name in other.channels)):
            raise EegdriveError(
                f"The datasets share no channel: {root} has {', '.join(other.channels)}, and the "
                f"others share {', '.join(pipeline.channels)}. Choose another training dataset."
            )
        is_same_frequency = other.line_frequency == pipeline.line_frequency
        pipeline = replace(
            pipeline,
            channels=shared,
            sfreq=min(pipeline.sfreq, other.sfreq),
            line_frequency=pipeline.line_frequency if is_same_frequency else None,
        )
        plans.append(plan)
    test, *training = (plan.open_dataset(pipeline) for plan in plans)
    for dataset in training:
        _check_no_shared_recording(test, dataset)
    return [test, *training]


class TransferInputs(DatasetInputs):
    """The inputs of a test dataset, followed by those of the training datasets."""

    def __init__(
        self, test: DatasetInputs, training: Sequence[DatasetInputs], as_rated: bool
    ) -> None:
        self.dataset, self._parts, self._cache = test.dataset, [test, *training], {}
        tables = [test.windows.assign(**{IS_TRAINING: False})]
        for number, part in enumerate(training):
            # No BIDS label contains a slash, so subjects of different datasets stay distinct.
            columns = {"subject": f"{number}/" + part.windows["subject"], "scenario": ""}
            for target in test.dataset.targets:
                columns[target] = self._convert_labels(part, target, as_rated)
            tables.append(part.windows.assign(**columns, **{IS_TRAINING: True}))
        self.windows = pd.concat(tables, ignore_index=True)

    def _convert_labels(self, part: DatasetInputs, target: str, as_rated: bool) -> pd.Series:
        """Return a training dataset's labels as values on the test dataset's scale."""
        scale, other = self.dataset.scales[target], part.dataset.scales[target]
        values, task_type = part.windows[target], select_task_type(scale, as_rated)
        if task_type is BINARY and scale.high_from is not None and other.high_from is not None:
            return (scale.high_from - 1 + other.is_high(values)).where(values.notna())
        keys = {"continuous", "unit"} | (set() if scale.continuous else {"min", "max"})
        expected, actual = (s.model_dump(include=keys) for s in (scale, other))
        if task_type is BINARY or expected != actual:
            requirement = "high_from" if task_type is BINARY else f"{expected}, not {actual}"
            raise EegdriveError(
                f"The scale of {target} in the training dataset {part.dataset.name!r} needs "
                f"{requirement}, as in the test dataset. Choose another target or dataset."
            )
        return values

    def _compute_inputs(self, input_type: str, raw_sfreq: float | None) -> tuple[Inputs, str]:
        if input_type not in RECORDED_INPUT_TYPES:
            return super()._compute_inputs(input_type, raw_sfreq)
        parts, digests = zip(
            *(part._compute_inputs(input_type, raw_sfreq) for part in self._parts), strict=True
        )
        counts = [
            part.sessions.max() + 1
            if part.session_references is None
            else len(part.session_references)
            for part in parts
        ]
        offsets = np.cumsum([0, *counts[:-1]])
        arrays = {
            name: np.concatenate([getattr(part, name) for part in parts])
            for name in ("values", "statistics", "session_references")
            if getattr(parts[0], name) is not None
        }
        sessions = [part.sessions + offset for part, offset in zip(parts, offsets, strict=True)]
        return replace(parts[0], sessions=np.concatenate(sessions), **arrays), hash_json(digests)


def _check_no_shared_recording(test: WindowedDataset, training: WindowedDataset) -> None:
    features = [*test.recording_features, *training.recording_features]
    pairs = [
        f"{features[first].recording.name} and {features[second].recording.name}"
        for first, second in find_matching_pairs([f.arrays["landmarks"] for f in features])
        if first < len(test.recording_features) <= second
    ]
    # The digests also cover a test subject's recordings that are not selected.
    pairs = pairs or [
        f"sub-{first} and sub-{second}"
        for first, digests in test.subject_digests.items()
        for second, others in training.subject_digests.items()
        if digests & others
    ]
    if pairs:
        raise EegdriveError(
            f"The test dataset and the training dataset {training.index.bids_root} hold the same "
            f"data: {format_names(pairs, 5)}. A model would be tested on its training subjects. "
            "Remove those subjects from the training dataset, or test others with --subject."
        )
