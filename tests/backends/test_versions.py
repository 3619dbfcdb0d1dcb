"""The kernels run only with versions of XLA's foreign function interface whose layout they know."""

import os
import shutil
import subprocess
import sys

import jax
import pytest

from jaxres.backends.cpu.kernels import handler, machine

FIELDS = {
    "_FRAME_EXTENSION": "CallFrame, extension_start",
    "_FRAME_API": "CallFrame, api",
    "_FRAME_CONTEXT": "CallFrame, ctx",
    "_FRAME_ARGUMENTS": "CallFrame, args.args",
    "_FRAME_RESULT_COUNT": "CallFrame, rets.size",
    "_FRAME_RESULTS": "CallFrame, rets.rets",
    "_FRAME_ATTRIBUTES": "CallFrame, attrs.attrs",
    "_API_DESTROY_ERROR": "Api, XLA_FFI_Error_Destroy",
    "_API_SCHEDULE": "Api, XLA_FFI_ThreadPool_Schedule",
    "_BUFFER_DATA": "Buffer, data",
    "_BUFFER_RANK": "Buffer, rank",
    "_BUFFER_SHAPE": "Buffer, dims",
    "_ARRAY_DATA": "Array, data",
    "_EXTENSION_METADATA": "Metadata_Extension, metadata",
    "_METADATA_VERSION": "Metadata, api_version.major_version",
}
# The requests that the handler writes as whole lists of words.
REQUESTS = {
    "ThreadPool_Schedule_Args, ctx": 2,
    "ThreadPool_Schedule_Args, data": 4,
    "Error_Destroy_Args, error": 2,
}
WITH_ANOTHER_HEADER = """
import sys, jax, optax, numpy as np, jaxres
from helpers.support import gap, images, tiny_model

jax.ffi.include_dir = lambda: sys.argv[1]
model = tiny_model()
assert gap(model(images()), jax.jit(model.module.apply)(model.variables, images())) < 1e-5
step = jaxres.make_step(model, optax.sgd(0.1))
assert "cpu_kernels" not in step.lower(step.init(), images(8), np.arange(8) % 4).as_text()
"""


@pytest.mark.skipif(not shutil.which("c++"), reason="there is no C++ compiler")
def test_the_installed_version_is_known_and_its_header_has_the_handlers_offsets():
    words = {field: getattr(handler, name) for name, field in FIELDS.items()} | REQUESTS
    lines = [f"static_assert(offsetof(XLA_FFI_{field}) == 8 * {word});" for field, word in words.items()]
    command = ["c++", "-std=c++17", "-fsyntax-only", "-I", jax.ffi.include_dir(), "-x", "c++", "-"]
    source = "\n".join(['#include "xla/ffi/api/c_api.h"', *lines])
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert machine._ffi_version() in machine.FFI_VERSIONS


@pytest.mark.skipif(not machine.instructions(), reason="the kernels do not run on this machine")
@pytest.mark.parametrize("version", ["0.30", "1.3", "unknown"])
def test_with_an_unknown_version_xla_computes_after_one_notice(tmp_path, version):
    if version != "unknown":
        (tmp_path / "xla/ffi/api").mkdir(parents=True)
        text = "#define XLA_FFI_API_MAJOR {}\n#define XLA_FFI_API_MINOR {}\n".format(*version.split("."))
        (tmp_path / "xla/ffi/api/c_api.h").write_text(text)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", WITH_ANOTHER_HEADER, tmp_path]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count(f"this jaxlib's is {version}. XLA's slower operations run instead") == 1
