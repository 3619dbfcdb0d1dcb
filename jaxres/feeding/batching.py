"""What a phase's batches hold, whichever way their images come, and the changes that are made on the devices."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxres.data.augment import Augmentation
from jaxres.data.loader import Batch, Shard
from jaxres.data.mixing import Mixing
from jaxres.preprocessing import Preprocessing
from jaxres.training.parallel import Block, Parallel

_IMAGES_AT_ONCE = 64


@dataclasses.dataclass(frozen=True)
class Batching:
    """A position is an image's place in the row of all that a run trains on, over all hosts.

    Attributes:
        batch_size: the images of a pass, on all hosts.
        steps: in a block.
    """

    augmentation: Augmentation
    mixing: Mixing
    preprocessing: Preprocessing
    seed: int
    batch_size: int
    passes: int = 1
    steps: int = 1
    shard: Shard = dataclasses.field(default_factory=Shard)
    parallel: Parallel = dataclasses.field(default_factory=Parallel)

    @property
    def fill(self) -> np.ndarray:
        """See `Augmentation.fill`."""
        return self.augmentation.fill(self.preprocessing)

    @property
    def has_masks(self) -> bool:
        """Whether each image carries its label as a last band."""
        return bool(self.augmentation.scales)

    def positions(self, step: int) -> np.ndarray:
        """This host's, of the block that begins at a step: devices x steps x passes x images."""
        every = step * self.passes * self.batch_size + np.arange(self.steps * self.passes * self.batch_size)
        own = every.reshape(self.steps * self.passes, self.shard.hosts, -1)[:, self.shard.host]
        return np.ascontiguousarray(self.parallel.shard_steps(own.ravel(), self.steps, self.passes))

    def labelled(self, crops: Any, labels: Any) -> Batch:
        """A batch, from crops as they were cut."""
        return (
            {"image": crops[..., :-1], "label": crops[..., -1]}
            if self.has_masks
            else {"image": crops, "label": labels}
        )

    def draw(self, positions: np.ndarray, size: tuple[int, int] | None = None) -> dict[str, Any]:
        """What `block` needs for crops at these positions. It is empty if they stay as they were cut."""
        drawn = self.augmentation.draw(self.seed, positions.ravel())
        if self.mixing:
            drawn["mix"] = self.mixing.draw(self.seed, positions.ravel(), size or self.augmentation.size)
        return laid_out(drawn, positions)

    def block(self, batch: Batch, drawn: dict[str, Any], steps: int) -> Block:
        """Crops on the devices, after their changes. Call it on the loop's thread, so all devices keep one order."""
        return Block(self.change(batch, drawn) if drawn else batch, steps)

    def _changed(self, batch: Batch, drawn: dict[str, Any]) -> Batch:
        """On one device: its part of a block after the changes of colour, erasing and mixing.

        Mixing adds each image's `partner` label, and its own `share`.
        """
        if drawn.keys() - {"mix"}:
            batch = batch | {"image": each_image(self.augmentation.recoloured, batch["image"], drawn)}
        if self.mixing:
            partners = jax.tree.map(self._partners, batch)
            images = each_image(self.mixing, batch["image"], partners["image"], drawn["mix"])
            batch = batch | {"image": images, "partner": partners["label"], "share": drawn["mix"]["share"]}
        return batch

    @functools.cached_property
    def change(self) -> Any:
        """The program that makes the changes."""
        return self.parallel.map_locally(self._changed)

    def _partners(self, rows: jax.Array) -> jax.Array:
        """Each row's neighbour. It is on the next device only if each has an odd number of them."""
        count = rows.shape[2]
        if count % 2 == 0:
            return rows[:, :, np.arange(count) ^ 1]
        own = jax.lax.axis_index(self.parallel.axis) * count + np.arange(count)
        return jax.lax.all_gather(rows, self.parallel.axis, axis=2, tiled=True)[:, :, own ^ 1]


def laid_out(rows: Any, positions: np.ndarray) -> Any:
    """Arrays with a row for each position, in the positions' shape."""
    return jax.tree.map(lambda x: x.reshape(*positions.shape, *x.shape[1:]), rows)


def each_image(function: Callable[..., jax.Array], *arguments: Any, together: bool = False) -> jax.Array:
    """Maps over steps x passes x images. Unless `together`, a CPU takes one at a time, and skips branches."""
    shape = jax.tree.leaves(arguments)[0].shape[:3]
    rows = jax.tree.map(lambda x: x.reshape(-1, *x.shape[3:]), arguments)
    found: jax.Array = jax.lax.map(
        lambda row: function(*row), rows, batch_size=math.prod(shape) if together else _images_at_once()
    )
    return found.reshape(*shape, *found.shape[1:])


def _images_at_once() -> int | None:
    return None if jax.default_backend() == "cpu" else _IMAGES_AT_ONCE
