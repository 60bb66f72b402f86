"""Errors, files, the cache, threads, and the rules for channels, annotations and scales."""
