"""The CPU: faster forms of XLA's operations, kernels for x86, and settings of the heap."""
