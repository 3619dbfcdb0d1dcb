"""The teacher of a distillation."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxres.errors import JaxresError, some
from jaxres.model import Model, infer
from jaxres.surgery import classes as class_names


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

    def logits(self, variables: Any, pixels: jax.Array) -> jax.Array:
        """Its logits for the student's classes."""
        if pixels.dtype != jnp.uint8:
            raise JaxresError("A teacher normalises images in its own way. Give the batches as uint8 pixels.")
        if self.resizes:
            shape = (len(pixels), *self.model.preprocessing.size, pixels.shape[-1])
            pixels = jax.image.resize(pixels.astype(jnp.float32), shape, "bilinear")
        name = self.model.graph.trained_output if self.model.graph else "logits"
        images = self.model.preprocessing.normalize(pixels)
        outputs = infer(self.model.network, variables, images, (name,), self.precision)
        return outputs[name][..., jnp.array(self.columns)]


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
