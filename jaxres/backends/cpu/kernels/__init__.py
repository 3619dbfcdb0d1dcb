"""CPU kernels in float32, written in Python and compiled for the machine at hand by LLVM."""
