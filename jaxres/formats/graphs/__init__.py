"""Files that carry a graph. Each format has a module with `translate(file, hints)`, which gives a `Network`."""
