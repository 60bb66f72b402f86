"""The labels of a lane-keeping task, in which the car drifts at random and the driver responds.

Alert and drowsy trials are classified by the rule of Cui et al. 2022.
"""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, quantiles
from typing import TYPE_CHECKING

from eegdrive_bids.bids.metadata import DRIVE_TASK, DatasetMetadata
from eegdrive_bids.convert.plan import Plan, PlannedRecording, RatedInterval, RatedRecording
from eegdrive_bids.core.annotations import BAD_TIME_JUMP, list_annotations
from eegdrive_bids.core.errors import EegdriveError
from eegdrive_bids.core.scales import Scale

if TYPE_CHECKING:
    from mne.io import BaseRaw

EVENT_NAMES = ("drift_left", "drift_right", "response_start", "response_end")
_WINDOW_SECONDS = 3
_RECENT_SECONDS = 90
#: A faster response means that the wheel was already turned. A real session has enough of these,
#: at 16 ms, to set its 5th percentile, which would classify all other trials as drowsy.
_MIN_REACTION_SECONDS = 0.3
#: In multiples of the session's alert reaction time, which is its 5th percentile.
_ALERT_RATIO, _DROWSY_RATIO = 1.5, 2.5
_RULE = (
    f"Derived from reaction times, not a self-report. A trial is alert if its reaction time and "
    f"the mean of those in the {_RECENT_SECONDS} s before it are both below {_ALERT_RATIO} times "
    f"the session's 5th percentile, and drowsy if both are above {_DROWSY_RATIO} times it. "
    "Other trials have no label. The rule is that of Cui et al. 2022, "
    f"doi:10.1109/TNNLS.2022.3147208, but responses within {_MIN_REACTION_SECONDS} s are ignored."
)
SCALES = {
    "fatigue": Scale(
        min=0, max=1, high_from=1, description=_RULE, levels={0: "Alert", 1: "Drowsy"}
    ),
    "reaction_time": Scale(
        min=0,
        continuous=True,
        unit="s",
        description="From the drift that ends this interval to the response's start",
    ),
}


def label_trials(events: Sequence[tuple[float, str]], sfreq: float) -> list[RatedInterval]:
    """Label the 3 s before each drift with a response, unless the previous trial overlaps them.

    Parameters
    ----------
    events
        The onset in seconds and the name of each event, in time order.
    sfreq
        The sampling frequency in Hz. Times are compared in whole samples.
    """
    samples = [round(onset * sfreq) for onset, _ in events]
    names = [name for _, name in events]
    reactions = {
        index: (samples[index + 1] - samples[index]) / sfreq
        for index, name in enumerate(names[:-1])
        if name.startswith("drift") and names[index + 1] == "response_start"
    }
    reactions = {index: time for index, time in reactions.items() if time >= _MIN_REACTION_SECONDS}
    if len(reactions) < 2:
        return []
    baseline = quantiles(reactions.values(), n=20, method="inclusive")[0]
    intervals = []
    for index, reaction in reactions.items():
        start = samples[index] - round(_WINDOW_SECONDS * sfreq)
        previous = (samples[index - 1], names[index - 1]) if index else (0, "response_end")
        # After any other event, the driver may still be steering.
        if previous[0] > start or previous[1] != "response_end":
            continue
        recent_start = samples[index] - _RECENT_SECONDS * sfreq
        recent = [t for i, t in reactions.items() if i < index and samples[i] >= recent_start]
        state = _classify_trial(reaction / baseline, fmean(recent) / baseline) if recent else None
        labels = {"fatigue": state, "reaction_time": reaction}
        intervals.append(RatedInterval(start / sfreq, _WINDOW_SECONDS, labels))
    return intervals


def _classify_trial(trial_ratio: float, recent_ratio: float) -> int | None:
    if max(trial_ratio, recent_ratio) < _ALERT_RATIO:
        return 0
    return 1 if min(trial_ratio, recent_ratio) > _DROWSY_RATIO else None


def label_recording(raw: BaseRaw, path: Path, expected_codes: str) -> RatedRecording:
    """Label a recording that has annotations named as `EVENT_NAMES`."""
    relevant = (*EVENT_NAMES, BAD_TIME_JUMP)
    events = [(onset, name) for onset, _, name in list_annotations(raw) if name in relevant]
    if not (intervals := label_trials(events, raw.info["sfreq"])):
        raise EegdriveError(
            f"{path} has no usable lane drift (event {expected_codes}). "
            "`eegdrive fetch` gets the original recordings."
        )
    return RatedRecording(raw, intervals)


def build_plan(name: str, recordings: Sequence[PlannedRecording]) -> Plan:
    """Return the plan of recordings that `label_recording` labels."""
    return Plan(
        name=name,
        line_frequency=60,
        recordings=recordings,
        metadata=DatasetMetadata(scales=SCALES, window_seconds=_WINDOW_SECONDS),
        description=f"Each rated interval is the {_WINDOW_SECONDS} s before a lane drift. {_RULE}",
        tasks={DRIVE_TASK: "Keep a simulated car in its lane, steering back when it drifts."},
        kept_markers=EVENT_NAMES,
    )
