"""The devices' memory: what to do when it runs out."""

import contextlib
from collections.abc import Iterator

import jax

from jaxres.errors import JaxresError, brief


@contextlib.contextmanager
def explaining_exhaustion() -> Iterator[None]:
    """Turns the runtime's error for a full device into one that names the fix.

    A call that fails in the background raises where its result is read, and may then have another status.
    """
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if not any(sign in str(error).lower() for sign in ("resource_exhausted", "out of memory")):
            raise
        raise JaxresError(
            f"The device ran out of memory ({brief(error)}). Pass --remat, or lower --batch-size "
            "and raise --accumulate."
        ) from error
