"""A trained model with its preprocessing, as one zip file that holds no code."""

import io
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError
from safetensors.numpy import load, save

from eegdrive_bids.core.errors import EegdriveError
from eegdrive_bids.core.files import PathLike, hash_file, write_atomically
from eegdrive_bids.core.scales import Scale
from eegdrive_bids.models.adapters import EstimatorAdapter
from eegdrive_bids.models.base import StoredSettings
from eegdrive_bids.models.fingerprint import ModelFingerprint
from eegdrive_bids.models.registry import BRAINDECODE_PREFIX, resolve_model, split_params

#: A window is far outside the training range if a channel's power exceeds it by this factor.
POWER_MARGIN = 4
_MAX_UNPACKED_BYTES = 4 * 2**30
_RECORD, _REFERENCE, _MODEL = "bundle.json", "reference.safetensors", "model"


class BundleRecord(BaseModel):
    """The content of ``bundle.json``.

    Attributes
    ----------
    model
        The model's label in training.
    format
        The type of the file ``model``: skops for an ``estimator``, and safetensors for a
        ``transformer`` or another torch ``module``.
    sfreq, raw_sfreq
        The rate in Hz at which recordings are filtered, and that of raw input if it differs.
    task_type, target_range
        ``binary``, ``ordinal`` or ``continuous``, and the values of the outputs 0 and 1.
    power_range
        The minimum and maximum of each channel's `compute_power_levels` in training.
    clean_digest
        The SHA-256 of the file that ``features.clean`` names, if it names one.
    """

    format_version: Literal[1, 2] = 2
    model: str
    format: str
    target: str
    scale: Scale
    input: str
    adapt: str
    channels: tuple[str, ...]
    sfreq: float
    raw_sfreq: float | None
    line_frequency: float | None
    features: StoredSettings
    dataset: str
    synthetic: bool
    seed: int
    epochs: int
    precision: str
    versions: dict[str, str]
    task_type: str = "binary"
    target_range: tuple[float, float] = (0, 1)
    power_range: list[tuple[float, float]] | None = None
    clean_digest: str | None = None

    def flag_out_of_range(self, band_power: np.ndarray) -> np.ndarray:
        """Return whether any channel of each window is far outside ``power_range``."""
        minimum, maximum = np.array(self.power_range).T
        levels = compute_power_levels(band_power)
        return (np.maximum(minimum - levels, levels - maximum) > np.log(POWER_MARGIN)).any(1)


def compute_power_levels(band_power: np.ndarray) -> np.ndarray:
    """Return the mean log power over bands, shape (windows, channels)."""
    return np.log(np.maximum(band_power, np.finfo(np.float32).tiny), dtype=float).mean(2)


def hash_clean_file(clean: str | None) -> str | None:
    """Return the digest of the file in ``FeatureSettings.clean``, or None if it names none."""
    path = Path((clean or "").rpartition(":")[0]).expanduser()
    return hash_file(path) if path.is_file() else None


@dataclass(frozen=True)
class Bundle:
    """A record, the normalizer's ``reference``, and the serialized estimator."""

    record: BundleRecord
    reference: np.ndarray
    data: bytes

    def write(self, path: Path) -> None:
        """Write the file, atomically."""
        with write_atomically(path) as temporary, zipfile.ZipFile(temporary, "w") as archive:
            archive.writestr(_RECORD, self.record.model_dump_json(indent=2))
            archive.writestr(_REFERENCE, save({"reference": np.ascontiguousarray(self.reference)}))
            archive.writestr(_MODEL, self.data)

    @classmethod
    def read(cls, path: PathLike) -> Bundle:
        """Read a file that `train` wrote."""
        try:
            with zipfile.ZipFile(Path(path).expanduser()) as archive:
                _check_unpacked_size(archive)
                record = BundleRecord.model_validate_json(archive.read(_RECORD))
                reference, model = load(archive.read(_REFERENCE))["reference"], archive.read(_MODEL)
            if record.format == "estimator":  # A skops file is a zip file too.
                _check_unpacked_size(zipfile.ZipFile(io.BytesIO(model)))
            return cls(record, reference, model)
        except (OSError, KeyError, zipfile.BadZipFile, ValidationError, SafetensorError) as error:
            raise EegdriveError(
                f"{path} is missing, corrupt, or not a bundle of this version. Create one with "
                "`eegdrive train`."
            ) from error

    def load_estimator(self, model: object, shape: tuple[int, ...]) -> Any:
        """Return the fitted estimator, for windows of ``shape``, on the CPU.

        ``model`` is the plug-in that supplies the code, or None if the bundle needs none.
        """
        record = self.record
        if record.format == "transformer":
            from eegdrive_bids.models.transformer.estimator import TransformerClassifier

            # The training precision reproduces the benchmark. A CPU without bf16 uses float32.
            precision = "auto" if record.precision == "bf16" else "float32"
            return TransformerClassifier.from_bytes(self.data, device="cpu", precision=precision)
        if model is None and record.format == "estimator":
            return EstimatorAdapter.from_bytes(self.data)
        if model is None:
            name, params = split_params(record.model)
            if not name.startswith(BRAINDECODE_PREFIX) or "pretrained" in params:
                raise EegdriveError(
                    f"The bundle holds the weights of {record.model}, and a bundle never chooses "
                    "code to run. Name that model with --model."
                )
        estimator = resolve_model(
            record.model, record.model if model is None else model
        ).build_estimator(record.channels, shape, record.raw_sfreq or record.sfreq, record.features)
        if get_bundle_format(estimator) != record.format:
            raise EegdriveError(f"The bundle was trained from {record.model}, not from {model}.")
        return restore_estimator(estimator, self.data)


def get_bundle_format(estimator: Any) -> str:
    """Return the `BundleRecord.format` of an estimator."""
    if isinstance(estimator, EstimatorAdapter):
        return "estimator"
    return "transformer" if hasattr(estimator, "fit_many") else "module"


def restore_estimator(estimator: Any, data: bytes) -> Any:
    """Return an estimator with the state ``data``, using only the code of ``estimator``."""
    match get_bundle_format(estimator):
        case "estimator":
            return estimator.from_bytes(data, ModelFingerprint(estimator.factory()).names)
        case "transformer":
            return estimator.from_bytes(data, device="cpu", precision=estimator.precision)
    return estimator.load_weights(data)


def _check_unpacked_size(archive: zipfile.ZipFile) -> None:
    """Refuse an archive whose declared size exceeds the limit."""
    if sum(member.file_size for member in archive.infolist()) > _MAX_UNPACKED_BYTES:
        raise EegdriveError(f"The bundle exceeds {_MAX_UNPACKED_BYTES >> 30} GB when unpacked.")
