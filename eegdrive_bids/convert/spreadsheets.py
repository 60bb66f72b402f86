"""Read a CSV, TSV or xlsx sheet into rows of text, detecting its header and separator."""

import csv
import datetime
import io
import json
import math
import re
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from eegdrive_bids.convert.columns import (
    KEY_COLUMNS,
    TIME_COLUMNS,
    Column,
    ColumnTable,
    Heading,
    match_columns,
    suggest_columns,
)
from eegdrive_bids.core.errors import EegdriveError, format_names
from eegdrive_bids.core.logging import logger

#: The limits on a sheet's file size, a workbook's uncompressed size, and the cell count.
MAX_SHEET_BYTES, MAX_UNPACKED_BYTES, MAX_CELLS = 20 * 2**20, 32 * 2**20, 2_000_000
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
SHEET_SUFFIXES = (".csv", ".tsv", ".txt", *WORKBOOK_SUFFIXES)
_MAX_HEADER_ROW, _MAX_HEADER_CHARACTERS, _MAX_COLUMNS = 50, 2**20, 5000
_MAX_HEADING_CHARACTERS = 1000
#: A row without a letter, other than an exponent's, is not a header.
_LETTER_PATTERN = re.compile(r"[^\W\deE]")
_SEPARATORS = ",;\t|"
#: Excel's encodings, in order of preference. A sheet has too little prose to rank them by.
_ENCODINGS = ["utf_8", "utf_16", "cp1252", "latin_1"]

type _Table = list[list[str]]


@dataclass(frozen=True)
class SheetRow:
    """A non-empty row, or one prompt of a wide row.

    Attributes
    ----------
    location
        The file and row, for messages.
    cells, headings
        The text of each cell and of its heading, by column name.
    is_response
        Whether a survey tool wrote the row, so that a blank cell is not a merged one.
    """

    location: str
    cells: dict[str, str]
    headings: Mapping[str, str]
    is_response: bool = False


@contextmanager
def collect_errors(errors: list[str], location: str) -> Iterator[None]:
    """Append an `EegdriveError` raised in the block to ``errors``, and continue after it."""
    try:
        yield
    except EegdriveError as error:
        errors.append(f"{location}: {error}")


def read_sheet(
    path: Path,
    required: Collection[str],
    optional: Collection[str] = (),
    table: ColumnTable | None = None,
) -> list[SheetRow]:
    """Return the rows below a header that has the ``required`` columns, from every worksheet.

    Any of `TIME_COLUMNS` satisfies ``minute``. ``optional`` names the other columns that the
    caller reads, and ``table`` is ``[columns]``.
    """
    names = [*required, *optional]
    table = {name: headings for name, headings in (table or {}).items() if name in names}

    def list_missing(headings: list[Heading]) -> list[str]:
        columns = match_columns(headings, names, table)
        found = {name for column in columns for name in (column.name, *dict(column.fields))}
        found |= {"minute"} if found.intersection(TIME_COLUMNS).intersection(names) else set()
        return [name for name in required if name not in found]

    rows, has_header = list[SheetRow](), False
    tables = _read_tables(path, lambda headings: not list_missing(headings))
    for name, cells in tables.items():
        headers = _list_headers(cells)
        if header := next((h for h in headers if not list_missing(h[1])), None):
            rows += _parse_rows(name, cells, *header, names, table)
            has_header = True
            continue
        headings = _select_headings(cells, names)
        data_columns = {c.name for c in match_columns(headings, optional, table)} & {*optional}
        suggestions = suggest_columns(headings, names, {})
        if len(tables) == 1 or (
            len(headings) > 1 and {*data_columns, *suggestions} - {*KEY_COLUMNS}
        ):
            missing = list_missing(headings)
            example = format_columns({k: v for k, v in suggestions.items() if k not in table})
            example = example or f'{missing[0]} = "its heading"'
            raise EegdriveError(
                f"{name} has no header row with the columns {', '.join(missing)} in its first "
                f"{_MAX_HEADER_ROW} rows. Its headings may be "
                f"{format_names([repr(h[-1][:40]) for h in headings if h[-1]], 8) or 'missing'}. "
                f"Name them under [columns] in study.toml: {example}."
                + " If the worksheet is not to be read, hide it."
                * (len(tables) > 1)
            )
        if any(map(any, cells)):
            logger.warning(
                "%s is skipped: it has no header row with %s.", name, " and ".join(required)
            )
    if not has_header:
        raise EegdriveError(f"{path} has no header row with the columns {', '.join(required)}.")
    return rows


