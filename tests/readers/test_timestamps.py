from pathlib import Path

import numpy as np
import pytest

from eegdrive_bids.readers.base import Signal
from eegdrive_bids.readers.timestamps import align_samples

INDEX = np.arange(15_000)


def align_times(times, sfreq=250, counter=None):
    signal = Signal(np.zeros((1, len(times))), ["Cz"], ["eeg"], sfreq)
    indices, _ = align_samples(Path("a.xdf"), signal, 9000 + times, counter)
    return signal, indices


def generate_arrival_times(seed, count=15_000):
    """Chunks of a random length, delayed at random, from a clock with a random drift."""
    random = np.random.default_rng(seed)
    length, drift = random.choice([1, 12, 32, 50, 125]), random.uniform(-5e-4, 5e-4)
    index = np.arange(count)
    delays = random.exponential(random.choice([0.001, 0.01, 0.04]), count)[index // length]
    stamped = (index // length + 1) * length if seed % 2 else index
    return stamped / 250 * (1 + drift) + delays, length


@pytest.mark.parametrize("seed", range(40))
def test_lateness_is_not_loss(seed):
    signal, _ = align_times(generate_arrival_times(seed)[0])
    assert (signal.sfreq, signal.annotations) == (250, [])


@pytest.mark.parametrize("seed", range(20))
def test_loss_among_late_chunks(seed):
    times, length = generate_arrival_times(seed)
    start, lost_count = 5000 // length * length, 300 // length * length
    kept = np.r_[:start, start + lost_count : len(times)]
    signal, indices = align_times(times[kept])
    assert signal.sfreq == 250
    assert abs(indices[-1] - kept[-1]) <= 8
    assert all(abs(onset - start / 250) < 1 for onset, _, _ in signal.annotations)


@pytest.mark.parametrize(("stall_seconds", "period"), [(0.3, 30), (20, 50)])
def test_stall_is_not_loss(stall_seconds, period):
    times = np.arange(100 * 500) / 500
    stalled = np.maximum(times, (times - 10) // period * period + 10 + stall_seconds)
    signal, _ = align_times(stalled, 500)
    assert (signal.sfreq, signal.annotations) == (500, [])


@pytest.mark.parametrize(("lost_count", "period"), [(12, 600), (1, 100)])
def test_short_losses(lost_count, period):
    kept = INDEX[(INDEX % period >= lost_count) | (period > INDEX)]
    signal, indices = align_times(kept / 250)
    assert (signal.sfreq, indices.tolist()) == (250, kept.tolist())
    assert len(signal.annotations) == len(INDEX) // period - 1


def test_clock_reset_and_corrupt_timestamp():
    kept = np.r_[:1000, 1010:15_000]
    times = kept / 250 - 100 * (kept >= 8000)
    times[3000] = -9000
    signal, _ = align_times(times)
    (lost, jump) = signal.annotations
    assert lost == (4, 0.04, "BAD_lost")
    assert (jump.description, jump.onset) == ("BAD_time_jump", pytest.approx(32, abs=0.02))


def test_counter_finds_what_jitter_hides():
    kept = np.r_[:1000, 1002:5000, 5600:15_000]
    times = generate_arrival_times(1)[0][kept]
    _, indices = align_times(times, counter=kept % 256.0)
    assert indices[:4900].tolist() == kept[:4900].tolist()
    assert indices[-1] == kept[-1]


def test_wrong_nominal_rate(caplog):
    signal, _ = align_times(INDEX / 500)
    assert (signal.sfreq, signal.annotations) == (500, [])
    assert "states 250 Hz" in caplog.text
