"""What all pages share: sections of figures and tables, their files, and the HTML layout."""

import base64
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import matplotlib.style
import pandas as pd
from matplotlib.figure import Figure

from eegdrive_bids.analysis.groups import NotApplicableError
from eegdrive_bids.core.files import write_text
from eegdrive_bids.core.outputs import OutputGuard
from eegdrive_bids.core.spreadsheets import write_csv
from eegdrive_bids.report import formatting
from eegdrive_bids.report.style import SYNTHETIC_LABEL, freeze_layout, save_figure

#: The page truncates longer tables. The CSV and LaTeX files are complete.
_MAX_PAGE_ROWS = 1000


@dataclass(frozen=True)
class ReportFigure:
    """A figure of a page. ``name`` is the stem of its files."""

    name: str
    caption: str
    figure: Figure


@dataclass(frozen=True)
class ReportTable:
    """A table of a page.

    Attributes
    ----------
    name
        The stem of its files, and its LaTeX label after ``tab:``.
    number
        Precedes the caption on the page only, since LaTeX numbers its tables.
    bold_cells
        The row position and column name of each cell in bold.
    """

    name: str
    caption: str
    cells: pd.DataFrame
    number: str = ""
    bold_cells: Collection[tuple[int, str]] = ()


#: Tables that follow a figure hold its values, and are collapsed on the page.
type ReportPart = ReportFigure | ReportTable
#: By title, a function that yields a section's parts or raises `NotApplicableError`.
type Sections = Mapping[str, Callable[[], Iterable[ReportPart]]]


def write_page(
    guard: OutputGuard,
    name: str,
    template: str,
    sections: Sections,
    prefix: str = "",
    **variables: Any,
) -> Path:
    """Write the files of ``sections``, then the page ``name``, and remove stale files.

    ``template`` extends ``layout.html``. ``variables`` must include ``study``, with its ``name``
    and ``synthetic``, and ``methods``, a list of paragraphs. ``prefix`` precedes the paths
    ``figures/`` and ``tables/``.
    """
    path, synthetic = guard.directory / name, variables["study"].synthetic
    path.unlink(missing_ok=True)  # An interrupted run must not leave a stale page.
    written: list[tuple[str, list[dict[str, Any]], str]] = []
    with matplotlib.style.context("default"):
        for title, build_parts in sections.items():
            try:
                parts = list(build_parts())
            except NotApplicableError as error:
                written.append((title, [], str(error)))
            else:
                written.append(
                    (title, [_write_part(p, guard, prefix, synthetic) for p in parts], "")
                )
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    page = templates.get_template(template).render(sections=written, prefix=prefix, **variables)
    with guard.write_file(name) as temporary:
        write_text(temporary, page)
    guard.remove_stale_files()
    return path


def format_table(cells: pd.DataFrame, bold_cells: Collection[tuple[int, str]] = ()) -> dict:
    """Return the argument of the macro ``render_table``."""
    rows = formatting.format_rows(cells.head(_MAX_PAGE_ROWS))
    omitted_count = len(cells) - len(rows)
    return {"header": list(cells), "rows": rows, "omitted_count": omitted_count, "bold": bold_cells}


def _write_part(
    part: ReportPart, guard: OutputGuard, prefix: str, synthetic: bool
) -> dict[str, Any]:
    """Write the files of a figure or table, and return its template variables."""
    caption = f"{SYNTHETIC_LABEL}. {part.caption}" if synthetic else part.caption
    variables: dict[str, Any] = {"name": part.name, "caption": caption}
    if isinstance(part, ReportTable):
        with guard.write_file(f"{prefix}tables/{part.name}.csv") as temporary:
            write_csv(temporary, part.cells.assign(synthetic=synthetic))
        cells = formatting.drop_blank_columns(part.cells)
        latex = formatting.format_latex(cells, caption, part.name, part.bold_cells)
        with guard.write_file(f"{prefix}tables/{part.name}.tex") as temporary:
            write_text(temporary, latex)
        variables["caption"] = f"{part.number} {caption}".lstrip()
        return variables | format_table(cells, part.bold_cells)
    figure = part.figure
    freeze_layout(figure)
    for suffix in ("png", "svg"):
        with guard.write_file(f"{prefix}figures/{part.name}.{suffix}") as temporary:
            save_figure(figure, temporary)
    image = base64.b64encode(
        (guard.directory / f"{prefix}figures/{part.name}.png").read_bytes()
    ).decode()
    variables |= {"title": figure.get_suptitle(), "inches": figure.get_figwidth()}
    return variables | {"image": image}
