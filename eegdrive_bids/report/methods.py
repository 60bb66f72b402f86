"""A methods section, generated from the settings of a benchmark or an analysis."""

from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

import pandas as pd
from pydantic import JsonValue

from eegdrive_bids.analysis.contrasts import NEIGHBOR_METERS, PERMUTATION_COUNT
from eegdrive_bids.analysis.effects import SEGMENT_COUNT, uses_session_time
from eegdrive_bids.analysis.groups import sort_labels
from eegdrive_bids.analysis.outcomes import group_channels
from eegdrive_bids.evaluation.metrics import THRESHOLD
from eegdrive_bids.evaluation.results import Results, StudySummary
from eegdrive_bids.evaluation.statistics import ALPHA
from eegdrive_bids.models.registry import BASELINE_DESCRIPTIONS, BASELINES, BUILTINS
from eegdrive_bids.preprocessing.artifacts import BLINK_BAND, MOTION_BAND, MUSCLE_BAND
from eegdrive_bids.report.formatting import (
    format_adapt,
    format_classes,
    format_count,
    format_outcome,
    format_protocol,
    format_term,
)

#: By the text that cites it.
_REFERENCES = {
    "Bakdash and Marusich, 2017": "Repeated measures correlation. Frontiers in Psychology 8, 456.",
    "Greenhouse and Geisser, 1959": "On methods in the analysis of profile data. Psychometrika 24, "
    "95-112.",
    "Holm, 1979": "A simple sequentially rejective multiple test procedure. Scandinavian Journal "
    "of Statistics 6, 65-70.",
    "Jap et al., 2009": "Using EEG spectral components to assess algorithms for detecting fatigue. "
    "Expert Systems with Applications 36, 2352-2359.",
    "Maris and Oostenveld, 2007": "Nonparametric statistical testing of EEG- and MEG-data. Journal "
    "of Neuroscience Methods 164, 177-190.",
    "Nadeau and Bengio, 2003": "Inference for the generalization error. Machine Learning 52, "
    "239-281.",
    "Pope et al., 1995": "Biocybernetic system evaluates indices of operator engagement in "
    "automated task. Biological Psychology 40, 187-195.",
    "Pustejovsky and Tipton, 2018": "Small-sample methods for cluster-robust variance estimation "
    "and hypothesis testing in fixed effects models. Journal of Business & Economic Statistics 36, "
    "672-683.",
    "Welch, 1967": "The use of fast Fourier transform for the estimation of power spectra. IEEE "
    "Transactions on Audio and Electroacoustics 15, 70-73.",
}
_INDEX_CITATIONS = {
    "engagement_index": " (Pope et al., 1995)",
    **dict.fromkeys(["fatigue_index", "theta_beta_ratio"], " (Jap et al., 2009)"),
}


def describe_methods(results: Results) -> list[str]:
    """Return a paragraph each on a benchmark's data, models and statistics, then the references."""
    data = [*_describe_data(results.study), *_describe_features(results.study)]
    if subjects := results.provenance.settings.subjects:
        data.insert(1, f"They were a selection from the dataset: {', '.join(subjects)}.")
    data += map(_describe_labels, results.split_by_metrics())
    return _join_paragraphs(data, _describe_models(results), _describe_statistics(results))


def describe_analysis_methods(
    study: StudySummary,
    effects: pd.DataFrame,
    definitions: dict[str, str],
    *,
    has_maps: bool,
    has_correlations: bool,
) -> list[str]:
    """Return the paragraphs and references of an analysis. ``definitions`` are of its indices."""
    regions = "; ".join(
        f"{region}: {', '.join(study.channels[index] for index in indices)}"
        for region, indices in group_channels(study.channels).items()
    )
    outcomes = [f"Band power in dB was averaged over the channels of each region ({regions})."]
    outcomes += [
        f"The {format_outcome(name)} was {text}, in dB{_INDEX_CITATIONS.get(name, '')}."
        for name, text in definitions.items()
    ]
    outcomes.append(
        "The artifact measures were the blink rate per minute, the number of bad channels, and the "
        "natural logarithm of the power of blinks ({:g}-{:g} Hz near the eyes), muscle ({:g}-{:g} "
        "Hz at the rim of the cap) and motion (an accelerometer, or else {:g}-{:g} Hz away from "
        "the eyes).".format(*BLINK_BAND, *MUSCLE_BAND, *MOTION_BAND)
    )
    data = [*_describe_data(study), *_describe_features(study)]
    statistics = _describe_group_statistics(study, effects, has_maps, has_correlations)
    return _join_paragraphs(data, outcomes, list(statistics))


