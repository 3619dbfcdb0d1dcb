"""Resolving DATA into the sets to train and score on."""

import dataclasses
import os
from typing import Any

from jaxres import console
from jaxres.data import holdout
from jaxres.data.sources.opening import open_data
from jaxres.data.sources.streams import Stream
from jaxres.errors import JaxresError, some
from jaxres.model import Model
from jaxres.recipes.options import RunOptions
from jaxres.tasks import choosing
from jaxres.tasks.parsing import LabelParser
from jaxres.tasks.task import Data, Task


def for_scoring(data: Any, parser: LabelParser) -> Data:
    """The data's validation part, or else its test or training part; all of it if it has no parts."""
    parts = open_data(data, parser.options, parser)
    if isinstance(parts, Stream):
        return parts
    split = next(name for name in ("val", "test", "train", "") if name in parts)
    dataset = parser.conformed(parts[split]())
    if split:
        console.say(f"Scoring on {dataset.origin}.")
    return dataset


def for_training(data: Any, options: RunOptions, parser: LabelParser) -> tuple[Data, Data]:
    """The training and the validation set, with the same classes. A test part is never used."""
    if options.holdout and options.val is not None:
        raise JaxresError("--val and --holdout both name a validation set. Leave one out.")
    parts = open_data(data, options, parser)
    if isinstance(parts, Stream):
        return parts, parts.hold_out() if options.val is None else _named(parser, parts, options)
    if not {"train", ""} & parts.keys():
        raise JaxresError(
            f"{os.fspath(data)} has {some(list(parts))} but no train part. Add one, or name the part to train on."
        )
    train = parser.conformed((parts.get("train") or parts[""])()).for_training()
    parser = dataclasses.replace(parser, train=train)
    if options.val is not None:
        val = _named(parser, train, options)
    elif "val" in parts and not options.holdout:
        val = parser.conformed(parts["val"]())
    else:
        return holdout.split(train, options.holdout, options.seed)
    return train, val if isinstance(val, Stream) else parser.numbered_like_train(val)


def for_task(task: Task, model: Model, train: Data, val: Data) -> tuple[Data, Data]:
    """Both sets, with their labels as the task's head numbers them."""
    train = choosing.for_task(train, task, model)
    with console.quiet(not isinstance(train, Stream)):  # The same would be said of it.
        return train, choosing.for_task(val, task, model)


def _named(parser: LabelParser, train: Data, options: RunOptions) -> Data:
    """What `--val` names."""
    where = options.model_copy(update={"root": options.val_root or options.root})
    val = for_scoring(options.val, dataclasses.replace(parser, options=where, train=train))
    choosing.refuse_other_kind(val, train)
    return val.kept() if isinstance(val, Stream) else val
