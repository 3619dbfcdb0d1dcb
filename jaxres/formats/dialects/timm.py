"""The ResNets of timm and torchvision, which share their names."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from jaxres import settings
from jaxres.errors import JaxresError
from jaxres.formats.common.assemble import Tensors
from jaxres.formats.common.reading import TensorFile
from jaxres.formats.dialects.dialect import BLOCK, Conventions, Dialect, Variant
from jaxres.formats.torch import plain_data
from jaxres.layers.elementwise import ACTIVATIONS
from jaxres.preprocessing import Preprocessing

# Other architectures have these very tensors (resnetaa50 has ResNet-50's), so only known names pass.
_KNOWN = re.compile(
    r"(tv_|ig_|ssl_|swsl_|gluon_)?(wide_|se)?res(net|next|netrs)\d+[cdst]?(_\d+x\d+d|_2|_gn|_v1[bcds])?"
    r"|(gluon_)?senet154|test_resnet|(ens_adv_)?inception_resnet_v2"
    r"|resnetv2_\d+([dt]?|d_gn|x\d+_bit\w*)"
)
_SHOWN_BY_SHAPES = {
    *("num_classes", "in_chans", "layers", "channels", "cardinality", "base_width", "stem_width", "stem_chs"),
    *("block_reduce_first", "down_kernel_size", "replace_stem_pool", "width_factor", "basic", "bottle_ratio"),
}
_ONLY_FOR_TRAINING = {"drop_rate", "drop_path_rate", "drop_block_rate", "zero_init_last"}
_DEPTHS = {
    "18": (2, 2, 2, 2),
    "34": (3, 4, 6, 3),
    "50": (3, 4, 6, 3),
    "101": (3, 4, 23, 3),
    "152": (3, 8, 36, 3),
}
_READ_HERE = {"output_stride", "act_layer", "global_pool", "avg_down", "stem_type"}


def refuse_unknown_architecture(config: Mapping[str, Any]) -> None:
    """Refuses, by name, a timm config that describes a network which jaxres would get wrong."""
    if "architecture" not in config:
        return
    name, arguments = str(config["architecture"]).split(".")[0], _arguments(config)
    unknown = arguments.keys() - _SHOWN_BY_SHAPES - _ONLY_FOR_TRAINING - _READ_HERE
    allowed = {
        "global_pool": ("avg", "fast", ""),
        "act_layer": ACTIVATIONS,
        "stem_type": ("", "deep", "tiered", "deep_tiered"),
    }
    unknown |= {key for key in allowed if key in arguments and str(arguments[key]) not in allowed[key]}
    listed = ", ".join(sorted(f"{key}={arguments[key]!r}" for key in unknown))
    if unknown or not _KNOWN.fullmatch(name):
        raise JaxresError(
            f"jaxres cannot build timm's {name}{' with ' + listed if unknown else ''}. "
            "It builds ResNet (also -C, -D, -S, -T, -RS and v2), Wide ResNet, ResNeXt and their SE variants. "
            "Choose one of those, or write the module and fill it with jaxres.restore. If the name comes from a "
            "config.json that is not timm's, move that to another folder."
        )


def advice(config: Mapping[str, Any]) -> str:
    """The other input at which a timm config has its model tested, if any."""
    stated = config.get("pretrained_cfg") or config
    size = plain_data.size(plain_data.at(stated, "test_input_size"))
    if not size or size == plain_data.size(stated.get("input_size")):
        return ""
    crop = "".join(f" --crop {share:g}" for share in plain_data.numbers(stated.get("test_crop_pct"))[:1])
    return f"its config also has a size for testing: --size {size[0]}x{size[1]}{crop}"


def _arguments(config: Mapping[str, Any]) -> dict[str, Any]:
    given = {"global_pool": config.get("global_pool"), **(config.get("model_args") or {})}
    return {key: value for key, value in given.items() if value is not None}


def _conventions(file: TensorFile, default: Preprocessing, **options: Any) -> Conventions:
    config = file.config if "architecture" in file.config else {}
    arguments, assumed = _arguments(config), {}
    options |= {
        "output_stride": arguments.get("output_stride"),
        "activation": arguments.get("act_layer", "relu"),
    }
    name = str(config.get("architecture", "")).split(".")[0]
    options.setdefault("norm", "group" if name.endswith("_gn") else "batch")
    number = re.search(r"(?:net|next|rs|v2_)(\d+)", name)
    depths = arguments.get("layers") or _DEPTHS.get(number[1] if number else "")
    if not config:
        assumed["dialect"] = "no config names the architecture, so it is the standard one for these shapes"

    stated = config.get("pretrained_cfg") or config  # Older configs keep these at the top level.
    fields: dict[str, Any] = {
        key: [255 * value for value in stated[key]] for key in ("mean", "std") if key in stated
    }
    if "input_size" in stated:
        fields["size"] = stated["input_size"][1:]
    if "crop_pct" in stated:
        squash = stated.get("crop_mode") == "squash"
        fields |= {"crop": stated["crop_pct"], "keep_sized": False, "squash": squash}
    if stated.get("crop_mode") == "border":
        assumed["crop"] = "a centre crop stands in for the config's crop_mode 'border'"
    if "interpolation" in stated:
        method = stated["interpolation"]
        fields["interpolation"] = "bilinear" if method == "random" else method
    if "mean" not in fields:
        assumed["mean"] = f"the input is {default}"
    elif len(fields["mean"]) != 3:
        default = default.for_bands(len(fields["mean"]))

    names = config.get("label_names") or config.get("labels")
    if names and isinstance(descriptions := config.get("label_descriptions"), Mapping):
        # Synset ids such as n01440764 mean nothing to a reader; other names are the ones to match data by.
        names = [
            descriptions.get(name, name) if re.fullmatch(r"n\d{8}", str(name)) else name for name in names
        ]
    classes = [str(name) for name in names] if isinstance(names, list) else None
    preprocessing = settings.check(Preprocessing, vars(default) | fields)
    return Conventions(options, preprocessing, classes, assumed=assumed, depths=depths and tuple(depths))


def _v1_conventions(file: TensorFile, tensors: Tensors) -> Conventions:
    stem = tensors.get("params/stem/conv/kernel")
    if stem is None or stem.shape[:1] != (3,) or "params/stem/conv2/kernel" in tensors:
        found = _conventions(file, Preprocessing())
        if not _is_segmenter(file):
            return found
        dilated = dataclasses.replace(found, options={**found.options, "output_stride": 8})
        return dilated.assuming(output_stride="the output stride is 8, as in torchvision's DeepLabV3 and FCN")
    found = _conventions(file, Preprocessing((32, 32), crop=1.0))
    small = "a lone 3x3 stem marks a network for small images, with neither stride nor pool there"
    return found.assuming(dialect=small)


def _is_segmenter(file: TensorFile) -> bool:
    """torchvision's DeepLabV3 and FCN have a `backbone`, and a `classifier` whose fifth layer is a convolution."""
    ending = "classifier.4.weight"
    roots = [
        name.removesuffix(ending)
        for name, e in file.entries.items()
        if name.endswith(ending) and len(e.shape) == 4
    ]
    return any(f"{root}backbone.layer4.0.conv3.weight" in file.entries for root in roots)


