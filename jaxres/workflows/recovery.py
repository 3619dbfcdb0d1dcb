"""What pruning and splitting share: the data, and the runs that follow a cut."""

import contextlib
import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxres import console, files, settings
from jaxres.checkpoint import destination, run_folder
from jaxres.data import loader, passes, streams
from jaxres.data.examples import Examples
from jaxres.errors import JaxresError
from jaxres.graph import backbone
from jaxres.model import Model
from jaxres.settings import Inference
from jaxres.training import hosts, identity, optimizers
from jaxres.training.config import Start
from jaxres.workflows import (
    comparison,
    datasets,
    planning,
    recipes,
    runs,
    scoring,
    start,
)
from jaxres.workflows.options import Options
from jaxres.workflows.planning import Surgery

_SMALL, _SMALL_IMAGES_SEEN, _FEW = 64, 80_000, 10_000
_BATCHES, _MIMIC = 12, 100.0


def options_of(keywords: Mapping[str, Any], command: str) -> Options:
    """The options of the runs. The network is the source's own."""
    for name in keywords.keys() & Start.model_fields.keys():
        raise JaxresError(f"{command} has no option '{name}'. Do that with finetune first.")
    return Options.of(keywords)


def asks_for_no_training(given: dict[str, Any]) -> bool:
    """Whether `epochs` is 0, which is then taken out. The recipe says what is wrong with any other value."""
    with contextlib.suppress(JaxresError):
        if settings.check(float, given.get("epochs", 1)) == 0:
            del given["epochs"]
            return True
    return False


def refuse_occupied(
    folder: files.Path, source: Any, options: Options, trains: bool, first_phase: str | None
) -> None:
    """Refuses, before any work is done, a folder that the last phase would refuse, or that holds an input."""
    overwrite = options.running.overwrite
    for weights in (source, options.objective.teacher):
        start.refuse_inside(weights, folder)
    if not trains:
        destination.check(folder, (), overwrite)
    runs.refuse_occupied(folder, overwrite)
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
    sets: datasets.Sets
    options: Options
    about: dict[str, Any]
    folder: files.Path
    began: float

    @classmethod
    def of(
        cls,
        model: Model,
        data: Any,
        options: Options,
        about: dict[str, Any],
        folder: files.Path,
        began: float,
    ) -> "Recovery":
        """Opens the data, whose classes must be the model's."""
        if not model.num_classes:
            raise JaxresError("The model is a backbone, without a head. Give it one with `jaxres finetune`.")
        sets = datasets.for_training(data, options.validation, options.update.seed, options.layout)
        if not isinstance(sets[0], Examples) and model.segments:
            raise JaxresError("A segmentation network needs masks. Give a folder with images/ and masks/.")
        if isinstance(sets[0], Examples) and not model.classes and len(sets[0].classes) == model.num_classes:
            console.say(f"Naming the head's {model.num_classes} classes after the data's.")
            model = model.replace(classes=sets[0].classes)
        model = model.replace(multi_label=model.multi_label or sets[0].multi_label)
        return cls(model, datasets.numbered(sets, model), options, about, folder, began)

    def mimicking(self) -> "Recovery":
        """For a cut that keeps every channel: where images are few and small, it also mimics the whole model."""
        objective, graph = self.options.objective, self.whole.graph
        taught = objective.teacher is None and objective.distill and graph and backbone.stages(graph)
        if not (taught and self._scarce):
            return self
        return dataclasses.replace(self, options=self.options.with_defaults({"mimic": _MIMIC}))

    @property
    def _scarce(self) -> bool:
        train = self.sets[0]
        return (
            isinstance(train, Examples)
            and len(train) <= _FEW
            and max(self.whole.preprocessing.size) <= _SMALL
        )

    def samples(self) -> list[np.ndarray]:
        """Equal batches of training images, as they are scored. Every host gets the same."""
        train, preprocessing, size = self.sets[0], self.whole.preprocessing, comparison.batch_size(self.whole)
        if not isinstance(train, Examples):
            found = streams.rebatched(train.repeated(), size, preprocessing, self.whole.num_classes)
            batches = [batch["image"] for batch in itertools.islice(found, _BATCHES)]
            return hosts.on_first(lambda: [batch for batch in batches if len(batch) == len(batches[0])])
        reader = passes.reader_of(train, preprocessing)
        order = np.random.default_rng(self.options.update.seed).permutation(len(train))[: size * _BATCHES]
        read = loader.parallel(lambda i: reader(train.names[order[i]]), range(len(order)), None)
        pixels = [image[..., : preprocessing.bands] for image in read if image is not None]
        if not pixels:
            raise JaxresError(f"None of the images in {train.origin} can be read. Copy them again.")
        size = min(size, len(pixels))
        return [np.stack(pixels[start : start + size]) for start in range(0, len(pixels) - size + 1, size)]

    def score(self, model: Model) -> dict[str, Any]:
        """A model's metrics on the validation set."""
        return scoring.scored(model, self.sets[1], Inference())[1].metrics

    def retrain(self, model: Model, surgery: Surgery, phase: str | None = None, **changes: Any) -> runs.Run:
        """Trains a model, taught by the whole one: as the folder's run, or as a phase before it."""
        options = self.options.with_defaults(self._defaults(model)).changed(changes)
        stands = bool(phase) and not hosts.on_first(run_folder.RunFolder(self.folder).is_finished)
        folder = self.folder / destination.PHASES / phase if phase else self.folder
        planned = planning.plan(
            model, [], self.sets, options, False, dataclasses.replace(surgery, stands=stands)
        )
        # The cut follows from the whole model and the options, but its last bits can depend on the machine.
        return runs.carry_out(planned, identity.of_weights(self.whole, []), self.about, folder, self.began)

    def _defaults(self, model: Model) -> dict[str, Any]:
        """A cut network has far to go, so it gets a higher rate than in fine-tuning, and small images more of all."""
        given, train, side = self.options.values(only_given=True), self.sets[0], max(model.preprocessing.size)
        defaults: dict[str, Any] = {"teacher": self.whole}
        defaults |= {} if self.options.update.loss else {"label_smoothing": 0.0}
        length = not given.keys() & {"epochs", "max_steps"}
        if model.segments:
            return defaults | ({"epochs": recipes.EPOCHS_OF_MASKS // 2} if length else {})
        defaults |= {"distill": 0.9, "temperature": 4.0, "small_first": 0.0}
        if self.options.recipe.optimizer is None:
            defaults["lr"] = (4 if side <= _SMALL else 2) * optimizers.default_rate(self.whole)
        if side <= _SMALL and isinstance(train, Examples):
            defaults |= {} if "min_area" in given else {"pad": side // 8}
            paired = not self.options.update.loss and not given.get("batch_size", 0) % (
                2 * jax.process_count()
            )
            defaults |= {"cutmix": 1.0} if paired and self._scarce else {}
            defaults |= {"epochs": min(max(_SMALL_IMAGES_SEEN // len(train), 5), 20)} if length else {}
        return defaults
