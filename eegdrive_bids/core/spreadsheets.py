"""Spreadsheet cells: parsing typed values, and CSV files in which text stays text."""

import re
import unicodedata
from collections.abc import Collection
from typing import TYPE_CHECKING

from eegdrive_bids.core.files import PathLike, write_atomically

if TYPE_CHECKING:
    import pandas as pd

# Leading apostrophes match too, so that `unquote_cell` undoes `quote_cell` for every text.
_FORMULA = re.compile(r"'*[=+\-@\t\r]")


def quote_cell(cell: object) -> object:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def unquote_cell(cell: str) -> str:
    """Undo `quote_cell`."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def write_csv(path: PathLike, table: pd.DataFrame) -> None:
    """Write ``table`` without its index, atomically, with formulas quoted."""
    quoted = table.copy()
    for column in table.select_dtypes(exclude=["number", "bool"]):
        cells = table[column].astype(object)
        quoted[column] = cells.map({cell: quote_cell(cell) for cell in cells.unique()})
    with write_atomically(path) as temporary:
        quoted.rename(columns=quote_cell).to_csv(temporary, index=False, lineterminator="\n")


def read_csv(path: PathLike, text_columns: Collection[str]) -> pd.DataFrame:
    """Read what `write_csv` wrote. ``text_columns`` stay text, even if empty or like ``01``."""
    import pandas as pd

    header = pd.read_csv(path, nrows=0).columns
    table = pd.read_csv(
        path,
        dtype={name: str for name in header if name in text_columns},
        keep_default_na=False,
        na_values={name: [""] for name in header if name not in text_columns},
    )
    for name in header.intersection(list(text_columns)):
        table[name] = table[name].map({cell: unquote_cell(cell) for cell in table[name].unique()})
    return table.rename(columns=unquote_cell)


MISSING_VALUES = {"", "n/a", "na", "nan", "#n/a", "null", ".", "-", "–", "—"}
_NUMBER = re.compile(
    r"[+-]?(?:[0-9]{1,15}(?:[.,][0-9]{1,20})?|\.[0-9]{1,20})(?:[eE][+-]?[0-9]{1,2})?"
)


def is_missing(text: str) -> bool:
    """Return whether a cell is empty or holds a marker for a missing value."""
    return text.casefold() in MISSING_VALUES


def parse_number(text: str) -> float | None:
    """Read ``3``, ``3.0`` or ``3,0``; return None for anything else."""
    text = unicodedata.normalize("NFKC", text).replace("−", "-")
    return float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None
