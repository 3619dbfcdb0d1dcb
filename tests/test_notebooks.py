"""The notebooks run, match their scripts, and are stored without output."""

import pathlib

import jupytext
import nbclient
import pytest
from helpers.support import tiny_model

import jaxres

NOTEBOOKS = sorted((pathlib.Path(__file__).parent.parent / "notebooks").glob("*.ipynb"))
pytestmark = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def test_a_notebook_is_its_script(path):
    notebook, script = jupytext.read(path), jupytext.read(path.with_suffix(".py"))
    assert [cell.source for cell in notebook.cells] == [cell.source for cell in script.cells]
    assert not any(cell.get("outputs") for cell in notebook.cells)


@pytest.mark.parametrize("size", ["small", pytest.param("real", marks=pytest.mark.slow)])
def test_a_notebook_runs(path, size, tmp_path):
    if size == "small":  # A folder of that name comes before the hub.
        jaxres.save(tiny_model(depths=(1, 1, 1), widths=(8, 8, 16)), tmp_path / "timm/resnet18.a1_in1k")
    notebook = jupytext.read(path)
    nbclient.execute(notebook, cwd=str(tmp_path))
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("top1" in str(output) for output in outputs)
    assert any("text/html" in output.get("data", {}) for output in outputs)
