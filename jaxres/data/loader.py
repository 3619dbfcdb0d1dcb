"""Batches. A training batch is a function of the seed and the step, so resuming needs no replay."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Generator
from typing import Any

import numpy as np

from jaxres.data.augment import Augmentation
from jaxres.data.examples import Examples
from jaxres.data.mixing import Mixing
from jaxres.data.reader import Reader
from jaxres.errors import JaxresError

Batch = dict[str, np.ndarray]
_MOST_BROKEN_IN_A_ROW = 1000


@dataclasses.dataclass(frozen=True)
class Share:
    """One host's part of the reading.

    Attributes:
        host: its number among `hosts`. Each reads its own consecutive part of every batch.
        workers: decoding threads; by default one for each core, up to 32.
    """

    host: int = 0
    hosts: int = 1
    workers: int | None = None

    def place(self, item: int, batch_size: int) -> int:
        """Where this host's `item`-th image stands among those of all hosts."""
        own = batch_size // self.hosts
        return item // own * batch_size + self.host * own + item % own


def parallel(
    function: Callable[[int], Any], items: range, workers: int | None, ahead: int = 64
) -> Generator[Any]:
    """`map` on threads, in order. Pillow releases the interpreter's lock, and threads need no fork."""
    if len(items) == 1:  # Importing Grain would be a tenth of a whole `predict`.
        yield function(items[0])
        return
    import grain

    threads = workers or min(_cores(), 32)
    options = grain.ReadOptions(threads, prefetch_buffer_size=max(ahead, threads))
    # Grain passes over None and stacks lists, so each result travels in a tuple.
    dataset = grain.MapDataset.source(items).map(lambda item: (function(item),))
    with contextlib.closing(iter(dataset.to_iter_dataset(options))) as results:
        yield from (result for (result,) in results)


def _cores() -> int:
    """Those that a scheduler has left to this process, where the system says."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def training_batches(
    examples: Examples,
    reader: Reader,
    augmentation: Augmentation,
    batch_size: int,
    batches: range,
    seed: int,
    share: Share,
    mixing: Mixing | None = None,
    balance: bool = False,
) -> Generator[Batch]:
    """This host's part of the given batches of an endless stream, in which each epoch is shuffled anew.

    No batch is short: one may span two epochs. The next image stands in for one that is broken.
    With `balance`, an epoch has as many images as the set, but equally many of each class.
    """
    weights = _balancing_weights(examples) if balance else None

    @functools.lru_cache(maxsize=4)
    def order(epoch: int) -> np.ndarray:
        rng = np.random.default_rng([seed, 0, epoch])
        shuffled = rng.permutation(len(examples))
        if weights is None:
            return shuffled
        # Evenly spaced draws repeat no image more often than its class needs.
        ends = np.cumsum(weights[shuffled])
        draws = (np.arange(len(examples)) + rng.random()) * (ends[-1] / len(examples))
        return rng.permutation(shuffled[np.searchsorted(ends[:-1], draws, "right")])

    def example(item: int) -> dict[str, Any]:
        position = share.place(item, batch_size)
        for candidate in range(position, position + _MOST_BROKEN_IN_A_ROW):
            index = order(candidate // len(examples))[candidate % len(examples)]
            if (pixels := reader(examples.names[index])) is not None:
                pixels = augmentation(
                    pixels, reader.preprocessing, np.random.default_rng([seed, 1, position])
                )
                return reader.example(pixels, examples.labels[index])
        raise JaxresError(f"The images of {examples.origin} can no longer be read. Check that it is mounted.")

    with contextlib.closing(_batched(example, batches, batch_size, reader, share)) as stream:
        for number, batch in zip(batches, stream, strict=True):
            start = share.place(number * (batch_size // share.hosts), batch_size)
            yield mixing(batch, seed, start) if mixing else batch


def _balancing_weights(examples: Examples) -> np.ndarray:
    """One over the size of each image's rarest class. Images without any class are a class too."""
    labels = examples.labels.reshape(len(examples), -1)
    rarity = np.where(labels < 0, 0, 1 / np.maximum(examples.counts(), 1)[labels]).max(1)
    return np.where(rarity > 0, rarity, 1 / max((rarity == 0).sum(), 1))


def evaluation_batches(examples: Examples, reader: Reader, batch_size: int, share: Share) -> Generator[Batch]:
    """Every image once, in order. Broken images and the last batch's padding have weight 0."""

    def example(item: int) -> dict[str, Any]:
        index = share.place(item, batch_size)
        name = examples.names[index] if index < len(examples) else None
        return reader.scored(name, examples.labels[index % len(examples)])

    return _batched(example, range(-(-len(examples) // batch_size)), batch_size, reader, share)


def _batched(
    example: Callable[[int], dict[str, Any]], batches: range, batch_size: int, reader: Reader, share: Share
) -> Generator[Batch]:
    own = batch_size // share.hosts
    items = range(batches.start * own, batches.stop * own)
    with contextlib.closing(parallel(example, items, share.workers, 2 * own)) as stream:
        for _ in batches:
            rows = [next(stream) for _ in range(own)]
            reader.report()
            yield {key: np.stack([row[key] for row in rows]) for key in rows[0]}
