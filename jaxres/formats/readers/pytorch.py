"""Placeholder."""

from jaxres.formats.probe import Probe


def recognises(probe: Probe) -> bool:
    return False
