"""The model registry: resolve a name or an object to a `Model`, and build its estimator.

Listing the models imports neither scikit-learn nor torch.
"""

import ast
import re
import sys
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType
from typing import TYPE_CHECKING, Any

from eegdrive_bids.core.errors import EegdriveError, build_name_error
from eegdrive_bids.core.files import PathLike, hash_json
from eegdrive_bids.models import fingerprint
from eegdrive_bids.models.base import ModelError, ModelSpec, intercept_os_exit

if TYPE_CHECKING:
    from eegdrive_bids.models.transformer.checkpoint import Checkpoint
    from eegdrive_bids.preprocessing.settings import FeatureSettings

ENTRY_POINT_GROUP = "eegdrive_bids.models"
#: What each baseline predicts from, as a phrase for the report.
BASELINE_DESCRIPTIONS = {
    "majority": "a constant prediction",
    "median": "the training median",
    "time-on-task": "time on task",
    "complexity": "the drive's complexity",
    "artifacts": "blink, muscle, motion and bad-channel measures",
}
#: The built-in models that use no brain signal.
BASELINES = tuple(BASELINE_DESCRIPTIONS)
BRAINDECODE_PREFIX = "braindecode:"
_TRANSFORMER_PARAMS = ("layers", "width", "heads", "learning_rate", "epochs")
_NAME_WITH_PARAMS = re.compile(r"(?P<name>.*?[\w-])(?P<params>\([^()/\\]*=.*\)|\(\))")


@dataclass(frozen=True)
class BuiltinModel:
    """An entry of `BUILTINS`.

    Attributes
    ----------
    input
        One of ``INPUT_TYPES`` or, for a baseline, ``nothing``, ``time``, ``complexity`` or
        ``artifacts``.
    factory
        The name of the function or class in `classical` that builds it. None for a Transformer.
    """

    description: str
    input: str
    factory: str | None = None
    groups: bool = False
    pretrained: bool = False
    frozen: bool = False


BUILTINS = {
    "transformer": BuiltinModel("The paper's Transformer, from scratch", "band_power"),
    "transformer-frozen": BuiltinModel(
        "A new head on a pretrained encoder", "band_power", pretrained=True, frozen=True
    ),
    "transformer-finetuned": BuiltinModel(
        "The Transformer, starting from a pretrained encoder", "band_power", pretrained=True
    ),
    "logistic": BuiltinModel("Balanced logistic regression", "log_band_power", "build_logistic"),
    "riemann": BuiltinModel(
        "Tangent space and logistic regression", "covariances", "build_riemann"
    ),
    "recommended": BuiltinModel(
        "Linear and kernel ridge on spectral and covariance descriptors",
        "descriptors",
        "KernelEnsemble",
        groups=True,
    ),
    "covariance-ridge": BuiltinModel(
        "Ridge discriminants on band covariances, weighted across training subjects",
        "log_covariances",
        "ViewEnsemble",
        groups=True,
    ),
    "majority": BuiltinModel("No EEG: the most frequent class", "nothing", "MajorityClassifier"),
    "median": BuiltinModel("No EEG: the median, for a regression", "nothing", "build_median"),
    "time-on-task": BuiltinModel("No EEG: elapsed driving time", "time", "build_baseline"),
    "complexity": BuiltinModel("No EEG: the drive's complexity", "complexity", "build_baseline"),
    "artifacts": BuiltinModel(
        "No brain signal: blinks, muscle, motion and bad channels", "artifacts", "build_baseline"
    ),
}


