"""How layers are computed. Options belong to one application of a network and are never stored."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp

from jaxres.layers.lowering import Lowering


@dataclasses.dataclass(frozen=True)
class Options:
    """The defaults give plain operations, under which every JAX transformation works.

    Attributes:
        lowering: how operations are computed. `jaxres.backends.lowering` gives the current backend's.
        axis: the name of the device axis that the batch is split over.
        sync_norms: take batch statistics over all of `axis`.
        frozen_norms: paths of batch norms that use their running statistics even in training.
        frozen_layers: paths of layers that are not trained and read nothing that is, so no gradient reaches them.
        momentum_cap: an upper bound on every batch norm's momentum; may be a traced scalar.
    """

    lowering: Lowering = dataclasses.field(default_factory=Lowering)
    axis: str | None = None
    sync_norms: bool = False
    frozen_norms: frozenset[str] = frozenset()
    frozen_layers: frozenset[str] = frozenset()
    momentum_cap: Any = None

    @property
    def norm_axis(self) -> str | None:
        """The axis over which batch statistics are shared, if they are."""
        return self.axis if self.sync_norms else None

    def in_precision(self, precision: str) -> tuple["Options", Any]:
        """The options and the dtype of the input that make a network compute in a precision."""
        lowering, dtype = self.lowering.in_precision(precision)
        return dataclasses.replace(self, lowering=lowering), dtype

    def momentum(self, stated: float) -> Any:
        """The momentum to use for a batch norm that states its own."""
        return stated if self.momentum_cap is None else jnp.minimum(stated, self.momentum_cap)


_PLAIN = Options()
_current = contextvars.ContextVar("options", default=_PLAIN)


def current() -> Options:
    """The options in force."""
    return _current.get()


@contextlib.contextmanager
def using(options: Options) -> Iterator[None]:
    """Applies options to the layers called in the block.

    `jax.jit` does not key its cache on them, so enter this inside the function that is compiled.
    """
    token = _current.set(options)
    try:
        yield
    finally:
        _current.reset(token)
