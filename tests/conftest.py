"""Two CPU devices, no implicit rank promotion, and the fixtures that many tests share."""

import gc
import importlib.metadata
import os
import pathlib
import signal
import subprocess
import tempfile

os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")
os.environ.setdefault("JAXRES_KERNELS", "avx512")  # So `auto` is float32 on every processor.
os.environ["JAX_NUMPY_RANK_PROMOTION"] = "raise"
# Most of the tests' time is XLA's compiling. `make test-slow` sets XLA_FLAGS, and so runs the optimised code.
_OLD_EMITTERS = " --xla_cpu_use_fusion_emitters=false" * importlib.metadata.version("jaxlib").startswith(
    "0.10."
)
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0" + _OLD_EMITTERS)
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs start with it ignored.
# Many tests and their child processes compile the same programs.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", os.path.join(tempfile.gettempdir(), "jaxres-test-cache"))
os.environ.setdefault("JAXRES_CACHE", os.path.join(tempfile.gettempdir(), "jaxres-test-kernels"))
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.2"

import hypothesis
import jax
import numpy as np
import pytest
from helpers import support

import jaxres

hypothesis.settings.register_profile("quick", max_examples=60, deadline=None, derandomize=True, database=None)
hypothesis.settings.load_profile("quick")
ROOT = pathlib.Path(__file__).parent.parent


@pytest.fixture(scope="session")
def real_data():
    if "JAXRES_TEST_DATA" not in os.environ:
        pytest.skip("JAXRES_TEST_DATA is not set")
    return pathlib.Path(os.environ["JAXRES_TEST_DATA"])


@pytest.fixture(scope="session")
def oracle():
    """Runs a script of tests/oracles with the real frameworks."""
    python = ROOT / ".peers/bin/python"
    if not python.exists():
        pytest.skip("`make peers` has not been run")

    # TensorFlow has other XLA flags. The frameworks are installed without bytecode, and compile it once.
    environment = os.environ | {"XLA_FLAGS": "", "PYTHONDONTWRITEBYTECODE": ""}

    def run(script, *arguments):
        command = [python, ROOT / "tests/oracles" / script, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, check=False, env=environment)
        assert done.returncode == 0, done.stderr

    return run


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """train and val folders of three classes. Tests must not change them."""
    root = tmp_path_factory.mktemp("photos")
    support.write_classes(root / "train", {"blue": 12, "green": 12, "red": 12})
    support.write_classes(root / "val", {"blue": 4, "green": 4, "red": 4}, seed=1)
    return root


@pytest.fixture(scope="session")
def tiny():
    return support.tiny_model()


@pytest.fixture(scope="session")
def base(tiny, tmp_path_factory):
    """The tiny model, saved."""
    folder = tmp_path_factory.mktemp("base")
    jaxres.save(tiny, folder)
    return folder


@pytest.fixture(scope="session")
def torch_recipes(oracle, tmp_path_factory):
    """What tests/oracles/torch_recipes.py computes."""
    path = tmp_path_factory.mktemp("recipes") / "found.npz"
    oracle("torch_recipes.py", path)
    with np.load(path) as arrays:
        return dict(arrays)


@pytest.fixture(autouse=True)
def room_for_compiled_programs():
    """Each compiled program holds some memory maps, and a process that runs out of its 65,530 crashes."""
    yield
    maps = pathlib.Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 45_000:
        jax.clear_caches()
        gc.collect()
