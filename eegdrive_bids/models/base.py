"""The contract of a model: its specification, its estimator interface and its failures.

Every model is a scikit-learn estimator with these members.

``fit(X, y)``
    ``y`` has shape (windows,) and values in [0, 1]: a class, or a quantity mapped onto that range.
``predict_proba(X)``
    Shape (windows, 2). Column 1 is the expected value of ``y``.
``random_state``
    The seed of the fit.
``to_bytes()``
    The fitted state, in a format that loads without running code.

A network also has the parameters ``epochs`` and ``device``. An estimator that has ``fit_many``
trains several models as one stack.
"""

import errno
import os
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from traceback import format_exception
from typing import Annotated, Any, NoReturn

from pydantic import BeforeValidator

from eegdrive_bids.core.errors import EegdriveError, build_name_error
from eegdrive_bids.models.fingerprint import is_installed
from eegdrive_bids.preprocessing.inputs import INPUT_TYPES
from eegdrive_bids.preprocessing.settings import FeatureSettings

_PATH_SEGMENT = r"""[^\s/\\'"]+(?:[ '][^\s/\\'":,;()]+){0,3}"""
_ABSOLUTE_DIRECTORY = re.compile(
    rf"""(?<![\w/\\.~)\]])(?:file://)?(?:/|[A-Za-z]:[/\\]+|\\\\+)(?:{_PATH_SEGMENT}[/\\]+)+"""
    r"""(?=[^\s/\\'"])"""
)

#: The settings in a bundle or in results. Version 1 lacks ``quality_checks``, and made none.
StoredSettings = Annotated[
    FeatureSettings,
    BeforeValidator(lambda x: {"quality_checks": False} | x if isinstance(x, dict) else x),
]


@dataclass(frozen=True)
class ModelSpec:
    """A model and the input that it requires. A model without a `ModelSpec` gets band power.

    Parameters
    ----------
    estimator
        A scikit-learn estimator or pipeline, a ``torch.nn.Module`` class, or a function that
        returns either. A class or function receives those of ``n_chans``, ``n_times``,
        ``n_bands``, ``n_features``, ``n_outputs``, ``sfreq`` and ``chs_info`` that it declares.
    input
        ``band_power`` or ``log_band_power``: z-scored, shape (n, channels, bands), flattened for
        scikit-learn. ``covariances``: OAS-shrunk, in µV², shape (n, channels, channels).
        ``log_covariances``: their matrix logarithm per band, (n, bands, channels, channels).
        ``descriptors``: z-scored spectral and covariance statistics, (n, channels, descriptors),
        flattened for scikit-learn.
        ``raw``: filtered EEG in µV, shape (n, channels, samples).
    sfreq
        The sampling rate of ``raw`` input in Hz. None keeps the dataset's rate.
    params
        Set on an estimator, or passed to a class or function. For a torch module, ``epochs``,
        ``lr``, ``batch_size``, ``weight_decay``, ``lr_schedule`` and ``early_stopping`` configure
        its training.
    groups
        Pass ``groups`` to ``fit``: an anonymous subject number for each training window.

    Examples
    --------
    >>> from sklearn.svm import SVC
    >>> model = ModelSpec(SVC(class_weight="balanced"), input="log_band_power")
    """

    estimator: Any
    input: str = "band_power"
    sfreq: float | None = None
    params: Mapping[str, Any] = field(default_factory=dict)
    groups: bool = False

    def __post_init__(self) -> None:
        if self.input not in INPUT_TYPES:
            raise build_name_error("input", str(self.input), INPUT_TYPES)
        is_rate = isinstance(self.sfreq, int | float) and self.sfreq > 0
        if self.sfreq is not None and not (is_rate and self.input == "raw"):
            raise EegdriveError(
                f"sfreq={self.sfreq!r} with input={self.input!r}: sfreq is a rate in Hz, for "
                "input='raw' only."
            )


class ModelError(EegdriveError):
    """A failure of a model's code, after which the other models continue."""


@contextmanager
def intercept_os_exit() -> Iterator[None]:
    """Make ``os._exit`` raise ``SystemExit`` in this thread, but not in a forked process."""
    original_exit, caller = os._exit, (os.getpid(), threading.get_ident())

    def raise_system_exit(status: int) -> NoReturn:
        if (os.getpid(), threading.get_ident()) == caller:
            raise SystemExit(status)
        original_exit(status)

    os._exit = raise_system_exit
    try:
        yield
    finally:
        os._exit = original_exit


@contextmanager
def convert_model_errors(prefix: str = "") -> Iterator[None]:
    """Raise exceptions and ``SystemExit`` as `ModelError`. A full disk stays an ``OSError``."""
    try:
        yield
    except (Exception, SystemExit) as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise ModelError(prefix + describe_failure(error)) from error


@contextmanager
def catch_model_errors(prefix: str = "") -> Iterator[None]:
    """Apply `convert_model_errors` in the main process, which ``os._exit`` must not end."""
    with intercept_os_exit(), convert_model_errors(prefix):
        yield


def describe_failure(error: BaseException) -> str:
    """Format a model's exception with the last line of user code in its traceback."""
    if isinstance(error, EegdriveError):
        return redact_paths(str(error))
    # A worker's traceback is available only as text.
    frames = re.findall(r'File "(.+)", (line \d+, in .+)', "".join(format_exception(error)))
    lines = [line for file, line in frames if not is_installed(file) and "<frozen" not in file]
    message = redact_paths(str(error), getattr(error, "filename", None))
    return f"{type(error).__name__}: {message}" + (f" ({lines[-1]})" if lines else "")


def redact_paths(text: str, *values: object) -> str:
    """Reduce each absolute path in a label, parameter or failure message to its last component.

    Those of ``values`` that are absolute paths are replaced literally, whatever they contain.
    """
    if len(Path.home().parts) > 1:  # Its last component is the user name.
        text = re.sub(rf"(?<![\w.]){re.escape(str(Path.home()))}/?(?=$|['\"\s])", "~", text)
    for value in values:
        if isinstance(value, str | Path) and Path(value).is_absolute():
            text = text.replace(os.fspath(value), PureWindowsPath(value).name or os.fspath(value))
    return _ABSOLUTE_DIRECTORY.sub("", text)
