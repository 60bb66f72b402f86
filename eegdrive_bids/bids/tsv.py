"""Read and write BIDS tables."""

import csv
import io
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from eegdrive_bids.core.errors import EegdriveError
from eegdrive_bids.core.logging import logger
from eegdrive_bids.core.scales import Scale
from eegdrive_bids.core.spreadsheets import is_missing, quote_cell

MISSING = "n/a"
#: The limit on a table or sidecar. It allows about a million events.
MAX_TEXT_BYTES = 64 * 2**20


def format_tsv(rows: Iterable[Mapping[str, object]], columns: Sequence[str] = ()) -> str:
    """Format ``columns`` and then any other columns of ``rows``. None becomes ``n/a``."""
    rows = list(rows)
    header = [*dict.fromkeys([*columns, *(column for row in rows for column in row)])]
    lines = [header, *([_format_cell(row.get(column)) for column in header] for row in rows)]
    return "".join("\t".join(line) + "\n" for line in lines)


def _format_cell(value: object) -> str:
    if isinstance(value, float):
        return MISSING if math.isnan(value) else f"{value:.9f}".rstrip("0").rstrip(".")
    return MISSING if value is None or value == "" else str(value)


def parse_tsv(text: str) -> list[dict[str, str]]:
    """Invert `format_tsv`. Cells stay verbatim, so that a table can be edited and written back."""
    header, *rows = [line.split("\t") for line in text.split("\n") if line.strip()] or [[]]
    return [dict(zip(header, row, strict=False)) for row in rows]


def escape_text(value: object) -> object:
    """Keep a user's text on one line, and prevent a spreadsheet from running it as a formula."""
    if not isinstance(value, str):
        return value
    # For table readers, a double quote starts a field that can span several lines.
    return quote_cell(" ".join(value.replace('"', "'").split()))


class TsvTable(NamedTuple):
    """A TSV file. Each row, by line number, has the cells that are neither empty nor ``n/a``."""

    path: Path
    rows: dict[int, dict[str, str]]

    def get_number(self, line: int, column: str) -> float:
        """Return a cell as a finite number, or NaN if it is missing."""
        try:
            value = float(self.rows[line].get(column, "nan"))
        except ValueError:
            value = math.nan if is_missing(self.rows[line][column]) else math.inf
        if math.isinf(value):
            raise self.build_error(line, column, "Write a number with a decimal point, or n/a.")
        return value

    def get_rating(self, line: int, column: str, scale: Scale) -> float:
        """Return a cell as a rating on ``scale``, or NaN if it is missing."""
        value = self.get_number(line, column)
        if not math.isnan(value) and not scale.contains(value):
            number = "number" if scale.continuous else "whole number"
            hint = f"Write a {number} from {scale.min} to {scale.max}, or n/a."
            raise self.build_error(line, column, hint)
        return value

    def build_error(self, line: int, column: str, hint: str) -> EegdriveError:
        """Build the error for one cell."""
        value = self.rows[line].get(column, MISSING)
        return EegdriveError(f"{self.path}, line {line}: {column} is {value!r:.60}. {hint}")


def check_content_present(path: Path) -> None:
    """Reject the link or pointer that stands for a file in a clone without content."""
    if path.is_file():
        pointer = path.read_bytes() if path.stat().st_size < 1024 else b""
    else:
        pointer = bytes(path.readlink()) if path.is_symlink() else b""
    if b"/annex/objects/" in pointer or pointer.startswith(b"version https://git-lfs"):
        command = "datalad get ." if b"/annex/" in pointer else "git lfs pull"
        raise EegdriveError(f"{path} has no content in this clone. Run `{command}` in the dataset.")


def read_text(path: Path) -> str:
    """Read a text file of a BIDS dataset, with a warning if it is not UTF-8 as BIDS requires."""
    check_content_present(path)
    if (size := path.stat().st_size) > MAX_TEXT_BYTES:
        raise EegdriveError(
            f"{path} has {size >> 20} MiB, which exceeds the limit of {MAX_TEXT_BYTES >> 20} MiB "
            "for a table or sidecar. Move sampled signals to a physio file, or restore the file."
        )
    content = path.read_bytes()
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        from charset_normalizer import from_bytes

        logger.warning("%s is not UTF-8, so its non-ASCII characters may be misread.", path)
        return str(from_bytes(content).best() or "")


def read_table(path: Path, required_column: str) -> TsvTable:
    """Read the values of any program's BIDS table, which is empty or has ``required_column``."""
    text = read_text(path)
    try:
        cell_rows = list(csv.reader(io.StringIO(text, newline=""), delimiter="\t", strict=True))
    except csv.Error:
        logger.warning("%s has quotes that enclose no cell. They are read as text.", path)
        cell_rows = [row.split("\t") for row in text.splitlines()]
    lines = {
        line: [cell.strip() for cell in cells]
        for line, cells in enumerate(cell_rows, 1)
        if "".join(cells).strip()
    }
    if not lines and not path.read_bytes().strip():
        logger.warning("%s is empty, and is ignored.", path)
        return TsvTable(path, {})
    header = lines.pop(min(lines)) if lines else []
    if required_column not in header:
        raise EegdriveError(
            f"{path} has no column {required_column!r}. A BIDS table is UTF-8 text that starts "
            "with its header, with tabs between the columns."
        )
    rows = {}
    for line, cells in lines.items():
        if len(cells) < len(header) or any(cells[len(header) :]):
            raise EegdriveError(
                f"{path}, line {line}: {len(cells)} cells under {len(header)} columns. "
                "Give every column a value or n/a, with tabs between them."
            )
        pairs = zip(header, cells, strict=False)
        rows[line] = {column: cell for column, cell in pairs if cell not in ("", MISSING)}
    return TsvTable(path, rows)
