"""The one place that chooses a task: from the options, the labels or the model."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from jaxres import console, settings
from jaxres.architectures.segmentation import SEGMENTERS
from jaxres.data.classified import Classified
from jaxres.data.dataset import Dataset
from jaxres.data.sources import cells, streams
from jaxres.data.sources.columns import Column
from jaxres.data.sources.streams import Stream
from jaxres.errors import JaxresError
from jaxres.model import Model
from jaxres.settings import DataOptions
from jaxres.tasks.classification import Classification
from jaxres.tasks.multi_label import MultiLabel
from jaxres.tasks.segmentation import Segmentation
from jaxres.tasks.task import Data, HeadRequest, Task

TASKS: dict[str, type[Classification]] = {
    "classification": Classification,
    "multi_label": MultiLabel,
    "segmentation": Segmentation,
}


@dataclasses.dataclass(frozen=True)
class LabelParser:
    """Reads labels as the options say, or else as they show themselves to be.

    Attributes:
        train: the training data, if these are its validation data's labels.
    """

    options: DataOptions
    train: Data | None = None
    usual_columns: Sequence[str] = ()

    @property
    def _several(self) -> bool | None:
        return self.train.kind == "multi_label" if self.train else self.options.multi_label

    def parse(self, images: Dataset, columns: list[Column]) -> Dataset:
        """The images with these labels."""
        known: Collection[str] = self.train.classes if self.train else ()
        return cells.classified(images, columns[0], self._several, known)

    def kind_of_batch(self, labels: np.ndarray) -> str:
        """The task that a batch's labels are for."""
        several = labels.ndim == 2 and (
            not streams.is_one_hot(labels) if self._several is None else self._several
        )
        return "multi_label" if several else "classification"

    def conformed(self, data: Dataset) -> Dataset:
        """A set whose source names its classes itself, such as a folder, as the kind that was asked for."""
        if self._several and isinstance(data, Classified) and data.kind == "classification":
            return data.with_label_rows()
        return data


def attach(model: Model, data: Data, request: HeadRequest) -> tuple[Model, list[str]]:
    """The model with a head for the data's task, and the keys of the parameters that are new."""
    if data.kind != "segmentation":
        if model.segments or (request.options.model or "").casefold() in SEGMENTERS:
            raise JaxresError("A segmentation network needs masks. Give a folder with images/ and masks/.")
        if request.options.segmenter_fields and not request.scratch:
            flag = settings.flag(min(request.options.segmenter_fields))
            raise JaxresError(f"{flag} is for --model icnet and pspnet. Leave it out.")
    return TASKS[data.kind]().attach(model, data, request)


def adopted(model: Model, data: Data, name_classes: bool = False) -> Model:
    """A trained model for this data: multi-label if that is, and with `name_classes` its class names if it has none."""
    if not model.num_classes:
        raise JaxresError("The model is a backbone, without a head. Give it one with `jaxres finetune`.")
    if name_classes and not model.classes and len(data.classes) == model.num_classes:
        console.say(f"Naming the head's {model.num_classes} classes after the data's.")
        model = model.replace(classes=data.classes)
    return model.replace(multi_label=True) if data.kind == "multi_label" else model


def of_model(model: Model) -> Task:
    """The task that a model's head is for."""
    kind = "segmentation" if model.segments else "multi_label" if model.multi_label else "classification"
    return TASKS[kind](model.classes, model.num_classes)


def for_step(model: Model, loss: Callable[..., Any] | None) -> Task:
    """The task of `make_step`. A user's loss gets the output and the labels as they are."""
    return Classification(own_loss=loss) if loss else of_model(model)


def refuse_other_kind(val: Data, train: Data) -> None:
    """Refuses validation data whose labels are not of the training data's kind."""
    if val.kind != train.kind:
        raise JaxresError(
            f"The data has {TASKS[train.kind].gives}, and --val {TASKS[val.kind].gives}. Label both in one way."
        )


def for_task(data: Data, task: Task) -> Data:
    """The data with its labels as the task's head numbers them. Refuses data of another kind."""
    if data.kind != task.kind and (data.kind, task.kind) != ("classification", "multi_label"):
        raise JaxresError(
            f"{data.origin} has {TASKS[data.kind].gives}, and the model gives {task.gives}. "
            "Use data of the model's kind."
        )
    if isinstance(data, Stream):
        data.encode = task.encode
        return data
    return task.targets(data)