def _v2_conventions(file: TensorFile, tensors: Tensors) -> Conventions:
    name, deep = str(file.config.get("architecture", "")), "params/stem/conv3/kernel" in tensors
    grouped = not any(key.startswith("batch_stats/") for key in tensors)
    big_transfer = "_bit" in name if name else grouped and not deep
    tweaked = bool(re.search(r"\d[dt](_|\.|$)", name)) if name else deep
    averaged = _arguments(file.config).get("avg_down", tweaked)
    options: dict[str, Any] = {"preact": True, "shortcut": "pool_conv" if averaged else "conv"}
    if big_transfer or (grouped and not name):
        options["norm"] = "group"
    if big_transfer:
        options |= {"standardize_weights": 1e-8, "stem_pool": "zeros"}
    return _conventions(file, Preprocessing(mean=(127.5,) * 3, std=(127.5,) * 3), **options)


DEEP_STEM = Variant(
    when="conv1.6",
    layers={
        "conv1.0": "stem/conv",
        "conv1.1": "stem/norm",
        "conv1.3": "stem/conv2",
        "conv1.4": "stem/norm2",
        "conv1.6": "stem/conv3",
        "bn1": "stem/norm3",
    },
)
POOLED_SHORTCUT = Variant(
    when="layer{stage}.{block}.downsample.2",
    layers={
        "layer{stage}.{block}.downsample.1": BLOCK + "/shortcut/conv",
        "layer{stage}.{block}.downsample.2": BLOCK + "/shortcut/norm",
    },
    options={"shortcut": "pool_conv"},
)
CONV_POOL = Variant(
    when="maxpool.0",
    layers={"maxpool.0": "stem/conv_pool", "maxpool.1": "stem/norm_pool"},
    options={"stem_pool": "conv"},
)

RESNET = Dialect(
    name="timm",
    anchor="layer1.0.conv1.weight",
    layers={
        "conv1": "stem/conv",
        "bn1": "stem/norm",
        "layer{stage}.{block}.conv{conv}": BLOCK + "/conv{conv}",
        "layer{stage}.{block}.bn{conv}": BLOCK + "/norm{conv}",
        "layer{stage}.{block}.downsample.0": BLOCK + "/shortcut/conv",
        "layer{stage}.{block}.downsample.1": BLOCK + "/shortcut/norm",
        "layer{stage}.{block}.se.fc1": BLOCK + "/se/reduce",
        "layer{stage}.{block}.se.fc2": BLOCK + "/se/expand",
        "fc": "head",
    },
    variants=(DEEP_STEM, POOLED_SHORTCUT, CONV_POOL),
    conventions=_v1_conventions,
)

RESNET_V2 = Dialect(
    name="timm-v2",
    anchor="stages.0.blocks.0.norm1.weight",
    layers={
        "stem.conv": "stem/conv",
        "stem.conv1": "stem/conv",
        "stem.norm1": "stem/norm",
        "stem.conv{conv}": "stem/conv{conv}",
        "stem.norm{conv}": "stem/norm{conv}",
        "stages.{stage}.blocks.{block}.conv{conv}": BLOCK + "/conv{conv}",
        "stages.{stage}.blocks.{block}.norm{conv}": BLOCK + "/norm{conv}",
        "stages.{stage}.blocks.{block}.downsample.conv": BLOCK + "/shortcut/conv",
        "norm": "norm",
        "head.fc": "head",
    },
    first={"stage": 0},
    conventions=_v2_conventions,
)

DIALECTS = (RESNET, dataclasses.replace(RESNET, name="torchvision"), RESNET_V2)
