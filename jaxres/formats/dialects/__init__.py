"""Dialects: how each framework names a ResNet's tensors, and what its names leave unsaid."""

from jaxres.formats.dialects import timm, transformers
from jaxres.formats.dialects.dialect import Dialect

DIALECTS: dict[str, Dialect] = {
    dialect.name: dialect for dialect in (timm.RESNET, timm.RESNET_V2, transformers.RESNET)
}
