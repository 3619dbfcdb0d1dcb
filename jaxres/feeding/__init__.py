"""Bringing batches to the devices: from a set that stays on them, from one that streams, or from an iterator."""
