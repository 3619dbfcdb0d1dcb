"""The precision that a network computes in. Weights and statistics stay float32."""

import contextlib
from typing import Any

import jax

from jaxres.kernels import machine


def resolve(precision: str, kernels: bool = True) -> str:
    """Replaces "auto" with bfloat16 where that is faster, which on a CPU needs the `kernels`, or with float32."""
    if precision != "auto":
        return precision
    device = jax.local_devices()[0]
    capability = str(getattr(device, "compute_capability", "0")).split(".")[0]
    if device.platform == "cpu":
        return "bfloat16" if kernels and machine.gains_from_bfloat16() else "float32"
    native = device.platform == "tpu" or (capability.isdigit() and int(capability) >= 8)
    return "bfloat16" if native else "float32"


def products(precision: str) -> contextlib.AbstractContextManager[Any]:
    """Makes float32 true float32: by default a TPU or a recent GPU rounds the factors of a product."""
    return jax.default_matmul_precision("highest") if precision == "float32" else contextlib.nullcontext()
