"""The device axis. This is the only file that knows `jax.pmap`."""

import concurrent.futures
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxres.surgery import trees

_BUCKET_VALUES = 2**22


@functools.partial(jax.tree_util.register_dataclass, data_fields=["arrays"], meta_fields=["steps", "start"])
@dataclasses.dataclass(frozen=True)
class Block:
    """The batches of consecutive steps, on this host's devices.

    Attributes:
        arrays: a batch whose every leaf is devices x steps x passes x images x its own shape.
        steps: how many of those steps are meant. The rest are padding, so that all blocks have one shape.
        start: the first that is meant.
    """

    arrays: Any
    steps: int
    start: int = 0

    def cut(self, count: int) -> tuple["Block", "Block | None"]:
        """Its first steps, at most so many, and any others. Both share its arrays."""
        if count >= self.steps:
            return self, None
        return Block(self.arrays, count, self.start), Block(
            self.arrays, self.steps - count, self.start + count
        )


class FirstBatch(Mapping[str, Any]):
    """The batch of a block's first step, as the host would have it. An entry is fetched only if it is read."""

    def __init__(self, block: Block) -> None:
        self._block = block

    def __getitem__(self, name: str) -> Any:
        def rows(leaf: Any) -> np.ndarray:
            return np.asarray(leaf)[:, self._block.start].swapaxes(0, 1).reshape(-1, *leaf.shape[4:])

        return jax.tree.map(rows, self._block.arrays[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._block.arrays)

    def __len__(self) -> int:
        return len(self._block.arrays)


@dataclasses.dataclass(frozen=True)
class Parallel:
    """Data parallelism. All that enters or leaves a mapped function has a leading axis over this host's devices."""

    axis: str = "batch"

    def map(self, function: Callable[..., Any], donate_first: bool = False) -> Any:
        """The function, run on all devices of all hosts."""
        return jax.pmap(function, axis_name=self.axis, donate_argnums=(0,) if donate_first else ())

    def replicate(self, tree: Any) -> Any:
        """A copy of the tree on each local device. It shares no memory with the tree, so it can be donated."""
        devices, sharding = jax.local_devices(), self.sharding()

        def copies(leaf: Any) -> jax.Array:
            values = trees.to_numpy(leaf)[None]
            parts = [jax.device_put(values.copy(), device) for device in devices]
            array = jax.make_array_from_single_device_arrays(
                (len(devices), *values.shape[1:]), sharding, parts
            )
            return trees.like(leaf, array)

        return jax.tree.map(copies, tree)

    def abstract(self, tree: Any) -> Any:
        """The shapes that `replicate` would give a tree of arrays or shapes."""

        def shape(leaf: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(
                (jax.local_device_count(), *leaf.shape), leaf.dtype, sharding=sharding
            )

        sharding = self.sharding()
        return jax.tree.map(shape, jax.eval_shape(lambda own: own, tree))

    def fetch(self, tree: Any) -> Any:
        """The first device's values, copied to the host."""
        found = jax.device_get(jax.tree.map(_on_first_device, tree))
        return jax.tree.map(lambda leaf, values: trees.like(leaf, np.array(values[0])), tree, found)

    def snapshot(self, tree: Any) -> concurrent.futures.Future[Any]:
        """As `fetch`, without waiting. The device makes a copy for a thread to fetch, so the tree can be donated."""
        copies = jax.device_put(jax.tree.map(_on_first_device, tree), may_alias=False)

        def fetch() -> Any:
            found = jax.device_get(copies)
            return jax.tree.map(lambda leaf, values: trees.like(leaf, values[0, ...]), tree, found)

        thread = concurrent.futures.ThreadPoolExecutor(1, "jaxres-snapshot")
        fetched = thread.submit(fetch)
        thread.shutdown(wait=False)
        return fetched

    def shard(self, batch: Any, passes: int = 1) -> Any:
        """Cuts this host's arrays of `passes` consecutive batches into devices x passes x images."""
        count = jax.local_device_count()
        return jax.tree.map(lambda x: x.reshape(passes, count, -1, *x.shape[1:]).swapaxes(0, 1), batch)

    def shard_steps(self, rows: Any, steps: int, passes: int = 1) -> Any:
        """Cuts this host's rows of consecutive steps into devices x steps x passes x images."""
        count = jax.local_device_count()
        return jax.tree.map(
            lambda x: np.moveaxis(x.reshape(steps, passes, count, -1, *x.shape[1:]), 2, 0), rows
        )

    def place(self, tree: Any) -> Any:
        """Sends host arrays with a device axis to the devices. It does not wait for the copies."""
        return jax.device_put(tree, self.sharding())

    def sharding(self) -> NamedSharding:
        """That of an array with a device axis."""
        return NamedSharding(Mesh(np.array(jax.local_devices()), (self.axis,)), PartitionSpec(self.axis))

    def map_locally(self, function: Callable[..., Any], donate_first: bool = False) -> Any:
        """As `map`, over this host's devices alone, so that no other host need take part."""

        def on_one(*trees: Any) -> Any:
            return jax.tree.map(lambda x: x[None], function(*jax.tree.map(lambda x: x[0], trees)))

        sharding = self.sharding()
        mapped = jax.shard_map(
            on_one, mesh=sharding.mesh, in_specs=sharding.spec, out_specs=sharding.spec, check_vma=False
        )
        jitted = jax.jit(mapped, in_shardings=sharding, donate_argnums=(0,) if donate_first else ())
        return _Placing(jitted, self.place) if jax.process_count() > 1 else jitted

    def each(self, value: Any) -> np.ndarray:
        """A value for every local device."""
        return np.full((jax.local_device_count(), *np.shape(value)), value)

    def sum(self, tree: Any) -> Any:
        """Inside a mapped function: sums over all devices, in one exchange, as one for each leaf is slow."""
        leaves, structure = jax.tree.flatten(tree)
        if jax.lax.axis_size(self.axis) == 1 or not leaves:
            return tree
        joined = jax.lax.psum(
            jnp.concatenate([leaf.astype(jnp.float32).ravel() for leaf in leaves]), self.axis
        )
        parts = jnp.split(joined, np.cumsum([leaf.size for leaf in leaves])[:-1])
        return jax.tree.unflatten(
            structure, [p.reshape(x.shape).astype(x.dtype) for p, x in zip(parts, leaves, strict=True)]
        )

    def mean_in_buckets(self, arrays: Mapping[str, Any], rest: Any) -> tuple[dict[str, Any], Any]:
        """As `mean`, of arrays in the order in which they are computed, and of a small tree that goes last.

        Each exchange needs only its own bucket, so it can run while the later ones are computed.
        """
        means, bucket, size = dict[str, Any](), dict[str, Any](), 0
        for key, array in arrays.items():
            if size >= _BUCKET_VALUES:
                means |= self.mean(bucket)
                bucket, size = {}, 0
            bucket[key], size = array, size + array.size
        bucket, rest = self.mean((bucket, rest))
        return means | bucket, rest

    def mean(self, tree: Any) -> Any:
        """Inside a mapped function: means over all devices."""
        return jax.tree.map(lambda leaf: leaf / jax.lax.axis_size(self.axis), self.sum(tree))

    def gather(self, tree: Any) -> Any:
        """Inside a mapped function: every device's rows, in the order of the global batch."""
        return jax.lax.all_gather(tree, self.axis, tiled=True) if jax.lax.axis_size(self.axis) > 1 else tree


@dataclasses.dataclass(frozen=True)
class _Placing:
    """A jitted function that places numpy arguments itself, which JAX refuses to do with several hosts."""

    jitted: Any
    place: Callable[[Any], Any]

    def __call__(self, *trees: Any) -> Any:
        return self.jitted(*self._placed(trees))

    def lower(self, *trees: Any) -> Any:
        return self.jitted.lower(*self._placed(trees))

    def _placed(self, arguments: Any) -> Any:
        return jax.tree.map(lambda x: self.place(x) if isinstance(x, np.ndarray) else x, arguments)


def _on_first_device(leaf: jax.Array) -> jax.Array:
    return (jax.random.key_data(leaf) if trees.is_random_key(leaf) else leaf).addressable_data(0)
