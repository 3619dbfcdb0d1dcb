"""Checkpoints of other tools: readers (bytes to named tensors) and dialects (names to a network)."""
