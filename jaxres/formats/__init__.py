"""Checkpoints of other tools, with a folder for each framework.

A folder's `reader` turns bytes into named tensors, and `detect` chooses it. If the file carries its graph, the
`translator` beside it has `translate(file, hints)`, which gives a `Network`; otherwise one of the `dialects`
finds the network from the names. An `exporter` writes a model, and `exporters` chooses it.
"""
