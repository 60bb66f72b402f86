import numpy as np
import pandas as pd
import pytest

from eegdrive_bids.report.formatting import format_latex


def test_latex_replaces_line_breaks():
    assert r"a  b & n/a \\" in format_latex(
        pd.DataFrame({"name": ["a\n\nb"], "x": np.nan}), "", "t"
    )


@pytest.mark.parametrize(("row_count", "environment"), [(40, "tabular"), (41, "longtable")])
def test_latex_escapes_header_and_caption(row_count, environment):
    latex = format_latex(pd.DataFrame({"a_b": "[x", "p": [1e-5] * row_count}), "5% & more", "t")
    assert rf"\begin{{{environment}}}{{lr}}" in latex and r"\caption{5\% \& more}" in latex
    assert r"a\_b & p \\" in latex
    assert latex.count(r"{[}x & \textless{}0.001 \\") == row_count
