"""One pass over a set, in order, for scoring."""

import dataclasses
import itertools
from collections.abc import Callable, Generator, Iterable, Mapping

import numpy as np

from jaxres.data import loader, streams
from jaxres.data.examples import Examples
from jaxres.data.loader import Batch, Share
from jaxres.data.mask_reader import ScoringMaskReader
from jaxres.data.masks import Masked
from jaxres.data.reader import Budget, Reader
from jaxres.preprocessing import Preprocessing


@dataclasses.dataclass(frozen=True)
class Pass:
    """A set to score.

    Attributes:
        count: its images, if that is known beforehand.
        batches: this host's part of each batch of a size; of at most so many batches, if that is not None.
        example: the name and the input of the image at a place in a whole pass.
        broken: why each image that could not be read so far was skipped.
    """

    origin: str
    count: int | None
    batches: Callable[[int, int | None], Generator[Batch]]
    example: Callable[[int], tuple[str, np.ndarray | None]]
    broken: Mapping[str, str]


def reader_of(examples: Examples, preprocessing: Preprocessing, budget: Budget | None = None) -> Reader:
    """What reads a set for scoring."""
    if isinstance(examples, Masked):
        return ScoringMaskReader(examples, preprocessing, budget)
    return Reader(examples.fetch, preprocessing, None, budget)


def over_examples(examples: Examples, reader: Reader, share: Share) -> Pass:
    """A shortened pass takes evenly spaced images, since sets are often sorted by class."""

    def batches(size: int, most: int | None) -> Generator[Batch]:
        if not most or most * size >= len(examples):
            return loader.evaluation_batches(examples, reader, size, share)
        chosen = np.zeros(len(examples), bool)
        chosen[np.arange(most * size) * len(examples) // (most * size)] = True
        return loader.evaluation_batches(examples.take(chosen), reader, size, share)

    def example(index: int) -> tuple[str, np.ndarray | None]:
        return examples.names[index], reader(examples.names[index])

    return Pass(examples.origin, len(examples), batches, example, reader.broken)


def over_batches(given: Iterable[Batch], preprocessing: Preprocessing, classes: int, share: Share) -> Pass:
    """A list can be passed over many times, and an iterator once. Every host must give the same batches."""

    def batches(size: int, most: int | None) -> Generator[Batch]:
        own = slice(share.host * size // share.hosts, (share.host + 1) * size // share.hosts)
        for batch in itertools.islice(streams.rebatched(given, size, preprocessing, classes), most):
            count = len(batch["label"])
            padded = {key: value[np.arange(size) % count] for key, value in batch.items()}
            padded["weight"] = (np.arange(size) < count).astype(np.float32)
            yield {key: value[own] for key, value in padded.items()}

    def example(index: int) -> tuple[str, np.ndarray | None]:
        singles = streams.rebatched(given, 1, preprocessing, classes)
        return f"image {index}", next(itertools.islice(singles, index, None))["image"][0]

    count = sum(len(batch["label"]) for batch in given) if isinstance(given, list) else None
    return Pass(streams.Stream.origin, count, batches, example, {})
