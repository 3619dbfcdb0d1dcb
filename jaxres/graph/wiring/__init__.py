"""What a ResNet's tensors leave open: each choice, as it is read from a graph and written into one.

They go by our paths, so they serve a network from any source. None adds or drops a weight.
"""
