"""The PyTorch ResNets for CIFAR: akamaster/pytorch_resnet_cifar10, kuangliu/pytorch-cifar and their forks."""

from collections.abc import Collection

from jaxres.errors import JaxresError
from jaxres.formats.common.assemble import Tensors
from jaxres.formats.common.reading import TensorFile
from jaxres.formats.dialects.dialect import BLOCK, Conventions, Dialect
from jaxres.preprocessing import Preprocessing

_AKAMASTER = Preprocessing((32, 32), crop=1.0)  # It normalises by ImageNet's statistics.
_KUANGLIU = _AKAMASTER.replace(mean=(125.307, 122.961, 113.8575), std=(51.5865, 50.847, 51.255))


class _Cifar(Dialect):
    def prefixes(self, names: Collection[str]) -> list[str]:
        """Only the head's and the projections' names tell these networks from torchvision's."""
        marks = ("linear.weight", "layer2.0.shortcut.0.weight")
        return [prefix for prefix in super().prefixes(names) if any(prefix + mark in names for mark in marks)]


def _conventions(file: TensorFile, tensors: Tensors) -> Conventions:
    stem = tensors.get("params/stem/conv/kernel")
    if stem and stem.shape[:2] != (3, 3):
        raise JaxresError(
            "The checkpoint has the names of a CIFAR ResNet but no 3x3 stem, so its strides and pool are "
            "unknown. Make the network with jaxres.create, and fill it with jaxres.restore."
        )
    preprocessing = _KUANGLIU if "params/stage4/block0/conv1/kernel" in tensors else _AKAMASTER
    return Conventions({}, preprocessing, imagenet=False, assumed={"mean": f"the input is {preprocessing}"})


DIALECTS = (
    _Cifar(
        name="cifar",
        anchor="layer1.0.conv1.weight",
        layers={
            "conv1": "stem/conv",
            "bn1": "stem/norm",
            "layer{stage}.{block}.conv{conv}": BLOCK + "/conv{conv}",
            "layer{stage}.{block}.bn{conv}": BLOCK + "/norm{conv}",
            "layer{stage}.{block}.shortcut.0": BLOCK + "/shortcut/conv",
            "layer{stage}.{block}.shortcut.1": BLOCK + "/shortcut/norm",
            "linear": "head",
        },
        conventions=_conventions,
    ),
)
