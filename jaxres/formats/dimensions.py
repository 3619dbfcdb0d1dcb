"""Networks for volumes, videos and signals, which have the names of those for images."""

import collections
import re

from jaxres.errors import UnrecognisedError
from jaxres.formats.common.reading import TensorFile

_KERNEL = re.compile(r"(^|[./_])(weights?|kernel|w|W)(:0)?$|/vars/0$")
_ATTENTION = re.compile(r"attn|attention|query|key|value", re.IGNORECASE)
_FEWEST = 3
_KINDS = {5: "a 3-D network, for volumes or videos", 3: "a 1-D network, for signals"}


def refuse_other_dimensions(file: TensorFile, label: str) -> None:
    """Refuses a file whose convolutions are not those of images. `label` names it."""
    kernels = collections.defaultdict(list)
    for name, entry in file.entries.items():
        if _KERNEL.search(name) and not _ATTENTION.search(name):
            kernels[len(entry.shape)].append(name)
    for rank, kind in _KINDS.items():
        if len(kernels[rank]) >= _FEWEST and not kernels[4]:
            first = kernels[rank][0]
            raise UnrecognisedError(
                f"{label} is {kind}: {first} has the shape {file.entries[first].shape}. jaxres builds networks "
                "for 2-D images. `jaxres inspect --tensors` lists its tensors, and jaxres.read_tensors reads them."
            )
