"""The network in the metadata of a safetensors file that jaxres exported."""

import json
from typing import Any

from jaxres.errors import JaxresError, brief
from jaxres.formats import metadata
from jaxres.formats.common import assemble
from jaxres.formats.common.network import Network
from jaxres.formats.common.reading import TensorFile
from jaxres.graph import weights
from jaxres.graph.graph import IMAGE, Graph
from jaxres.settings import Hints


def translate(file: TensorFile, hints: Hints) -> Network:
    """The graph, preprocessing and class names as they were exported."""
    try:
        return _network(file)
    except JaxresError:
        raise
    except Exception as error:  # A layer can fail in any way on settings that it was never meant to have.
        raise JaxresError(f"its metadata is not as jaxres writes it ({brief(error)})") from error


def _network(file: TensorFile) -> Network:
    def stated(key: str) -> Any:
        return json.loads(file.graph.get(key, "null"))

    conventions = metadata.conventions(file.graph)
    if conventions is None:
        raise ValueError("it states no version")
    graph, preprocessing = Graph.from_json(stated("jaxres_graph")), conventions.preprocessing
    if graph.inputs[IMAGE][-1] != preprocessing.bands or not graph.outputs:
        raise ValueError("the graph's input or output is wrong")
    graph.slice(graph.outputs)

    names = stated("jaxres_names") or {key: key for key in weights.declared(graph, preprocessing.size)}
    found = {
        key: file.kernel(name) if key.endswith("/kernel") else file.entries[name]
        for key, name in names.items()
        if name in file.entries
    }
    used = set(names.values())
    others = [name for name in file.entries if name not in used]
    return Network("jaxres", graph, assemble.check(graph, found, preprocessing.size), conventions, others)
