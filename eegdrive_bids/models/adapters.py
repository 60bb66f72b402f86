"""Build a plug-in for given input dimensions, and adapt scikit-learn estimators to the contract."""

import copy
import inspect
import json
import random
import sys
import warnings
from annotationlib import Format
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from importlib import import_module
from math import prod
from pathlib import Path
from pkgutil import resolve_name
from types import FunctionType
from typing import Any, Self

import numpy as np
from scipy.special import expit
from scipy.stats import rankdata
from sklearn import get_config
from sklearn.base import BaseEstimator, clone, is_regressor
from sklearn.exceptions import InconsistentVersionWarning

from eegdrive_bids.core.errors import EegdriveError, build_name_error
from eegdrive_bids.core.files import hash_file
from eegdrive_bids.core.logging import logger
from eegdrive_bids.models.base import ModelSpec

TRAINING_PARAMS = ("epochs", "lr", "batch_size", "weight_decay", "lr_schedule", "early_stopping")
_QUANTILE_BIN_COUNT = 5
_SHAPE_ARGUMENTS = {"n_chans", "n_times", "n_bands", "n_features", "n_outputs", "sfreq", "chs_info"}
#: EEGNet's kernel lengths were chosen for 128 Hz. The other common models assume 250 Hz.
_BRAINDECODE_SFREQS, _DEFAULT_BRAINDECODE_SFREQ = {"EEGNet": 128.0}, 250.0
_TRUSTED_CLASS_PACKAGES = ("sklearn.", "pyriemann.", "eegdrive_bids.models.classical")
#: Their public functions are scoring functions, which only compute on their arguments.
_TRUSTED_FUNCTION_PACKAGES = ("sklearn.feature_selection", "sklearn.metrics")
#: The built-in models' classes, which tests load from bundles of earlier scikit-learn versions.
_VERSION_TESTED_CLASSES = ("LogisticRegression", "Pipeline")


def is_module(candidate: object) -> bool:
    """Return whether this is a ``torch.nn.Module`` or such a class, without importing torch."""
    candidate_type = candidate if isinstance(candidate, type) else type(candidate)
    return "torch" in sys.modules and issubclass(candidate_type, sys.modules["torch"].nn.Module)


def is_estimator(candidate: object) -> bool:
    """Return whether this is a scikit-learn estimator or such a class."""
    return hasattr(candidate, "fit") and not is_module(candidate)


def get_parameter_names(function: Callable[..., Any]) -> set[str]:
    """Return the parameter names. Annotations may name undefined types, and are not evaluated."""
    return set(inspect.signature(function, annotation_format=Format.STRING).parameters)


def get_shape_arguments(function: Callable[..., Any]) -> set[str]:
    """Return the input dimensions that a class or function declares as parameters."""
    return _SHAPE_ARGUMENTS & get_parameter_names(function)


@contextmanager
def seed_global_generators(seed: int, device: str = "cpu") -> Iterator[None]:
    """Seed the global random generators. Restore them and the warning filters afterwards."""
    with warnings.catch_warnings(), ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        random.seed(seed)
        np.random.seed(seed)  # noqa: NPY002
        if torch := sys.modules.get("torch"):
            gpus = range(0 if device == "cpu" else torch.cuda.device_count())
            stack.enter_context(torch.random.fork_rng(gpus))
            (torch if gpus else torch.default_generator).manual_seed(seed)
        yield


@dataclass(frozen=True)
class PluginFactory:
    """Builds the estimator or module of ``spec``. ``shape`` is that of one window's input."""

    spec: ModelSpec
    channels: tuple[str, ...]
    shape: tuple[int, ...]
    sfreq: float

    def __call__(self) -> Any:
        """Return an unfitted scikit-learn estimator or a new ``torch.nn.Module``."""
        source, params = self.spec.estimator, self.spec.params
        if not isinstance(source, type):
            if is_estimator(source):
                return clone(source).set_params(**params) if params else source
            if is_module(source):
                return copy.deepcopy(source)
        excluded = set(TRAINING_PARAMS) - get_parameter_names(source)
        arguments = {name: self._get_argument(name) for name in get_shape_arguments(source)}
        model = source(**arguments | {k: v for k, v in params.items() if k not in excluded})
        if not is_estimator(model) and not is_module(model):
            raise EegdriveError(
                f"The plug-in returned a {type(model).__name__}. It must return a scikit-learn "
                "estimator or a torch.nn.Module."
            )
        # A function may return the same module twice, already trained on the next test subject.
        return copy.deepcopy(model) if is_module(model) and not is_module(source) else model

    def _get_argument(self, name: str) -> Any:
        if name == "chs_info":
            import mne

            from eegdrive_bids.core.channels import get_standard_montage

            info = mne.create_info(list(self.channels), self.sfreq, "eeg")
            info.set_montage(get_standard_montage(), on_missing="ignore", verbose="error")
            return info["chs"]
        return {
            "n_chans": len(self.channels),
            "n_times": self.shape[-1],
            "n_bands": self.shape[0 if len(self.shape) == 3 else -1],
            "n_features": prod(self.shape),
            "n_outputs": 2,
            "sfreq": self.sfreq,
        }[name]


