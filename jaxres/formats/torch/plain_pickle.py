"""What `pickle.dump` writes, and `numpy.save` of a dict: arrays of numpy, JAX or PyTorch in any containers."""

import mmap
import re
from collections.abc import Mapping
from typing import Any

from jaxres import files
from jaxres.entry import Entry
from jaxres.formats.common.reading import Probe
from jaxres.formats.torch import containers, pickles
from jaxres.formats.torch.pickles import Inert
from jaxres.formats.torch.tensors import Storage

_PICKLE = re.compile(
    rb"\x80[\x02-\x05]|\(+[dl]p[01]\n|\(*[}\]]q[\x00\x01]|c[\w.]+\n\w+\n(p[01]\n|q[\x00\x01])"
)
_OBJECT_NPY = re.compile(rb"\x93NUMPY\x01\x00..\{'descr': '\|O'[^\n]*\n", re.DOTALL)
_WIDEST_WINDOW = 11


def recognises(probe: Probe) -> bool:
    """The first instructions of a container, in any protocol."""
    return bool(_PICKLE.match(probe.start) or _OBJECT_NPY.match(probe.start))


def read(path: files.Path) -> containers.Contents:
    """Outside `torch.save`, each of PyTorch's storages is pickled as the bytes of a whole legacy file."""
    storages: dict[int, tuple[Any, Storage]] = {}  # Holding the bytes keeps their id from being used again.

    def called(call: Inert) -> Any:
        if call.name != "torch.storage._load_from_bytes":
            return call
        data = call.args[0].args[0] if isinstance(call.args[0], Inert) else call.args[0]
        if id(data) not in storages:
            whole = data.encode("latin-1") if isinstance(data, str) else data
            storages[id(data)] = data, containers.lone_storage(whole)
        return storages[id(data)][1]

    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        header = _OBJECT_NPY.match(data[:4096])
        data.seek(header.end() if header else 0)
        root = pickles.load(data, len(data), called=called)
        if header and root.state[1] == ():  # The one object of an array without axes.
            (root,) = root.state[-1]
        return containers.Contents(root, len(data), len(data))


def has_outputs_first(entries: Mapping[str, Entry]) -> bool:
    """A pickle has no axis order. The kernels show on which side their windows are; failing that, the names."""

    def is_window(sides: tuple[int, ...]) -> bool:
        return sides[0] == sides[1] <= _WIDEST_WINDOW

    kernels = [entry.shape for entry in entries.values() if len(entry.shape) == 4]
    votes = sum(is_window(shape[2:]) - is_window(shape[:2]) for shape in kernels if shape[:3] != (1, 1, 1))
    return votes > 0 if votes else any(name.endswith(("weight", "_w")) for name in entries)