def read_headings(path: Path, names: Collection[str]) -> list[list[Heading]]:
    """Return each worksheet's most likely headings, for a sheet whose columns are not named yet."""
    tables = _read_tables(
        path, lambda headings: _count_columns(headings, names) > 1, _MAX_HEADER_ROW + 2
    )
    return [_select_headings(table, names) for table in tables.values()]


def format_columns(columns: Mapping[str, str], separator: str = ", ") -> str:
    """Format entries of ``[columns]`` as TOML."""
    return separator.join(f"{k} = {json.dumps(v, ensure_ascii=False)}" for k, v in columns.items())


def _count_columns(headings: list[Heading], names: Collection[str]) -> int:
    matched = {column.name for column in match_columns(headings, names, {})}.intersection(names)
    return len(matched) + len(suggest_columns(headings, names, {}))


def _select_headings(table: _Table, names: Collection[str]) -> list[Heading]:
    rows = (headings for _, headings in _list_headers(table))
    return max(rows, key=lambda h: (_count_columns(h, names), sum(map(any, h))), default=[])


def _list_headers(
    table: _Table, row_count: int = _MAX_HEADER_ROW
) -> Iterator[tuple[int, list[Heading]]]:
    """Yield the index of the first data row and the headings, for each possible header.

    Qualtrics writes question IDs, then question texts, and in some formats a row of import IDs.
    """
    rows = [
        [" ".join(cell[:_MAX_HEADING_CHARACTERS].split()) for cell in row[:_MAX_COLUMNS]]
        for row in table[: row_count + 2]
    ]
    for index, row in enumerate(rows[:row_count]):
        texts, imports = [*rows[index + 1 : index + 3], [], []][:2]
        has_imports = any(cell[:10] in ('{"ImportId', "{'ImportId") for cell in imports)
        pairs = list(zip(row, texts + [""] * len(row), strict=False))
        if has_imports or any(
            (key, text) == ("V1", "ResponseID")
            or (key == "ResponseId" and text[:2] not in ("R_", ""))
            for key, text in pairs
        ):
            yield index + 2 + has_imports, [(key, text) if text else (key,) for key, text in pairs]
            return
        if _LETTER_PATTERN.search("".join(row)):
            yield index + 1, [(cell,) for cell in row]


def _parse_rows(
    name: str,
    table: _Table,
    start: int,
    headings: list[Heading],
    names: Collection[str],
    column_table: ColumnTable,
) -> Iterator[SheetRow]:
    groups = _group_columns(
        f"{name}, row {start}", match_columns(headings, names, column_table), names
    )
    if sum(map(len, groups.values())) * len(table) > MAX_CELLS:
        raise _build_cell_limit_error(name)
    texts_by_group = {
        fields: {key: " ".join(dict.fromkeys(headings[index])) for key, index in indices.items()}
        for fields, indices in groups.items()
    }
    first_headings = [heading[0] for heading in headings]
    is_response = max(map(len, headings)) > 1 or first_headings[0] == "Timestamp"
    for number, row in enumerate(table[start:], start + 1):
        location, texts = f"{name}, row {number}", [" ".join(cell.split()) for cell in row]
        texts += [""] * (len(headings) - len(texts))
        if surplus := [*filter(None, texts[len(headings) :])]:
            raise EegdriveError(
                f"{location}: {surplus[0]!r:.60} is after the last column. Give that "
                "column a heading, or put quotes around a value that contains the separator."
            )
        for fields, indices in groups.items():
            cells = {key: texts[index] for key, index in indices.items()}
            subject = cells.get("subject", "")
            is_header = subject.casefold() == "subject" or (subject and subject in first_headings)
            if cells.get("distributionchannel") == "preview":
                logger.warning("%s is skipped: it is a survey preview.", location)
                break
            if any(cells.values()) and not is_header:
                yield SheetRow(location, cells | dict(fields), texts_by_group[fields], is_response)


def _group_columns(
    location: str, columns: list[Column], names: Collection[str]
) -> dict[tuple[tuple[str, str], ...], dict[str, int]]:
    """Return the column indices by name for each prompt of a wide row, or for the whole row."""
    groups: dict[tuple[tuple[str, str], ...], dict[str, int]] = defaultdict(dict)
    for index, name, fields in map(astuple, columns):
        if name in groups[fields] and name in names:
            raise EegdriveError(
                f"{location}: two columns are {name!r}. Rename one, or give the full heading of "
                "the right one under [columns] in study.toml."
            )
        groups[fields][f"{name}_{index + 1}" if name in groups[fields] else name] = index
    common = groups.pop((), {})
    return {fields: common | indices for fields, indices in groups.items()} or {(): common}


