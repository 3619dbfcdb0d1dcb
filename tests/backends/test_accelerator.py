"""What `auto` means on each accelerator, and the notice for one that JAX does not use."""

import types

import jax
import optax
import pytest
from helpers.support import QUICK

import jaxres
from jaxres import backends, console
from jaxres.backends import unused

GPU = {"dev/nvidia0": ""}
CARD = {"sys/bus/pci/devices/0/vendor": "0x10de\n", "sys/bus/pci/devices/0/class": "0x030200\n"}
TPU = {"sys/bus/pci/devices/0/vendor": "0x1ae0\n", "sys/bus/pci/devices/0/device": "0x0063\n"}
GOOGLE_NETWORK_CARD = TPU | {"sys/bus/pci/devices/0/device": "0x0042\n"}


@pytest.mark.parametrize(
    ("platform", "kind", "capability", "expected"),
    [
        ("gpu", "Tesla T4", "7.5", "float16"),
        ("gpu", "Tesla V100-SXM2-16GB", "7.0", "float16"),
        ("gpu", "NVIDIA GeForce RTX 2080 Ti", "7.5", "float16"),
        ("gpu", "NVIDIA GeForce GTX 1660 SUPER", "7.5", "float32"),
        ("gpu", "Quadro T1000", "7.5", "float32"),
        ("gpu", "Tesla P100-PCIE-16GB", "6.0", "float32"),
        ("gpu", "NVIDIA L4", "8.9", "bfloat16"),
        ("gpu", "NVIDIA B200", "10.0", "bfloat16"),
        ("gpu", "AMD Radeon VII", "gfx906", "float32"),
        ("tpu", "TPU v5 lite", None, "bfloat16"),
    ],
)
def test_auto_follows_the_matrix_units(monkeypatch, platform, kind, capability, expected):
    device = types.SimpleNamespace(platform=platform, device_kind=kind)
    if capability:
        device.compute_capability = capability
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    assert backends.Accelerator().resolve_precision("auto") == expected
    assert backends.Accelerator().resolve_precision("float32") == "float32"


def plugin(extra, version=jax.lib.__version__):
    return {
        f"jax_{extra}_plugin-{version}.dist-info/METADATA": f"Name: jax-{extra}-plugin\nVersion: {version}\n"
    }


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Makes a machine of these files, on which the user has chosen no platform."""
    jax.devices()
    before, root = jax.config.values["jax_platforms"], tmp_path / "root"
    jax.config.update("jax_platforms", None)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(unused, "_ROOT", root)
    monkeypatch.setattr(console, "_said", set())

    def make(contents):
        for name, text in contents.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text)
        monkeypatch.syspath_prepend(root)

    yield make
    jax.config.update("jax_platforms", before)


@pytest.mark.parametrize(
    ("contents", "cause", "extra"),
    [
        (GPU | CARD, "no CUDA plugin", "cuda12"),
        ({"usr/lib/wsl/lib/libcuda.so.1": ""}, "no CUDA plugin", "cuda12"),
        (GPU | plugin("cuda13"), "did not start", "cuda13"),
        (GPU | plugin("cuda12", "0.7.2"), "plugin 0.7.2 does not work with jaxlib", "cuda12"),
        (CARD, "no driver", "cuda12"),
        (TPU, "has a TPU", "tpu"),
    ],
)
def test_an_unused_accelerator_is_named_once_with_its_command(machine, capsys, contents, cause, extra):
    machine(contents)
    with console.quiet():
        unused.check_accelerator()
    assert not capsys.readouterr().err
    unused.check_accelerator()
    unused.check_accelerator()
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert f'pip install "jax[{extra}]=={jax.__version__}"' in line


@pytest.mark.parametrize("case", ["no accelerator", "JAX_PLATFORMS", "", "-1", "in use"])
def test_nothing_is_said_when_nothing_is_amiss(machine, monkeypatch, capsys, case):
    machine(GOOGLE_NETWORK_CARD if case == "no accelerator" else GPU | plugin("cuda12"))
    if case == "JAX_PLATFORMS":
        jax.config.update("jax_platforms", "cpu")
    elif case == "in use":
        monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    elif case != "no accelerator":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", case)
    unused.check_accelerator()
    assert not capsys.readouterr().err


def test_a_plugin_that_fails_to_start_gives_the_command(machine, monkeypatch):
    def fail():
        raise RuntimeError("Unable to initialize backend 'cuda'")

    machine(GPU | plugin("cuda12", "0.7.2"))
    monkeypatch.setattr(jax, "default_backend", fail)
    with pytest.raises(jaxres.JaxresError, match=r"backend 'cuda'.*0\.7\.2.*pip install"):
        unused.check_accelerator()


@pytest.mark.parametrize("call", ["finetune", "evaluate", "predict", "make_step"])
def test_each_call_says_it(machine, tiny, photos, capsys, call):
    machine(GPU)
    model = jaxres.replace_head(tiny, ["blue", "green", "red"])
    options = QUICK | {"quiet": False} if call == "finetune" else {}
    getattr(jaxres, call)(model, optax.sgd(0.1) if call == "make_step" else photos / "train", **options)
    assert capsys.readouterr().err.count("has an NVIDIA GPU") == 1
