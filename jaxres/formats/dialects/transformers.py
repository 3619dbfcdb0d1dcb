"""The ResNet of Hugging Face transformers."""

from collections.abc import Mapping
from typing import Any

from jaxres import settings
from jaxres.errors import JaxresError
from jaxres.formats.common.assemble import Tensors
from jaxres.formats.common.reading import TensorFile
from jaxres.formats.dialects.dialect import BLOCK, Conventions, Dialect
from jaxres.formats.torch import plain_data
from jaxres.preprocessing import Preprocessing

_RESAMPLING = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")
_WARPED_FROM = 384
"""From this size on, the image processor resizes both sides and does not crop."""


def _conventions(file: TensorFile, tensors: Tensors) -> Conventions:
    config, assumed = file.config.get("backbone_config") or file.config, {}
    stem = tensors.get("params/stem/conv/kernel")
    # RegNet has the same names, with a 3x3 stem.
    kind = config.get("model_type", "resnet" if stem and stem.shape[0] == 7 else "network with a 3x3 stem")
    if kind != "resnet" or config.get("hidden_act", "relu") != "relu":
        raise JaxresError(
            f"jaxres cannot build transformers' {kind} with hidden_act={config.get('hidden_act', 'relu')!r}, "
            "only its resnet with 'relu'. Choose such a model, or write the module and use jaxres.restore."
        )
    if "model_type" not in config:
        assumed["dialect"] = (
            "no config.json is beside the weights, so strides are where microsoft/resnet-50 has them"
        )
    options = {
        "stride": "v1" if config.get("downsample_in_bottleneck") else "v1.5",
        "first_stride": 2 if config.get("downsample_in_first_stage") else 1,
    }
    preprocessing = Preprocessing(interpolation="bicubic", crop_rounding="down")
    if file.processor and config is file.config:
        preprocessing = _read_processor(file.processor, preprocessing)
    else:
        assumed["mean"] = f"the input is {preprocessing}"
    labels = config.get("id2label") or {}
    names = [str(labels.get(str(index), index)) for index in range(len(labels))]
    named = any(name != f"LABEL_{index}" for index, name in enumerate(names))
    depths = tuple(config["depths"]) if "depths" in config else None
    several = file.config.get("problem_type") == "multi_label_classification"
    return Conventions(options, preprocessing, names if named else None, not labels, assumed, depths, several)


def _read_processor(stated: Mapping[str, Any], default: Preprocessing) -> Preprocessing:
    unit = 1 / stated.get("rescale_factor", 1 / 255) if stated.get("do_rescale", True) else 1
    mean, std = stated.get("image_mean", 0.5), stated.get("image_std", 0.5)
    if not stated.get("do_normalize", True):
        mean, std = 0, 1
    bands = len(mean) if isinstance(mean, list) else 3
    mean, std = ([unit * x for x in (v if isinstance(v, list) else [v] * bands)] for v in (mean, std))
    fields = {
        "mean": mean,
        "std": std,
        **_geometry(stated),
        "keep_sized": False,
        "interpolation": _RESAMPLING[stated.get("resample", 3)],
    }
    preprocessing: Preprocessing = settings.check(Preprocessing, vars(default.for_bands(bands)) | fields)
    return preprocessing


def _geometry(stated: Mapping[str, Any]) -> dict[str, Any]:
    """ResNet's own processor, ConvNeXt's, crops by `crop_pct`. Any can then cut out `crop_size`."""

    def sides(value: Any) -> Any:
        is_named = isinstance(value, Mapping)
        return value.get("shortest_edge") or (value["height"], value["width"]) if is_named else value

    kind = stated.get("image_processor_type") or stated.get("feature_extractor_type")
    is_own = "ConvNext" in kind if kind else "crop_pct" in stated or not stated.get("crop_size")
    crops = stated.get("crop_size") and stated.get("do_center_crop", not is_own)
    given = sides(stated.get("size", 224))
    size = settings.check(settings.Size, given, "size")
    warped = not isinstance(given, int) or (given >= _WARPED_FROM and (is_own or not crops))
    share = 1.0 if warped or (crops and not is_own) else stated.get("crop_pct") or 0.875
    if not crops:
        return {"size": size, "crop": share, "squash": warped}
    cropped = settings.check(settings.Size, sides(stated["crop_size"]), "crop_size")
    return {"size": cropped, "crop": plain_data.crop(min(cropped), int(min(size) / share)), "squash": warped}


def _layers(body: str) -> dict[str, str]:
    block = body + "encoder.stages.{stage}.layers.{block}"
    return {
        body + "embedder.embedder.convolution": "stem/conv",
        body + "embedder.embedder.normalization": "stem/norm",
        block + ".layer.{conv}.convolution": BLOCK + "/conv{conv}",
        block + ".layer.{conv}.normalization": BLOCK + "/norm{conv}",
        block + ".shortcut.convolution": BLOCK + "/shortcut/conv",
        block + ".shortcut.normalization": BLOCK + "/shortcut/norm",
    }


RESNET = Dialect(
    name="transformers",
    anchor="embedder.embedder.convolution.weight",
    body="resnet.",
    layers={**_layers(""), **_layers("resnet."), "classifier.1": "head"},
    first={"stage": 0, "conv": 0},
    conventions=_conventions,
)

DIALECTS = (RESNET,)
