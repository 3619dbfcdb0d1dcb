"""Checking a reading of a checkpoint against what its batch norms stored in training.

`drawing` makes the images, `meter` runs a graph on them, `inputs` finds their scaling, and `search` the wiring.
"""
