"""The effects of the design and of each target on ratings, band power and artifact measures."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pandas as pd
from scipy import stats

from eegdrive_bids.analysis.contrasts import assign_classes, get_class_names
from eegdrive_bids.analysis.groups import MIN_SUBJECTS, compute_min_p_value, list_levels
from eegdrive_bids.analysis.mixed import MixedModel
from eegdrive_bids.evaluation.results import StudySummary
from eegdrive_bids.evaluation.statistics import ALPHA, adjust_p_values_holm

#: The observations of a drive are averaged in at most this many consecutive segments.
SEGMENT_COUNT = 5
_FACTORS = ["scenario", "complexity"]
_DRIVE_COLUMNS = ["subject", "session", "scenario", "task", "complexity", "drive_order"]
_COLUMNS = ["outcome", "term", "estimate", "ci_low", "ci_high", "effect_size", "p", "p_adjusted"]
_COLUMNS += ["n_subjects", "family", "unit", "contrast", "f", "df_numerator", "df_denominator"]
_COLUMNS += ["n_levels", "converged", "artifacts"]


@dataclass(frozen=True)
class _Term:
    """Columns of a design matrix. ``weights`` combine their coefficients into the estimate."""

    name: str
    columns: np.ndarray
    weights: np.ndarray
    contrast: str
    level_count: int = 2
    #: The effect size refers to this many units of the estimate.
    span: float = 1


def estimate_effects(
    study: StudySummary, eeg: pd.DataFrame, artifacts: pd.DataFrame
) -> tuple[pd.DataFrame, list[str]]:
    """Fit the mixed models of a study. ``eeg`` and ``artifacts`` have a row per window.

    Returns
    -------
    effects : DataFrame
        A row per test, as in ``effects.csv``.
    notes : list of str
        The confounds of the design, and what could not be modeled.
    """
    windows = study.windows.assign(
        minute=study.windows["drive_time"] / 60, session_minute=study.windows["session_time"] / 60
    )
    is_within_drive = not uses_session_time(study)
    sources = [("eeg", windows, eeg), ("artifact", windows, artifacts)]
    for name, scale in study.scales.items():
        if len(scale.ratings) != 2:
            rows = study.ratings if name in study.ratings else windows
            sources.insert(-2, ("rating", rows, rows[[name]]))
    records: list[dict[str, object]] = []
    for family, rows, outcomes in sources:
        # Outcomes with the same missing values share their design matrices.
        for _, masks in outcomes.notna().T.groupby(lambda name, o=outcomes: _hash_mask(o[name])):
            mask = masks.iloc[0]
            subset = rows[mask], outcomes.loc[mask, masks.index]
            for means, terms, tested in _build_models(study, *subset, family, is_within_drive):
                records += _fit_models(means, terms, tested, family)
    effects = pd.DataFrame(records, columns=_COLUMNS)
    order = [name for *_, outcomes in sources for name in outcomes]
    effects = effects.sort_values("outcome", key=lambda o: o.map(order.index), kind="stable")
    effects = effects.reset_index(drop=True).astype({"p": float, "n_subjects": int})
    units = {
        name: scale.unit or "points" * bool(scale.ratings) for name, scale in study.scales.items()
    }
    effects["unit"] = [
        units[outcome] if family == "rating" else "dB" * (family == "eeg")
        for outcome, family in zip(effects["outcome"], effects["family"], strict=True)
    ]
    # A correction over terms would make the warning about artifacts less sensitive.
    is_artifact = effects["family"] == "artifact"
    effects["p_adjusted"] = _adjust_p_values(
        effects, effects["family"].mask(is_artifact, effects["term"].astype(str) + " ")
    )
    significant = effects[is_artifact & (effects["p_adjusted"] <= ALPHA)]
    names = significant.groupby("term")["outcome"].agg(", ".join)
    artifact_names = effects["term"].map(lambda term: names.get(term, "")).astype(str)
    effects["artifacts"] = artifact_names.where(effects["family"] == "eeg", "")
    return effects, list(_describe_limits(study, effects, [n for n in order if n not in artifacts]))


def has_fixed_order(study: StudySummary) -> bool:
    """Return whether sessions have several drives, and no two ever occur in both orders."""
    windows = study.windows.sort_values("drive_order", kind="stable").dropna(subset="drive_order")
    drives = windows.filter(_DRIVE_COLUMNS).drop_duplicates()
    drives["label"] = drives["complexity"] + " " + drives.get("task", "")
    sessions = drives.groupby(list(drives.filter(["subject", "session", "scenario"])))["label"]
    pairs = {pair for _, labels in sessions for pair in combinations(labels.unique(), 2)}
    return bool(pairs) and not any(pair[::-1] in pairs for pair in pairs)


def uses_session_time(study: StudySummary) -> bool:
    """Return whether ``time`` is the time driven in the session, and not the time in the drive."""
    times = study.windows["session_time"], study.ratings["session_minute"]
    return not any(column.hasnans for column in times) and not has_fixed_order(study)


def correlate_with_ratings(study: StudySummary, outcomes: pd.DataFrame) -> pd.DataFrame:
    """Correlate ``outcomes``, a row per window, with each rating, within subject and scenario.

    Consecutive ratings are not independent, so the interval and the test come from a jackknife
    over subjects.

    Returns
    -------
    DataFrame
        A row per ``rating`` and ``outcome``: ``r``, ``ci_low``, ``ci_high``, ``p``, ``p_adjusted``
        and the ``n_subjects`` whose rating varies.
    """
    records, windows = [], study.windows
    keys = [windows[key] for key in ("subject", "scenario", "interval")]
    for name, scale in study.scales.items():
        if len(scale.ratings) == 2:
            continue
        means = outcomes.groupby(keys).mean()
        ratings = windows[name].groupby(keys).mean()
        for outcome, values in means.items():
            pairs = pd.DataFrame({"x": ratings, "y": values}).dropna()
            x, y = (pairs - pairs.groupby(level=[0, 1]).transform("mean")).to_numpy().T
            products = pd.DataFrame({"xy": x * y, "xx": x * x, "yy": y * y}, pairs.index)
            sums = products.groupby(level=0).sum()
            count = int((sums[["xx", "yy"]] > 1e-12).all(axis=1).sum())
            if count > MIN_SUBJECTS:
                records.append((name, outcome, *_jackknife_correlation(sums, count), count))
    columns = ["rating", "outcome", "r", "ci_low", "ci_high", "p", "n_subjects"]
    table = pd.DataFrame(records, columns=columns).astype({"p": float, "n_subjects": int})
    table.insert(6, "p_adjusted", _adjust_p_values(table, np.zeros(len(table))))
    return table


def _jackknife_correlation(sums: pd.DataFrame, count: int) -> tuple[float, float, float, float]:
    """Return r, its interval and p from each subject's sums of products, on Fisher's scale."""
    xy, xx, yy = np.vstack([sums.sum(), sums.sum() - sums]).T
    z, *replicates = np.arctanh(np.clip(xy / np.sqrt(xx * yy), -1 + 1e-12, 1 - 1e-12))
    error = max(np.std(replicates) * np.sqrt(len(replicates) - 1), 1e-12)
    margin = error * stats.t.ppf(1 - ALPHA / 2, count - 1)
    return *np.tanh([z, z - margin, z + margin]), 2 * stats.t.sf(abs(z) / error, count - 1)


def _adjust_p_values(tests: pd.DataFrame, families: pd.Series | np.ndarray) -> pd.Series:
    """Apply Holm's method per family. With few subjects, the sign test bounds the result."""
    adjusted = tests["p"].groupby(families).transform(adjust_p_values_holm)
    return np.maximum(adjusted, compute_min_p_value(tests["n_subjects"]))


