"""Errors in study.toml."""

import pytest

from eegdrive_bids import EegdriveError


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"line_frequncy": 50}, "Did you mean 'line_frequency'"),
        ({"line_frequency": None}, "line_frequency: this key is required"),
        ({"rating_interval": 0}, "greater than 0"),
        ({"recordings": "eeg/*_{subjct}.easy"}, "Did you mean 'subject'"),
        ({"recordings": "*.easy"}, "must contain {subject}"),
        ({"recordings": "raw/{subject}.easy"}, "for example, eeg/2026"),
        ({"recordings": "eeg/*_{subject}_active_*.easy"}, "are the same drive"),
        ({"recordings": "eeg/*_{subject}_*_low.easy"}, "'complexity' distinguishes drives"),
        ({"recordings": "eeg/{subject}_*.easy"}, "may be a name or a date"),
        ({"tables": '[channels]\nO2 = "Fzp"'}, "'Fzp' is not an electrode position"),
        ({"tables": "[columns]\nfatige = 'Q1'"}, "Did you mean 'fatigue'"),
        ({"tables": "[columns]\nnausea = 'Q1'"}, "has no heading 'Q1'"),
        ({"tables": "[measures.a]\ncolumn = 'x'"}, "either files and time"),
        ({"ratings": "rating.csv"}, "no sheet at"),
        ({"tables": "name = "}, "not valid TOML"),
        ({"tables": "[scales.onset]\nmin=1\nmax=3\nhigh_from=2"}, "cannot name a scale"),
        ({"tables": "[starts]\nsub-P01_drivelow = 1"}, "has no drive"),
    ],
)
def test_invalid_config_is_reported(lab, keys, message):
    lab.configure(**keys)
    with pytest.raises(EegdriveError, match=message):
        lab.convert()
