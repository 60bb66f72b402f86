"""Built-in models, adapters for plug-ins, model fingerprints and bundles."""
