"""The `jaxres` command: thin layers over the workflows."""