@dataclass(frozen=True)
class Model:
    """A resolved model, which is independent of any dataset.

    Attributes
    ----------
    name
        Its label in results.
    input, sfreq, params
        As in `ModelSpec` or `BuiltinModel`.
    import_digest
        A digest of the data files that a plug-in read while it was imported.
    """

    name: str
    definition: BuiltinModel | ModelSpec
    input: str
    sfreq: float | None = None
    params: dict[str, Any] = field(default_factory=dict)
    import_digest: str = ""

    @property
    def is_plugin(self) -> bool:
        """Whether the model is not built in."""
        return isinstance(self.definition, ModelSpec)

    def build_estimator(
        self,
        channels: tuple[str, ...],
        shape: tuple[int, ...],
        sfreq: float,
        settings: FeatureSettings,
        epochs: int | None = None,
        checkpoint: Checkpoint | None = None,
    ) -> Any:
        """Return the unfitted estimator. A network is configured for the CPU and float32.

        Parameters
        ----------
        channels, sfreq, settings
            The dataset's channels, sampling rate in Hz and feature settings.
        shape
            The shape of one window's input.
        epochs
            Replaces a network's default, unless the model has the parameter ``epochs``.
        checkpoint
            The encoder of a pretrained Transformer.
        """
        from eegdrive_bids.models import adapters, classical

        definition, flatten = self.definition, self.input.endswith("band_power")
        params: dict[str, Any] = ({"epochs": epochs} if epochs else {}) | self.params
        if isinstance(definition, ModelSpec):
            factory = adapters.PluginFactory(definition, channels, shape, self.sfreq or sfreq)
            if not _builds_network(factory):
                flatten |= self.input == "descriptors"
                return adapters.EstimatorAdapter(factory, flatten, definition.groups)
            from eegdrive_bids.models.torch_adapter import ModuleAdapter

            training = {k: v for k, v in params.items() if k in adapters.TRAINING_PARAMS}
            return ModuleAdapter(factory, **training)
        if definition.factory:
            build = partial(getattr(classical, definition.factory), **self.params)
            return adapters.EstimatorAdapter(build, flatten, definition.groups)
        from eegdrive_bids.models.transformer.estimator import TransformerClassifier

        if definition.pretrained and checkpoint:
            params = checkpoint.architecture | params
            params |= {"encoder": checkpoint.get_encoder(channels, settings)}
        return TransformerClassifier(**params, frozen=definition.frozen)


def list_registered_models() -> dict[str, EntryPoint]:
    """Return the models that installed packages register, by name."""
    return {point.name: point for point in entry_points(group=ENTRY_POINT_GROUP)}


def split_params(text: str) -> tuple[str, dict[str, Any]]:
    """Split ``logistic(C=0.5)`` into the name and its parameters, which are Python literals."""
    match = _NAME_WITH_PARAMS.fullmatch(text.strip())
    if match is None:
        return text.strip(), {}
    with suppress(SyntaxError, ValueError):
        call = ast.parse(f"model{match['params']}", mode="eval").body
        if isinstance(call, ast.Call) and isinstance(call.func, ast.Name) and not call.args:
            return match["name"], {str(k.arg): ast.literal_eval(k.value) for k in call.keywords}
    raise EegdriveError(
        f"Cannot read the parameters in {text!r}. Write them as name=value, with text in quotes: "
        "model(C=0.5, solver='lbfgs')."
    )


def needs_checkpoint(model: object) -> bool:
    """Return whether ``model`` names a model that starts from a pretrained encoder."""
    builtin = BUILTINS.get(split_params(model)[0]) if isinstance(model, str) else None
    return builtin is not None and builtin.pretrained


def read_checkpoint(path: PathLike | None, models: dict[str, Any]) -> Checkpoint | None:
    """Read the checkpoint at ``path``. It is required if any of ``models`` is pretrained."""
    if path is not None:
        from eegdrive_bids.models.transformer.checkpoint import Checkpoint

        return Checkpoint.read(path)
    if labels := [label for label, model in models.items() if needs_checkpoint(model)]:
        raise EegdriveError(
            f"A pretrained encoder is needed for {' and '.join(labels)}. Create one from other "
            "subjects' EEG (the paper used seed and seed-iv; any dataset works) with\n"
            "  eegdrive pretrain DATASET... --out encoder.safetensors\n"
            "then add --pretrained encoder.safetensors."
        )
    return None


def resolve_model(label: str, model: object) -> Model:
    """Resolve a name, `ModelSpec`, estimator, module or function to a `Model` named ``label``."""
    from eegdrive_bids.models import adapters, classical

    if not isinstance(model, str):
        source = model.estimator if isinstance(model, ModelSpec) else model
        return _load_plugin(label, str(getattr(source, "__module__", "")), lambda: model, {})
    name, params = split_params(model)
    if builtin := BUILTINS.get(name):
        factory = getattr(classical, builtin.factory) if builtin.factory else None
        accepted = adapters.get_parameter_names(factory) if factory else _TRANSFORMER_PARAMS
        for key in params.keys() - accepted:
            raise build_name_error(f"parameter of {name}", key, sorted(accepted))
        return Model(label, builtin, builtin.input, params=params)
    if name.startswith(BRAINDECODE_PREFIX):
        class_name, pretrained = (
            name.removeprefix(BRAINDECODE_PREFIX),
            params.pop("pretrained", None),
        )
        return _wrap_plugin(label, adapters.build_braindecode_spec(class_name, pretrained), params)
    if ":" in name:
        return _load_plugin(label, name.rpartition(":")[0], partial(_import_object, name), params)
    if entry_point := list_registered_models().get(name):
        return _load_plugin(label, entry_point.module, entry_point.load, params)
    error = build_name_error("model", name, [*BUILTINS, *list_registered_models()])
    raise EegdriveError(f"{error} Or give braindecode:Name, file.py:name or module:name.")


