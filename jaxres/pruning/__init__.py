"""Pruning, on models in memory: scoring channels, choosing them, cutting them, and mending what is left."""
