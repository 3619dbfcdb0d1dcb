"""Architectures, as ordinary Flax modules built from `jaxres.layers`."""

from jaxres.architectures.resnet import BasicBlock, Bottleneck, ResNet, Style

__all__ = ["BasicBlock", "Bottleneck", "ResNet", "Style"]
