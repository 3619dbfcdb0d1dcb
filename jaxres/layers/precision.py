"""The precision that a network computes in. Weights and statistics stay float32."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp


def resolve(precision: str) -> str:
    """Replaces "auto" with bfloat16 on a TPU or a GPU that has it natively, and with float32 elsewhere."""
    if precision != "auto":
        return precision
    device = jax.local_devices()[0]
    capability = str(getattr(device, "compute_capability", "0")).split(".")[0]
    return (
        "bfloat16"
        if device.platform == "tpu" or (capability.isdigit() and int(capability) >= 8)
        else "float32"
    )


def products(precision: str) -> contextlib.AbstractContextManager[Any]:
    """Makes float32 true float32: by default a TPU or a recent GPU rounds the factors of a product."""
    return jax.default_matmul_precision("highest") if precision == "float32" else contextlib.nullcontext()


def cast(x: Any, precision: str) -> jax.Array:
    """A network's input in the dtype that makes its layers compute in `precision`."""
    return jnp.asarray(x, jnp.dtype(precision))
