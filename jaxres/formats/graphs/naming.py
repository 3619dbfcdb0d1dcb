"""Giving an imported ResNet our paths."""

from jaxres.formats.network import Network


def with_our_paths(network: Network) -> Network:
    return network
