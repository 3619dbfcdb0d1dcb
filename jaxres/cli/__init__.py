"""The `jaxres` command: a thin layer over the public calls."""
