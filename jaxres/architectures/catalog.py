"""Architectures by name."""

import dataclasses
import re
from collections.abc import Iterable, Sequence
from typing import Any

import flax.linen as nn
import jax
import pydantic

from jaxres import settings
from jaxres.architectures.inception_resnet import InceptionResNetV2
from jaxres.architectures.resnet import ResNet, Style
from jaxres.architectures.segmentation import SEGMENTERS
from jaxres.errors import JaxresError, suggestion

_DEPTHS = {
    10: (1, 1, 1, 1),
    18: (2, 2, 2, 2),
    26: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
    200: (3, 24, 36, 3),
}
_CIFAR_DEPTHS = (20, 32, 44, 56, 110)
_CIFAR_STEM = {"stem": (16,), "stem_kernel": 3, "stem_stride": 1, "stem_pool": None}
_EXAMPLES = (
    "resnet18 resnet34 resnet50 resnet101 resnet152 resnet50d resnetv2_50 wide_resnet50_2 resnext50_32x4d "
    "seresnet50 resnet20 resnet56 resnet110 wrn16_8 inception_resnet_v2 pspnet icnet icnet_resnet18"
)


@dataclasses.dataclass(frozen=True)
class _Sizes:
    """A regular ResNet's blocks. `inner` are the stages' 3x3 widths, by default a quarter of `widths`."""

    depths: tuple[pydantic.PositiveInt, ...]
    widths: tuple[pydantic.PositiveInt, ...]
    bottleneck: bool = False
    inner: tuple[pydantic.PositiveInt, ...] | None = None

    def stages(self) -> tuple[tuple[tuple[int, ...], ...], ...]:
        inner = self.inner or [max(width // 4, 1) if self.bottleneck else width for width in self.widths]
        if not len(self.depths) == len(self.widths) == len(inner):
            raise JaxresError("depths, widths and inner need one number for each stage. Give equally many.")
        return tuple(
            ((narrow, narrow, width) if self.bottleneck else (narrow, width),) * depth
            for depth, width, narrow in zip(self.depths, self.widths, inner, strict=True)
        )


def build(name: str, num_classes: int, **options: Any) -> tuple[nn.Module, int]:
    """The module of that name, and the image size that it is meant for.

    Args:
        name: such as "resnet50", "resnext50_32x4d", "wrn16_8" or "inception_resnet_v2".
        num_classes: the head's width; 0 for none.
        **options: `depths`, `widths`, `inner` and `bottleneck`, or any field of `ResNet` or `Style`;
            for "inception_resnet_v2", any field of `InceptionResNetV2`; for "pspnet" and "icnet", also theirs.
    """
    if match := re.fullmatch(r"(pspnet|icnet)(?:(\d+)|[-_](.+))?", name.casefold()):
        return _segmenter(match[1], match[3] or f"resnet{match[2] or 50}", num_classes, options), 513
    if re.sub("[-_]", "", name.casefold()) == "inceptionresnetv2":
        _refuse_unknown(options, name, InceptionResNetV2)
        return _checked(InceptionResNetV2, options | {"num_classes": num_classes}), 299
    fields, size = _parse(name.casefold().replace("-", "_").replace("resnet_", "resnet"), name)
    fields |= options | {"num_classes": num_classes}
    sizes, style, own = (
        {k: fields.pop(k) for k in _fields(kind) if k in fields} for kind in (_Sizes, Style, ResNet)
    )
    _refuse_unknown(fields, name, _Sizes, Style, ResNet)
    own = {"stages": settings.check(_Sizes, sizes).stages(), "style": settings.check(Style, style), **own}
    return _checked(ResNet, own), size


def _segmenter(family: str, backbone: str, num_classes: int, options: dict[str, Any]) -> nn.Module:
    """`filter_scale` also narrows the backbone. ResNet-50 halves its maps where the published networks' does."""
    kind = SEGMENTERS[family]
    own = {key: value for key, value in options.items() if key in _fields(kind)}
    rest = {"stride": "end"} if backbone == "resnet50" else {}
    body, _ = build(backbone, 0, **rest | {key: value for key, value in options.items() if key not in own})
    scale = settings.check(settings.Positive | None, own.get("filter_scale"), "filter_scale")
    if scale and isinstance(body, ResNet):
        narrowed = jax.tree.map(lambda width: max(int(width * scale), 1), (body.stages, body.stem))
        body = body.clone(stages=narrowed[0], stem=narrowed[1])
    return _checked(kind, {"backbone": body, "num_classes": num_classes} | own)


def knows(name: str) -> bool:
    """Whether this is the name of an architecture."""
    try:
        build(name, 0)
    except JaxresError:
        return False
    return True


def _refuse_unknown(options: Iterable[str], name: str, *kinds: Any) -> None:
    known = [field for kind in kinds for field in _fields(kind)]
    for option in options:
        if option not in known:
            raise JaxresError(f"Unknown option '{option}' for {name}.{suggestion(option, known)}")


def _checked(kind: type[nn.Module], fields: dict[str, Any]) -> nn.Module:
    types = {field.name: field.type for field in dataclasses.fields(kind)}
    return kind(**{key: settings.check(types[key], value, key) for key, value in fields.items()}, parent=None)


def _fields(kind: Any) -> Sequence[str]:
    return [field.name for field in dataclasses.fields(kind) if field.name not in ("parent", "name")]


def _parse(name: str, as_typed: str) -> tuple[dict[str, Any], int]:
    """Reads timm's names for ImageNet networks, `resnetN` for CIFAR's, and `wrnDEPTH_WIDTH`."""
    if (match := re.fullmatch(r"resnet(v2_)?(\d+)", name)) and int(match[2]) in _CIFAR_DEPTHS:
        sizes = {"depths": (int(match[2]) // 6,) * 3, "widths": (16, 32, 64)}
        style = {"preact": bool(match[1]), "shortcut": "conv" if match[1] else "pad"}
        return {**sizes, **_CIFAR_STEM, **style}, 32
    if (match := re.fullmatch(r"wrn_?(\d\d)_(\d\d?)", name)) and int(match[1]) % 6 == 4:
        widths = tuple(width * int(match[2]) for width in (16, 32, 64))
        return {"depths": (int(match[1]) // 6,) * 3, "widths": widths, **_CIFAR_STEM, "preact": True}, 32

    match = re.fullmatch(r"(se|wide_)?res(net|next)(v2_)?(\d+)(d)?(?:(_2)|_(\d\d?)x(\d\d?)d)?", name)
    prefix, family, preact, depth, tweaked, double, groups, per_group = match.groups() if match else [""] * 8
    consistent = (family == "next") == bool(groups) and (prefix == "wide_") == bool(double)
    if not match or int(depth) not in _DEPTHS or not consistent:
        raise JaxresError(
            f"Unknown model '{as_typed}'.{suggestion(name, _EXAMPLES.split())} "
            f"Names look like {_EXAMPLES.replace(' ', ', ')}."
        )
    bottleneck = int(depth) not in (10, 18, 34)
    fields: dict[str, Any] = {
        "depths": _DEPTHS[int(depth)],
        "widths": tuple((256 if bottleneck else 64) << i for i in range(4)),
        "bottleneck": bottleneck,
        "preact": bool(preact),
        "squeeze": 1 / 16 if prefix == "se" else 0.0,
    }
    if groups or double:
        first = int(groups) * int(per_group) if groups else 128
        fields |= {"inner": tuple(first << i for i in range(4)), "groups": int(groups or 1)}
    if tweaked:
        fields |= {"stem": (32, 32, 64), "stem_kernel": 3, "shortcut": "pool_conv"}
    return fields, 224
