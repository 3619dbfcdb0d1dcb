"""A tensor that is read only when it is needed. It imports no JAX, so that reading a file does not."""

import contextlib
import dataclasses
import importlib
from collections.abc import Callable
from typing import Any

import numpy as np


@dataclasses.dataclass(frozen=True)
class Entry:
    """One tensor, whose shape and dtype are known without reading it."""

    shape: tuple[int, ...]
    dtype: Any
    read: Callable[[], Any]

    @classmethod
    def of(cls, leaf: Any) -> "Entry":
        """The entry of a value in memory."""
        array = leaf if hasattr(leaf, "dtype") else np.asarray(leaf)
        return cls(tuple(array.shape), array.dtype, lambda: leaf)

    def transposed(self, axes: tuple[int, ...]) -> "Entry":
        """The entry with its axes in another order."""
        return Entry(
            tuple(self.shape[axis] for axis in axes), self.dtype, lambda: self.read().transpose(axes)
        )

    def reshaped(self, shape: tuple[int, ...]) -> "Entry":
        """The entry with another shape of the same size."""
        return Entry(shape, self.dtype, lambda: self.read().reshape(shape))


def dtype_of(name: Any) -> np.dtype:
    """As `np.dtype`, which knows bfloat16 and the 8-bit floats only after a slow import."""
    with contextlib.suppress(TypeError):
        return np.dtype(name)
    importlib.import_module("ml_dtypes")
    return np.dtype(name)
