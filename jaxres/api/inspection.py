"""What a checkpoint holds, without reading its tensors."""

import dataclasses
from typing import Any

from jaxres import files, paths
from jaxres.assumptions import ONE_LOGIT
from jaxres.formats.source import open_source
from jaxres.graph import weights
from jaxres.settings import Hints
from jaxres.tasks import one_logit


def inspect(location: files.Location, hints: Hints) -> dict[str, Any]:
    """The facts that `jaxres inspect` prints."""
    source = open_source(location, hints)
    graph, preprocessing, stored = source.graph, source.bundle.preprocessing, source.stored.entries
    facts: dict[str, Any] = {
        "format": source.format,
        "tensors": len(stored),
        "entries": [
            {"name": name, "shape": list(stored[name].shape), "dtype": str(stored[name].dtype)}
            for name in sorted(stored, key=paths.natural_order)
        ],
    }
    facts |= {"lacking": source.lacking} if source.lacking else {}
    if graph is None or preprocessing is None:
        return facts | {"problem": source.problem}
    facts |= {"heads": list(map(dataclasses.asdict, source.bundle.heads))} if source.bundle.heads else {}
    facts |= {"advice": source.advice} if source.advice else {}
    classes = source.bundle.classes or [str(index) for index in range(graph.classes)]
    if ONE_LOGIT in source.grounds():
        classes = one_logit.names(source.bundle.classes) or ["0", "1"]
    parts = weights.parts(graph, preprocessing.size)
    return facts | {
        "dialect": source.dialect,
        "params": sum(part["params"] for part in parts),
        "macs": weights.count_macs(graph, preprocessing.size),
        "classes": classes,
        "input": str(preprocessing),
        "assumptions": list(map(dataclasses.asdict, source.grounds())),
        "unused": list(source.unused),
        "parts": parts,
    }
