"""The teacher of a distillation."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxres.errors import JaxresError, some
from jaxres.graph import backbone
from jaxres.layers import plain
from jaxres.model import Model, infer
from jaxres.surgery import classes as class_names

MAP = "last_stage"
"""The name of the mimicked feature map, among the student's outputs and in a prepared batch."""


@dataclasses.dataclass(frozen=True)
class Mimicry:
    """A loss between the outputs of the two networks' last stages, which have these paths.

    A map tells the student far more about an image than its logits do, which counts where images are few.
    """

    weight: float
    teacher: str
    student: str

    @classmethod
    def of(cls, weight: float, teacher: Model, student: Model) -> "Mimicry":
        """Refuses networks whose channels cannot correspond."""
        paths, widths = [], []
        for role, model in (("teacher", teacher), ("student", student)):
            if not model.graph or not (stages := backbone.stages(model.graph)):
                raise JaxresError(f"--mimic needs stages, and the {role} has none. Pass --mimic 0.")
            paths.append(stages[-1])
            widths.append(model.graph.shapes()[model.graph.resolve(stages[-1])][-1])
        if widths[0] != widths[1]:
            raise JaxresError(
                f"--mimic compares the last stages channel by channel, but the teacher's has {widths[0]} and the "
                f"student's {widths[1]}. Pass --mimic 0."
            )
        return cls(weight, *paths)

    def loss(self, found: jax.Array, wanted: jax.Array) -> jax.Array:
        """The squared error as a share of the teacher's mean square, so that one weight suits any network."""
        wanted = jax.image.resize(wanted, found.shape, "bilinear")
        return self.weight * jnp.mean((plain.widen(found) - wanted) ** 2) / (jnp.mean(wanted**2) + 1e-12)


@dataclasses.dataclass(frozen=True, eq=False)
class Teacher:
    """A model that sees the student's augmented images, at its own size and normalisation.

    Attributes:
        columns: its logit for each of the student's classes.
        share: of the loss that is the divergence from it, at `temperature`.
        resizes: False for a teacher that takes the student's crops at whatever size they have.
    """

    model: Model
    columns: tuple[int, ...]
    share: float
    temperature: float
    precision: str
    resizes: bool = True
    mimicry: Mimicry | None = None

    def targets(self, variables: Any, pixels: jax.Array) -> dict[str, jax.Array]:
        """Its logits for the student's classes, as `teacher`, and any map that the student mimics."""
        if pixels.dtype != jnp.uint8:
            raise JaxresError("A teacher normalises images in its own way. Give the batches as uint8 pixels.")
        if self.resizes:
            shape = (len(pixels), *self.model.preprocessing.size, pixels.shape[-1])
            pixels = jax.image.resize(pixels.astype(jnp.float32), shape, "bilinear")
        name = self.model.graph.trained_output if self.model.graph else "logits"
        images = self.model.preprocessing.normalize(pixels)
        maps = {MAP: self.mimicry.teacher} if self.mimicry else {}
        outputs = infer(self.model.network, variables, images, (name, *maps.values()), self.precision)
        logits = outputs[name][..., jnp.array(self.columns)]
        return {"teacher": logits} | {key: outputs[path] for key, path in maps.items()}


def columns(teacher: Model, student: Model) -> tuple[int, ...]:
    """Matches classes by name; by place where the heads are equally long and one has no real names."""
    if teacher.preprocessing.bands != student.preprocessing.bands:
        raise JaxresError(
            f"The teacher takes {teacher.preprocessing.bands} channels and the student "
            f"{student.preprocessing.bands}. Change one with jaxres.adapt_stem."
        )
    if teacher.segments != student.segments:
        raise JaxresError(
            "Only one of the teacher and the student segments images. Choose another --teacher."
        )
    wanted = student.classes or []
    found = class_names.find(wanted, teacher.classes or [])
    if wanted and len(found) == len(wanted):
        return tuple(found[name] for name in wanted)
    unnamed = any(
        all(class_names.is_number(name.lstrip("n")) for name in m.classes or ()) for m in (teacher, student)
    )
    if unnamed and teacher.num_classes == student.num_classes:
        return tuple(range(student.num_classes))
    lacking = some([name for name in wanted if name not in found]) or "the data's"
    raise JaxresError(
        f"The teacher's {teacher.num_classes} classes do not include {lacking}. "
        "Fine-tune it on this data first, and give that run as --teacher."
    )
