"""What the package imports, it declares."""

import ast
import importlib.metadata
import pathlib
import re
import sys

ROOT = pathlib.Path(__file__).parent.parent


def normalised(name):
    return re.sub(r"[-_.]+", "-", name).lower()


def test_every_imported_library_is_a_requirement():
    imported = set()
    for path in ROOT.glob("jaxres/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = (
                    [node.module]
                    if isinstance(node, ast.ImportFrom)
                    else [alias.name for alias in node.names]
                )
                imported.update(name.split(".")[0] for name in names)
    declared = set(map(normalised, re.findall(r"^[\w.-]+", (ROOT / "requirements.txt").read_text(), re.M)))
    owners = importlib.metadata.packages_distributions()
    libraries = imported - sys.stdlib_module_names - {"jaxres"}
    assert {
        name for name in libraries if declared.isdisjoint(map(normalised, owners.get(name, [name])))
    } == set()
