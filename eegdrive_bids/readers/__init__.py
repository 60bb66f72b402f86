"""Read one recording file into an ``mne.io.Raw``."""
