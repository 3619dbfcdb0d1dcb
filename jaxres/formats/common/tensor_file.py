"""What a reader returns."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxres.entry import Entry

_TO_FLAX = {4: (2, 3, 1, 0), 2: (1, 0)}


@dataclasses.dataclass(frozen=True)
class TensorFile:
    """A checkpoint's tensors under their own names and in their own axis order.

    Attributes:
        format: the format's name, for the user.
        outputs_first: whether the format keeps kernels as OIHW and [out, in], as PyTorch does.
        graph: the format's own description of the network, if the file has one, for `<format>/translator.py`.
        config: the `config.json` beside it, if any.
        processor: the `preprocessor_config.json` beside it, if any.
        lacking: why the values cannot be read, if that is plain without reading them.
    """

    format: str
    entries: Mapping[str, Entry]
    outputs_first: bool
    graph: Any = None
    config: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    processor: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    lacking: str = ""

    def kernel(self, name: str) -> Entry:
        """A convolution's or dense layer's kernel as HWIO or [in, out]."""
        entry = self.entries[name]
        axes = _TO_FLAX.get(len(entry.shape)) if self.outputs_first else None
        return entry.transposed(axes) if axes else entry
