"""Protocols, prediction tasks, fitting, statistics and stored results."""
