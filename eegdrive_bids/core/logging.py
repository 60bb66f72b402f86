"""The package's logger, and suppression of MNE's."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

#: ``warning`` reaches Python and command-line users; ``info`` only the command line.
logger = logging.getLogger("eegdrive_bids")
_MNE_LOG_LOCK = threading.RLock()


@contextmanager
def silence_mne() -> Iterator[None]:
    """Silence MNE. Its log level is global, so a lock serializes setting and restoring it."""
    import mne

    with _MNE_LOG_LOCK, mne.use_log_level("error"):
        yield
