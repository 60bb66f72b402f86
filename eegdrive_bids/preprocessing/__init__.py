"""Array operations from unfiltered EEG to model inputs."""
