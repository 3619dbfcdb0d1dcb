"""What pruning and splitting share: the data, the runs that follow a cut, and the figures before and after."""

import dataclasses
import itertools
import math
import shlex
import statistics
import time
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxres import console, files
from jaxres.checkpoint import destination, run_folder
from jaxres.data import loader, passes, streams
from jaxres.data.examples import Examples
from jaxres.errors import JaxresError
from jaxres.graph import channels
from jaxres.model import Model
from jaxres.settings import Inference
from jaxres.training import hosts, identity
from jaxres.training.config import Start
from jaxres.workflows import datasets, finetuning, planning, recipes, reports, runs, scoring
from jaxres.workflows.options import Options, as_flags, plain

_SMALL = 64
_BATCH_PIXELS, _MOST_IN_A_BATCH, _BATCHES = 2**20, 64, 12
_TIMINGS = 5


def options_of(keywords: Mapping[str, Any], command: str) -> Options:
    """The options of the runs. The network is the source's own."""
    for name in keywords.keys() & Start.model_fields.keys():
        raise JaxresError(f"{command} has no option '{name}'. Do that with finetune first.")
    return Options.of(keywords)


def typed(command: str, arguments: list[Any], flags: dict[str, Any]) -> str:
    """The command as a shell takes it."""
    words = shlex.join(str(plain(argument)) for argument in arguments)
    shown = {name: plain(value) for name, value in flags.items() if name != "overwrite"}
    return f"jaxres {command} {words} {as_flags(shown)}"


def refuse_occupied(folder: files.Path, overwrite: bool, phases: bool) -> None:
    """Refuses, before any work is done, a folder that the last phase would refuse."""
    runs.refuse_occupied(folder, overwrite)
    destination.check(folder, (destination.SURGERY, destination.WIDTHS), overwrite=True)
    other = run_folder.RunFolder(folder).holds_work() and not (folder / destination.PHASES).exists()
    if phases and other and not overwrite:
        raise JaxresError(f"{folder} holds another run. Choose another --out, or pass --overwrite.")


@dataclasses.dataclass(frozen=True)
class Recovery:
    """A whole model, and the data on which what is cut from it is brought back.

    Attributes:
        about: what each run's `run.json` says of the command and its start.
    """

    whole: Model
    sets: finetuning.Sets
    options: Options
    about: dict[str, Any]

    @classmethod
    def of(cls, model: Model, data: Any, options: Options, about: dict[str, Any]) -> "Recovery":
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
        return cls(model, finetuning.numbered(sets, model), options, about)

    def samples(self) -> list[np.ndarray]:
        """Equal batches of training images, as they are scored. Every host gets the same."""
        train, preprocessing, size = self.sets[0], self.whole.preprocessing, batch_size(self.whole)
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

    def retrain(self, model: Model, folder: files.Path, began: float, **more: Any) -> runs.Run:
        """Trains a model, taught by the whole one. `more` goes to `planning.plan`."""
        options = self.options.with_defaults(self._defaults(model))
        planned = planning.plan(model, [], self.sets, options, False, **more)
        # The cut follows from the whole model and the options, but its last bits can depend on the machine.
        return runs.carry_out(planned, identity.of_weights(self.whole, []), self.about, folder, began)

    def _defaults(self, model: Model) -> dict[str, Any]:
        given, side = self.options.values(only_given=True), max(model.preprocessing.size)
        defaults: dict[str, Any] = {"teacher": self.whole, "distill": 0.5 if model.segments else 0.9}
        defaults |= {} if self.options.update.loss else {"label_smoothing": 0.0}
        if isinstance(self.sets[0], Examples) and not model.segments:
            defaults |= {"small_first": 0.0}
            defaults |= {"pad": side // 8} if side <= _SMALL and "min_area" not in given else {}
        if model.segments and not given.keys() & {"epochs", "max_steps"}:
            defaults["epochs"] = recipes.EPOCHS_OF_MASKS // 2
        return defaults


def batch_size(model: Model) -> int:
    """The images that fill the device well without filling its memory."""
    return min(max(_BATCH_PIXELS // math.prod(model.preprocessing.size), 2), _MOST_IN_A_BATCH)


def compare(before: Model, after: Model, scores: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """The figures of `surgery.json`. `scores` has any metrics of `before`, `after` and stages between them."""
    size, models = batch_size(before), {"before": before, "after": after}
    batch = jax.device_put(
        np.ones((size, *before.preprocessing.size, before.preprocessing.bands), np.float32)
    )
    times: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(_TIMINGS + 1):  # By turns, so that both meet the same load. The first call compiles.
        for name, model in models.items():
            began = time.perf_counter()
            jax.block_until_ready(model(batch))
            times[name].append(time.perf_counter() - began)
    stages = {name: dict(scores.get(name, {})) for name in ("before", *scores, "after")}
    for name, model in models.items():
        latency = round(1000 * statistics.median(times[name][1:]) / size, 3)
        stages[name] |= {"params": model.params, "macs": model.macs, "latency_ms": latency}
    device = jax.local_devices()[0].device_kind
    return {"stages": stages, "widths": _widths(before, after), "device": device, "batch_size": size}


def conclude(folder: files.Path, facts: dict[str, Any], began: float) -> dict[str, Any]:
    """Stores the figures, and returns them as `--json` prints them."""
    hosts.on_first(lambda: reports.add_surgery(folder, facts))
    return (
        facts["stages"]["after"] | {"seconds": round(time.monotonic() - began, 1), "out": str(folder)} | facts
    )


def _widths(before: Model, after: Model) -> dict[str, list[int]]:
    """Each layer's outputs before, and those that are not all zero after."""
    found = {}
    for node in channels.linear(before.require_graph("count channels")):
        kernel = _kernel(after, node.name)
        found[node.name] = [
            _kernel(before, node.name).shape[-1],
            int(kernel.reshape(-1, kernel.shape[-1]).any(0).sum()),
        ]
    return found


def _kernel(model: Model, path: str) -> np.ndarray:
    tree = model.variables["params"]
    for part in path.split("/"):
        tree = tree[part]
    return np.asarray(tree["kernel"])
