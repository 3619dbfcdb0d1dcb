"""Matching the classes of data to those of a head or of other data."""

import re

from jaxres import console
from jaxres.data.examples import Examples
from jaxres.errors import JaxresError, some, suggestion
from jaxres.surgery import classes as class_names


def for_head(examples: Examples, known: list[str] | None, count: int) -> Examples:
    """The examples with the class numbers of a head of `count` classes, whose names may be `known`."""
    present = examples.present()
    places = class_names.find(present, known or [])
    if len(places) == len(present):
        return examples.relabelled(places, known or [])

    numbered = known or [str(index) for index in range(count)]
    indices = all(class_names.is_number(name) and int(name) < count for name in present)
    if indices and not (known and any(map(class_names.is_number, known))):
        console.say("The labels are taken as the model's class numbers.")
        return examples.relabelled({name: int(name) for name in present}, numbered)
    if known and not are_synsets(examples.classes, count):
        raise _unknown(examples, places, known, "the model")

    order = present if len(present) == count else examples.classes
    if len(order) > count:
        raise JaxresError(
            f"{examples.origin} has {len(order)} classes and the model has {count}. "
            "Use the data that it was trained for, or fine-tune it on this."
        )
    why = "The classes are named by synset" if known else "The model has no class names"
    how = "sorted order" if order == class_names.in_order(order) else "its own order"
    fewer = f" They are only {len(order)} of its {count}, so this is right only if they are the first."
    console.say(
        f"{why}, so the data's classes are numbered in {how}: {some(order, 3)}."
        f"{fewer if len(order) < count else ''} To name its classes, use --classes."
    )
    return examples.relabelled({name: index for index, name in enumerate(order)}, numbered)


def by_name(examples: Examples, known: list[str], owner: str) -> Examples:
    """The examples with their classes numbered as in `known`, which belong to `owner`."""
    present = examples.present()
    places = class_names.find(present, known)
    if len(places) < len(present):
        raise _unknown(examples, places, known, owner)
    return examples.relabelled(places, known)


def are_synsets(names: list[str], count: int) -> bool:
    """Whether these are ImageNet's folders, such as n01440764, whose sorted order is its class order."""
    return len(names) == count == 1000 and all(re.fullmatch(r"n\d{8}", name) for name in names)


def are_indices(names: list[str]) -> bool:
    """Whether these are the numbers from 0, as list files have them."""
    return names == [str(index) for index in range(len(names))]


def _unknown(examples: Examples, places: dict[str, int], known: list[str], owner: str) -> JaxresError:
    unknown = [name for name in examples.present() if name not in places]
    return JaxresError(
        f"{examples.origin} has classes that {owner} does not have: {some(unknown)}."
        f"{suggestion(unknown[0], known)} The classes of {owner} are {some(known)}. "
        "Rename those classes, or leave their images out."
    )
