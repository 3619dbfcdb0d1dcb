"""Data as an iterable of batches, which can only be read in order."""

import itertools
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jaxres import console, limits
from jaxres.data.loader import Batch, joined
from jaxres.data.sources import batch_pixels, objects
from jaxres.errors import JaxresError
from jaxres.preprocessing import Preprocessing

_HELD_OUT_BATCHES = 20


class Stream:
    """A user's batches. One that can be iterated again, such as a list or a DataLoader, is repeated.

    Attributes:
        first: the first batch.
        kind: the task that the labels are for. One-hot rows become class numbers.
        length: the number of batches in one pass, if that is known.
        encode: checks a batch's labels against the model, and returns them as the task takes them.
        normalised: its floats are the network's input as they are, and not pixels.
    """

    origin = "the batches"
    location = None

    def __init__(self, batches: Iterable[Any], choose: Callable[[np.ndarray], str]) -> None:
        """`choose` gives the kind of the first batch's labels."""
        self._batches, rest = batches, iter(batches)
        self._repeats, self._held_out = rest is not batches, 0
        self.in_memory = isinstance(batches, list)
        self.classes: list[str] = []
        self.encode: Callable[[np.ndarray], np.ndarray] = np.asarray
        self.normalised = True
        self._trained: Iterator[Batch] | None = None
        self._position = 0
        try:
            self.length: int | None = len(batches)  # type: ignore[arg-type]
        except TypeError:
            self.length = None
        first = next(rest, None)
        if first is None:
            raise JaxresError("The iterator gives no batches. If it has been used before, make it anew.")
        self.kind = choose(_checked(first)["label"])
        self.first = self._taken(first)
        self._pending: Iterator[Batch] = itertools.chain([self.first], map(self._taken, rest))

    @property
    def is_geometric(self) -> bool:
        """As `Dataset.is_geometric`."""
        return self.kind == "regression"

    @property
    def labels(self) -> np.ndarray:
        """Those that are known beforehand: all of a list's, and otherwise the first batch's."""
        return np.concatenate([batch["label"] for batch in (self.once() if self.in_memory else [self.first])])

    @property
    def holds_out(self) -> bool:
        """Whether some of its batches were taken out for validation."""
        return self._held_out > 0

    def sample_targets(self) -> Any:
        """As `Dataset.sample_targets`."""
        return self.encode(self.first["label"])

    def once(self) -> Iterator[Batch]:
        """A list from its start, and of anything else what is left of the first pass."""
        return self._again() if self.in_memory else self._pending

    def kept(self) -> "Stream":
        """The batches in memory, as validation needs them many times."""
        kept, room = [], limits.free_memory() // 2
        for batch in self.once():
            kept.append(batch)
            if (room := room - batch["image"].nbytes) < 0:
                raise JaxresError(
                    "The validation batches do not fit in memory, or never end. Give fewer, or an indexable set."
                )
        return Stream(kept, lambda _: self.kind)

    def hold_out(self) -> "Stream":
        """The first batches, which are then left out of every pass."""
        if jax.process_count() > 1:
            raise JaxresError(
                "Each host has its own batches, so none can be held out. Give all the same val=."
            )
        again = next(self._again(), None) if self._repeats else None
        if again is not None and not np.array_equal(again["image"], self.first["image"]):
            raise JaxresError(
                "The batches differ from one pass to the next, so held-out images would be trained on later. "
                "Pass val=, or give the loader's data set in its place."
            )
        count = min(_HELD_OUT_BATCHES, self.length // 5) if self.length else 1
        if count:
            console.say(
                f"Holding out the first {count} of the batches for validation. To use other images, pass val=."
            )
        else:
            console.say(
                "There is no batch to spare, so the validation figures are those of the first training batch."
            )
        held = list(itertools.islice(self._pending, count))
        self._held_out, self.length = len(held), self.length and self.length - len(held)
        return Stream(held or [self.first], lambda _: self.kind)

    def first_images(self, preprocessing: Preprocessing) -> np.ndarray:
        """Those of the first batch, as a step gets them."""
        return batch_pixels.fitted(self.first["image"], preprocessing, self.normalised)

    def rebatched(self, size: int, preprocessing: Preprocessing, repeat: bool = False) -> Generator[Batch]:
        """The examples of one pass, or of all, in batches of `size`. The last may be short."""
        waiting: list[Batch] = []
        for batch in self._repeated() if repeat else self.once():
            images = batch_pixels.fitted(batch["image"], preprocessing, self.normalised)
            waiting.append({"image": images, "label": self.encode(batch["label"])})
            if len({part["image"].shape[1:] for part in waiting}) > 1:
                raise JaxresError("The batches of floats differ in size. Make them with model.preprocess.")
            if sum(len(part["label"]) for part in waiting) >= size:
                together = joined(waiting)
                whole = len(together["label"]) // size * size
                for start in range(0, whole, size):
                    yield {key: value[start : start + size] for key, value in together.items()}
                waiting = [{key: value[whole:] for key, value in together.items()}]
        if any(len(part["label"]) for part in waiting):
            yield joined(waiting)

    def for_steps(self, steps: range, size: int, preprocessing: Preprocessing) -> Generator[Batch]:
        """The whole batches of these steps. An iterator cannot go back, so for earlier ones it goes on."""
        if self._trained and self._repeats and steps.start < self._position:
            self._pending, self._trained = self._again(), None
        if self._trained is None:
            self._trained, self._position = self.rebatched(size, preprocessing, repeat=True), 0
        self._position = min(self._position, steps.start)
        while self._position < steps.stop and (batch := next(self._trained, None)) is not None:
            self._position += 1
            if self._position > steps.start and len(batch["image"]) == size:
                yield batch

    def _again(self) -> Iterator[Batch]:
        return itertools.islice(map(self._taken, self._batches), self._held_out, None)

    def _repeated(self) -> Iterator[Batch]:
        """All passes, for as long as they give anything."""
        yield from self.once()
        while self._repeats and (first := next(again := self._again(), None)) is not None:
            yield from itertools.chain([first], again)

    def _taken(self, item: Any) -> Batch:
        batch = _checked(item)
        if self.kind != "classification" or batch["label"].ndim != 2:
            return batch
        if not is_one_hot(batch["label"]):
            raise JaxresError(
                "A batch gives an image no class or several. If that is meant, pass multi_label=True."
            )
        return batch | {"label": batch["label"].argmax(1)}


def is_one_hot(rows: np.ndarray) -> bool:
    """Whether each row has a single 1, and otherwise zeros."""
    return bool(np.isin(rows, (0, 1)).all() and (rows.sum(1) == 1).all())


def _checked(item: Any) -> Batch:
    images, labels = map(np.asarray, objects.pair(item))
    images, labels = objects.channels_last(images), labels[:, 0] if labels.shape[1:] == (1,) else labels
    if (
        images.ndim != 4
        or images.dtype.kind not in "iuf"
        or labels.shape[:1] != images.shape[:1]
        or labels.dtype.kind not in "iufb"
    ):
        raise JaxresError(
            f"A batch has {images.dtype} {images.shape} images and {labels.dtype} {labels.shape} labels. Give N images "
            "as pixels or as normalised floats, and an array of N labels."
        )
    # They are copied, since a generator may fill the same arrays again.
    return {
        "image": images.astype(np.float32 if images.dtype.kind == "f" else images.dtype),
        "label": labels.copy(),
    }
