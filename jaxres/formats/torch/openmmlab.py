"""What the config in the `meta` of an OpenMMLab checkpoint says of the network and its input."""

import typing
from typing import Any

from jaxres.formats.torch import plain_data, python_config
from jaxres.formats.torch.plain_data import at, fields, text
from jaxres.settings import Interpolation

_STRIDES = {"caffe": "v1", "pytorch": "v1.5"}
_PIPELINES = (
    ("test_dataloader", "dataset", "pipeline"),
    ("val_dataloader", "dataset", "pipeline"),
    ("data", "test", "pipeline"),
    ("data", "val", "pipeline"),
    ("test_pipeline",),
)
_MOST_STEPS = 64

Steps = dict[str, dict[str, Any]]
"""The transforms of test images, by type."""


def stated(meta: Any) -> dict[str, Any]:
    """As `TensorFile.stated`. mmcv keeps the text under `config`, and mmengine under `cfg`."""
    source = at(meta, "cfg") or at(meta, "config")
    config = python_config.read(source) if isinstance(source, str) else fields(source)
    steps = _steps(config)
    found = _backbone(at(config, "model", "backbone")) | _scaling(config, steps)
    if at(config, "model", "decode_head"):
        size = plain_data.size(config.get("crop_size"))
        return found | ({"size": size, "crop": 1.0} if size else {})
    if "MultiLabel" in text(at(config, "model", "head", "type")):
        found["multi_label"] = True
    return found | _geometry(steps, width_first=bool(at(meta, "cfg")))


def _backbone(backbone: Any) -> dict[str, Any]:
    found = plain_data.activation(at(backbone, "act_cfg", "type"), at(backbone, "act_cfg", "negative_slope"))
    if stride := _STRIDES.get(text(at(backbone, "style"))):
        found["stride"] = stride
    strides, dilations = (plain_data.numbers(at(backbone, name)) for name in ("strides", "dilations"))
    for reduction, form in {8: (1, 2, 1, 1, 1, 1, 2, 4), 16: (1, 2, 2, 1, 1, 1, 1, 2)}.items():
        if strides + dilations == form:
            found["output_stride"] = reduction
    return found


def _steps(config: dict[str, Any]) -> Steps:
    def listed(value: Any) -> list[Any]:
        return list(value[:_MOST_STEPS]) if isinstance(value, list | tuple) else []

    outer = next(filter(None, (listed(at(config, *keys)) for keys in _PIPELINES)), [])
    steps = [step for parent in outer for step in (parent, *listed(at(parent, "transforms")))]
    return {text(at(step, "type")).rpartition(".")[2]: fields(step) for step in steps}


def _scaling(config: dict[str, Any], steps: Steps) -> dict[str, Any]:
    """The mean and deviation apply after any change of the channels' order."""
    places = (
        (at(config, "model", "data_preprocessor"), False),
        (config.get("data_preprocessor"), False),
        (steps.get("Normalize"), True),
        (config.get("img_norm_cfg"), True),
    )
    for place, swaps_by_default in places:
        if not (found := plain_data.scaling(at(place, "mean"), at(place, "std"))):
            continue
        swaps = [at(place, name) for name in ("to_rgb", "bgr_to_rgb", "rgb_to_bgr") if name in fields(place)]
        # Files are decoded as BGR. CIFAR's arrays are RGB as they are.
        loads_rgb = text(config.get("dataset_type")).startswith("CIFAR")
        loads_rgb |= at(steps, "LoadImageFromFile", "channel_order") == "rgb"
        is_rgb = loads_rgb != (any(swaps) if swaps else swaps_by_default)
        return found | ({"channels": "rgb" if is_rgb else "bgr"} if len(found["mean"]) == 3 else {})
    return {}


def _geometry(steps: Steps, width_first: bool) -> dict[str, Any]:
    """A classifier's resizing and centre crop. A detector's `keep_ratio` leaves the size free."""
    resize = steps.get("ResizeEdge") or steps.get("Resize") or {}
    sides = [side for side in plain_data.numbers(resize.get("scale") or resize.get("size")) if side != -1]
    resized = None if resize.get("keep_ratio") else plain_data.size(sides)
    size = plain_data.size(at(steps, "CenterCrop", "crop_size")) or resized
    if not size:
        return {}
    found: dict[str, Any] = {"size": size[::-1] if width_first else size}
    if resized:
        found["crop"] = plain_data.crop(min(size), min(resized))
    if text(resize.get("interpolation")) in typing.get_args(Interpolation):
        found["interpolation"] = resize["interpolation"]
    return found
