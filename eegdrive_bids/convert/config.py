"""Read and validate study.toml."""

import re
import tomllib
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    ValidationError,
    field_validator,
    model_validator,
)

from eegdrive_bids.convert.columns import KEY_COLUMNS, PARTICIPANT_COLUMNS, PLACEHOLDER_PATTERN
from eegdrive_bids.core.channels import get_standard_montage, normalize_channel_name
from eegdrive_bids.core.errors import EegdriveError, build_validation_error, suggest_name
from eegdrive_bids.core.labels import normalize_heading, normalize_label
from eegdrive_bids.core.scales import Scale, get_standard_scales
from eegdrive_bids.readers.base import TableLayout

STUDY_FILE = "study.toml"
MAX_STUDY_BYTES = 2**20
_MAX_SCALE_STEPS = 1000
#: Columns of the ratings sheet and of events.tsv that cannot be scale names.
_RESERVED_COLUMNS = {
    *("subject", "scenario", "complexity", "run", "order", "minute", "task"),
    *("onset", "duration", "trial_type", "value", "sample", "hed", "channel", "stim_file"),
    "measured_value",
}
#: Sidecar keys that come from the data or from other settings.
_MEASURED_KEY_PATTERN = re.compile(
    r"SamplingFrequency|RecordingDuration|PowerLineFrequency|.*ChannelCount"
)


class _StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class _MarkerConfig(_StrictModel):
    keep: list[str] = []


class MeasureConfig(_StrictModel):
    """A ``[measures.NAME]`` table: a column of a log or an XDF stream, and its statistic."""

    files: str | None = None
    stream: str | None = None
    time: str | None = None
    column: str
    statistic: Literal["mean", "median", "min", "max", "std", "rms", "mean_abs"] = "mean"
    unit: str = ""
    high_from: float | None = None
    time_unit: Literal["s", "ms", "us"] = "s"
    time_origin: Literal["drive", "recording", "first_row", "unix"] = "drive"

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        has_log_keys = any(key.startswith(("files", "time")) for key in self.model_fields_set)
        if has_log_keys if self.stream else not (self.files and self.time):
            raise ValueError("give either files and time, for logs, or stream, for XDF")
        return self


