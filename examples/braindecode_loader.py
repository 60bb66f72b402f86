"""The loader with braindecode's training loop: ``python examples/braindecode_loader.py bids``."""

import sys

import numpy as np
from braindecode import EEGClassifier
from sklearn.metrics import balanced_accuracy_score

from eegdrive_bids import load_windows

windows = load_windows(sys.argv[1], target="cognitive_load")
subjects = windows.description["subject"]
held_out = (subjects == subjects.iloc[0]).to_numpy()
splits = windows.split(
    {"train": np.flatnonzero(~held_out).tolist(), "test": np.flatnonzero(held_out).tolist()}
)

channels, samples = windows[0][0].shape
classifier = EEGClassifier(
    "EEGNet",
    module__n_chans=channels,
    module__n_times=samples,
    module__n_outputs=2,
    classes=[0, 1],
    train_split=None,
    batch_size=16,  # with fewer windows than one batch, EEGClassifier would train on none
    max_epochs=1,  # far too few to learn: raise it for real use
)
classifier.fit(splits["train"], y=None)

y_true = splits["test"].get_metadata()["target"]
print("balanced_accuracy", balanced_accuracy_score(y_true, classifier.predict(splits["test"])))
