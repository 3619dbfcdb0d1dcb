"""The notebooks' first cell, among made-up installed packages. experiments/colab.py runs it with the real pip."""

import pathlib
import re
import shutil
import subprocess
import sys
import types

import IPython
import jupytext
import pytest

ROOT = pathlib.Path(__file__).parent.parent
CELL = (ROOT / "notebooks/setup/cell.py").read_text()
FLOOR = re.search(r"^jax>=(.*)", (ROOT / "requirements.txt").read_text(), re.M)[1]
WHEEL = "jaxres-0.1.0-py3-none-any.whl"
EXTRAS = """Requires-Dist: libtpu==0.0.42.*; extra == "tpu"
Requires-Dist: jax-cuda12-plugin[with-cuda]<={0},>={0}; extra == "cuda12"
Requires-Dist: jax-cuda13-plugin[with-cuda]<={0},>={0}; extra == "cuda13"
Requires-Dist: jax-cuda12-plugin<={0},>={0}; extra == "cuda12-local"
"""


def gpu(jax, plugin, cuda=12):
    return {"jax": jax, f"jax_cuda{cuda}_plugin": plugin, f"nvidia_cudnn_cu{cuda}": "9.19"}


class Runtime:
    """A folder of packages, a folder of uploads, and a pip that records its arguments."""

    def __init__(self, folder, monkeypatch):
        self.site, self.content, self.patch = folder / "site", folder / "content", monkeypatch
        self.calls, self.restarts, self.result, self.status = [], [], {}, 0
        self.site.mkdir()
        self.content.mkdir()

    def add(self, packages):
        for name, version in packages.items():
            for old in self.site.glob(f"{name}-*"):
                shutil.rmtree(old)
            (info := self.site / f"{name}-{version}.dist-info").mkdir()
            extras = EXTRAS.format(version) if name == "jax" else ""
            (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n{extras}")
            (self.site / f"{name}.py").touch()

    def upload(self, *names):
        for name in names:
            (self.content / name).parent.mkdir(parents=True, exist_ok=True)
            (self.content / name).touch()

    def pip(self, command, **_):
        self.calls.append(command[4:])
        self.add(self.result)
        return subprocess.CompletedProcess(command, self.status, "", "No matching distribution")

    def run(self, cell=CELL):
        """Returns the message with which the cell stopped, if it did."""
        kernel = types.SimpleNamespace(do_shutdown=lambda restart: self.restarts.append(restart))
        names = {}
        exec(cell.removesuffix("install()\n"), names)
        with self.patch.context() as patch:
            patch.chdir(self.content)
            patch.setattr(sys, "path", [str(self.content), str(self.site)])
            patch.setattr(sys, "meta_path", [own for own in sys.meta_path if "ditable" not in repr(own)])
            patch.delitem(sys.modules, "jaxres")
            patch.setattr(subprocess, "run", self.pip)
            patch.setattr(IPython, "get_ipython", lambda: types.SimpleNamespace(kernel=kernel))
            try:
                return names["install"]()
            except SystemExit as stop:
                return str(stop)


@pytest.fixture
def runtime(tmp_path, monkeypatch):
    return Runtime(tmp_path, monkeypatch)


def test_every_notebook_begins_with_it():
    for path in ROOT.glob("notebooks/*.ipynb"):
        first = next(cell for cell in jupytext.read(path).cells if cell.cell_type == "code")
        assert first.source == CELL.strip(), "Run notebooks/setup/update.py."


@pytest.mark.parametrize(
    ("before", "after", "wanted"),
    [
        (gpu("0.7.2", "0.7.2"), gpu(FLOOR, FLOOR), "jax[cuda12]"),
        (gpu("0.7.2", "0.7.2", 13), gpu(FLOOR, FLOOR, 13), "jax[cuda13]"),
        ({"jax": "0.7.2", "jax_cuda12_plugin": "0.7.2"}, {"jax_cuda12_plugin": FLOOR}, "jax[cuda12-local]"),
        ({"jax": "0.7.2", "libtpu": "0.0.21.1"}, {"libtpu": "0.0.42.1"}, "jax[tpu]"),
        ({"jax": "0.7.2"}, {}, "jax"),
    ],
)
def test_the_plugin_is_upgraded_with_jax_and_the_second_run_does_nothing(runtime, before, after, wanted):
    runtime.add(before)
    runtime.upload(WHEEL)
    runtime.result = after | {"jax": FLOOR, "jaxres": "0.1.0"}
    assert "restart" in runtime.run()
    assert runtime.run() is None
    assert runtime.calls == [[str(runtime.content / WHEEL), f"{wanted}=={FLOOR}"]]
    assert runtime.restarts == [True]


def test_a_plugin_that_was_left_behind_is_brought_to_the_jax_that_is_there(runtime):
    runtime.add(gpu("9.1.0", "0.7.2") | {"jaxres": "0.1.0"})
    runtime.run()
    assert runtime.calls == [["jax[cuda12]==9.1.0"]]


@pytest.mark.parametrize(("numpy", "restarts"), [("2.1.3", []), ("2.2.0", [True])])
def test_a_new_jax_stays_and_only_an_upgrade_restarts(runtime, numpy, restarts):
    runtime.add(gpu("9.1.0", "9.1.0") | {"numpy": "2.1.3"})
    runtime.result = {"jaxres": "0.1.0", "numpy": numpy}
    runtime.run(re.sub(r'ADDRESS = ".*?"', 'ADDRESS = "git+file:///jaxres"', CELL))
    assert (runtime.calls, runtime.restarts) == ([["git+file:///jaxres"]], restarts)


@pytest.mark.parametrize("folder", ["jaxres", "jaxres-main", "."])
def test_a_checkout_is_installed_by_its_path(runtime, folder):
    runtime.add({"jax": FLOOR})
    runtime.upload(
        *(f"{folder}/{name}" for name in ("pyproject.toml", "jaxres/__init__.py", "jaxres/version.py"))
    )
    runtime.upload(info := f"{folder}/jaxres.egg-info/PKG-INFO")
    (runtime.content / info).write_text("Name: jaxres\nVersion: 0.1.0\n")
    runtime.run()
    assert runtime.calls == [[str(runtime.content / folder)]]


def test_without_a_source_colab_asks_for_a_wheel(runtime, monkeypatch):
    cell = re.sub(r'ADDRESS = ".*?"', 'ADDRESS = ""', CELL)
    assert "wheel or a checkout" in runtime.run(cell)
    assert not runtime.calls
    files = types.SimpleNamespace(upload=lambda: runtime.upload(WHEEL))
    monkeypatch.setitem(sys.modules, "google.colab", types.SimpleNamespace(files=files))
    runtime.run(cell)
    assert runtime.calls[0][0] == str(runtime.content / WHEEL)


def test_numba_goes_along_with_llvmlite(runtime):
    runtime.add({"jax": FLOOR, "numba": "0.61.2"})
    runtime.upload(WHEEL)
    runtime.run()
    assert runtime.calls == [[str(runtime.content / WHEEL), "numba"]]


def test_a_failure_of_pip_is_shown(runtime):
    runtime.upload(WHEEL)
    runtime.status = 1
    assert "No matching distribution" in runtime.run()
    assert not runtime.restarts