class EstimatorAdapter(BaseEstimator):
    """Adapts a scikit-learn classifier or regressor.

    Parameters
    ----------
    factory
        Returns the unfitted estimator, of which a clone is fitted.
    flatten
        Pass each window as a float64 vector.
    use_groups
        Pass ``groups`` to the estimator's ``fit``.
    random_state
        The value of every ``random_state`` of the estimator that is None. For a plug-in it also
        seeds the global generators, so such fits must not share a process.

    Attributes
    ----------
    levels_, outputs_
        The estimator's output ``outputs_[k]`` represents ``y == levels_[k]``.
    chosen_params_
        The hyperparameters that the estimator chose by cross-validation.
    """

    def __init__(
        self,
        factory: Callable[[], Any] | None = None,
        flatten: bool = False,
        use_groups: bool = False,
        random_state: int = 0,
    ) -> None:
        self.factory = factory
        self.flatten = flatten
        self.use_groups = use_groups
        self.random_state = random_state

    def fit(
        self,
        X: np.ndarray,
        y: np.ndarray,
        groups: np.ndarray | None = None,
        target_range: tuple[float, float] = (0, 1),
        is_continuous: bool = False,
    ) -> Self:
        """Fit a classifier on class indices, or a regressor on ``y`` mapped to ``target_range``.

        If ``is_continuous``, a classifier's classes are the quantile bins of ``y``.
        """
        assert self.factory is not None
        is_plugin = isinstance(self.factory, PluginFactory)
        with seed_global_generators(self.random_state) if is_plugin else nullcontext():
            estimator = clone(self.factory(), safe=False)
            params = estimator.get_params() if hasattr(estimator, "get_params") else {}
            for name, value in params.items():
                if name.rpartition("__")[2] == "random_state" and value is None:
                    estimator.set_params(**{name: self.random_state})
            if hasattr(estimator, "__sklearn_tags__") and is_regressor(estimator):
                self.levels_, self.outputs_ = np.array([0.0, 1.0]), np.array(target_range, float)
                targets = np.interp(y, self.levels_, self.outputs_)
                targets = targets if is_continuous else np.rint(targets)
            else:
                classes = (
                    _QUANTILE_BIN_COUNT * (rankdata(y) - 0.5) // len(y) if is_continuous else y
                )
                self.levels_, targets = np.unique(classes, return_inverse=True)
                if is_continuous:
                    self.levels_ = np.bincount(targets, y) / np.bincount(targets)
                self.outputs_ = np.arange(len(self.levels_))
            fit_params = _route_groups(estimator, groups) if self.use_groups else {}
            try:
                estimator.fit(self._prepare_input(X), targets, **fit_params)
            except Exception as error:
                modules = [type(value).__module__ for value in (estimator, *params.values())]
                if self.flatten and any(name.startswith("pyriemann") for name in modules):
                    raise EegdriveError(
                        f"{type(error).__name__}: {error}\nThe model got flattened band power. For "
                        "pyRiemann, use ModelSpec(model, input='covariances'), or input='raw' if "
                        "the pipeline estimates the covariances."
                    ) from error
                raise
        self.estimator_, self.chosen_params_ = estimator, dict(_find_chosen_params(estimator))
        return self

    def predict_proba(self, X: np.ndarray) -> np.ndarray:
        """Return shape (windows, 2), with the expected ``y`` in column 1."""
        X = self._prepare_input(X)
        if hasattr(self.estimator_, "predict_proba"):
            expected = np.asarray(self.estimator_.predict_proba(X)) @ self.levels_
        else:
            if hasattr(self.estimator_, "decision_function") and len(self.levels_) == 2:
                outputs = expit(np.ravel(self.estimator_.decision_function(X)))
            else:
                outputs = np.ravel(self.estimator_.predict(X))
            expected = np.interp(outputs, self.outputs_, self.levels_)
        return np.column_stack([1 - expected, expected])

    def to_bytes(self) -> bytes:
        """Return the fitted state, in the skops format."""
        import skops.io

        state = {"estimator": self.estimator_, "levels": self.levels_, "flatten": self.flatten}
        return skops.io.dumps(state | {"outputs": self.outputs_})

    @classmethod
    def from_bytes(cls, data: bytes, trusted_names: Collection[str] = ()) -> Self:
        """Load the output of `to_bytes`, if its code is a trusted library's or in the names."""
        import skops.io

        names = skops.io.get_untrusted_types(data=data)
        if refused := [name for name in names if name not in trusted_names and not _is_safe(name)]:
            raise EegdriveError(
                f"The bundle needs the code of {', '.join(refused)}, and a bundle never chooses "
                "code to run. Name the model that it was trained from with --model."
            )
        with warnings.catch_warnings(record=True) as records:
            warnings.simplefilter("always", InconsistentVersionWarning)
            state = skops.io.loads(data, trusted=names)
        for record in records:
            if getattr(record.message, "estimator_name", None) not in _VERSION_TESTED_CLASSES:
                logger.warning("%s", record.message)
        adapter = cls(flatten=state["flatten"])
        adapter.estimator_, adapter.levels_ = state["estimator"], state["levels"]
        adapter.outputs_ = state.get("outputs", np.arange(2))  # Version 1 has only two classes.
        return adapter

    def _prepare_input(self, X: np.ndarray) -> np.ndarray:
        return X.reshape(len(X), -1).astype(np.float64) if self.flatten else X[:]


