"""One pass over a set, in order, for scoring."""

import dataclasses
import itertools
from collections.abc import Callable, Generator, Mapping, Sequence

import numpy as np

from jaxres.data import loader
from jaxres.data.dataset import Dataset
from jaxres.data.loader import Batch, Shard
from jaxres.data.reader import Reader
from jaxres.data.sources.streams import Stream
from jaxres.errors import JaxresError
from jaxres.preprocessing import Preprocessing

_FEW_BROKEN, _MOST_BROKEN_SHARE = 5, 0.1


@dataclasses.dataclass(frozen=True)
class Pass:
    """A set to score.

    Attributes:
        count: its images, if that is known beforehand.
        batches: a host's part of each batch of a size; of at most so many batches, if that is not None.
        example: the name and the input of the image at a place in a whole pass.
        broken: why each image that could not be read so far was skipped.
        names: the images', if they have any.
    """

    origin: str
    count: int | None
    batches: Callable[[int, int | None, Shard], Generator[Batch]]
    example: Callable[[int], tuple[str, np.ndarray | None]]
    broken: Mapping[str, str]
    names: Sequence[str] | None = None


def over(data: Dataset | Stream, preprocessing: Preprocessing) -> Pass:
    """A pass that keeps nothing in memory."""
    if isinstance(data, Stream):
        return over_stream(data, preprocessing)
    return over_dataset(data, data.reader(preprocessing))


def refuse_unreadable(origin: str, readable: int, tried: int, broken: Mapping[str, str]) -> None:
    """Refuses a set of which so few images can be read that they no longer stand for it."""
    lost = tried - readable
    if 2 * lost >= tried or lost > max(_FEW_BROKEN, _MOST_BROKEN_SHARE * tried):
        why = "".join(f" ({name}: {reason})" for name, reason in sorted(broken.items())[:1])
        problem = f"{lost:,} of {tried:,} images in {origin} cannot be read{why}, so the rest do not stand for the set"
        raise JaxresError(
            f"{problem}. Copy them again, or take them out."
            if readable
            else f"None of the images in {origin} can be read{why}. Copy them again."
        )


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

    return Pass(dataset.origin, len(dataset), batches, example, reader.broken, dataset.names)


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
    names = [f"image {index}" for index in range(count)] if count else None
    return Pass(stream.origin, count, batches, example, {}, names)
