"""From the sets of a run to its batches."""

import dataclasses
import itertools
from collections.abc import Callable, Generator, Mapping

import jax
import numpy as np
import psutil

from jaxres import console, settings
from jaxres.data import loader, passes, streams
from jaxres.data.augment import Augmentation
from jaxres.data.examples import Examples
from jaxres.data.loader import Batch, Share
from jaxres.data.mask_reader import JointAugmentation, MaskReader
from jaxres.data.masks import Masked
from jaxres.data.mixing import Mixing
from jaxres.data.reader import Budget, Reader
from jaxres.data.streams import Stream
from jaxres.errors import JaxresError
from jaxres.model import Model
from jaxres.training import hosts, identity
from jaxres.workflows import datasets
from jaxres.workflows.options import Options

_FOR_SINGLE_IMAGES = ("train_size", "min_area", "flip", "pad", "jitter", "lighting", "randaugment", "erase")


@dataclasses.dataclass(frozen=True)
class Feed:
    """The training data, checked.

    Attributes:
        count: the images of an epoch, if that is known.
        counts: the same for each class.
        short_side: the images' median.
        batches: this host's batches with the numbers in a range, under the final options.
        broken: why each image that could not be read so far was skipped.
    """

    origin: str
    digest: str
    count: int | None
    counts: np.ndarray | None
    short_side: float
    batches: Callable[[Options, range], Generator[Batch]]
    broken: Mapping[str, str]


def feeds(
    model: Model, train: Examples | Stream, val: Examples | list[Batch], options: Options
) -> tuple[Feed, passes.Pass, str]:
    """The training feed, the validation pass and its digest, under settled options. It reads the images."""
    share = Share(jax.process_index(), jax.process_count(), options.running.workers)
    free, asked = min(psutil.virtual_memory().available / 4, 8e9), options.running.cache_gb
    budget = Budget(free if asked is None else asked * 1e9)
    if _mixing(options) and (options.recipe.batch_size or 0) % (2 * share.hosts):
        raise JaxresError(
            f"Mixup and cutmix take pairs of images. Make --batch-size a multiple of {2 * share.hosts}."
        )
    if isinstance(train, Stream):
        feed = _of_stream(model, train, share)
    else:
        feed = _of_examples(model, train, options, share, budget)
    if isinstance(val, list):
        digest = identity.digest(array for batch in val for array in batch.values())
        return feed, passes.over_batches(val, model.preprocessing, model.num_classes, share), digest
    reader = passes.reader_of(val, model.preprocessing, budget)
    checked = datasets.check(val, reader, share)
    return feed, passes.over_examples(checked.examples, reader, share), checked.digest


def for_stream(options: Options, stream: Stream) -> Options:
    """Refuses what needs single images by number, and takes the batch size from the first batch."""
    given = options.values(only_given=True)
    for name in (*_FOR_SINGLE_IMAGES, "small_first", "freeze_late", "balance", "holdout"):
        if given.get(name):
            raise JaxresError(
                f"Batches are used as they come, so {settings.flag(name)} has no effect. Give an indexable set."
            )
    if stream.length is None and (
        not options.recipe.max_steps or given.keys() & {"epochs", "milestones", "warmup_epochs", "unfreeze"}
    ):
        raise JaxresError(
            "An iterator has no length, and so no epochs. Set the run's length with max_steps=, and leave out "
            "the options that count epochs; or give a list of the batches."
        )
    size = -(-len(stream.first["label"]) // jax.local_device_count()) * jax.device_count()
    return options.with_defaults({"batch_size": size, "small_first": 0.0})


def _mixing(options: Options) -> Mixing:
    return Mixing(options.augmenting.mixup, options.augmenting.cutmix)


def _augmentation(options: Options) -> Augmentation:
    fields = options.augmenting.model_dump(include=set(_FOR_SINGLE_IMAGES))
    if options.augmenting.scales:
        return JointAugmentation(fields.pop("train_size"), scales=options.augmenting.scales, **fields)
    return Augmentation(fields.pop("train_size"), **fields)


def _of_examples(model: Model, listed: Examples, options: Options, share: Share, budget: Budget) -> Feed:
    # Without a random crop, the image is fitted as for evaluation, which reducing it first would blur.
    side = _augmentation(options).short_side if options.augmenting.min_area != 1 else None
    preprocessing = model.preprocessing.replace(size=options.augmenting.train_size)
    reader = Reader(listed.fetch, preprocessing, side, budget)
    reader = MaskReader(listed, model.preprocessing, budget) if isinstance(listed, Masked) else reader
    checked = datasets.check(listed, reader, share)
    examples = checked.examples
    datasets.check_classes(listed, examples)
    if 2 * checked.short_side <= min(model.preprocessing.size):
        console.say(
            f"The images, of about {checked.short_side:.0f} px, are upsampled to the model's "
            f"{min(model.preprocessing.size)} px. A smaller --size is faster."
        )

    def batches(final: Options, numbers: range) -> Generator[Batch]:
        size, seed, balance = final.recipe.batch_size or 0, final.update.seed, final.objective.balance
        stream = (examples, reader, _augmentation(final), size, numbers, seed, share)
        return loader.training_batches(*stream, _mixing(final), balance)

    origin = listed.location or listed.origin
    return Feed(
        origin, checked.digest, len(examples), examples.counts(), checked.short_side, batches, reader.broken
    )


def _of_stream(model: Model, stream: Stream, share: Share) -> Feed:
    def batches(final: Options, numbers: range) -> Generator[Batch]:
        size, mixing = final.recipe.batch_size or 0, _mixing(final)
        own = size // share.hosts
        even = streams.rebatched(stream.repeated(), own, model.preprocessing, model.num_classes)
        # The only way to a later batch is through the earlier ones.
        for number, batch in zip(numbers, itertools.islice(even, numbers.start, None), strict=False):
            if len(batch["label"]) == own:
                yield mixing(batch, final.update.seed, share.place(number * own, size)) if mixing else batch

    digest = identity.digest(hosts.gather(identity.digest(stream.first.values())))
    count = stream.length and stream.length * len(stream.first["label"]) * share.hosts
    return Feed(stream.origin, digest, count, None, max(model.preprocessing.size), batches, {})
