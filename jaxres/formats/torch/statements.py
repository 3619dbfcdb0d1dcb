"""What a pickled checkpoint says beside its tensors: class names, hyper-parameters and configs."""

import itertools
from typing import Any

from jaxres.formats.torch import fastai, openmmlab, plain_data
from jaxres.formats.torch.pickles import Inert
from jaxres.formats.torch.plain_data import at, fields

_NUMBERS_BY_NAME = ("class_to_idx", "class_to_index", "class2idx", "label_to_idx", "label2idx", "label2id")
_NAMES_BY_NUMBER = ("idx_to_class", "index_to_class", "idx2class", "idx_to_label", "idx2label", "id2label")
_NAMES = ("classes", "CLASSES", "class_names", "classnames", "label_names")
_HYPER_PARAMETERS = ("hyper_parameters", "hparams", "datamodule_hyper_parameters")
_SCALINGS = ("", "img_", "image_", "pixel_", "input_", "data_", "norm_", "normalize_")
_SIZES = ("image_size", "img_size", "input_size")
_ACTIVATIONS = ("activation", "activation_fn", "act_fn", "act_fn_name", "act_layer", "nonlinearity")
_BORROWED = ("pretrained", "backbone", "encoder", "weights")
_TORCHVISION = {"stride": "v1.5", "channels": "rgb"} | plain_data.scaling(
    (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), 255
)
_DEEPEST, _MOST_PLACES, _MOST_CHILDREN = 3, 200, 1000
_MOST_LISTS, _MOST_CLASSES, _LONGEST_NAME = 16, 100_000, 1000
_LARGEST_INPUT = 448
"""A larger `input_size` is more often the number of a dense layer's inputs than an image's side."""


def stated(root: Any) -> dict[str, Any]:
    """As `TensorFile.stated`. A value that is malformed is left out."""
    tuned = [place for name in _HYPER_PARAMETERS for place in _places(at(root, name))]
    found = fastai.stated(root)
    vocabulary = {"classes": found.pop("classes", None)}
    for place in reversed([fields(root), *tuned]):
        found |= _scaling(place) | _geometry(place)
    # Beside a network from a library, an activation is that of the user's own head.
    if not any(place.get(name) for place in tuned for name in _BORROWED):
        for place, name in itertools.product(reversed(tuned), _ACTIVATIONS):
            found |= _activation(place.get(name), place.get("negative_slope"))
    if any(place.get("multi_label") is True or place.get("task") == "multilabel" for place in tuned):
        found["multi_label"] = True
    if classes := _classes([vocabulary, *_places(root)]):
        found["classes"] = classes
    if plain_data.text(at(root, "__author__")) == "torchvision":  # detectron2's conversion leaves this mark.
        found |= _TORCHVISION
    return found | openmmlab.stated(at(root, "meta"))


def _places(root: Any) -> list[dict[str, Any]]:
    """The dicts and objects at and under `root`, nearest first."""
    found: dict[int, dict[str, Any]] = {}
    level = [root]
    for _ in range(_DEEPEST + 1):
        new = {id(place): place for place in map(fields, level) if place and id(place) not in found}
        places = list(itertools.islice(new.values(), _MOST_PLACES - len(found)))
        found |= {id(place): place for place in places}
        level = [child for place in places for child in itertools.islice(place.values(), _MOST_CHILDREN)]
    return list(found.values())


def _scaling(place: dict[str, Any]) -> dict[str, Any]:
    """Values up to 1 are for pixels from 0 to 1. Lone numbers called `mean` and `std` could be anything's."""
    for prefix in _SCALINGS:
        mean, std = place.get(f"{prefix}mean"), place.get(f"{prefix}std")
        found = plain_data.scaling(mean, std)
        if found and (prefix or isinstance(mean, list | tuple)):
            return plain_data.scaling(mean, std, 255) if max(found["mean"] + found["std"]) <= 1 else found
    return {}


def _geometry(place: dict[str, Any]) -> dict[str, Any]:
    sizes = {name: plain_data.size(place.get(name)) for name in ("resize_size", *_SIZES)}
    if isinstance(place.get("input_size"), int) and place["input_size"] > _LARGEST_INPUT:
        del sizes["input_size"]
    cropped, resized = plain_data.size(place.get("crop_size")), next(filter(None, sizes.values()), None)
    size = cropped or next(filter(None, map(sizes.get, _SIZES)), None)
    if not size:
        return {}
    shrinks = resized and min(resized) > min(size)
    return {"size": size} | (
        {"crop": plain_data.crop(min(size), min(resized))} if resized and shrinks else {}
    )


def _activation(value: Any, slope: Any) -> dict[str, Any]:
    """A name, a class or a module."""
    if isinstance(value, Inert):
        return plain_data.activation(value.name, at(value, "negative_slope") or slope)
    return plain_data.activation(value, slope)


def _classes(places: list[dict[str, Any]]) -> list[str] | None:
    """The first names, in the head's order. The unpickler has made text of every key."""
    keys = (*_NUMBERS_BY_NAME, *_NAMES_BY_NUMBER, *_NAMES)
    candidates = [(key, place[key]) for place in places for key in keys if key in place]
    for key, value in candidates[:_MOST_LISTS]:
        items = fields(value)
        if 0 < len(items) <= _MOST_CLASSES:
            count = len(items)
            if key not in _NAMES_BY_NUMBER and all(map(_is_number, items.values())):
                items = {str(number): name for name, number in items.items()}
            value = [items.get(str(number)) for number in range(count)]
        if isinstance(value, list | tuple) and 0 < len(value) <= _MOST_CLASSES and all(map(_is_name, value)):
            return [str(name) for name in value]
    return None


def _is_number(value: Any) -> bool:
    return type(value) is int and abs(value) < 1 << 63


def _is_name(value: Any) -> bool:
    return _is_number(value) or (isinstance(value, str) and 0 < len(value) <= _LONGEST_NAME)
