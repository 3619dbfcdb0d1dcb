"""The device axis. This is the only file that knows `jax.pmap`.

Everything that enters or leaves a mapped function has a leading axis over this host's devices.
"""

import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxres.surgery import trees

AXIS = "batch"


def mapped(function: Callable[..., Any], donate_first: bool = False) -> Any:
    """The function, run on all devices of all hosts."""
    return jax.pmap(function, axis_name=AXIS, donate_argnums=(0,) if donate_first else ())


def replicate(tree: Any) -> Any:
    """A copy of the tree on each local device. It shares no memory with the tree, so it can be donated."""
    devices = jax.local_devices()
    sharding = NamedSharding(Mesh(np.array(devices), (AXIS,)), PartitionSpec(AXIS))

    def copies(leaf: Any) -> jax.Array:
        values = trees.to_numpy(leaf)[None]
        parts = [jax.device_put(values.copy(), device) for device in devices]
        array = jax.make_array_from_single_device_arrays((len(devices), *values.shape[1:]), sharding, parts)
        return trees.like(leaf, array)

    return jax.tree.map(copies, tree)


def fetch(tree: Any) -> Any:
    """The first device's values, copied to the host."""

    def first(leaf: jax.Array) -> Any:
        values = jax.random.key_data(leaf) if trees.is_random_key(leaf) else leaf
        return trees.like(leaf, np.array(values.addressable_data(0)).reshape(values.shape[1:]))

    return jax.tree.map(first, tree)


def spread(batch: Any, passes: int = 1) -> Any:
    """Cuts this host's arrays of `passes` consecutive batches into devices x passes x images."""
    count = jax.local_device_count()
    return jax.tree.map(lambda x: x.reshape(passes, count, -1, *x.shape[1:]).swapaxes(0, 1), batch)


def each(value: Any) -> np.ndarray:
    """One scalar for every local device."""
    return np.full(jax.local_device_count(), value)


def total(tree: Any) -> Any:
    """Inside a mapped function: sums over all devices, in one exchange, as one for each leaf is slow."""
    if jax.lax.axis_size(AXIS) == 1:
        return tree
    leaves, structure = jax.tree.flatten(tree)
    joined = jax.lax.psum(jnp.concatenate([leaf.astype(jnp.float32).ravel() for leaf in leaves]), AXIS)
    parts = jnp.split(joined, np.cumsum([leaf.size for leaf in leaves])[:-1])
    return jax.tree.unflatten(
        structure, [p.reshape(x.shape).astype(x.dtype) for p, x in zip(parts, leaves, strict=True)]
    )


def mean(tree: Any) -> Any:
    """Inside a mapped function: means over all devices."""
    return jax.tree.map(lambda leaf: leaf / jax.lax.axis_size(AXIS), total(tree))


def joined(tree: Any) -> Any:
    """Inside a mapped function: every device's rows, in the order of the global batch."""
    return jax.lax.all_gather(tree, AXIS, tiled=True) if jax.lax.axis_size(AXIS) > 1 else tree


def index() -> jax.Array:
    """Inside a mapped function: this device's number."""
    return jax.lax.axis_index(AXIS)


def limit_gpu_memory(fraction: float) -> None:
    """Sets the share of each GPU's memory that JAX takes. JAX reads it once, before its first computation."""
    os.environ.pop("XLA_PYTHON_CLIENT_MEM_FRACTION", None)  # JAX refuses both names at once.
    os.environ["XLA_CLIENT_MEM_FRACTION"] = str(fraction)
