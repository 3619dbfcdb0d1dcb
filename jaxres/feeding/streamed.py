"""Blocks from images on the host. Threads read and crop chunks straight into a block, some blocks ahead."""

import itertools
import math
from collections.abc import Generator, Iterator
from concurrent.futures import Executor, Future
from typing import Any

import numpy as np

from jaxres.data import cropping, loader, windows
from jaxres.data.dataset import Dataset
from jaxres.data.draws import Order
from jaxres.data.reader import Reader
from jaxres.data.sources.streams import Stream
from jaxres.errors import JaxresError
from jaxres.feeding.batching import Batching, laid_out
from jaxres.training.parallel import Block

MOST_BROKEN_IN_A_ROW = 1000
_CHUNK_PIXELS, _LEAST_CHUNK, _MOST_CHUNK = 32 * 224**2, 4, 512
_BLOCKS_AHEAD = 2
_ALIGNMENT = 64
"""On a CPU, JAX takes an array without a copy if its address is a multiple of this."""


class Streamed:
    """A set that is read as training goes, through its reader's caches."""

    def __init__(self, dataset: Dataset, reader: Reader, order: Order) -> None:
        self._dataset, self._reader, self._order = dataset, reader, order

    def blocks(self, batching: Batching, steps: range) -> Generator[Block]:
        """Those of these steps. The next image stands in for one that is broken."""
        rows, threads = batching.positions(0).size, batching.shard.threads
        chunk = min(max(_CHUNK_PIXELS // math.prod(batching.augmentation.size), _LEAST_CHUNK), _MOST_CHUNK)
        with loader.pool(1) as sender, loader.pool(threads) as workers:

            def begin(step: int) -> tuple[Future[Any], int]:
                count = min(batching.steps, steps.stop - step)
                return sender.submit(
                    self._sent, batching, *self._begun(batching, step, count, chunk, workers)
                ), count

            begun = map(begin, steps[:: batching.steps])
            for sent, count in loader.ahead(
                begun, max(_BLOCKS_AHEAD, 2 * threads // math.ceil(rows / chunk))
            ):
                batch, drawn = sent.result()
                self._reader.report()
                yield batching.block(batch, drawn, count)

    def _begun(
        self, batching: Batching, step: int, count: int, chunk: int, workers: Executor
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[Future[None]]]:
        """A block's positions, its crops and its images' indices, with the tasks that fill the last two."""
        positions = batching.positions(step)
        crops = _aligned((positions.size, *batching.augmentation.size, len(batching.fill)))
        indices, slots = np.zeros(positions.size, int), np.arange(positions.size).reshape(positions.shape)
        crops[slots[:, count:]] = 0

        def fill(own: np.ndarray) -> None:
            indices[own] = self._cut(batching, positions.ravel()[own], crops, own)

        parts = np.array_split(slots[:, :count].ravel(), math.ceil(slots[:, :count].size / chunk))
        return positions, crops, indices, [workers.submit(fill, own) for own in parts]

    def _cut(
        self, batching: Batching, positions: np.ndarray, crops: np.ndarray, slots: np.ndarray
    ) -> np.ndarray:
        """Fills these slots with the crops of these positions, and returns their images' indices."""
        indices, names, read = self._order(positions), self._dataset.names, self._reader
        found = [read(names[index]) for index in indices.tolist()]
        for row in [row for row, pixels in enumerate(found) if pixels is None]:
            indices[row], found[row] = self._stand_in(positions[row])
        images: list[np.ndarray] = found  # type: ignore[assignment]
        sizes = np.array([pixels.shape[:2] for pixels in images])
        cut = batching.augmentation.windows(batching.seed, positions, sizes)
        cropping.cut(images, cut, batching.preprocessing, crops, slots)
        for row, pixels in enumerate(images) if batching.has_masks else ():
            crops[slots[row], ..., -1] = windows.picked(pixels[..., -1], cropping.one(cut, row))
        for axis, lines in zip(cut, (crops, crops.swapaxes(1, 2)), strict=True):
            if not axis.inside.all():
                rows, outside = np.nonzero(~axis.inside)
                lines[slots[rows], outside] = batching.fill
        return indices

    def _stand_in(self, position: int) -> tuple[int, np.ndarray]:
        for index in self._order(position + np.arange(1, MOST_BROKEN_IN_A_ROW)).tolist():
            if (pixels := self._reader(self._dataset.names[index])) is not None:
                return index, pixels
        raise unreadable(self._dataset)

    def _sent(
        self,
        batching: Batching,
        positions: np.ndarray,
        crops: np.ndarray,
        indices: np.ndarray,
        tasks: list[Future[None]],
    ) -> Any:
        drawn = batching.draw(positions)
        for task in tasks:
            task.result()
        batch = laid_out(batching.labelled(crops, self._dataset.target(indices)), positions)
        return batching.parallel.place((batch, drawn))


def of_batches(stream: Stream, batching: Batching, steps: range) -> Generator[Block]:
    """A user's own batches, which may end before the steps do. They are taken on the calling thread."""
    own = batching.batch_size // batching.shard.hosts * batching.passes
    source = stream.rebatched(own, batching.preprocessing, repeat=True)
    # The only way to a later batch is through the earlier ones.
    whole: Iterator[Any] = (
        b for b in itertools.islice(source, steps.start, steps.stop) if len(b["image"]) == own
    )
    for step in steps[:: batching.steps]:
        if not (some := list(itertools.islice(whole, batching.steps))):
            return
        positions, parallel = batching.positions(step), batching.parallel
        rows = loader.joined(some + some[-1:] * (batching.steps - len(some)))
        batch = parallel.place(parallel.shard_steps(rows, batching.steps, batching.passes))
        drawn = batching.draw(positions, rows["image"].shape[1:3])
        yield batching.block(batch, drawn, len(some))


def unreadable(dataset: Dataset) -> JaxresError:
    """The error for `MOST_BROKEN_IN_A_ROW` broken images."""
    return JaxresError(f"The images of {dataset.origin} can no longer be read. Check that it is mounted.")


def _aligned(shape: tuple[int, ...]) -> np.ndarray:
    memory = np.empty(math.prod(shape) + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][: math.prod(shape)].reshape(shape)