def _join_paragraphs(*paragraphs: list[str]) -> list[str]:
    """Join the sentences of each paragraph, and append the references that they cite."""
    texts = [" ".join(sentences) for sentences in paragraphs]
    cited = [key for key in _REFERENCES if any(key in text for text in texts)]
    return [*texts, *(f"{key}. {_REFERENCES[key]}" for key in cited)]


def _describe_group_statistics(
    study: StudySummary, effects: pd.DataFrame, has_maps: bool, has_correlations: bool
) -> Iterator[str]:
    terms = list(effects["term"].unique())
    if terms:
        yield "Each outcome had linear mixed models with a random intercept per subject (REML)."
    if design_terms := [format_term(term).lower() for term in terms if term not in study.scales]:
        yield (
            f"The fixed effects of the design were: {', '.join(design_terms)}. Its observations "
            f"were the means of up to {SEGMENT_COUNT} consecutive segments per drive."
        )
    if "time" in terms:
        span = "driven in the session" if uses_session_time(study) else "within the drive"
        yield f"Time was the time {span}."
    if targets := [term for term in terms if term in study.scales]:
        classes = "; ".join(f"{name}, {format_classes(study.scales[name])}" for name in targets)
        adjustment = " in each scenario, with scenario as a covariate" * ("scenario" in terms)
        yield (
            f"A separate model compared each target's classes ({classes}), on the means per "
            f"subject and class{adjustment}."
        )
    if terms:
        yield (
            "Tests and 95% confidence intervals used standard errors clustered by subject (CR2) "
            "with Satterthwaite's degrees of freedom (Pustejovsky and Tipton, 2018). Effect sizes "
            "are estimates divided by the square root of the subject and residual variance. "
            "P-values were corrected by Holm's method (Holm, 1979) over all tests of ratings, over "
            "all tests of the EEG, and over the artifact measures of each term, and were not "
            "allowed below that of a unanimous sign test."
        )
    if (effects["n_levels"] > 2).any():
        yield (
            "A term with more than two levels had one F test, corrected for nonsphericity "
            "(Greenhouse and Geisser, 1959)."
        )
    if has_maps:
        yield (
            f"Band maps were tested with up to {PERMUTATION_COUNT:,} sign flips of the subjects' "
            "differences (Maris and Oostenveld, 2007), in clusters of channels at most "
            f"{100 * NEIGHBOR_METERS:g} cm apart with two-sided p < {ALPHA}, and with Bonferroni's "
            "correction over contrasts."
        )
    if has_correlations:
        yield (
            "Repeated-measures correlations (Bakdash and Marusich, 2017) were tested with a "
            "jackknife over subjects, and Holm's correction."
        )
    libraries = (f"{name} {version(name)}" for name in ("eegdrive-bids", "statsmodels", "mne"))
    yield f"The analysis used {', '.join(libraries)}."


def _describe_data(study: StudySummary) -> list[str]:
    subjects = format_count(study.windows["subject"].nunique(), "subject")
    scenarios = ", ".join(filter(None, sort_labels(study.windows["scenario"])))
    sentences = [
        f"We analyzed {'synthetic ' * study.synthetic}EEG of {subjects} ({study.name}), with "
        f"{format_count(len(study.channels), 'channel')} at {study.sfreq:g} Hz"
        + (f", in these scenarios: {scenarios}." if scenarios else ".")
    ]
    if study.exclusions:
        sentences.append(f"We excluded {format_count(len(study.exclusions), 'more subject')}.")
    return sentences


def _describe_features(study: StudySummary) -> list[str]:
    settings, nyquist = study.settings, study.sfreq / 2
    passband = (
        f"band-pass of {settings.highpass:g}-{settings.lowpass:g} Hz"
        if settings.lowpass < nyquist
        else f"high-pass at {settings.highpass:g} Hz"
    )
    line_frequencies = [study.line_frequency] if study.line_frequency else [50, 60]
    notches = " and ".join(
        f"{frequency:g}" for frequency in line_frequencies if frequency < nyquist
    )
    notch = ""
    if notches and settings.notch_quality:
        notch = f" and a notch at {notches} Hz (Q = {settings.notch_quality:g})"
    bands = ", ".join(
        f"{name} {low:g}-{min(high, nyquist):g}" for name, (low, high) in settings.bands.items()
    )
    window = settings.with_default_window().window_seconds
    assert window
    direction = "forward only" if settings.causal else "forward and backward"
    return [
        f"Signals were filtered {direction} with a Butterworth {passband} (order "
        f"{settings.filter_order}){notch}.",
        *_describe_cleaning(study),
        f"Signals were cut into {len(study.windows):,} windows of {window:g} s without overlap, "
        f"after {study.quality['windows_left_out'].sum():,} were rejected for bad data.",
        f"Band power ({bands} Hz) came from Welch's method (Welch, 1967) with Hann segments of "
        f"{min(settings.segment_seconds, window):g} s and {settings.segment_overlap:.0%} overlap.",
    ]


