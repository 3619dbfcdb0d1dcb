"""One pass over a set, in order, for scoring."""

import dataclasses
import itertools
from collections.abc import Callable, Generator, Mapping

import numpy as np

from jaxres.data import loader
from jaxres.data.dataset import Dataset
from jaxres.data.loader import Batch, Shard
from jaxres.data.reader import Reader
from jaxres.data.sources.streams import Stream
from jaxres.preprocessing import Preprocessing


@dataclasses.dataclass(frozen=True)
class Pass:
    """A set to score.

    Attributes:
        count: its images, if that is known beforehand.
        batches: a host's part of each batch of a size; of at most so many batches, if that is not None.
        example: the name and the input of the image at a place in a whole pass.
        broken: why each image that could not be read so far was skipped.
    """

    origin: str
    count: int | None
    batches: Callable[[int, int | None, Shard], Generator[Batch]]
    example: Callable[[int], tuple[str, np.ndarray | None]]
    broken: Mapping[str, str]


def over_dataset(dataset: Dataset, reader: Reader) -> Pass:
    """A shortened pass takes evenly spaced images, since sets are often sorted by class."""

    def batches(size: int, most: int | None, shard: Shard) -> Generator[Batch]:
        if not most or most * size >= len(dataset):
            return loader.evaluation_batches(dataset, reader, size, shard)
        chosen = np.zeros(len(dataset), bool)
        chosen[np.arange(most * size) * len(dataset) // (most * size)] = True
        return loader.evaluation_batches(dataset.take(chosen), reader, size, shard)

    def example(index: int) -> tuple[str, np.ndarray | None]:
        return dataset.names[index], reader(dataset.names[index])

    return Pass(dataset.origin, len(dataset), batches, example, reader.broken)


def over_stream(stream: Stream, preprocessing: Preprocessing) -> Pass:
    """A list can be passed over many times, and an iterator once. Every host must give the same batches."""

    def batches(size: int, most: int | None, shard: Shard) -> Generator[Batch]:
        own = np.arange(size).reshape(shard.hosts, -1)[shard.host]
        for batch in itertools.islice(stream.rebatched(size, preprocessing), most):
            count = len(batch["label"])
            padded = {key: value[own % count] for key, value in batch.items()}
            yield padded | {"weight": (own < count).astype(np.float32)}

    def example(index: int) -> tuple[str, np.ndarray | None]:
        singles = stream.rebatched(1, preprocessing)
        return f"image {index}", next(itertools.islice(singles, index, None))["image"][0]

    count = sum(len(batch["label"]) for batch in stream.once()) if stream.in_memory else None
    return Pass(stream.origin, count, batches, example, {})
