"""Dialects: how each framework names a network's tensors, and what its names leave unsaid.

Every module here that has a tuple `DIALECTS` is found. Of two that fit a file equally, the earlier wins.
"""

import functools
import importlib
import pkgutil

from jaxres.formats.dialects.dialect import Dialect


@functools.cache
def dialects() -> dict[str, Dialect]:
    """All dialects by name."""
    modules = [
        importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)
    ]
    return {dialect.name: dialect for module in modules for dialect in getattr(module, "DIALECTS", ())}
