"""How layers are computed. Options belong to one application of a network and are never stored."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp

from jaxres.kernels import machine


@dataclasses.dataclass(frozen=True)
class Options:
    """The defaults give plain operations, under which every JAX transformation works.

    Attributes:
        platform: use this backend's lowerings, such as "cpu".
        custom_gradients: also use lowerings that support only first-order reverse mode.
        kernels: on a CPU, use `jaxres.kernels` where it runs. The same limit holds.
        halves: the kernels round the factors of convolutions to bfloat16. Maps stay float32.
        axis: the name of the device axis that the batch is split over.
        sync_norms: take batch statistics over all of `axis`.
        frozen_norms: paths of batch norms that use their running statistics even in training.
        settled: paths of layers that are not trained and read nothing that is, so no gradient reaches them.
        momentum_cap: an upper bound on every batch norm's momentum; may be a traced scalar.
    """

    platform: str | None = None
    custom_gradients: bool = False
    kernels: bool = False
    halves: bool = False
    axis: str | None = None
    sync_norms: bool = False
    frozen_norms: frozenset[str] = frozenset()
    settled: frozenset[str] = frozenset()
    momentum_cap: Any = None

    @property
    def norm_axis(self) -> str | None:
        """The axis over which batch statistics are shared, if they are."""
        return self.axis if self.sync_norms else None

    def on_kernels(self, x: Any, narrow: bool = False) -> bool:
        """Whether a layer with this input runs on the kernels. With `narrow`, it also takes 16-bit floats."""
        dtypes = (jnp.float32, jnp.bfloat16, jnp.float16) if narrow else (jnp.float32,)
        wanted = self.kernels and self.platform == "cpu"
        return bool(wanted and x.dtype in dtypes and x.size and machine.instructions())

    def in_precision(self, precision: str) -> tuple["Options", Any]:
        """The options and the dtype of the input that make a network compute in a precision."""
        if precision == "bfloat16" and self.kernels and self.platform == "cpu" and machine.has_bfloat16():
            return dataclasses.replace(self, halves=True), jnp.float32
        return self, jnp.dtype(precision)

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
