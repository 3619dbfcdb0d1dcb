"""The precision that a network computes in. Weights and statistics stay float32."""

import contextlib
from typing import Any

import jax


def products(precision: str) -> contextlib.AbstractContextManager[Any]:
    """Makes float32 true float32: by default a TPU or a recent GPU rounds the factors of a product."""
    return jax.default_matmul_precision("highest") if precision == "float32" else contextlib.nullcontext()
