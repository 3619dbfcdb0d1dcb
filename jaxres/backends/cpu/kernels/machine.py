"""This machine's processor, and compiling for it."""

import ctypes
import functools
import hashlib
import importlib.util
import os
import pathlib
import platform
import re
import sys
from collections.abc import Callable

import jax

from jaxres import cache, console, limits
from jaxres.errors import JaxresError

FFI_VERSIONS = ("0.3", "0.4", "0.5", "0.6")
"""The versions of XLA's foreign function interface that `handler` fits: those of jaxlib 0.10.2 to 0.12.2."""
_NEEDS = {"avx512": ("avx512f", "avx512dq", "avx512vl", "avx512bw", "fma"), "avx2": ("avx2", "fma")}
_LANES = {"avx512": 16, "avx2": 8}
_REQUEST_AMX = (158, 0x1023, 18)
"""The system call `arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)`."""


@functools.cache
def vectors() -> str | None:
    """The best of `_NEEDS` that is at hand, or None. JAXRES_KERNELS=avx2 or =off asks for less."""
    asked = os.environ.get("JAXRES_KERNELS", "").lower() or "avx512"
    if asked not in (*_NEEDS, "off"):
        raise JaxresError(f"JAXRES_KERNELS is '{asked}'. Unset it, or set it to off, avx2 or avx512.")
    linux_on_x86 = (sys.platform, platform.machine()) == ("linux", "x86_64")
    if asked == "off" or not linux_on_x86 or not importlib.util.find_spec("llvmlite"):
        return None
    from llvmlite import binding

    if binding.llvm_version_info < (20,):  # Installing numba can bring back an older llvmlite.
        return None
    fitting = (name for name, needs in _NEEDS.items() if all(map(_has, needs)))
    return next((name for name in fitting if _LANES[name] <= _LANES[asked]), None)


@functools.cache
def instructions() -> str | None:
    """As `vectors`, for the kernels that XLA calls."""
    if (best := vectors()) and (version := _ffi_version()) not in FFI_VERSIONS:
        console.say(
            f"jaxres's CPU kernels know versions {', '.join(FFI_VERSIONS)} of XLA's foreign function interface, and "
            f"this jaxlib's is {version}. XLA's slower operations run instead. Upgrade jaxres, or use an older JAX."
        )
        return None
    return best


def _ffi_version() -> str:
    """From the header that jaxlib was built with. Asking XLA itself would already take a call frame."""
    header = pathlib.Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h")
    text = header.read_text("utf-8") if header.is_file() else ""
    return ".".join(re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", text)) or "unknown"


def _has(feature: str) -> bool:
    from llvmlite import binding

    return bool(binding.get_host_cpu_features().get(feature))


@functools.cache
def has_bfloat16() -> bool:
    """Whether the kernels can multiply in bfloat16."""
    return vectors() == "avx512" and _has("avx512bf16")


@functools.cache
def has_amx() -> bool:
    """Whether they do so on Intel's matrix unit. A process must ask Linux for that, which may refuse."""
    fitted = has_bfloat16() and _has("amx-bf16") and not os.environ.get("JAXRES_KERNELS")
    return fitted and ctypes.CDLL(None).syscall(*map(ctypes.c_long, _REQUEST_AMX)) == 0


def gains_from_bfloat16() -> bool:
    """Without AMX, only AMD's processors do, which alone have SSE4a. Intel's vectors are faster in float32."""
    return has_amx() or (has_bfloat16() and _has("sse4a") and not os.environ.get("JAXRES_KERNELS"))


def lanes() -> int:
    """The float32 values in a vector."""
    return _LANES[vectors() or ""]


@functools.cache
def threads() -> int:
    """The number of cores that this process may use."""
    return limits.cores()


def load(name: str, write: Callable[[], str]) -> int:
    """The address of a function. `write` gives its module's IR."""
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    features = ",".join(f"+{need}" for need in _NEEDS[vectors() or ""])
    features += ",+avx512bf16" * has_bfloat16() + ",+amx-tile,+amx-bf16" * has_amx()
    # Before LLVM 22, full vectors are a feature of their own.
    features += ",+evex512" * (lanes() == 16 and "evex512" in binding.get_host_cpu_features())
    target = binding.Target.from_triple(binding.get_process_triple())
    machine = target.create_target_machine("x86-64-v3", features, opt=2, jit=True)

    def compiled() -> bytes:
        module = binding.parse_assembly(write() + '\nattributes #0 = { "min-legal-vector-width"="512" }')
        module.verify()
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(speed_level=1))
        passes.getModulePassManager().run(module, passes)
        return bytes(machine.emit_object(module))

    sources = b"".join(path.read_bytes() for path in sorted(pathlib.Path(__file__).parent.glob("*.py")))
    key = hashlib.sha256(sources + f"{features} {binding.llvm_version_info}".encode()).hexdigest()[:16]
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
    engine.add_object_file(binding.ObjectFileRef.from_data(cache.kept(f"kernels/{name}-{key}", compiled)))
    engine.finalize_object()
    address: int = engine.get_function_address(name)
    engine.detach()  # The code is never freed, since XLA's threads may run it until the process ends.
    return address
