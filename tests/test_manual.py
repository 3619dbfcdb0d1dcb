"""The manual's Python runs, its commands are valid, and its links lead somewhere."""

import os
import pathlib
import re
import shlex
import shutil

import flax.linen as nn
import jax
import numpy as np
import optax
import orbax.checkpoint
import pytest
from helpers.support import QUICK

import jaxres
from jaxres.api import finetuning
from jaxres.architectures import catalog
from jaxres.cli import main

ROOT = pathlib.Path(__file__).parent.parent
PAGES = {
    str(path.relative_to(ROOT)): path.read_text() for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
}
CODE = {
    page: "\n".join(re.findall(r"```python\n(.*?)```", text, re.S)) for page, text in sorted(PAGES.items())
}


@pytest.fixture
def small_world(monkeypatch, tmp_path, photos):
    """Every architecture is narrow and shallow, every run is short, and the usual files exist."""
    parse, keywords = catalog._parse, finetuning.with_config
    narrow = {"depths": (1,) * 4, "widths": (8, 8, 16, 16), "stem": (8,)}
    monkeypatch.setattr(catalog, "_parse", lambda *names: (parse(*names)[0] | narrow, 32))
    short = {"max_steps": 2, "batch_size": 8, "report": False}
    monkeypatch.setattr(
        finetuning, "with_config", lambda *a: keywords(*a) | (short if a[1].get("data", 1) else {})
    )
    monkeypatch.chdir(tmp_path)
    for name in ("resnet18", "resnet50"):
        jaxres.save(jaxres.create(name), f"timm/{name}.a1_in1k")
    for name in ("photos", "flowers"):
        shutil.copytree(photos, name)
    for name in ("photo.jpg", "rose.jpg"):
        shutil.copy(photos / "val/red/0.png", name)


@pytest.mark.parametrize("page", [page for page, code in CODE.items() if code])
def test_a_pages_python_runs(page, small_world, base):
    if '"runs/a' in CODE[page] and 'out="runs/a"' not in CODE[page]:
        jaxres.finetune(base, "photos", out="runs/a", **QUICK)
    names = {"jaxres": jaxres, "jax": jax, "optax": optax, "orbax": orbax, "os": os, "np": np, "nn": nn}
    exec(CODE[page], names)
    assert names.keys() & {"model", "run", "small", "variables", "log"}


@pytest.mark.parametrize("page", sorted(PAGES))
def test_a_pages_commands_parse_and_its_links_exist(page):
    for line in re.findall(r"^ {4,}jaxres (.*)", PAGES[page].replace("\\\n", ""), re.M):
        assert main._parse(shlex.split(line, comments=True))[0] == line.split()[0]
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page]):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_reference_has_every_public_name():
    names = [*jaxres.__all__, *jaxres.layers.__all__, *jaxres.architectures.__all__]
    assert [name for name in names if not re.search(rf"`{name}[`(]", PAGES["docs/reference.md"])] == []
