"""Standard channel names, which channels are scalp EEG, and the paper's montage."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache
from typing import Any

from eegdrive_bids.core.errors import EegdriveError

PAPER_CHANNELS = tuple("Fp1 Fp2 F7 F3 Fz F4 F8 T7 C3 Cz C4 T8 P7 P3 Pz P4 P8 O1 O2 Fpz".split())  # noqa: SIM905
REGIONS = {
    "prefrontal": ("Fp1", "Fp2", "Fpz"),
    "frontal": ("F3", "F4", "Fz", "F7", "F8"),
    "central": ("C3", "C4", "Cz"),
    "temporal": ("T7", "T8"),
    "parietal": ("P3", "P4", "Pz", "P7", "P8"),
    "occipital": ("O1", "O2"),
}

_OLD_NAMES = {"t3": "t7", "t4": "t8", "t5": "p7", "t6": "p8"}
_AFFIX_PATTERN = re.compile(r"^eeg[\s_:.-]+|[\s_-]+(ref|le|avg|a1|a2|m1|m2|a1a2)$|\.+$")
_EAR_REFERENCES = {"A1", "A2", "M1", "M2"}
#: Scalp electrodes whose names give no template position.
_UNPOSITIONED_PATTERN = re.compile(r"ext|cb[12]|(ch|eeg|e)[ _]?\d+", re.IGNORECASE)
_TYPES_BY_KEYWORD = {"ecg": "ecg", "ekg": "ecg", "eog": "eog", "emg": "emg"}
_TRIGGER_PATTERN = re.compile(
    r"(trig(ger)?s?|trg|markers?|mkr|events?|status|stim?)[ _]?\d*|marker_?(valueint|hardware)",
    re.IGNORECASE,
)
#: Counters, clocks, batteries, quality indicators, motion and other sensors, and external inputs.
_AUXILIARY_PATTERN = re.compile(
    r"count|batt|time|sample|packe?[ta]|index|valid|interpol|quality|imped|marker|trig|accel|gyr"
    r"|(?<![a-z])(acc?[xyz]?|mag[xyz]?|aux|bip|cq|eq|rawcq|cnt|bat|mot|gsr|eda|erg|resp|plet|pleth"
    r"|ppg|pulse|hr|spo|temp|temperature|photo|sensor|analog|digital|audio|[xyz]_dir)(?![a-z])"
    r"|^(exg|ext|ex|dc)[ _]?\d|^([xyz]|v?ref|gnd|cms|drl)$",
    re.IGNORECASE,
)


@cache
def get_standard_montage() -> Any:
    """Return MNE's template positions of the 10-05 system, which includes the 10-20 system."""
    from mne.channels import make_standard_montage

    return make_standard_montage("colin27_1005")


@cache
def _get_standard_names() -> dict[str, str]:
    return {name.casefold(): name for name in get_standard_montage().ch_names}


def normalize_channel_name(name: str) -> str:
    """Return a position's standard name (``EEG FP1-REF`` is Fp1, T3 is T7), or else ``name``."""
    key = _AFFIX_PATTERN.sub("", name.strip().casefold())
    standard_name = _get_standard_names().get(_OLD_NAMES.get(key, key))
    # "A2-A1" is a derivation between the ears, not the position A2.
    if standard_name is None or (standard_name in _EAR_REFERENCES and "-" in name):
        return name.strip()
    return standard_name


def is_scalp_channel(name: str) -> bool:
    """Return whether a normalized name is a template position other than an ear reference."""
    return _get_standard_names().get(name.casefold()) == name and name not in _EAR_REFERENCES


def has_positions(names: Iterable[str]) -> bool:
    """Return whether all of these channels have a template position."""
    return all(map(is_scalp_channel, names))


def list_positioned_channels(names: Collection[str]) -> list[str]:
    """List the normalized names that are template positions, given all of a cap's ``names``.

    BioSemi numbers its electrodes from A1 to H32. Its C3 or F7 is not the 10-20 position.
    """
    is_numbered = sum(bool(re.fullmatch(r"A([3-9]|\d\d)|[BDGH]\d+", name)) for name in names) > 1
    return [
        name
        for name in names
        if is_scalp_channel(name) and not (is_numbered and re.fullmatch(r"[CF]\d+", name))
    ]


def check_common_labels(channels: Mapping[str, Collection[str]]) -> None:
    """Reject recordings, by name, in which the same channel name means different positions."""
    positioned: dict[str, str] = {}
    numbered: dict[str, str] = {}
    for names, recording in {tuple(names): key for key, names in channels.items()}.items():
        positions = list_positioned_channels(names)
        for name in filter(is_scalp_channel, names):
            (positioned if name in positions else numbered)[name] = recording
    if name := min(positioned.keys() & numbered.keys(), default=""):
        raise EegdriveError(
            f"{name} is a 10-20 position in {positioned[name]}, but an electrode number of "
            f"another cap in {numbered[name]}. Select the subjects of one cap."
        )


def infer_channel_types(names: Sequence[str], file_types: Sequence[str]) -> list[str]:
    """Return MNE's channel types from normalized names, since most formats type all as EEG."""

    def infer_type(name: str, file_type: str) -> str:
        if is_scalp_channel(name) and file_type in ("eeg", "misc"):
            return "eeg"
        if _TRIGGER_PATTERN.fullmatch(name):
            return "stim"
        if file_type != "eeg":
            return file_type
        for keyword, channel_type in _TYPES_BY_KEYWORD.items():
            if keyword in name.casefold():
                return channel_type
        if _UNPOSITIONED_PATTERN.fullmatch(name):
            return "eeg"
        return "misc" if _AUXILIARY_PATTERN.search(name) else ""

    types = list(map(infer_type, names, file_types, strict=True))
    # Unknown names are a cap's own labels, unless electrode names are at least as frequent.
    has_own_labels = types.count("") > types.count("eeg")
    return [name or ("eeg" if has_own_labels else "misc") for name in types]


@cache
def map_scalp_channels(names: tuple[str, ...]) -> dict[str, str]:
    """Select the scalp channels among EEG channels, and map their normalized names to ``names``.

    If most names are not of the 10-05 system (E1, B12, Ch3), all but auxiliary inputs are selected.
    """
    normalized = {name: normalize_channel_name(name) for name in names}
    scalp_names = [name for name in names if is_scalp_channel(normalized[name])]
    if 2 * len(list_positioned_channels(normalized.values())) < len(names):
        types = infer_channel_types(list(normalized.values()), ["eeg"] * len(names))
        electrodes = [name for index, name in enumerate(names) if types[index] == "eeg"]
        return {name: name for name in sort_channels(electrodes or names)}
    mapping: dict[str, str] = {}
    for name in scalp_names:
        if (duplicate := mapping.setdefault(normalized[name], name)) != name:
            raise EegdriveError(
                f"Channels {duplicate!r} and {name!r} are both at {normalized[name]}. "
                "Rename one, or give it another type than EEG."
            )
    return {name: mapping[name] for name in sort_channels(mapping)}


def sort_channels(names: Iterable[str]) -> tuple[str, ...]:
    """Sort channels: the paper's first, in its order, then the others by letter and number."""

    def get_sort_key(name: str) -> tuple[int, str, str]:
        index = PAPER_CHANNELS.index(name) if name in PAPER_CHANNELS else len(PAPER_CHANNELS)
        return index, re.sub(r"\d+", lambda digits: digits[0].zfill(6), name), name

    return tuple(sorted(names, key=get_sort_key))
