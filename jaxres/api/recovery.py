"""What pruning and splitting share: the data, and the runs that follow a cut."""

import contextlib
import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxres import files, settings
from jaxres.api import comparison, datasets, pixels, scoring, start
from jaxres.checkpoint import destination, run_folder
from jaxres.data import loader
from jaxres.data.sources.streams import Stream
from jaxres.errors import JaxresError
from jaxres.graph import backbone
from jaxres.model import Model
from jaxres.recipes import defaults
from jaxres.recipes.options import RunOptions, Start
from jaxres.runs import beginning, hosts, identity
from jaxres.runs.job import Job, Surgery
from jaxres.runs.run import Run, carry_out
from jaxres.settings import Inference
from jaxres.tasks import choosing
from jaxres.tasks.parsing import LabelParser
from jaxres.tasks.task import Data, Task

_BATCHES = 12
_MIMIC = 100.0


def options_of(keywords: Mapping[str, Any], command: str) -> RunOptions:
    """The options of the runs. The network is the source's own."""
    if idle := keywords.keys() & Start.model_fields.keys():
        raise JaxresError(f"{command} has no option '{min(idle)}'. Do that with finetune first.")
    return RunOptions.of(keywords)


def asks_for_no_training(given: dict[str, Any]) -> bool:
    """Whether `epochs` is 0, which is then taken out. The recipe says what is wrong with any other value."""
    with contextlib.suppress(JaxresError):
        if settings.check(float, given.get("epochs", 1)) == 0:
            del given["epochs"]
            return True
    return False


def refuse_occupied(
    folder: files.Path, source: Any, options: RunOptions, trains: bool, first_phase: str | None
) -> None:
    """Refuses, before any work is done, a folder that the last phase would refuse, or that holds an input."""
    overwrite = options.overwrite
    start.refuse_inside(folder, source, options.teacher)
    if not trains:
        destination.check(folder, (), overwrite)
    beginning.refuse_occupied(folder, overwrite)
    destination.check(folder, (destination.SURGERY, *destination.PICTURES), overwrite=True)
    ours = not first_phase or (folder / destination.PHASES / first_phase).exists()
    if run_folder.RunFolder(folder).holds_work() and not ours and not overwrite:
        raise JaxresError(f"{folder} holds another run. Choose another --out, or pass --overwrite.")


@dataclasses.dataclass(frozen=True)
class Recovery:
    """A whole model, and the data on which what is cut from it is brought back.

    Attributes:
        about: what each run's `run.json` says of the command and its start.
    """

    whole: Model
    task: Task
    train: Data
    val: Data
    options: RunOptions
    about: dict[str, Any]
    folder: files.Path
    began: float

    @classmethod
    def of(
        cls,
        model: Model,
        data: Any,
        options: RunOptions,
        about: dict[str, Any],
        folder: files.Path,
        began: float,
    ) -> "Recovery":
        """Opens the data, whose classes must be the model's."""
        train, val = datasets.for_training(data, options, LabelParser(options, model=model))
        model = pixels.for_data(model, train, val, resumes=None if options.overwrite else folder)
        model = choosing.adopted(model, train, options.task, name_classes=True)
        task = choosing.of_model(model, options.task)
        return cls(model, task, *datasets.for_task(task, model, train, val), options, about, folder, began)

    def samples(self) -> list[np.ndarray]:
        """Equal batches of training images, as they are scored. Every host gets the same."""
        train, preprocessing, size = self.train, self.whole.preprocessing, comparison.batch_size(self.whole)
        if isinstance(train, Stream):
            found = train.rebatched(size, preprocessing, repeat=True)
            batches = [batch["image"] for batch in itertools.islice(found, _BATCHES)]
            return hosts.on_first(lambda: [batch for batch in batches if len(batch) == len(batches[0])])
        reader = train.reader(preprocessing)
        order = np.random.default_rng(self.options.seed).permutation(len(train))[: size * _BATCHES]
        read = loader.parallel(lambda i: reader(train.names[order[i]]), range(len(order)))
        images = [image[..., : preprocessing.bands] for image in read if image is not None]
        if not images:
            raise JaxresError(f"None of the images in {train.origin} can be read. Copy them again.")
        size = min(size, len(images))
        return [np.stack(images[start : start + size]) for start in range(0, len(images) - size + 1, size)]

    def score(self, model: Model) -> dict[str, Any]:
        """A model's scores on the validation set."""
        return scoring.scored(model, self.task, self.val, Inference())[1].scores

    def retrain(self, command: str, model: Model, surgery: Surgery, phase: str | None = None) -> Run:
        """Trains a model, taught by the whole one: as the folder's run, or as a phase before it."""
        whole, options = self.whole, self.options
        count = None if isinstance(self.train, Stream) else len(self.train)
        can_mix = not options.loss and not (options.batch_size or 0) % (2 * jax.process_count())
        usual = defaults.after_a_cut(whole, count, can_mix)
        # A split keeps every channel, so where images are few and small it also mimics the whole model.
        taught = options.teacher is None and options.distill and whole.graph and backbone.stages(whole.graph)
        if command != "prune" and taught and defaults.is_scarce(whole, count):
            usual["mimic"] = _MIMIC
        protected = bool(phase) and not hosts.on_first(lambda: destination.is_done(self.folder))
        job = Job(
            *(command, model, self.task, self.train, self.val, options),
            teacher=start.teacher(options) or whole,
            weights=identity.of_weights(whole, []),
            new_head=[],
            folder=self.folder / destination.PHASES / phase if phase else self.folder,
            about=self.about,
            began=self.began,
            surgery=dataclasses.replace(surgery, whole=whole, defaults=usual, protected=protected),
        )
        return carry_out(job)
