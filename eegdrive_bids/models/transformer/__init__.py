"""The paper's Transformer: network, kernels, training loop, estimator and checkpoints."""