def _build_cell_limit_error(name: object) -> EegdriveError:
    return EegdriveError(f"{name} has more than the limit of {MAX_CELLS:,} cells.")


def _collect_rows(name: object, rows: Iterable[list[str]]) -> list[list[str]]:
    table, cell_count = [], 0
    for row in rows:
        if (cell_count := cell_count + len(row) + 1) > MAX_CELLS:
            raise _build_cell_limit_error(name)
        table.append(row)
    return table


def _read_tables(
    path: Path, is_header: Callable[[list[Heading]], bool], row_count: int | None = None
) -> dict[str, _Table]:
    """Return the cells of a text file or of each visible worksheet, by its name in messages."""
    if not path.is_file():
        raise EegdriveError(f"There is no sheet at {path}. Correct its name in study.toml.")
    if path.stat().st_size > MAX_SHEET_BYTES:
        raise EegdriveError(f"{path} exceeds the limit of 20 MiB for a sheet.")
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        return _read_workbook(path, row_count)
    text = read_text(path)
    separator, start = find_header(text, is_header)
    if text.count(separator) > MAX_CELLS:
        raise _build_cell_limit_error(path)
    lines = islice(io.StringIO(text), start, None)
    rows = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        return {
            str(path): [[] for _ in range(start)] + _collect_rows(path, islice(rows, row_count))
        }
    except csv.Error as error:
        raise EegdriveError(f"{path} is not valid CSV ({error}). Check its quotes.") from error


def read_text(path: Path) -> str:
    """Decode a text file as Excel saves it, with universal newlines."""
    from charset_normalizer import from_bytes

    matches = from_bytes(path.read_bytes(), cp_isolation=_ENCODINGS, threshold=math.inf)
    match = min(matches, key=lambda match: _ENCODINGS.index(match.encoding))
    return str(match).replace("\r\n", "\n").replace("\r", "\n")


def find_header(text: str, is_header: Callable[[list[Heading]], bool]) -> tuple[str, int]:
    """Return the separator and line index that yield a header, or else the likeliest separator."""
    lines = text[:_MAX_HEADER_CHARACTERS].split("\n")
    separators = sorted(_SEPARATORS, key=lambda s: -sum(line.count(s) for line in lines[:9]))
    # Each line is tried as the start, so that a quote in a title cannot hide the header.
    for start in range(min(len(lines), _MAX_HEADER_ROW)):
        for separator in separators:
            source = (f"{line}\n" for line in islice(lines, start, None))
            try:
                rows = [*islice(csv.reader(source, delimiter=separator, skipinitialspace=True), 3)]
            except csv.Error:
                continue
            if any(is_header(headings) for _, headings in _list_headers(rows, 1)):
                return separator, start
    return separators[0], 0


def _read_workbook(path: Path, row_count: int | None) -> dict[str, _Table]:
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise EegdriveError(f"{path} unpacks to more than the limit of 32 MiB.")
        # openpyxl warns about styles and extensions that it would lose on saving.
        with warnings.catch_warnings(action="ignore"), path.open("rb") as stream:
            results, formulas = (
                openpyxl.load_workbook(stream, read_only=True, data_only=data_only).worksheets
                for data_only in (True, False)
            )
            tables = {}
            for sheet, formula_sheet in zip(results, formulas, strict=True):
                name = f"{path}, sheet {sheet.title!r}"
                if sheet.sheet_state != "visible":
                    logger.warning("%s is skipped: it is hidden.", name)
                    continue
                sheet.reset_dimensions()  # Some programs store incorrect dimensions.
                formula_sheet.reset_dimensions()
                pairs = islice(zip(sheet.iter_rows(), formula_sheet.values, strict=True), row_count)
                tables[name] = _collect_rows(
                    path, ([*map(_format_cell, *p, strict=True)] for p in pairs)
                )
            return tables
    except EegdriveError:
        raise
    except Exception as error:  # openpyxl raises many exception types for a corrupt workbook.
        raise EegdriveError(
            f"{path} is not a readable .xlsx workbook ({error}). Save it again as .xlsx or CSV."
        ) from error


def _format_cell(cell: Any, formula: object) -> str:
    """Return a cell's value, or its formula if the workbook stores no result."""
    value = formula if cell.value is None and cell.data_type == "n" else cell.value
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(round(value.total_seconds()), 60)
        return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return "" if value is None else str(value)
