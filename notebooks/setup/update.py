"""Copies cell.py into every notebook as its first cell of code, and makes each .ipynb from its script.

Colab opens a notebook alone, so each needs its own copy.
"""

import pathlib

import jupytext

HERE = pathlib.Path(__file__).parent
KERNEL = {"display_name": "Python 3", "language": "python", "name": "python3"}

for script in sorted(HERE.parent.glob("*.py")):
    notebook = jupytext.read(script)
    first = next(cell for cell in notebook.cells if cell.cell_type == "code")
    first.source = (HERE / "cell.py").read_text().strip()
    jupytext.write(notebook, script, fmt="py:percent")
    notebook.metadata = {"accelerator": "GPU", "kernelspec": KERNEL}
    for number, cell in enumerate(notebook.cells):  # Random ones would change at every run.
        cell.id, cell.metadata = str(number), {}
    jupytext.write(notebook, script.with_suffix(".ipynb"))
