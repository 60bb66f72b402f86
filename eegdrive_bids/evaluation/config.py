"""A benchmark's configuration: TOML suites, merged with the options that override them."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, ValidationError

from eegdrive_bids.core.errors import EegdriveError, build_name_error, build_validation_error
from eegdrive_bids.core.files import PathLike, get_resource_path
from eegdrive_bids.core.labels import as_list
from eegdrive_bids.models.base import ModelSpec, redact_paths
from eegdrive_bids.models.registry import BASELINES, split_params
from eegdrive_bids.preprocessing.normalization import ADAPTATIONS
from eegdrive_bids.preprocessing.settings import FeatureSettings

_MAX_FILE_BYTES = 100_000
_DEFAULT_MODELS = ["logistic", "riemann", "recommended"]


class Experiment(BaseModel):
    """Models, each of which runs under each of the protocols."""

    model_config = ConfigDict(extra="forbid")

    models: list[str] = Field(min_length=1)
    protocols: list[str] = Field(default=["loso"], min_length=1)


class Suite(BaseModel):
    """A benchmark's settings. Without ``targets``, it uses all of the dataset's.

    ``datasets`` are the catalog names that run, if they are in the cache, when no dataset is given.
    """

    model_config = ConfigDict(extra="forbid")

    format_version: Literal[1] = 1
    name: str = ""
    description: str = ""
    experiments: list[Experiment] = Field(min_length=1)
    datasets: list[str] = []
    targets: list[str] | None = None
    adapt: str = "none"
    as_rated: bool = False
    against: str | None = None
    pool_sessions: bool | None = None
    shots: list[NonNegativeInt] = [0, 1, 2]
    epochs: PositiveInt | None = None
    seeds: list[NonNegativeInt] = Field(default=[0], min_length=1)
    features: FeatureSettings = FeatureSettings()


@dataclass(frozen=True)
class BenchmarkConfig:
    """A suite with the options applied.

    Attributes
    ----------
    models
        Each model's name or object, by label.
    experiments
        Each model's protocols, by label.
    overrides
        The suite's settings that options changed, with the values used.
    """

    suite: Suite
    models: dict[str, Any]
    experiments: dict[str, list[str]]
    overrides: dict[str, Any]


def list_included_suites() -> dict[str, Path]:
    """Return the files of the suites that the package includes, by name."""
    paths = sorted(get_resource_path("benchmarks/suites").glob("*.toml"))
    return {path.stem: path for path in paths}


def read_suite(source: PathLike | Suite) -> Suite:
    """Read an included suite by name, or a file. Plug-in paths are relative to that file."""
    if isinstance(source, Suite):
        return source
    path = list_included_suites().get(str(source), Path(source).expanduser())
    if not path.is_file():
        error = build_name_error("suite", str(source), list_included_suites())
        raise EegdriveError(f"{error} Or give the path of a TOML file.")
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise EegdriveError(f"{path} is over {_MAX_FILE_BYTES // 1000} kB, so it is not a suite.")
    try:
        content = tomllib.loads(path.read_text("utf-8-sig"))
        suite = Suite.model_validate({"name": path.stem} | content)
    except ValidationError as error:
        keys = [*Suite.model_fields, *Experiment.model_fields, *FeatureSettings.model_fields]
        raise build_validation_error(path, error, keys) from error
    except (ValueError, RecursionError) as error:
        raise EegdriveError(f"{path} is not valid TOML in UTF-8: {error}") from error
    for experiment in suite.experiments:
        experiment.models = [_locate_plugin(model, path.parent) for model in experiment.models]
    if clean := suite.features.clean:
        suite.features = suite.features.model_copy(
            update={"clean": _locate_plugin(clean, path.parent)}
        )
    return suite


def build_config(
    suite: PathLike | Suite | None, models: Any, protocols: Any, **options: Any
) -> BenchmarkConfig:
    """Apply ``models``, ``protocols`` and the ``options`` that are not None to a suite."""
    from eegdrive_bids.evaluation.protocols import FEW_SHOT  # Listing suites needs no pandas.

    default = Suite(experiments=[Experiment(models=_DEFAULT_MODELS)])
    base = default if suite is None else read_suite(suite)
    options = {name: value for name, value in options.items() if value is not None}
    if isinstance(features := options.get("features"), FeatureSettings):
        changes = features.model_dump(exclude_unset=True)
        options["features"] = base.features.model_dump(exclude_unset=True) | changes
    try:
        merged = Suite.model_validate(dict(base) | options)
    except ValidationError as error:
        raise build_validation_error("An option", error) from error
    merged.seeds = list(dict.fromkeys(merged.seeds))
    if merged.adapt not in ADAPTATIONS:
        raise build_name_error("adaptation", merged.adapt, ADAPTATIONS)

    suite_protocols: dict[str, list[str]] = {}
    for experiment in merged.experiments:
        for name in experiment.models:
            suite_protocols.setdefault(name, []).extend(experiment.protocols)
    all_protocols = [name for names in suite_protocols.values() for name in names]
    labeled_models = label_models(list(suite_protocols) if models is None else models)
    if merged.against is not None:
        merged.against = _redact_label(merged.against)
        first, *_ = labeled_models
        others = [name for name in dict.fromkeys([*labeled_models, *BASELINES]) if name != first]
        if merged.against not in others:
            hint = build_name_error("second model", merged.against, others)
            raise EegdriveError(f"{hint} --against compares the first --model with another one.")
    protocols, experiments = as_list(protocols), {}
    for label, model in labeled_models.items():
        # A suite lists a model under its label before redaction.
        is_named = isinstance(model, str) and label.startswith(_redact_label(model))
        names = protocols or suite_protocols.get(model if is_named else label, all_protocols)
        experiments[label] = _expand_protocols(names, merged)

    if "shots" in options and FEW_SHOT not in (protocols or all_protocols):
        raise EegdriveError(f"--shots applies to --protocol {FEW_SHOT} only. Add that protocol.")

    before, after = base.model_dump(mode="json"), merged.model_dump(mode="json")
    overrides = {name: after[name] for name in options if after[name] != before[name]}
    if models is not None:
        overrides["models"] = list(labeled_models)
    if protocols:
        overrides["protocols"] = protocols
    if merged.adapt in ("causal", "baseline"):
        merged.features = merged.features.model_copy(update={"causal": True})
    return BenchmarkConfig(merged, labeled_models, experiments, {} if suite is None else overrides)


def label_models(models: Any) -> dict[str, Any]:
    """Return by label one model, a list of models, or a mapping from labels to models.

    An absolute path in a label is reduced to its last component. Labels that become equal are
    numbered.
    """
    if not isinstance(models, Mapping):
        sequence = models if isinstance(models, list | tuple) else [models]
        pairs = [(_get_default_label(model), model) for model in sequence]
        models = dict(pairs)
        if any(models[label] != model for label, model in pairs):
            raise EegdriveError("Two models have the same name. Pass a dict with a label for each.")
    if not models:
        raise EegdriveError("No model was given. Name one, or omit the option.")
    labeled: dict[str, Any] = {}
    for original, model in models.items():
        if original in BASELINES and model != original:
            raise EegdriveError(f"The label {original!r} belongs to a baseline. Choose another.")
        label = redacted = _redact_label(str(original))
        number = 1
        while label in labeled or (label != str(original) and label in {*models, *BASELINES}):
            number += 1
            label = f"{redacted} #{number}"
        labeled[label] = model
    return labeled


def _expand_protocols(names: list[str], suite: Suite) -> list[str]:
    """Validate ``names``, and replace ``few-shot`` by a protocol per number of shots."""
    from eegdrive_bids.evaluation.protocols import CROSS_SESSION_PROTOCOLS, FEW_SHOT, PROTOCOLS

    expanded = []
    for name in dict.fromkeys(names):
        if name not in (*PROTOCOLS, FEW_SHOT):
            raise build_name_error("protocol", name, [*PROTOCOLS, FEW_SHOT])
        if suite.adapt == "session" and name not in CROSS_SESSION_PROTOCOLS:
            raise EegdriveError(
                f"The protocol {name} trains on a part of the test session, whose reference under "
                "adapt='session' would use the test labels. Use adapt='none' or adapt='causal'."
            )
        expanded += (
            [f"{name}-{k}" for k in sorted({0, *suite.shots})] if name == FEW_SHOT else [name]
        )
    return expanded


def _locate_plugin(model: str, directory: Path) -> str:
    file, separator, remainder = model.partition(".py:")
    return f"{directory / (file + '.py')}:{remainder}" if separator and "=" not in file else model


def _redact_label(label: str) -> str:
    try:
        name, params = split_params(label)
    except EegdriveError:  # A dict key is free text.
        name, params = label, {}
    return redact_paths(label, name.rpartition(":")[0], *params.values())


def _get_default_label(model: Any) -> str:
    model = model.estimator if isinstance(model, ModelSpec) else model
    return model if isinstance(model, str) else getattr(model, "__name__", type(model).__name__)
