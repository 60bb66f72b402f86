from dataclasses import replace

from eegdrive_bids.preprocessing.settings import FeatureSettings
from eegdrive_bids.report.methods import describe_methods
from tests.report.designs import build_results


def test_methods_follow_settings(small_study):
    settings = FeatureSettings(window_seconds=4, highpass=2, bands={"all": (2, 90)})
    default = " ".join(describe_methods(build_results(small_study)))
    study = replace(small_study, sfreq=110.0, line_frequency=None, settings=settings)
    other = " ".join(describe_methods(build_results(study, as_rated=True)))
    for phrase in ("band-pass of 1-75 Hz", "notch at 60 Hz", "of 10 s", "1 to 2 against 3 to 5"):
        assert phrase in default and phrase not in other
    for phrase in ("high-pass at 2 Hz", "notch at 50 Hz", "of 4 s", "all 2-55 Hz", "Spearman"):
        assert phrase in other and phrase not in default


def test_methods_describe_cleaning_and_cite_sources(small_study):
    settings = FeatureSettings(clean="ica", reference="average", causal=True, quality_checks=False)
    default = " ".join(describe_methods(build_results(small_study)))
    other = " ".join(describe_methods(build_results(replace(small_study, settings=settings))))
    for phrase in ("forward and backward", "were not removed", "implausible amplitude"):
        assert phrase in default and phrase not in other
    for phrase in ("forward only", "removed by ICA", "reference was the average"):
        assert phrase in other and phrase not in default
    assert default.count("Nadeau and Bengio, 2003") == 2 and "Maris" not in default
