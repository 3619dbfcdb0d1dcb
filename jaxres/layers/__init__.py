"""The layer vocabulary. A Flax module built from these layers can be traced into a graph."""

from jaxres.layers.base import Layer
from jaxres.layers.elementwise import Activation, Add, Dropout, Multiply, Scale
from jaxres.layers.linear import Conv, Dense
from jaxres.layers.norm import BatchNorm, GroupNorm
from jaxres.layers.pool import AvgPool, BinPool, BlurPool, GlobalPool, MaxPool
from jaxres.layers.reshape import Concat, Flatten, Gather, Pad, Resize, Subsample

__all__ = [
    "Activation",
    "Add",
    "AvgPool",
    "BatchNorm",
    "BinPool",
    "BlurPool",
    "Concat",
    "Conv",
    "Dense",
    "Dropout",
    "Flatten",
    "Gather",
    "GlobalPool",
    "GroupNorm",
    "Layer",
    "MaxPool",
    "Multiply",
    "Pad",
    "Resize",
    "Scale",
    "Subsample",
]
