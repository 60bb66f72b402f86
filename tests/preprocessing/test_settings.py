import pytest
from pydantic import ValidationError

from eegdrive_bids.preprocessing.settings import FeatureSettings


def test_json_round_trip_keeps_band_order():
    settings = FeatureSettings(window_seconds=4, bands={"z": (8, 12), "a": (1, 4)})
    restored = FeatureSettings.model_validate_json(settings.model_dump_json())
    assert restored == settings
    assert list(restored.bands) == ["z", "a"]


@pytest.mark.parametrize(
    "invalid",
    [{"window_seconds": 0}, {"bands": {}}, {"bands": {"a": (4, 1)}}, {"lowpass": 1}, {"windw": 2}],
)
def test_invalid_settings_are_rejected(invalid):
    with pytest.raises(ValidationError):
        FeatureSettings(**invalid)
