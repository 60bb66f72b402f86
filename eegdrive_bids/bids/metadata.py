"""The metadata that this package stores in a dataset, for which BIDS has no keys."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, ValidationError

from eegdrive_bids.core.errors import build_validation_error
from eegdrive_bids.core.scales import Scale

METADATA_FILE = "code/eegdrive.json"
#: The ``trial_type`` of an events row that holds ratings, one column per scale.
RATED_INTERVAL = "rated_interval"
#: The ``trial_type`` of a row that holds one window's driving measures, one column per measure.
MEASURED_WINDOW = "measured_window"
#: The task label is this plus the complexity, or this alone in a study without complexities.
DRIVE_TASK = "drive"
#: The task label of an unrated rest recording starts with this.
BASELINE_TASK = "baseline"
#: The name in a drafted study.toml.
DRAFT_NAME = "Driving study"


class DatasetMetadata(BaseModel):
    """The content of ``code/eegdrive.json``.

    Attributes
    ----------
    complete
        False during a conversion, and after an interrupted one.
    synthetic
        Whether the recordings were simulated.
    window_seconds
        The dataset's default window length in seconds. None means the loader's default.
    scales
        The scale of each rating or measure column in ``events.tsv``.
    fixed_order
        The targets whose conditions always occur in the same order, so that time predicts them.
    exclusions
        The reason for which loading excludes each subject, as a clause that follows "who".
    """

    format_version: Literal[1] = 1
    complete: bool = True
    synthetic: bool = False
    window_seconds: float | None = None
    scales: dict[str, Scale] = {}
    fixed_order: tuple[str, ...] = ()
    exclusions: dict[str, str] = Field(default={}, exclude_if=lambda exclusions: not exclusions)


def read_dataset_metadata(bids_root: Path) -> DatasetMetadata | None:
    """Read a dataset's `METADATA_FILE`, or return None if another tool wrote the dataset."""
    path = bids_root / METADATA_FILE
    if not path.is_file():
        return None
    try:
        return DatasetMetadata.model_validate_json(path.read_bytes())
    except ValidationError as error:
        raise build_validation_error(path, error) from error
