"""Filtering and resampling of continuous segments of EEG."""

from fractions import Fraction
from functools import cache

import numpy as np
from numpy.typing import NDArray

from eegdrive_bids.preprocessing.settings import FeatureSettings

#: Both are removed if the line frequency is unknown, since line noise would dominate gamma.
_LINE_FREQUENCIES = (50.0, 60.0)
_BLOCK_SAMPLES, _CHUNK_BLOCKS = 64, 1024
#: Entries of the state transition below this are lost in float64 rounding.
_MIN_TRANSITION = 1e-17


def design_filter(
    sfreq: float, line_frequency: float | None, settings: FeatureSettings
) -> NDArray[np.float64]:
    """Return the band-pass and the line-frequency notch as one cascade of second-order sections."""
    from scipy import signal

    if settings.lowpass < sfreq / 2:
        edges, filter_type = np.array([settings.highpass, settings.lowpass]), "bandpass"
    else:
        edges, filter_type = np.array(settings.highpass), "highpass"
    sections = [signal.butter(settings.filter_order, edges, filter_type, fs=sfreq, output="sos")]
    for frequency in (line_frequency,) if line_frequency else _LINE_FREQUENCIES:
        if settings.notch_quality and frequency < sfreq / 2:
            sections.append(np.hstack(signal.iirnotch(frequency, settings.notch_quality, sfreq)))
    return np.vstack(sections)


class ZeroPhaseFilter:
    """`scipy.signal.sosfiltfilt` for a cascade that blocks 0 Hz, in a fraction of its time.

    SciPy's recursion runs over samples. A block of output, however, is a linear function of the
    block's input and of the forward and backward filter states at its edges. Only those states
    need a recursion, and the rest is matrix products.
    """

    def __init__(self, sos: NDArray[np.float64]) -> None:
        from scipy import signal

        # SciPy gives the matrices, as responses to each unit sample and each unit state.
        identity = np.eye(_BLOCK_SAMPLES + 2 * len(sos))
        initial_states = identity[:, _BLOCK_SAMPLES:].reshape(len(identity), -1, 2).swapaxes(0, 1)
        output, final_states = signal.sosfilt(sos, identity[:, :_BLOCK_SAMPLES], zi=initial_states)
        final_states = final_states.swapaxes(0, 1).reshape(len(identity), -1)
        # state[k + 1] = state[k] @ transition + state_inputs[k], for block k.
        forward_input, self._transition = np.vsplit(final_states, [_BLOCK_SAMPLES])
        backward_input, self._state_to_input = np.vsplit(
            output @ forward_input[::-1], [_BLOCK_SAMPLES]
        )
        self._to_state_inputs = np.hstack([forward_input, backward_input])
        self._to_last_output = output[:, -1]
        forward_backward = output @ output[:_BLOCK_SAMPLES][::-1, ::-1]
        self._to_output = np.vstack([forward_backward, output[_BLOCK_SAMPLES:, ::-1]])
        self._steady_state = signal.sosfilt_zi(sos).ravel()
        self._padding = 3 * (2 * len(sos) + 1 - min((sos[:, [2, 5]] == 0).sum(axis=0)))

    def __call__(self, channel: NDArray[np.floating]) -> NDArray[np.float64]:
        """Filter one channel of more samples than the padding."""
        blocks = self._pad(channel).reshape(-1, _BLOCK_SAMPLES)
        forward_inputs, backward_inputs = np.hsplit(blocks @ self._to_state_inputs, 2)
        forward = self._solve_states(0.0, forward_inputs)
        last = np.append(blocks[-1], forward[-1]) @ self._to_last_output
        backward_inputs = backward_inputs + forward @ self._state_to_input
        backward = self._solve_states(self._steady_state * last, backward_inputs[::-1])[::-1]
        # In place and in chunks, because allocating memory costs more than the arithmetic.
        for start in range(0, len(blocks), _CHUNK_BLOCKS):
            chunk = slice(start, start + _CHUNK_BLOCKS)
            operands = np.hstack([blocks[chunk], forward[chunk], backward[chunk]])
            np.matmul(operands, self._to_output, out=blocks[chunk])
        return blocks.ravel()[-len(channel) - self._padding : -self._padding]

    def _pad(self, channel: NDArray[np.floating]) -> NDArray[np.float64]:
        """Extend both ends by odd reflection, then the front with zeros to fill whole blocks.

        Subtracting the first value is equivalent to SciPy's steady-state initial condition.
        """
        size = self._padding
        head = 2 * channel[0] - channel[size:0:-1]
        tail = 2 * channel[-1] - channel[-2 : -size - 2 : -1]
        zeros = -(len(channel) + 2 * size) % _BLOCK_SAMPLES
        padded = np.empty(zeros + len(channel) + 2 * size)
        padded[:zeros] = 0.0
        padded[zeros : zeros + size] = head - head[0]
        np.subtract(channel, head[0], out=padded[zeros + size : -size])
        padded[-size:] = tail - head[0]
        return padded

    def _solve_states(
        self, first_state: NDArray[np.float64] | float, state_inputs: NDArray[np.float64]
    ) -> NDArray[np.float64]:
        """Solve the state recursion with a prefix scan, doubling its span in each iteration."""
        states = np.empty(state_inputs.shape)
        states[0], states[1:] = first_state, state_inputs[:-1]
        transition, span = self._transition, 1
        while span < len(states) and np.abs(transition).max() > _MIN_TRANSITION:
            states[span:] += states[:-span] @ transition
            transition, span = transition @ transition, 2 * span
        return states


@cache
def get_resampling_ratio(source: float, target: float) -> Fraction:
    """Return ``target / source`` as a ratio of integers."""
    return Fraction(target / source).limit_denominator(10_000)


def resample(data: NDArray[np.floating], ratio: Fraction) -> NDArray[np.floating]:
    """Resample the last axis. The mean is removed first, since an offset would become ripple."""
    if ratio == 1:
        return data
    from scipy.signal import resample_poly

    centered = data - data.mean(axis=-1, keepdims=True)
    return resample_poly(centered, ratio.numerator, ratio.denominator, -1, padtype="antireflect")


def resample_causally(channel: NDArray[np.floating], ratio: Fraction) -> NDArray[np.floating]:
    """Resample with the anti-aliasing filter of `resample`, without compensating its delay."""
    if ratio == 1:
        return channel
    from scipy.signal import firwin, upfirdn

    up, down = ratio.numerator, ratio.denominator
    taps = up * firwin(20 * max(up, down) + 1, 1 / max(up, down), window=("kaiser", 5.0))
    return upfirdn(taps, channel - channel[0], up, down)
