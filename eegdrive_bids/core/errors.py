"""The exception for invalid input, and builders for its common messages."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError


class EegdriveError(ValueError):
    """An error in the user's input. The command line prints it without a traceback.

    Examples
    --------
    >>> try:
    ...     load_features("bids", target="fatige")
    ... except EegdriveError as error:
    ...     print(error)
    """


def suggest_name(name: str, valid_names: Iterable[str]) -> str:
    """Return a sentence that suggests the valid name closest to ``name``, or ""."""
    names_by_key = {option.casefold(): option for option in valid_names}
    matches = get_close_matches(name.casefold(), names_by_key, n=1)
    return f" Did you mean {names_by_key[matches[0]]!r}?" if matches else ""


def build_name_error(category: str, name: str, valid_names: Iterable[str]) -> EegdriveError:
    """Build the error for a name that is not among ``valid_names``, which it lists."""
    options = list(valid_names)
    listing = f"Choose from: {', '.join(options)}." if options else "There is none to choose from."
    return EegdriveError(f"Unknown {category} {name!r}.{suggest_name(name, options)} {listing}")


def build_validation_error(
    source: object, error: "ValidationError", keys: Iterable[str] = ()
) -> EegdriveError:
    """Build the error for invalid settings in ``source``, suggesting ``keys`` for a typo."""
    lines = []
    for detail in error.errors():
        location = ".".join(map(str, detail["loc"])) or "the file"
        if detail["type"] == "extra_forbidden":
            lines.append(f"{location}: unknown key.{suggest_name(str(detail['loc'][-1]), keys)}")
        elif detail["type"] == "missing":
            lines.append(f"{location}: this key is required; add it.")
        else:
            message = detail["msg"].removeprefix("Value error, ")
            lines.append(f"{location}: {message} (found {detail['input']!r:.60}).")
    return EegdriveError("\n  ".join([f"{source} is not valid:", *lines]))


def format_names(names: Sequence[str], max_count: int = 3) -> str:
    """Join the first ``max_count`` names for a message, and count the rest."""
    return ", ".join(names[:max_count]) + (
        f" and {len(names) - max_count} more" if len(names) > max_count else ""
    )
