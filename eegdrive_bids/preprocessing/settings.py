"""The settings of filters, windows and frequency bands."""

from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_serializer, model_validator

DEFAULT_WINDOW_SECONDS = 10.0

Band = tuple[float, float]


class FeatureSettings(BaseModel):
    """Filters, windows, bands and cleaning. The default filters and bands are the paper's.

    Attributes
    ----------
    window_seconds
        The length of a window. None means the dataset's own default, or else 10 s.
    bands
        Half-open ``[low, high)`` ranges in Hz, by name. A band ends at Nyquist at the latest.
    highpass, lowpass
        The edges of the Butterworth band-pass, in Hz. The low-pass is left out at or past Nyquist.
    filter_order
        The order of each edge. Unless ``causal``, the filter runs forwards and backwards.
    notch_quality
        The Q of the notch at the line frequency. None means no notch.
    segment_seconds
        The length of Welch's Hann segments, or of the window if that is shorter.
    segment_overlap
        The fraction of a segment that the next one overlaps.
    quality_checks
        Correct an implausible unit or line frequency, mark noisy channels bad, drop corrupt
        windows, and interpolate the same channels in all recordings of a subject.
    clean
        ``"ica"`` removes eye and muscle components. ``"FILE.py:FUNCTION"`` calls a function with
        each unlabeled ``mne.io.Raw``. As JSON, the file is named without its directory.
    reference
        ``"average"`` subtracts the mean of the channels. None keeps the recording's reference.
    causal
        Use no sample after a window's end, in filters or in quality decisions.

    Examples
    --------
    >>> settings = FeatureSettings(window_seconds=4, bands={"theta": (4, 8), "alpha": (8, 12)})
    >>> features = load_features("bids", "fatigue", settings=settings)
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    window_seconds: float | None = Field(default=None, gt=0)
    bands: dict[str, Band] = Field(
        default={
            "delta": (1.0, 4.0),
            "theta": (4.0, 8.0),
            "alpha": (8.0, 12.0),
            "beta": (12.0, 31.0),
            "gamma": (31.0, 75.0),
        },
        min_length=1,
    )
    highpass: float = Field(default=1.0, gt=0)
    lowpass: float = 75.0
    filter_order: int = Field(default=2, ge=1, le=8)
    notch_quality: float | None = Field(default=30.0, ge=1)
    segment_seconds: float = Field(default=2.0, gt=0)
    segment_overlap: float = Field(default=0.5, ge=0, le=0.9)
    quality_checks: bool = True
    clean: str | None = None
    reference: Literal["average"] | None = None
    causal: bool = False

    @model_validator(mode="after")
    def _check_ranges(self) -> Self:
        if self.lowpass <= self.highpass:
            raise ValueError("lowpass must be above highpass")
        for name, (low, high) in self.bands.items():
            if not 0 <= low < high:
                raise ValueError(f"band {name!r} must be (low, high) with 0 <= low < high")
        if self.clean not in (None, "ica") and ".py:" not in str(self.clean):
            raise ValueError(f"clean must be 'ica' or 'FILE.py:FUNCTION', not {self.clean!r}")
        return self

    @field_serializer("clean", when_used="json-unless-none")
    def _remove_directory(self, clean: str) -> str:
        return Path(clean).name

    def with_default_window(self, seconds: float | None = None) -> Self:
        """Resolve the window length: ``window_seconds``, else ``seconds``, else 10 s."""
        length = self.window_seconds or seconds or DEFAULT_WINDOW_SECONDS
        return self.model_copy(update={"window_seconds": float(length)})
