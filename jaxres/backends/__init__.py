"""What depends on the hardware: the lowering of each backend, and its settings for the whole process."""

import contextlib
import importlib.metadata
import importlib.util
import os
import platform
import re
import weakref
from collections.abc import Callable
from typing import Any

import jax

from jaxres.backends.cpu import memory
from jaxres.backends.cpu.kernels import machine
from jaxres.backends.cpu.lowering import Kernels
from jaxres.backends.cpu.xla import Xla
from jaxres.layers.lowering import Lowering

_NO_TENSOR_CORES = re.compile(r"GTX 16|\bMX\d|\bT\d{3,4}\b")
"""The cards of compute capability 7.5 that lack them, such as the GTX 1660, the MX450 and the T1000."""


class Accelerator(Lowering):
    """A GPU or a TPU, on which XLA's own operations are fast."""

    def resolve_precision(self, precision: str) -> str:
        """Replaces "auto" with the best type that the device has matrix units for."""
        if precision != "auto":
            return precision
        device = jax.local_devices()[0]
        # CUDA's is like "7.5". ROCm's is like "gfx90a", and its cards stay in float32.
        cuda = re.fullmatch(r"(\d+)\.\d+", str(getattr(device, "compute_capability", "")))
        generation = int(cuda[1]) if cuda else 0
        if device.platform == "tpu" or generation >= 8:
            return "bfloat16"
        return "float16" if generation == 7 and not _NO_TENSOR_CORES.search(device.device_kind) else "float32"


def lowering(custom_gradients: bool = False, kernels: bool = False) -> Lowering:
    """The current backend's lowering. With the defaults, every JAX transformation works.

    Args:
        custom_gradients: allow operations that support only first-order reverse mode.
        kernels: allow code that XLA did not compile. The same limit holds, and it has no rule for sharding.
    """
    if jax.default_backend() != "cpu":
        return Accelerator()
    return Kernels(custom_gradients) if kernels and machine.instructions() else Xla(custom_gradients)


def eager_lowering(arrays: Any) -> Lowering:
    """The fastest lowering for inference on these arrays. If they are traced or sharded, it is JAX's operations."""
    leaves = [leaf for leaf in jax.tree.leaves((arrays, jax.device_put(0))) if isinstance(leaf, jax.Array)]
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)
    return lowering(kernels=not traced and all([d.platform for d in x.devices()] == ["cpu"] for x in leaves))


def wait_on_cpu(result: Any) -> None:
    """Keeps a CPU to one call at a time, while an accelerator's calls queue.

    A queued call takes its working memory before the last has freed its own, and with many of them several
    CPU devices can deadlock.
    """
    if jax.default_backend() == "cpu":
        jax.block_until_ready(result)


def reusing_memory() -> contextlib.AbstractContextManager[Callable[[], None]]:
    """On a CPU, lets each step of the block reuse the last one's memory. It gives a function to call before each.

    Blocks may nest or overlap, and the last to end undoes the settings. It starts JAX's backend.
    """
    if jax.default_backend() == "cpu" and platform.libc_ver()[0] == "glibc":
        return memory.keeping_freed()
    return contextlib.nullcontext(lambda: None)


def reuse_memory_while_alive(owner: object) -> Callable[[], None]:
    """As `reusing_memory`, until `owner` is collected. It is for a step that the user's own loop calls."""
    stack = contextlib.ExitStack()
    weakref.finalize(owner, stack.close)
    return stack.enter_context(reusing_memory())


def prepare_process() -> None:
    """Makes the settings that must precede JAX's first computation and cannot be undone. It starts no backend."""
    if _will_use_cpu() and platform.libc_ver()[0] == "glibc":
        memory.share_one_heap()


def _will_use_cpu() -> bool:
    if platforms := jax.config.values["jax_platforms"]:
        return platforms.split(",")[0] == "cpu"
    return not (  # The places where JAX looks for an accelerator's plugin.
        any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))
        or any(map(os.environ.get, ("PJRT_NAMES_AND_LIBRARY_PATHS", "TPU_LIBRARY_PATH")))
        or importlib.metadata.entry_points(group="jax_plugins")
    )
