from pathlib import Path

import numpy as np
import pytest
import torch

from eegdrive_bids import BandPowerTransformer, EegdriveError
from eegdrive_bids.models.device import Backend
from eegdrive_bids.models.transformer.checkpoint import Checkpoint
from eegdrive_bids.models.transformer.network import Network, compute_embeddings
from tests.models.transformer.helpers import build_reference

STORED = Path(__file__).parents[2] / "stored"
V1, V2 = (STORED / version / "encoder.safetensors" for version in ("v1", "v2"))


@pytest.mark.parametrize(
    ("path", "expected"), [(V1, (1, 3, 64, 4, 1e-4)), (V2, (2, 1, 8, 2, 1e-3))], ids=["v1", "v2"]
)
def test_stored_checkpoint_metadata(path, expected):
    checkpoint = Checkpoint.read(path)
    record = checkpoint.record
    assert (
        record.format_version,
        *checkpoint.architecture.values(),
        record.learning_rate,
    ) == expected


@pytest.mark.parametrize("path", [V1, V2], ids=["v1", "v2"])
def test_module_from_checkpoint_equals_torch_nn(path):
    checkpoint = Checkpoint.read(path)
    model = BandPowerTransformer.from_checkpoint(path, channels=["Pz"], n_outputs=1).eval()
    encoder = checkpoint.get_encoder(["Pz"], checkpoint.record.features)
    reference = build_reference(Network(model.state_dict() | encoder.weights, encoder.architecture))
    inputs = torch.randn(3, 1, 5, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(model(inputs), reference.eval()(inputs.flatten(1)))
    assert BandPowerTransformer.from_checkpoint(path).n_chans == len(checkpoint.record.channels)


def test_positions_are_selected_by_channel_and_band_name():
    checkpoint = Checkpoint.read(V2)
    channels, settings = checkpoint.record.channels, checkpoint.record.features
    inputs = np.random.default_rng(0).normal(size=(4, 3, 5))
    expected = compute_embeddings(checkpoint.get_encoder(channels, settings), inputs, Backend())
    reversed_settings = settings.model_copy(
        update={"bands": dict(reversed(settings.bands.items()))}
    )
    encoder = checkpoint.get_encoder(channels[::-1], reversed_settings)
    actual = compute_embeddings(encoder, inputs[:, ::-1, ::-1], Backend())
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    positions = checkpoint.get_encoder(channels[-1:], settings).weights["positions"]
    assert torch.equal(positions, checkpoint.weights["positions"][10:])


@pytest.mark.parametrize("stop", [0, 100, -100])
def test_truncated_checkpoint(tmp_path, stop):
    (tmp_path / "truncated").write_bytes(V2.read_bytes()[:stop])
    with pytest.raises(EegdriveError, match="corrupt"):
        Checkpoint.read(tmp_path / "truncated")


@pytest.mark.parametrize(
    ("original", "replacement"),
    [
        (rb"layers\":1", rb"layers\":2"),
        (rb"heads\":2", rb"heads\":3"),
        (rb"version\":2", rb"version\":3"),
    ],
)
def test_checkpoint_with_invalid_metadata(tmp_path, original, replacement):
    (tmp_path / "edited").write_bytes(V2.read_bytes().replace(original, replacement))
    with pytest.raises(EegdriveError, match="corrupt"):
        Checkpoint.read(tmp_path / "edited")
