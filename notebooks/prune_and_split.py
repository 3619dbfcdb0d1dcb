# %% [markdown]
# # Prune and split
#
# Two ways to make a trained network smaller. Both give an ordinary model.
# On Colab, the first cell installs jaxres and restarts Python. Then run all cells again.

# %%
# @title Install jaxres { display-mode: "form" }
import importlib.metadata
import importlib.util
import pathlib
import subprocess
import sys

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ADDRESS = ""  # Where pip finds jaxres, such as git+https://... It is not on PyPI.
JAX = "0.10.2"  # An older JAX is upgraded to this one, with its plugin for the GPU or TPU.


def versions():
    """What is installed, which a checkout's leftover egg-info is not. Of two copies, the first on the path counts."""
    path = [folder for folder in sys.path if pathlib.Path(folder).resolve() != pathlib.Path.cwd()]
    found = [own.metadata for own in importlib.metadata.distributions(path=path[::-1])]
    return {canonicalize_name(own["Name"]): own["Version"] for own in found if "Name" in own}


def wheel():
    newest = sorted(pathlib.Path.cwd().glob("jaxres-*-any.whl"), key=lambda path: -path.stat().st_mtime)
    return newest[0] if newest else None


def source():
    """A wheel or a checkout beside the notebook, or else the address. Failing those, Colab asks for a wheel."""
    here = pathlib.Path.cwd()
    folders = [*sorted(here.glob("jaxres*")), here, here.parent]
    marks = ("pyproject.toml", "jaxres/version.py")
    checkout = next((path for path in folders if all((path / mark).exists() for mark in marks)), None)
    found = wheel() or checkout or ADDRESS
    if not found and "google.colab" in sys.modules:
        from google.colab import files

        print("Upload jaxres's wheel. `pip wheel --no-deps .` makes it in a checkout.")
        files.upload()
        found = wheel()
    if not found:
        raise SystemExit(f"Put jaxres's wheel or a checkout in {here}, or set ADDRESS. Then run this again.")
    return str(found)


def jax_and_plugin(installed):
    """What pip must install for JAX to be new enough and to match its plugin. None if it is and does."""
    extras = [f"cuda{n}" for n in (12, 13) if f"jax-cuda{n}-plugin" in installed]
    extras = [extra if f"nvidia-cudnn-cu{extra[4:]}" in installed else f"{extra}-local" for extra in extras]
    extras += ["tpu"] if "libtpu" in installed else []
    version = max(installed.get("jax", JAX), JAX, key=Version)
    wanted = f"jax[{','.join(extras)}]=={version}" if extras else f"jax=={version}"
    if installed.get("jax") != version:
        return wanted
    for need in map(Requirement, importlib.metadata.requires("jax")):
        applies = need.marker and any(need.marker.evaluate({"extra": extra}) for extra in extras)
        if applies and not need.specifier.contains(installed.get(need.name, "0"), prereleases=True):
            return wanted
    return None


def install():
    before, package = versions(), importlib.util.find_spec("jaxres")
    present = "jaxres" in before and package and package.origin  # A mere folder of that name has no origin.
    needs = [need for need in (None if present else source(), jax_and_plugin(before)) if need]
    if not needs:
        return
    if not present and "numba" in before:  # It shares llvmlite with jaxres, so pip must choose them together.
        needs.append("numba")
    print("Installing", ", ".join(needs), flush=True)
    done = subprocess.run([sys.executable, "-m", "pip", "install", *needs], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"pip failed:\n{done.stderr}")
    importlib.invalidate_caches()
    if before.items() - versions().items() or "jaxres" in sys.modules:  # Python may hold the old versions.
        from IPython import get_ipython

        if kernel := getattr(get_ipython(), "kernel", None):
            kernel.do_shutdown(restart=True)
        raise SystemExit("Installed. Python must restart to load the new versions; then run all cells again.")


install()

# %% [markdown]
# ## A model to start from
#
# Set `DATA` to a folder of your photos, and empty `OPTIONS`. Until then handwritten digits stand in.

# %%
import numpy as np
from IPython import display
from sklearn.datasets import load_digits

import jaxres

digits = load_digits(n_class=4)
images, labels = (255 - digits.images * 15).astype(np.uint8), digits.target

DATA, OPTIONS = (images, labels), {"size": 32, "epochs": 2, "flip": False}
whole = jaxres.finetune("timm/resnet18.a1_in1k", DATA, **OPTIONS)
whole

# %% [markdown]
# ## Prune to half the multiply-adds
#
# The channels that matter least on the data go. The rest is mended, and retrained with the whole model as its teacher.

# %%
small = jaxres.prune(whole.model, DATA, macs=0.5, out="runs/small", overwrite=True, **OPTIONS)
print(small)
display.Image("runs/small/widths.png")

# %% [markdown]
# ## Split it into a tree
#
# The last stage and the classifier become two branches, each with its own classes. Leave out `grouping` to learn them.

# %%
tree = jaxres.split(small, DATA, groups="1-2-2", grouping="clustered", **OPTIONS)
print(f"{tree.metrics['groups']}: {whole.model.params:,} parameters have become {tree.model.params:,}")
print(f"Open {tree.out}/report.html for the pictures.")
tree
