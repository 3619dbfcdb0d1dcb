"""Settings for the whole process, as glibc and JAX show them. Each test has a process of its own."""

import os
import platform
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the settings are glibc's")
few_cores = pytest.mark.skipif(os.cpu_count() > 8, reason="many cores keep their own heaps")
PROBES = """
import concurrent.futures, contextlib, ctypes, jax, psutil
from jaxres import backends

libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p

def resident():
    return psutil.Process().memory_info().rss >> 20

def keeps_freed():  # The block is too large for any free range within the heap.
    libc.malloc_trim(0)
    before = psutil.Process().memory_info().vms
    libc.free(ctypes.c_void_p(libc.malloc(ctypes.c_size_t(2**31))))
    return psutil.Process().memory_info().vms - before > 2**30

def shares_one_heap():
    with concurrent.futures.ThreadPoolExecutor() as pool:
        header = pool.submit(libc.malloc, 5000).result() - 8
    return not ctypes.c_size_t.from_address(header).value & 4  # NON_MAIN_ARENA

def is_prepared():
    synchronous = not jax.config.values["jax_cpu_enable_async_dispatch"]
    assert shares_one_heap() == synchronous
    return synchronous
"""


def run(script, *arguments, **variables):
    inherited = {
        k: v for k, v in os.environ.items() if not k.startswith(("MALLOC_", "GLIBC_", "JAX_PLATFORM"))
    }
    environment = inherited | {"PYTHONPATH": os.pathsep.join(sys.path)} | variables
    command = [sys.executable, "-c", PROBES + script, *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_last_block_to_end_gives_the_memory_back_even_after_an_error():
    run("""
assert not keeps_freed()
with contextlib.suppress(KeyError), backends.reusing_memory():
    with backends.reusing_memory() as before_step:
        before_step()
    assert keeps_freed()
    bytearray(b"x" * (200 << 20))
    held = resident()
    raise KeyError
assert resident() < held - 150
assert not keeps_freed()
""")


def test_many_calls_do_not_use_up_the_address_space():
    run("""
sizes, kept = [], []
for _ in range(40):
    with backends.reusing_memory():
        kept += [libc.malloc(size) for size in (1, 100, 5000)]
    sizes.append(psutil.Process().memory_info().vms >> 30)
assert max(sizes) - sizes[0] < 5, sizes
""")


@pytest.mark.parametrize(
    "variables",
    [
        {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)},
        {"GLIBC_TUNABLES": "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=0x10000000000"},
    ],
)
def test_the_users_own_settings_come_back(variables):
    run("with backends.reusing_memory(): pass\nassert keeps_freed()", **variables)


def test_calls_from_python_leave_no_setting(base, photos, tmp_path):
    script = """
import sys, jaxres, optax
run = jaxres.finetune(sys.argv[1], sys.argv[2], out=sys.argv[3], max_steps=1)
jaxres.evaluate(run.model, sys.argv[2])
jaxres.predict(run.model, sys.argv[2] + "/val", batch_size=8)
assert not keeps_freed() and not is_prepared()
step = jaxres.make_step(jaxres.load(sys.argv[1]), optax.sgd(0.1))
assert keeps_freed()
del step
assert not keeps_freed() and not is_prepared()
"""
    run(script, base, photos, tmp_path / "run")


def test_another_backend_gets_no_setting():
    script = """
jax.default_backend = lambda: "gpu"
backends.prepare_process()
with backends.reusing_memory() as before_step:
    before_step()
    assert not keeps_freed() and not is_prepared()
"""
    run(script, JAX_PLATFORMS="cuda,cpu")


@few_cores
def test_an_installed_plugin_stops_the_preparation_unless_the_cpu_is_chosen(tmp_path):
    (tmp_path / "jax_plugins").mkdir()
    script = """
import sys
sys.path.append(sys.argv[1])
backends.prepare_process()
assert jax.config.values["jax_cpu_enable_async_dispatch"]
jax.config.update("jax_platforms", "cpu")
backends.prepare_process()
assert is_prepared()
jax.config.update("jax_num_cpu_devices", 3)  # JAX refuses this once a backend has started.
"""
    run(script, tmp_path)


@few_cores
def test_a_command_prepares_its_process(base, photos, tmp_path):
    script = """
import sys
from jaxres.cli.main import main
assert main(["finetune", sys.argv[2], "--from", sys.argv[1], "--out", sys.argv[3], "--max-steps", "1"]) == 0
assert is_prepared()
"""
    run(script, base, photos, tmp_path / "run", JAX_PLATFORMS="cpu")
