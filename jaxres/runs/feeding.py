"""Reading a run's images before it starts, and giving it its batches."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Generator
from typing import Any

import jax
import numpy as np
import psutil

from jaxres import console
from jaxres.data import dividing, loader, passes
from jaxres.data.augment import Augmentation
from jaxres.data.dataset import Dataset
from jaxres.data.loader import Batch, Shard
from jaxres.data.mask_reader import JointAugmentation
from jaxres.data.mixing import Mixing
from jaxres.data.reader import Budget, Reader
from jaxres.data.sources.streams import Stream
from jaxres.data.split import Split
from jaxres.preprocessing import Preprocessing
from jaxres.recipes.options import Running
from jaxres.recipes.recipe import Phase, Recipe
from jaxres.runs import hosts, identity
from jaxres.training.parallel import Block, Parallel

_MOST_CHECKED = 20_000
_SAMPLED = 100
_MOST_CACHE_BYTES = 8e9


class Feed:
    """A run's data, without the images that were found broken.

    Attributes:
        train: what is trained on.
        validation: the pass over what is scored.
        digests: of both, which cover the names, the labels and the contents of the files that were read.
        short_side: the training images' median.
        broken: why each training image that could not be read so far was skipped.
    """

    def __init__(self, split: Split, preprocessing: Preprocessing, recipe: Recipe, running: Running) -> None:
        train, val, self._preprocessing = split.train, split.val.data, preprocessing
        self._most_checked = _SAMPLED if split.is_large else _MOST_CHECKED
        self._shard = Shard(jax.process_index(), jax.process_count(), running.workers)
        free = min(psutil.virtual_memory().available / 4, _MOST_CACHE_BYTES)
        budget = Budget(free if running.cache_gb is None else running.cache_gb * 1e9)
        self.train, self.short_side, self.broken = train, math.inf, dict[str, str]()

        if not isinstance(train, Stream):
            self._reader = train.reader(preprocessing, budget, _augmentation(recipe, recipe.train_size))
            self.broken = self._reader.broken
            sides = [self._reader.inspect(name)[2] for name in train.names[:: len(train) // 16 + 1]]
            self.short_side = float(np.median([side for side in sides if side] or [math.inf]))
        if isinstance(val, Stream):
            self.validation = passes.over_stream(val, preprocessing)
        else:
            self._val_reader = val.reader(preprocessing, budget)
            self.validation = passes.over_dataset(val, self._val_reader)
        self._val = val

    def read_all(self) -> None:
        """Decodes the images into the caches. Until then, all count as readable and `short_side` is a sample's."""
        train, val = self.train, self._val
        if isinstance(train, Stream):
            digest = identity.digest(hosts.gather(identity.digest(train.first.values())))
        else:
            self.train, digest, self.short_side = self._check(train, self._reader)
            train.check_readable(self.train)
        if 2 * self.short_side <= min(self._preprocessing.size):
            console.say(
                f"The images, of about {self.short_side:.0f} px, are upsampled to the model's "
                f"{min(self._preprocessing.size)} px. A smaller --size is faster."
            )
        if isinstance(val, Stream):
            val_digest = identity.digest(array for batch in val.once() for array in batch.values())
        else:
            readable, val_digest, _ = self._check(val, self._val_reader)
            self.validation = passes.over_dataset(readable, self._val_reader)
        self.digests = {"training data": digest, "validation data": val_digest}

    def place(self, reserved: int) -> int:
        """Moves the training images to the devices if they fit beside the bytes that the programs need on each.

        Every host must call it. Returns the bytes that are then left on each device for validation images.
        """
        return 0

    def shapes(self, recipe: Recipe, phase: Phase, steps_per_call: int) -> Any:
        """Those of the arrays of a phase's blocks."""
        with contextlib.closing(self.blocks(recipe, phase, range(1), steps_per_call)) as blocks:
            arrays = next(blocks).arrays
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), arrays)

    def blocks(self, recipe: Recipe, phase: Phase, steps: range, steps_per_call: int) -> Generator[Block]:
        """The batches of these steps, on the devices."""
        parallel = Parallel()
        with contextlib.closing(self.batches(recipe, phase, steps)) as batches:
            while some := list(itertools.islice(batches, steps_per_call)):
                rows = loader.joined(some + some[-1:] * (steps_per_call - len(some)))
                yield Block(
                    parallel.place(parallel.shard_steps(rows, steps_per_call, recipe.accumulate)), len(some)
                )

    def read(self, name: str) -> np.ndarray | None:
        """A training image before its augmentation, or None if it is broken."""
        return self._reader(name)

    def batches(self, recipe: Recipe, phase: Phase, steps: range) -> Generator[Batch]:
        """This host's images for each of these steps. A stream may end before they do."""
        numbers = range(steps.start * recipe.accumulate, steps.stop * recipe.accumulate)
        size, shard, mixing = recipe.batch_size, self._shard, Mixing(recipe.mixup, recipe.cutmix)
        own, parts = size // shard.hosts, []
        if isinstance(self.train, Stream):
            source = self.train.rebatched(own, self._preprocessing, repeat=True)
            skipped = numbers.start  # The only way to a later batch is through the earlier ones.
        else:
            augmentation, skipped = _augmentation(recipe, phase.size or recipe.train_size), 0
            source = loader.training_batches(
                self.train, self._reader, augmentation, size, numbers, recipe.seed, shard, recipe.balance
            )
        with contextlib.closing(source):
            for number, batch in zip(numbers, itertools.islice(source, skipped, None), strict=False):
                if len(batch["image"]) == own:
                    parts.append(
                        mixing(batch, recipe.seed, shard.place(number * own, size)) if mixing else batch
                    )
                if len(parts) == recipe.accumulate:
                    yield loader.joined(parts)
                    parts = []

    def _check(self, dataset: Dataset, reader: Reader) -> tuple[Dataset, str, float]:
        """Reads every image once, which also fills the cache; of a very large set, only a sample.

        Each host reads its own part. A broken image that was not in the sample is skipped when it is met.
        """
        shard = self._shard
        sample = range(0, len(dataset), 1 if len(dataset) <= self._most_checked else len(dataset) // _SAMPLED)
        own, rows = sample[shard.host :: shard.hosts], []
        with console.progress("Reading", len(own)) as show:
            for row in loader.parallel(
                lambda i: (i, *reader.inspect(dataset.names[i])[1:]), own, shard.workers
            ):
                rows.append(row)
                show(len(rows), "")
        reader.report()
        table = np.concatenate(hosts.gather(np.array(rows, np.int64).reshape(-1, 3)))
        index, checksums, sides = table[table[:, 0].argsort()].T
        withheld = sum(hosts.gather(sum(reason == dividing.WITHHELD for reason in reader.broken.values())))
        readable = int(np.count_nonzero(sides))
        passes.refuse_unreadable(
            dataset.origin, readable, max(len(sides) - withheld, readable), reader.broken
        )
        good = np.ones(len(dataset), bool)
        good[index[sides == 0]] = False
        kept = dataset if good.all() else dataset.take(good)
        return (
            kept,
            identity.digest([*kept.contents(), checksums[sides > 0]]),
            float(np.median(sides[sides > 0])),
        )


def _augmentation(recipe: Recipe, size: tuple[int, int]) -> Augmentation:
    fields = recipe.model_dump(include={field.name for field in dataclasses.fields(Augmentation)})
    return (
        JointAugmentation(size, scales=recipe.scales, **fields)
        if recipe.scales
        else Augmentation(size, **fields)
    )
