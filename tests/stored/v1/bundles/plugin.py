"""The torch plug-in from which module.zip was trained."""

from torch import nn


def build_network(n_features, n_outputs):
    return nn.Sequential(nn.Flatten(), nn.Linear(n_features, 4), nn.ReLU(), nn.Linear(4, n_outputs))
