"""Distillation: another task, whose loss also follows a teacher."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxres.errors import JaxresError, some
from jaxres.graph import backbone
from jaxres.model import Head, Model, in_own_units, infer, scaling, takes_any_size
from jaxres.recipes.recipe import Recipe
from jaxres.surgery import classes as class_names
from jaxres.tasks import one_logit
from jaxres.tasks.task import Arrays, Task, main_output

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
        return self.weight * jnp.mean((found - wanted) ** 2) / (jnp.mean(wanted**2) + 1e-12)


@dataclasses.dataclass(frozen=True, eq=False)
class Distillation(Task):
    """The teacher sees the student's augmented images, at its own size and normalisation.

    Attributes:
        columns: the teacher's output for each of the student's; none if they are the same.
        share: of the loss that is the divergence from it, at `temperature`.
        resizes: False for a teacher that takes the student's crops at whatever size they have.
        heads: the student's, whose numbers may be standardised otherwise than the teacher's.
    """

    inner: Task
    teacher: Model
    columns: tuple[int, ...]
    share: float
    temperature: float
    precision: str = "float32"
    resizes: bool = True
    mimicry: Mimicry | None = None
    heads: tuple[Head, ...] = ()

    @classmethod
    def of(cls, inner: Task, teacher: Model, student: Model, recipe: Recipe) -> "Distillation":
        """Refuses a teacher that does not fit the student."""
        if one_logit.applies(teacher):
            alone = teacher.replace(classes=teacher.classes and teacher.classes[-1:])
            teacher = alone if student.num_classes == 1 else one_logit.as_two_classes(teacher)
        columns = _columns(teacher, student)
        # A teacher of the student's own size gains nothing from enlarging the smaller training crops.
        alike = student.segments or (
            teacher.preprocessing.size == student.preprocessing.size and takes_any_size(teacher)
        )
        mimicry = Mimicry.of(recipe.mimic, teacher, student) if recipe.mimic else None
        return cls(
            inner,
            teacher,
            columns,
            recipe.distill,
            recipe.temperature,
            recipe.precision,
            not alike,
            mimicry,
            student.heads,
        )

    def taps(self) -> dict[str, str]:
        return {MAP: self.mimicry.student} if self.mimicry else {}

    def constants(self) -> Any:
        return self.teacher.variables

    def prepare(self, constants: Any, batch: Arrays) -> Arrays:
        """Adds the teacher's output, as `teacher`, and any map that the student mimics."""
        pixels, teacher = batch["image"], self.teacher
        if pixels.dtype != jnp.uint8:
            raise JaxresError("A teacher normalises images in its own way. Give the batches as uint8 pixels.")
        if self.resizes:
            shape = (len(pixels), *teacher.preprocessing.size, pixels.shape[-1])
            pixels = jax.image.resize(pixels.astype(jnp.float32), shape, "bilinear")
        name = teacher.graph.trained_output if teacher.graph else "logits"
        maps = {MAP: self.mimicry.teacher} if self.mimicry else {}
        images = teacher.preprocessing.normalize(pixels)
        outputs = infer(teacher.network, constants, images, (name, *maps.values()), self.precision)
        wanted = in_own_units(teacher.heads, outputs[name])
        wanted = wanted[..., jnp.array(self.columns)] if self.columns else wanted
        if any(head.std for head in self.heads):
            mean, std = scaling(self.heads)
            wanted = (wanted - mean) / std
        return {**batch, "teacher": wanted} | {key: outputs[path] for key, path in maps.items()}

    def loss(self, outputs: Arrays, batch: Arrays) -> dict[str, jax.Array]:
        found = self.inner.loss(outputs, batch)
        output = outputs.get("coarse_logits", main_output(outputs))
        taught = self.inner.divergence(output, batch["teacher"], self.temperature)
        mimicked = self.mimicry.loss(outputs[MAP], batch[MAP]) if self.mimicry else 0
        return found | {"loss": (1 - self.share) * found["loss"] + self.share * taught + mimicked}


def _columns(teacher: Model, student: Model) -> tuple[int, ...]:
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
    if student.heads or teacher.heads:
        heads = (
            [(head.kind, head.size, head.name, head.names) for head in own.heads]
            for own in (teacher, student)
        )
        if next(heads) != next(heads):
            raise JaxresError("The teacher's heads are not the student's. Fine-tune it on this data first.")
        return ()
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
