"""Telling the user of a GPU or a TPU that JAX does not use. Only files of this machine are read."""

import contextlib
import importlib.metadata
import os
import pathlib
import re

import jax

from jaxres import console, process
from jaxres.errors import JaxresError, brief

_ROOT = pathlib.Path("/")
_NVIDIA, _GOOGLE, _DISPLAY_CONTROLLER = "0x10de", "0x1ae0", "0x03"
_TPUS = ("0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076")  # JAX's list, from v2 to 7x.
_ON_PURPOSE = "To use the CPU on purpose, set JAX_PLATFORMS=cpu."


def check_accelerator() -> None:
    """Says once that the machine's accelerator is not used, and how to mend that. It starts JAX's backend."""
    process.refuse_fork()
    if _cpu_was_chosen():
        return
    if mismatch := _mismatch():  # First, since such a plugin may crash as it starts.
        console.say_once(mismatch)
    try:
        backend = jax.default_backend()
    except RuntimeError as error:
        if fix := mismatch or _fix():
            raise JaxresError(f"JAX cannot start ({brief(error)}). {fix} {_ON_PURPOSE}") from error
        raise
    if backend == "cpu" and not mismatch and (fix := _fix()):
        console.say_once(f"JAX runs on the CPU. {fix} {_ON_PURPOSE}")


def _cpu_was_chosen() -> bool:
    platforms = jax.config.values["jax_platforms"] or jax.config.values.get("jax_platform_name") or ""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles")  # The last is Slurm's.
    return platforms.split(",")[0] == "cpu" or (hidden and not _has_tpu())


def _mismatch() -> str | None:
    jaxlib = importlib.metadata.version("jaxlib")
    for extra, version in _plugins().items():
        if _release(version) != _release(jaxlib):
            return f"jax-{extra}-plugin {version} does not work with jaxlib {jaxlib}. {_install(extra)}"
    return None


def _fix() -> str | None:
    """What the machine has, and what makes JAX use it. None without an accelerator."""
    if _has_tpu():
        return f"This machine has a TPU, which no other process may hold. {_install('tpu')}"
    plugins = _plugins()
    install = _install(next(iter(plugins), "cuda12"))  # CUDA 12 runs on more drivers and cards than 13.
    if any(_ROOT.glob("dev/nvidia[0-9]*")) or (_ROOT / "usr/lib/wsl/lib/libcuda.so.1").exists():
        if not plugins:
            return f"This machine has an NVIDIA GPU, and JAX has no CUDA plugin. {install}"
        return (
            "This machine has an NVIDIA GPU, on which JAX's CUDA plugin did not start. Check that nvidia-smi "
            f"works, and that LD_LIBRARY_PATH names no other CUDA. {install}"
        )
    if any(kind.startswith(_DISPLAY_CONTROLLER) for kind in _pci(_NVIDIA, "class")):
        return (
            "This machine has an NVIDIA GPU, but no driver for it. Install the driver or, in Docker, pass "
            f"--gpus all. {install}"
        )
    return None


def _install(extra: str) -> str:
    return f'Run `pip install "jax[{extra}]=={jax.__version__}"`, and restart Python.'


def _plugins() -> dict[str, str]:
    """The versions of the installed CUDA plugins, by the extra of JAX's that installs each."""
    found = {}
    for extra in ("cuda13", "cuda12"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[extra] = importlib.metadata.version(f"jax-{extra}-plugin")
    return found


def _release(version: str) -> list[str]:
    """What jaxlib compares: the numbers, without a suffix such as `.dev1`."""
    return re.split(r"\.?[^\d.]", version)[0].split(".")


def _has_tpu() -> bool:
    return any(device in _TPUS for device in _pci(_GOOGLE, "device"))


def _pci(vendor: str, field: str) -> list[str]:
    """A field of each of a vendor's PCI devices."""
    found = []
    for device in _ROOT.glob("sys/bus/pci/devices/*"):
        with contextlib.suppress(OSError):
            if (device / "vendor").read_text().strip() == vendor:
                found.append((device / field).read_text().strip())
    return found