def _hash_mask(values: pd.Series) -> bytes:
    return values.isna().to_numpy().tobytes()


def _build_models(
    study: StudySummary, rows: pd.DataFrame, outcomes: pd.DataFrame, family: str, within: bool
) -> Iterator[tuple[pd.DataFrame, list[_Term], int]]:
    """Yield each model's outcomes, indexed by subject, its terms, and how many are tested."""
    modeled = rows
    for factor in _FACTORS:
        if len(levels := list_levels(modeled, factor)) > 1:
            modeled = modeled[modeled[factor].isin(levels)]
    drives = modeled.groupby(list(modeled.filter(_DRIVE_COLUMNS)), dropna=False)
    ranks = drives["minute"].rank(method="first") - 1
    keys = [drives.ngroup(), ranks * SEGMENT_COUNT // drives["minute"].transform("size")]
    segments = modeled[["subject", *_FACTORS]].groupby(keys).first()
    minutes = modeled["minute" if within else "session_minute"].groupby(keys).mean()
    # Centered per drive, time is independent of everything that differs between drives.
    minutes -= minutes.groupby(level=0).transform("mean") if within else minutes.mean()
    terms = [term for factor in _FACTORS if (term := _encode_factor(segments, factor))]
    cell_counts = segments.groupby(_FACTORS)["subject"].nunique().unstack(fill_value=0)
    if len(terms) == 2 and cell_counts.min(axis=None) >= MIN_SUBJECTS:
        first, second = terms
        columns = (first.columns[:, :, None] * second.columns[:, None]).reshape(len(segments), -1)
        contrast = f"{first.contrast}, for {second.contrast}"
        weights, count = np.kron(first.weights, second.weights), columns.shape[1] + 1
        terms.append(_Term("scenario:complexity", columns, weights, contrast, count))
    if (minutes.groupby(segments["subject"]).std() > 1e-9).sum() >= MIN_SUBJECTS:
        contrast = f"per minute in the {'drive' if within else 'session'}"
        column = minutes.to_numpy()[:, None]
        terms.append(_Term("time", column, np.ones(1), contrast, span=np.ptp(column)))
    means = outcomes.loc[modeled.index].groupby(keys).mean()
    yield means.set_axis(segments["subject"]), terms, len(terms)

    for target, scale in study.scales.items():
        is_tested = len(scale.ratings) == 2 if family == "rating" else scale.high_from is not None
        if is_tested and target in rows:
            labels = assign_classes(rows[target], scale).map({0: "low", 1: "high"}).rename("class")
            means = outcomes.groupby([rows["subject"], rows["scenario"], labels]).mean()
            cells = means.index.to_frame(index=False)
            if term := _encode_factor(cells, "class"):
                contrast = "{1} minus {0}".format(*get_class_names(scale))
                terms = [_Term(target, term.columns, term.weights, contrast)]
                terms += filter(None, [_encode_factor(cells, "scenario")])
                yield means.set_axis(cells["subject"]), terms, 1


def _encode_factor(table: pd.DataFrame, factor: str) -> _Term | None:
    """Encode the levels to sum to zero, so that other terms are averaged over them."""
    levels = list_levels(table, factor)
    if len(levels) < 2:
        return None
    coding = np.vstack([-np.ones(len(levels) - 1), np.eye(len(levels) - 1)])
    columns = np.equal.outer(table[factor].to_numpy(), levels) @ coding
    contrast = f"{levels[-1]} minus {levels[0]}"
    return _Term(factor, columns, coding[-1] - coding[0], contrast, len(levels))


def _fit_models(
    means: pd.DataFrame, terms: list[_Term], tested_count: int, family: str
) -> Iterator[dict[str, object]]:
    """Fit each column of ``means``. A term that the preceding ones determine is omitted."""
    design, tested = np.ones((len(means), 1)), []
    for index, term in enumerate(terms):
        extended = np.column_stack([design, term.columns])
        if np.linalg.matrix_rank(extended) == extended.shape[1] < len(means):
            tested += [(term, slice(design.shape[1], extended.shape[1]))] * (index < tested_count)
            design = extended
    for outcome, values in means.items():
        if not tested or np.ptp(values) < 1e-9:
            continue
        model = MixedModel(values.to_numpy(float), design, means.index.to_numpy())
        for term, columns in tested:
            hypothesis = np.eye(design.shape[1])[columns]
            estimate, low, high = model.estimate_contrast(term.weights @ hypothesis)
            statistic, numerator_df, denominator_df, p = model.test_hypothesis(hypothesis)
            yield {
                "outcome": outcome,
                "term": term.name,
                "estimate": estimate,
                "ci_low": low,
                "ci_high": high,
                "effect_size": estimate * term.span / model.std,
                "p": p,
                "n_subjects": model.subject_count,
                "family": family,
                "contrast": term.contrast,
                "f": statistic,
                "df_numerator": numerator_df,
                "df_denominator": denominator_df,
                "n_levels": term.level_count,
                "converged": model.converged,
            }


def _describe_limits(
    study: StudySummary, effects: pd.DataFrame, outcomes: list[str]
) -> Iterator[str]:
    windows, terms = study.windows, set(effects["term"])
    if has_fixed_order(study):
        yield (
            "The drives came in a fixed order, so every difference between them is confounded "
            "with time in the session. The term time is the time within a drive."
        )
    elif study.fixed_order:
        names = ", ".join(study.fixed_order)
        yield f"The conditions of {names} came in a fixed order, so they are confounded with time."
    elif not uses_session_time(study):
        yield "The order of some drives is unknown, so the term time is the time within a drive."
    expected = [name for name, scale in study.scales.items() if scale.high_from is not None]
    for factor in _FACTORS:
        levels = set(windows[factor]) - {""}
        expected += [factor] * (len(levels) > 1)
        if factor in terms and (rare := sorted(levels - set(list_levels(windows, factor)))):
            yield f"The {factor} {', '.join(rare)} has one subject, and is not modeled."
    expected += ["scenario:complexity"] * (terms >= set(_FACTORS))
    if missing := [name for name in expected if name not in terms]:
        yield (
            f"No effect of {', '.join(missing)} could be estimated: a level or combination has "
            f"fewer than {MIN_SUBJECTS} subjects, or another term determines it."
        )
    untested = [name for name in outcomes if name not in set(effects["outcome"])]
    if untested and len(effects):
        yield f"These outcomes are constant or have too little data to test: {', '.join(untested)}."
    if failed := list(effects.loc[effects["converged"].eq(False), "outcome"].unique()):
        yield (
            f"A mixed model did not converge for {', '.join(failed)}. Those estimates are from "
            "ordinary least squares, with the same tests over subjects."
        )
