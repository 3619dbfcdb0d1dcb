"""Architectures, as ordinary Flax modules built from `jaxres.layers`."""

from jaxres.architectures.inception_resnet import InceptionResNetV2
from jaxres.architectures.resnet import BasicBlock, Bottleneck, ResNet, Style

__all__ = ["BasicBlock", "Bottleneck", "InceptionResNetV2", "ResNet", "Style"]
