"""seed and seed-iv: EEG while watching emotional films (SJTU BCMI), the paper's pretraining sets.

The files hold the clips without the pauses between them, so each clip becomes a recording.
"""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from eegdrive_bids.bids.metadata import DatasetMetadata
from eegdrive_bids.catalog.base import (
    NO_REDISTRIBUTION,
    CatalogEntry,
    build_eeg_raw,
    find_files,
    report_unreadable,
)
from eegdrive_bids.convert.plan import Plan, PlannedRecording, RatedInterval, RatedRecording
from eegdrive_bids.core.errors import EegdriveError
from eegdrive_bids.core.scales import Scale

_SFREQ = 200
_CHANNELS = """
    FP1 FPZ FP2 AF3 AF4 F7 F5 F3 F1 FZ F2 F4 F6 F8 FT7 FC5 FC3 FC1 FCZ FC2 FC4 FC6 FT8 T7 C5 C3 C1
    CZ C2 C4 C6 T8 TP7 CP5 CP3 CP1 CPZ CP2 CP4 CP6 TP8 P7 P5 P3 P1 PZ P2 P4 P6 P8 PO7 PO5 PO3 POZ
    PO4 PO6 PO8 CB1 O1 OZ O2 CB2
""".split()  # noqa: SIM905
#: One hour. Clips last about 4 minutes.
_MAX_SAMPLES = 3600 * _SFREQ
_SEED_PATTERN = re.compile(r"Preprocessed_EEG/(?P<subject>\d+)_\d{8}\.mat")
_SEED_IV_PATTERN = re.compile(r"eeg_raw_data/(?P<session>[123])/(?P<subject>\d+)_\d+\.mat")
_SEED_EMOTIONS = {-1: "negative", 0: "neutral", 1: "positive"}
_SEED_IV_EMOTIONS = ("neutral", "sad", "fear", "happy")
_SEED_IV_CLIPS = {
    1: "123020010121112322330303",
    2: "213002023323201121030131",
    3: "122133311210233023002010",
}
_VALENCE_BY_EMOTION = {
    "negative": -1,
    "sad": -1,
    "fear": -1,
    "neutral": 0,
    "positive": 1,
    "happy": 1,
}
_VALENCE = Scale(
    min=-1,
    max=1,
    high_from=0,
    description="The valence of the emotion that the clip was chosen to evoke, not a self-report.",
    levels={value: emotion.title() for value, emotion in _SEED_EMOTIONS.items()},
)


def _read_clip(path: Path, clip: int, clip_count: int, valence: int) -> RatedRecording:
    from scipy.io import loadmat, whosmat

    with report_unreadable(path):
        variables = whosmat(path)
    # Keys start with the subject's initials, which must not enter the dataset.
    arrays = sorted(
        (int(match[1]), key, shape)
        for key, shape, _ in variables
        if (match := re.search(r"_eeg(\d+)$", key))
    )
    if [number for number, _, _ in arrays] != list(range(1, clip_count + 1)):
        raise EegdriveError(
            f"{path} must hold the {clip_count} arrays ..._eeg1 to ..._eeg{clip_count}, but has "
            f"{len(arrays)} with such names. Unpack or download it again."
        )
    _, key, shape = arrays[clip - 1]
    if len(shape) != 2 or shape[0] != len(_CHANNELS) or not 0 < shape[1] <= _MAX_SAMPLES:
        raise EegdriveError(
            f"{path}: clip {clip} has the shape {shape}, not {len(_CHANNELS)} channels by at most "
            f"{_MAX_SAMPLES:,} samples. This recipe needs the signals, not the extracted features."
        )
    with report_unreadable(path):
        microvolts = loadmat(path, variable_names=[key])[key]
    raw = build_eeg_raw(microvolts, _CHANNELS, _SFREQ, f"{path}, clip {clip}")
    return RatedRecording(raw, [RatedInterval(0, shape[1] / _SFREQ, {"valence": valence})])


