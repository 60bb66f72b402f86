"""Rating scales, and the five that the paper's study used."""

import math
import operator
from functools import cache
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, model_validator

from eegdrive_bids.core.errors import EegdriveError
from eegdrive_bids.core.files import get_resource_path


class Scale(BaseModel):
    """An integer rating scale, or a continuous quantity.

    Attributes
    ----------
    min, max
        The lowest and highest value. A continuous scale may be unbounded.
    high_from
        The lowest value of the high class. A continuous scale without it has no classes.
    description
        What is rated or measured.
    levels
        The name of each rating.
    exclude_from
        If set, the scale screens subjects: loading excludes those who report this or more.
        Such a scale is never a default target.
    continuous
        Whether values may be any real number in the range.
    unit
        The unit of a continuous scale.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    # The defaults that an integer scale lacks are not stored, since JSON has no infinity.
    min: int | float = Field(default=-math.inf, exclude_if=math.isinf)
    max: int | float = Field(default=math.inf, exclude_if=math.isinf)
    high_from: int | float | None = None
    description: str = ""
    levels: dict[int, str] = {}
    exclude_from: int | float | None = None
    continuous: bool = Field(default=False, exclude_if=operator.not_)
    unit: str = Field(default="", exclude_if=operator.not_)

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        limits = (self.min, self.max, self.high_from)
        if not self.continuous and not all(x is not None and x % 1 == 0 for x in limits):
            raise ValueError("min, max and high_from must be integers, unless continuous = true")
        if not self.min < (self.max if self.high_from is None else self.high_from) <= self.max:
            raise ValueError("high_from must be above min and at most max")
        return self

    @property
    def ratings(self) -> range:
        """The possible ratings, of which a continuous scale has none."""
        return range(0) if self.continuous else range(int(self.min), int(self.max) + 1)

    def contains(self, value: float) -> bool:
        """Return whether ``value`` is a valid rating or measurement."""
        is_in_range = math.isfinite(value) and self.min <= value <= self.max
        return is_in_range and (self.continuous or value % 1 == 0)

    def is_high(self, values: Any) -> Any:
        """Return whether a value, or each of an array or series, is in the high class."""
        if self.high_from is None:
            raise EegdriveError(
                "A continuous scale without high_from has no classes. Set high_from, or use the "
                "values themselves (binary=False, --as-rated)."
            )
        return values >= self.high_from


@cache
def get_standard_scales() -> dict[str, Scale]:
    """Return cognitive load, fatigue, valence, arousal and nausea, as the paper rates them."""
    definitions = get_resource_path("bids_templates/scales.json").read_bytes()
    return TypeAdapter(dict[str, Scale]).validate_json(definitions)
