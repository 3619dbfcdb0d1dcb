"""Batches. A training batch is a function of the seed and the step, so resuming needs no replay."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Generator
from typing import Any

import jax
import numpy as np

from jaxres.data.augment import Augmentation
from jaxres.data.dataset import Dataset
from jaxres.data.reader import Reader
from jaxres.errors import JaxresError

Batch = dict[str, Any]
"""`image` and `label`, with a row for each example. A batch to score also has `weight`."""
_MOST_BROKEN_IN_A_ROW = 1000
_MOST_THREADS = 32


@dataclasses.dataclass(frozen=True)
class Shard:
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
    function: Callable[[int], Any], items: range, workers: int | None = None, ahead: int = 64
) -> Generator[Any]:
    """`map` on threads, in order. Pillow releases the interpreter's lock, and threads need no fork."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = workers or min(cores, _MOST_THREADS)
    pool = concurrent.futures.ThreadPoolExecutor(threads, "jaxres-loader")
    begun: collections.deque[concurrent.futures.Future[Any]] = collections.deque()
    try:
        for item in items:
            begun.append(pool.submit(function, item))
            if len(begun) > max(ahead, threads):
                yield begun.popleft().result()
        while begun:
            yield begun.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def training_batches(
    dataset: Dataset,
    reader: Reader,
    augmentation: Augmentation,
    batch_size: int,
    batches: range,
    seed: int,
    shard: Shard,
    balance: bool = False,
) -> Generator[Batch]:
    """This host's part of the given batches of an endless stream, in which each epoch is shuffled anew.

    No batch is short: one may span two epochs. The next image stands in for one that is broken.
    With `balance`, an epoch has as many images as the set, but equally many of each class.
    """
    weights = dataset.balancing_weights() if balance else None

    @functools.lru_cache(maxsize=4)
    def order(epoch: int) -> np.ndarray:
        rng = np.random.default_rng([seed, 0, epoch])
        shuffled = rng.permutation(len(dataset))
        if weights is None:
            return shuffled
        # Evenly spaced draws repeat no image more often than its class needs.
        ends = np.cumsum(weights[shuffled])
        draws = (np.arange(len(dataset)) + rng.random()) * (ends[-1] / len(dataset))
        return rng.permutation(shuffled[np.searchsorted(ends[:-1], draws, "right")])

    def example(position: int) -> dict[str, Any]:
        for candidate in range(position, position + _MOST_BROKEN_IN_A_ROW):
            index = order(candidate // len(dataset))[candidate % len(dataset)]
            if (pixels := reader(dataset.names[index])) is not None:
                rng = np.random.default_rng([seed, 1, position])
                return reader.example(augmentation(pixels, reader.preprocessing, rng), dataset.target(index))
        raise JaxresError(f"The images of {dataset.origin} can no longer be read. Check that it is mounted.")

    return _batched(example, batches, batch_size, reader, shard)


def evaluation_batches(dataset: Dataset, reader: Reader, batch_size: int, shard: Shard) -> Generator[Batch]:
    """Every image once, in order. Broken images and the last batch's padding have weight 0."""

    def example(index: int) -> dict[str, Any]:
        name = dataset.names[index] if index < len(dataset) else None
        return reader.scored(name, dataset.target(index % len(dataset)))

    return _batched(example, range(-(-len(dataset) // batch_size)), batch_size, reader, shard)


def joined(batches: list[Batch]) -> Batch:
    """Several batches as one."""
    return batches[0] if len(batches) == 1 else jax.tree.map(lambda *parts: np.concatenate(parts), *batches)


def _batched(
    example: Callable[[int], dict[str, Any]], batches: range, batch_size: int, reader: Reader, shard: Shard
) -> Generator[Batch]:
    own = batch_size // shard.hosts
    items = range(batches.start * own, batches.stop * own)
    examples = parallel(lambda item: example(shard.place(item, batch_size)), items, shard.workers, 2 * own)
    with contextlib.closing(examples):
        for _ in batches:
            rows = [next(examples) for _ in range(own)]
            reader.report()
            yield jax.tree.map(lambda *parts: np.stack(parts), *rows)