def _plan_clips(
    path: Path, subject: str, session: int, emotions: Sequence[str]
) -> list[PlannedRecording]:
    return [
        PlannedRecording(
            subject=f"{int(subject):02}",
            session=str(session),
            task=emotion,
            run=clip,
            sources=(path,),
            read=partial(_read_clip, path, clip, len(emotions), _VALENCE_BY_EMOTION[emotion]),
            order=clip,
            session_order=session,
        )
        for clip, emotion in enumerate(emotions, 1)
    ]


def _build_plan(entry: CatalogEntry, recordings: list[PlannedRecording]) -> Plan:
    return Plan(
        name=entry.title,
        line_frequency=50,
        recordings=recordings,
        metadata=DatasetMetadata(scales={"valence": _VALENCE}),
        authors=("BCMI laboratory, Shanghai Jiao Tong University",),
        description="Each recording is one film clip; its run is its position in the session.",
        tasks={r.task: f"Watch a film clip of the class '{r.task}'." for r in recordings},
    )


def _read_seed_emotions(path: Path) -> list[str]:
    from scipy.io import loadmat

    if not path.is_file():
        raise EegdriveError(f"{path} is missing. Copy it there from the SEED download.")
    with report_unreadable(path):
        labels = loadmat(path, variable_names=["label"]).get("label")
    values = [] if labels is None else labels.ravel().tolist()
    if not values or any(value not in _SEED_EMOTIONS for value in values):
        raise EegdriveError(
            f"{path} must hold `label`, with -1, 0 or 1 for each clip, but has {values!s:.80}. "
            "Copy it there again from the SEED download."
        )
    return [_SEED_EMOTIONS[value] for value in values]


def _plan_seed(source: Path) -> Plan:
    files = find_files(source, _SEED_PATTERN, "Preprocessed_EEG/1_20131027.mat")
    emotions = _read_seed_emotions(next(iter(files)).with_name("label.mat"))
    recordings = []
    for subject in sorted({match["subject"] for match in files.values()}):
        # Names differ only by their date, so they are in the order of the sessions.
        session_paths = [path for path, match in files.items() if match["subject"] == subject]
        for session, path in enumerate(session_paths, 1):
            recordings += _plan_clips(path, subject, session, emotions)
    return _build_plan(SEED, recordings)


def _plan_seed_iv(source: Path) -> Plan:
    files = find_files(source, _SEED_IV_PATTERN, "eeg_raw_data/1/1_20160518.mat")
    recordings = []
    for path, match in files.items():
        session = int(match["session"])
        emotions = [_SEED_IV_EMOTIONS[int(code)] for code in _SEED_IV_CLIPS[session]]
        recordings += _plan_clips(path, match["subject"], session, emotions)
    return _build_plan(SEED_IV, recordings)


_LICENSE = f"By agreement with SJTU BCMI; {NO_REDISTRIBUTION}"
_ACCESS = "Apply at https://bcmi.sjtu.edu.cn/home/seed/downloads.html, and unpack the download."

SEED = CatalogEntry(
    name="seed",
    title="SEED: EEG while watching emotional films",
    license=_LICENSE,
    citation="Zheng and Lu 2015, IEEE TAMD 7(3), doi:10.1109/TAMD.2015.2431497",
    size="15 subjects, 3 sessions of 15 clips, 62 channels",
    targets=("valence",),
    access=_ACCESS,
    subject_count=15,
    build_plan=_plan_seed,
)
SEED_IV = CatalogEntry(
    name="seed-iv",
    title="SEED-IV: EEG while watching films of four emotions",
    license=_LICENSE,
    citation="Zheng et al. 2018, EmotionMeter, IEEE Transactions on Cybernetics 49(3)",
    size="15 subjects, 3 sessions of 24 clips, 62 channels",
    targets=("valence",),
    access=_ACCESS,
    subject_count=15,
    build_plan=_plan_seed_iv,
)
