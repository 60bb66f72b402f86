"""Names, numbers and tables as plain text and as LaTeX."""

import math
from collections.abc import Collection

import pandas as pd

from eegdrive_bids.core.scales import Scale, get_standard_scales

METRIC_NAMES = {
    "balanced_accuracy": "Balanced accuracy (%)",
    "auc": "AUC (%)",
    "accuracy": "Accuracy (%)",
    "f1_macro": "Macro F1 (%)",
    "spearman": "Spearman correlation",
    "mae": "Mean absolute error",
}
_TERM_NAMES = {
    "scenario": "Scenario",
    "complexity": "Complexity",
    "scenario:complexity": "Scenario × complexity",
    "time": "Time",
}
_PROTOCOL_NAMES = {
    "loso": "leave one subject out",
    "cross-scenario": "across scenarios, with the test subject held out",
    "cross-scenario-shared": "across scenarios, with the test subject's other session in training",
    "within-subject": "within each subject",
    "train-on": "trained on other datasets",
    "few-shot": "with a few labeled intervals of the test subject in training",
}
_ADAPT_DESCRIPTIONS = {
    "none": "Normalization used the training windows only",
    "causal": "Each window was normalized with the same subject's preceding unlabeled windows",
    "session": "Each window was normalized with all unlabeled windows of its session, "
    "including later ones",
    "baseline": "Each window was normalized with a preceding, unscored baseline of its session",
}
MISSING = "n/a"
#: A table with more rows is a longtable, which breaks across pages.
_MAX_TABULAR_ROWS = 40
_P_VALUE_COLUMNS = ("p", "p_holm", "p_fdr", "p_adjusted")
# pandas' escape="latex" leaves <, >, | and blank lines, and the [ and * that \\ reads as arguments.
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[*"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    | dict.fromkeys(map(chr, range(32)), " ")
)


def format_target(target: str) -> str:
    """Capitalize the name of a standard scale, and return any other name unchanged."""
    return target.replace("_", " ").capitalize() if target in get_standard_scales() else target


def format_outcome(outcome: str) -> str:
    """Format a scale, an artifact measure or an EEG outcome such as ``frontal_theta``."""
    return format_target(outcome).replace("_", " ")


def format_term(term: str) -> str:
    """Format a term of ``effects.csv``."""
    return _TERM_NAMES.get(term) or format_target(term)


def format_protocol(protocol: str) -> str:
    """Describe a protocol, or return its name if it has no description."""
    return _PROTOCOL_NAMES.get(protocol, protocol)


def format_adapt(adapt: str) -> str:
    """Return a sentence, without its period, on what normalization used of the test subject."""
    return _ADAPT_DESCRIPTIONS.get(adapt, f"Windows were normalized by the method {adapt}")


def format_classes(scale: Scale) -> str:
    """Format the ratings of the low class against those of the high class."""
    if scale.high_from is None:
        return "no classes"
    if scale.continuous:
        return f"below {scale.high_from} against {scale.high_from} or more"
    classes = ([x for x in scale.ratings if scale.is_high(x) == high] for high in (False, True))
    return " against ".join(
        f"{first} to {others[-1]}" if others else scale.levels.get(first, str(first))
        for first, *others in classes
    )


def format_scenarios(train: str, test: str) -> str:
    """Format the training and test scenarios of a model."""
    return test if train in (test, "") else f"{train} to {test}"


def get_unit_factor(metric: str) -> int:
    """Return the factor from a stored score to the unit of `METRIC_NAMES`."""
    return 100 if "%" in METRIC_NAMES[metric] else 1


def format_score(value: float, metric: str) -> str:
    """Format a score in the unit of `METRIC_NAMES`."""
    if math.isnan(value):
        return MISSING
    return f"{100 * value:z.1f}" if get_unit_factor(metric) == 100 else f"{value:z.2f}"


def format_interval(mean: float, low: float, high: float, metric: str) -> str:
    """Format a mean with its confidence interval, unless that is NaN."""
    bounds = f" [{format_score(low, metric)}, {format_score(high, metric)}]"
    return format_score(mean, metric) + ("" if math.isnan(low) else bounds)


def format_p_value(p: float) -> str:
    """Format a p-value with three decimals."""
    if math.isnan(p):
        return MISSING
    return "<0.001" if p < 0.001 else f"{p:.3f}"


def format_count(count: int, noun: str) -> str:
    """Format a count with a noun that has a regular plural."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_rows(cells: pd.DataFrame) -> list[tuple[str, ...]]:
    """Format every cell. Floats other than p-values get four significant digits."""
    columns = []
    for name, column in cells.items():
        format_float = format_p_value if name in _P_VALUE_COLUMNS else _format_number
        columns.append(map(format_float if column.dtype.kind == "f" else str, column.tolist()))
    return list(zip(*columns, strict=True))


def drop_blank_columns(table: pd.DataFrame) -> pd.DataFrame:
    """Drop the columns of empty strings, such as the scenario in a study without scenarios."""
    return table.loc[:, (table != "").any().to_numpy()]


def format_latex(
    cells: pd.DataFrame, caption: str, label: str, bold_cells: Collection[tuple[int, str]] = ()
) -> str:
    """Return a LaTeX table with all text escaped. It needs booktabs and longtable.

    ``bold_cells`` holds the row position and column name of each cell in bold.
    """
    header, *rows = (
        [cell.translate(_LATEX_ESCAPES) for cell in row] for row in [cells, *format_rows(cells)]
    )
    for position, name in bold_cells:
        column = list(cells).index(name)
        rows[position][column] = f"\\textbf{{{rows[position][column]}}}"
    is_long = len(rows) > _MAX_TABULAR_ROWS
    styler = pd.DataFrame(rows, columns=header, dtype=object).style.hide()
    return styler.to_latex(
        column_format="".join("r" if dtype.kind in "fi" else "l" for dtype in cells.dtypes),
        caption=caption.translate(_LATEX_ESCAPES),
        label=f"tab:{label}",
        hrules=True,
        environment="longtable" if is_long else "table",
        position_float=None if is_long else "centering",
    )


def _format_number(value: float) -> str:
    if math.isnan(value):
        return MISSING
    return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.4g}"