def _find_chosen_params(estimator: Any) -> Iterator[tuple[str, Any]]:
    """Yield the results of searches and of estimators such as ``RidgeCV``, in pipelines too."""
    yield from getattr(estimator, "best_params_", {}).items()
    if type(estimator).__name__.endswith("CV"):
        for name in ("alpha", "C", "l1_ratio", "n_features"):
            if (value := getattr(estimator, f"{name}_", None)) is not None:
                yield name, np.squeeze(value)
    for name, step in getattr(estimator, "named_steps", {}).items():
        yield from ((f"{name}__{key}", value) for key, value in _find_chosen_params(step))


def _route_groups(estimator: Any, groups: np.ndarray | None) -> Mapping[str, Any]:
    """Return the keywords of ``fit`` that pass ``groups`` on. A pipeline needs step prefixes."""
    if not hasattr(estimator, "named_steps") or get_config()["enable_metadata_routing"]:
        return {"groups": groups}
    if keywords := list(_find_group_keywords(estimator)):
        return dict.fromkeys(keywords, groups)
    raise EegdriveError("groups=True, but no step of the pipeline accepts groups in its fit.")


def _find_group_keywords(step: Any) -> Iterator[str]:
    # scikit-learn's searches and RFECV accept groups through **params.
    search_attributes = ("param_grid", "param_distributions", "min_features_to_select")
    if hasattr(step, "named_steps"):
        for name, child in step.steps:
            yield from (f"{name}__{keyword}" for keyword in _find_group_keywords(child))
    elif any(hasattr(step, name) for name in search_attributes) or (
        hasattr(step, "fit") and "groups" in get_parameter_names(step.fit)
    ):
        yield "groups"


def _is_safe(name: str) -> bool:
    """Return whether a qualified name in a bundle is a trusted class or scoring function."""
    if not name.startswith(_TRUSTED_CLASS_PACKAGES):
        return name == "numpy.dtype"
    member = resolve_name(name)
    if isinstance(member, FunctionType):
        packages = map(import_module, _TRUSTED_FUNCTION_PACKAGES)
        return any(getattr(package, member.__name__, None) is member for package in packages)
    return isinstance(member, type) and member.__module__.startswith(_TRUSTED_CLASS_PACKAGES)


@dataclass
class BraindecodeFactory:
    """Builds a braindecode model, with the weights in the directory ``pretrained`` if given."""

    name: str
    pretrained: str | None = None
    file_digests: list[str] = field(default_factory=list)  # Part of the model's fingerprint.

    def __call__(
        self, n_chans: int, n_times: int, n_outputs: int, sfreq: float, chs_info: Any, **params: Any
    ) -> Any:
        """Return a new model for these input dimensions."""
        model_class = _get_braindecode_class(self.name)
        params |= {"n_chans": n_chans, "n_times": n_times, "n_outputs": n_outputs}
        params |= {"sfreq": sfreq, "chs_info": chs_info}
        if self.pretrained is None:
            return model_class(**params)
        seconds = n_times / sfreq
        return model_class.from_pretrained(self.pretrained, input_window_seconds=seconds, **params)


def build_braindecode_spec(name: str, pretrained: str | None) -> ModelSpec:
    """Specify ``braindecode:<name>``. ``pretrained`` is a directory or a Hugging Face name."""
    _get_braindecode_class(name)
    sfreq = _BRAINDECODE_SFREQS.get(name, _DEFAULT_BRAINDECODE_SFREQ)
    if pretrained is None:
        return ModelSpec(BraindecodeFactory(name), "raw", sfreq)
    directory = _locate_weights(str(pretrained))
    digests = [hash_file(path) for path in sorted(directory.iterdir()) if path.is_file()]
    sfreq = json.loads((directory / "config.json").read_bytes()).get("sfreq") or sfreq
    return ModelSpec(BraindecodeFactory(name, str(directory), digests), "raw", sfreq)


def _get_braindecode_class(name: str) -> Any:
    import_module("eegdrive_bids.load.braindecode_datasets")  # Explains a failing import.
    from braindecode.models.util import models_dict

    if name not in models_dict:
        raise build_name_error("braindecode model", name, models_dict)
    return models_dict[name]


def _locate_weights(pretrained: str) -> Path:
    if Path(pretrained).is_dir():
        return Path(pretrained).resolve()
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(pretrained))
    except (OSError, ValueError) as error:
        raise EegdriveError(
            f"pretrained={pretrained!r} is not a directory, and could not be fetched from "
            f"Hugging Face ({type(error).__name__}). Check the name, or download the model and "
            "give its directory."
        ) from error
