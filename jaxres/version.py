"""The version of jaxres."""

__version__ = "0.1.0"