def _describe_cleaning(study: StudySummary) -> Iterator[str]:
    settings = study.settings
    if settings.quality_checks:
        yield (
            "Channels were marked bad if they were flat, noisy or out of range, and windows were "
            "rejected for an implausible amplitude"
            + (", both from no later sample." if settings.causal else ".")
        )
    used = study.quality[study.quality["windows"] > 0]
    if count := (used["bad_channels"] != "").sum():
        is_shared = settings.quality_checks and not settings.causal
        yield (
            f"Bad channels, in {count} of {len(used)} recordings, were interpolated"
            + (" in all recordings of that subject." if is_shared else ".")
        )
    if settings.clean == "ica":
        yield "Eye and muscle components were removed by ICA of each recording, without labels."
    elif settings.clean:
        yield f"Each recording was cleaned by the function {Path(settings.clean).name}."
    else:
        yield "Blinks and muscle activity were not removed."
    yield f"The reference was {'the average' if settings.reference else 'that of the recording'}."


def _describe_labels(results: Results) -> str:
    settings, scales = results.provenance.settings, results.study.scales
    if settings.as_rated:
        return f"These were predicted as given, without classes: {', '.join(settings.targets)}."
    classes = "; ".join(f"{name}, {format_classes(scales[name])}" for name in settings.targets)
    return (
        f"The classes, low against high, were: {classes}. A window was classified as high above a "
        f"probability of {THRESHOLD}."
    )


def _describe_models(results: Results) -> list[str]:
    provenance, summary = results.provenance, results.summary
    models = [
        _describe_model(name, provenance.models.get(name, {}))
        for name in summary["model"].unique()
        if name not in BASELINES
    ]
    baselines = [
        f"{name} ({text})"
        for name, text in BASELINE_DESCRIPTIONS.items()
        if name in set(summary["model"])
    ]
    protocols = "; ".join(format_protocol(name) for name in summary["protocol"].unique())
    sentences = [f"The models were: {', '.join(models)}."] if models else []
    if pretrained := provenance.pretrained:
        datasets = pretrained["datasets"]
        sources = ", ".join(map(str, datasets)) if isinstance(datasets, list) else datasets
        sentences.append(
            "The encoder behind the embeddings, and behind any frozen or fine-tuned Transformer, "
            f"was pretrained to restore masked bands on {sources} "
            f"({'synthetic; ' * bool(pretrained['synthetic'])}epochs: {pretrained['epochs']})."
        )
    if names := [str(dataset["name"]) for dataset in provenance.training_datasets]:
        sentences.append(f"The training datasets were: {'; '.join(names)}.")
    adapt = provenance.settings.adapt
    return [
        *sentences,
        f"Baselines were fitted in the same folds: {'; '.join(baselines) or 'none'}.",
        f"Evaluation: {protocols}.",
        f"{format_adapt(adapt)} (adapt: {adapt}).",
    ]


def _describe_model(name: str, metadata: dict[str, JsonValue]) -> str:
    labels = {"input": "input: {}", "sfreq": "{} Hz", "epochs": "epochs: {}"}
    details = [label.format(metadata[key]) for key, label in labels.items() if metadata.get(key)]
    details[:0] = [BUILTINS[name].description.rstrip(".")] if name in BUILTINS else []
    return f"{name} ({'; '.join(details).replace('_', ' ')})" if details else name


def _describe_statistics(results: Results) -> list[str]:
    provenance = results.provenance
    seed_count = len(provenance.seeds)
    averaged = f" and averaged over {seed_count} seeds" if seed_count > 1 else ""
    metric = ", or the ".join(
        "Spearman correlation, which excludes subjects whose rating never changed"
        if part.provenance.settings.as_rated
        else "balanced accuracy, which like AUC excludes subjects with one class"
        for part in results.split_by_metrics()
    )
    other_tests = (
        "Two more families of tests asked whether a model was above chance, and whether the mean "
        "of its predictions and the baselines' scored higher than their mean and each of them."
    )
    return [
        f"Scores were computed per subject{averaged}, and are reported as means over subjects.",
        f"Tests used the {metric}.",
        "Confidence intervals (95%) and paired t-tests were over subjects"
        + (
            ", none of whom was in the training set."
            if provenance.training_datasets
            else ", with a correction for overlapping training sets (Nadeau and Bengio, 2003)."
        ),
        "A model was said to beat the baselines if it beat each of them in a one-sided test, at "
        f"a level of {ALPHA} after Holm's correction over the whole run (Holm, 1979).",
        *[other_tests] * ("p_added" in results.summary),
        f"The analysis used eegdrive-bids {provenance.versions['eegdrive-bids']}.",
    ]