def _load_plugin(label: str, module: str, load: Callable[[], Any], params: dict[str, Any]) -> Model:
    """Import a plug-in from ``module`` (a name or a file), and hash the data that it reads."""
    is_file = module.endswith(".py")
    scopes = [f"import {Path(module).resolve() if is_file else module}"]
    packages = set() if is_file else fingerprint.get_plugin_packages([module])
    try:
        with intercept_os_exit(), fingerprint.record_dependencies(scopes, packages) as files:
            model = _wrap_plugin(label, load(), params)
    except SystemExit as error:
        raise ModelError(f"The plug-in exited with {error.code!r} while it was loaded.") from error
    except EegdriveError:
        raise
    except Exception as error:
        raise EegdriveError(f"Cannot load {label}: {type(error).__name__}: {error}") from error
    # `ModelFingerprint` covers Python code, and ignores edits to code that the model does not use.
    states = {(Path(key).name, state) for key, state in files.items() if not key.endswith(".py")}
    digest = uuid.uuid4().hex if fingerprint.UNTRACKED in files else hash_json(sorted(states))
    return replace(model, import_digest=digest)


def _wrap_plugin(label: str, plugin: Any, params: dict[str, Any]) -> Model:
    from eegdrive_bids.models.adapters import get_shape_arguments, is_estimator, is_module

    spec = plugin if isinstance(plugin, ModelSpec) else ModelSpec(plugin)
    spec_fields = {key: params.pop(key) for key in params.keys() & {"input", "sfreq", "groups"}}
    spec = replace(spec, params={**spec.params, **params}, **spec_fields)
    source = spec.estimator
    if not callable(source) and not is_estimator(source):
        raise EegdriveError(
            f"The model {label!r} is a {type(source).__name__}. Give a scikit-learn estimator, "
            "a torch.nn.Module class, or a function that returns one."
        )
    if not (is_estimator(source) or is_module(source) or get_shape_arguments(source)):
        returned = None
        with suppress(Exception):  # The fits call it again, and report the error.
            returned = source(**spec.params)
        if isinstance(returned, ModelSpec):
            return _wrap_plugin(label, returned, spec_fields)
    return Model(label, spec, spec.input, spec.sfreq, dict(spec.params))


def _builds_network(factory: Any) -> bool:
    """Return whether a `PluginFactory` builds a torch module. A function is called to find out."""
    from eegdrive_bids.models import adapters

    source = factory.spec.estimator
    if adapters.is_estimator(source):
        return False
    if adapters.is_module(source) or isinstance(source, adapters.BraindecodeFactory):
        return True
    with suppress(Exception):  # It may need a worker's GPU. Otherwise the fit reports the error.
        code = fingerprint.ModelFingerprint(source)
        # The function may cache a file that it reads, which later fits then depend on.
        with (
            fingerprint.record_dependencies(code.list_scopes(), code.packages),
            adapters.seed_global_generators(0),
        ):
            return adapters.is_module(factory())
    return True


def _import_object(name: str) -> Any:
    location, _, attribute = name.rpartition(":")
    is_file = location.endswith(".py")
    directory = str(Path(location).resolve().parent if is_file else Path.cwd())
    sys.path.append(directory)
    try:
        module = _execute_file(Path(location)) if is_file else resolve_name(f"{location}:")
    finally:
        sys.path.remove(directory)
    if not hasattr(module, attribute):
        public_names = [key for key in vars(module) if not key.startswith("_")]
        raise build_name_error(f"name in {location}", attribute, public_names)
    return getattr(module, attribute)


def _execute_file(path: Path) -> ModuleType:
    """Execute a file's source, because cached bytecode may miss an edit of the same second."""
    module = ModuleType(fingerprint.PLUGIN_MODULE_PREFIX + re.sub(r"\W", "_", path.stem))
    module.__file__ = str(path.resolve())
    sys.modules[module.__name__] = module
    exec(compile(path.read_bytes(), module.__file__, "exec"), vars(module))
    return module