class StudyConfig(_StrictModel):
    """The keys of study.toml. ``bids_templates/study.toml`` explains each."""

    format_version: Literal[1] = 1
    name: str = Field(min_length=1)
    authors: list[str] = []
    license: str | None = None
    description: str = ""
    synthetic: bool = False
    line_frequency: Literal[50, 60]
    recordings: list[str] = Field(min_length=1)
    baselines: list[str] = []
    ratings: str | None = None
    rating_interval: float = Field(default=120, gt=0, le=86400)
    participants: str | None = None
    participant_columns: list[str] = []
    start_marker: int | str | None = None
    unit: Literal["nV", "uV", "µV", "μV", "mV", "V"] | None = None
    channel_names: list[str] = []
    stream: str | None = None
    incomplete: list[str] = []
    channels: dict[str, str] = {}
    channel_types: dict[str, str] = {}
    table: TableLayout | None = None
    drive_markers: dict[str, int | str] = {}
    starts: dict[str, Annotated[float, Field(ge=0)]] = {}
    markers: _MarkerConfig = _MarkerConfig()
    subjects: dict[str, str] = {}
    conditions: dict[str, str] = {}
    columns: dict[str, list[str]] = {}
    scales: dict[str, Scale] = {}
    measures: dict[str, MeasureConfig] = {}
    window_seconds: float = Field(default=10, ge=1, le=3600)
    sidecar: dict[str, JsonValue] = {}

    @field_validator("recordings", "baselines", "authors", "incomplete", mode="before")
    @classmethod
    def _wrap_single_value(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @field_validator("columns", mode="before")
    @classmethod
    def _wrap_single_headings(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {normalize_heading(k): [v] if isinstance(v, str) else v for k, v in value.items()}

    @model_validator(mode="after")
    def _check_columns(self) -> Self:
        scales, extras = self.all_scales, map(normalize_heading, self.participant_columns)
        names = [*KEY_COLUMNS, *PARTICIPANT_COLUMNS, *scales, *extras]
        for name, headings in self.columns.items():
            if name not in names:
                hint = suggest_name(name, names) or f" Define [scales.{name}] if it is a scale."
                raise ValueError(f"[columns] has the unknown column {name!r}.{hint}")
            for heading in headings:
                fields = PLACEHOLDER_PATTERN.findall(heading)
                if len(set(fields)) < len(fields) or (fields and name not in scales):
                    raise ValueError(f"[columns] {name}: only a scale has placeholders, each once")
        return self

    @field_validator("line_frequency", mode="before")
    @classmethod
    def _parse_quoted_frequency(cls, value: Any) -> Any:
        return int(value) if value in ("50", "60") else value

    @field_validator("channels")
    @classmethod
    def _check_positions(cls, channels: dict[str, str]) -> dict[str, str]:
        # A name that is not a position excludes the channel from the EEG, so reject typos.
        for name in map(normalize_channel_name, channels.values()):
            positions = get_standard_montage().ch_names
            if name not in positions and (matches := get_close_matches(name, positions, 3, 0.65)):
                raise ValueError(f"{name!r} is not an electrode position; did you mean {matches}?")
        return channels

    @field_validator("drive_markers")
    @classmethod
    def _check_distinct_markers(cls, markers: dict[str, int | str]) -> dict[str, int | str]:
        if len({str(marker).casefold() for marker in markers.values()}) < len(markers):
            raise ValueError("each drive needs a distinct marker")
        return markers

    @field_validator("scales", "measures")
    @classmethod
    def _normalize_names(cls, tables: dict[str, Any]) -> dict[str, Any]:
        for name in tables:
            key = normalize_heading(name)
            if not key[:1].isalpha() or key in _RESERVED_COLUMNS:
                raise ValueError(f"{name!r} cannot name a scale; choose another name")
        return {normalize_heading(name): table for name, table in tables.items()}

    @field_validator("scales")
    @classmethod
    def _check_step_counts(cls, scales: dict[str, Scale]) -> dict[str, Scale]:
        for name, scale in scales.items():
            if not scale.continuous and scale.max - scale.min > _MAX_SCALE_STEPS:
                raise ValueError(f"{name} has more than {_MAX_SCALE_STEPS} steps")
        return scales

    @model_validator(mode="after")
    def _check_measures(self) -> Self:
        if len({*map(normalize_label, self.measures)}) < len(self.measures):
            raise ValueError("two measures have names with the same letters and digits")
        for name in self.measures:
            if name in self.scales and not self.scales[name].continuous:
                raise ValueError(f"[scales.{name}] describes a measure; set continuous = true")
            self.get_measure_scale(name)
        return self

    @field_validator("sidecar")
    @classmethod
    def _check_sidecar_keys(cls, sidecar: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if measured := [*filter(_MEASURED_KEY_PATTERN.fullmatch, sidecar)]:
            raise ValueError(f"{measured[0]} is set automatically; remove it")
        return sidecar

    def map_condition(self, text: str) -> str:
        """Return the label that ``[conditions]`` gives a scenario or complexity, or ``text``."""
        labels = {normalize_label(name): label for name, label in self.conditions.items()}
        return labels.get(normalize_label(text), text)

    def get_measure_scale(self, name: str) -> Scale:
        """Return the scale of a measure, which a ``[scales]`` table of its name may extend."""
        measure = self.measures[name]
        description = f"{name.replace('_', ' ').capitalize()} ({measure.statistic} in the window)"
        keys = {"continuous": True, "description": description}
        keys |= measure.model_dump(include={"unit", "high_from"})
        scale = self.scales.get(name)
        return Scale.model_validate(keys | (scale.model_dump(exclude_unset=True) if scale else {}))

    @property
    def all_scales(self) -> dict[str, Scale]:
        """The scales of the ratings sheet. A redefined scale keeps an exclusion threshold."""
        scales = get_standard_scales() | self.scales
        for name, standard in get_standard_scales().items():
            if standard.exclude_from is not None and scales[name].exclude_from is None:
                update = {"exclude_from": scales[name].high_from}
                scales[name] = scales[name].model_copy(update=update)
        return {name: scale for name, scale in scales.items() if name not in self.measures}


def read_config(path: Path) -> StudyConfig:
    """Read and validate a study.toml."""
    if not path.is_file():
        raise EegdriveError(
            f"There is no {path}. Draft it with `eegdrive init`, or give --recipe for a public "
            "dataset."
        )
    if path.stat().st_size > MAX_STUDY_BYTES:
        raise EegdriveError(f"{path} exceeds the limit of 1 MiB for a study configuration.")
    try:
        return StudyConfig.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise EegdriveError(
            f"{path} is not valid TOML in UTF-8: {error}. Put text in quotes, and use / in paths."
        ) from error
    except ValidationError as error:
        models = StudyConfig, Scale, MeasureConfig, TableLayout, _MarkerConfig
        keys = [key for model in models for key in model.model_fields]
        raise build_validation_error(path, error, keys) from error
