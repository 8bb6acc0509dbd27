"""The import graph of the package has no cycle, and no import of a private name."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import nopad
from commands import SAMPLES

pytestmark = pytest.mark.cpu_only


@pytest.fixture(scope="module")
def syntax_trees():
    """Return the parsed source of each module of the package, keyed by its qualified name."""
    root = Path(nopad.__file__).parent
    # The build generates these two modules, and installs them outside the source tree.
    trees = {"nopad._C": ast.parse(""), "nopad._build": ast.parse("")}
    for path in root.rglob("*.py"):
        name = ".".join(path.relative_to(root.parent).with_suffix("").parts)
        trees[name.removesuffix(".__init__")] = ast.parse(path.read_text())
    assert len(trees) > 100
    return trees


def find_imports(tree, module_names):
    """Return the names in `module_names` that `tree` imports, including within functions."""
    imported, strings, identifiers = set(), set(), set()
    for node in ast.walk(tree):
        match node:
            case ast.Import(aliases):
                imported.update(alias.name for alias in aliases)
            case ast.ImportFrom(package, aliases, level):
                assert level == 0, f"line {node.lineno} has a relative import"
                for alias in aliases:
                    submodule = f"{package}.{alias.name}"
                    imported.add(submodule if submodule in module_names else package)
            case ast.Constant(str(text)):
                strings.add(text)
            case ast.Name(identifier) | ast.Attribute(attr=identifier):
                identifiers.add(identifier)
    # A dynamic import's argument may be a variable, so treat every string literal as an import.
    if identifiers & {"import_module", "__import__"}:
        imported |= strings
    return imported & set(module_names)


@pytest.mark.parametrize(
    "source",
    [
        "import nopad.target",
        "import os, nopad.target as alias",
        "from nopad import target",
        "def load():\n    from nopad.target import name",
        "import_module('nopad.target').name",
        "MODULES = {'key': 'nopad.target'}\nimportlib.import_module(MODULES['key'])",
    ],
)
def test_find_imports_detects_each_form_of_import(source):
    assert find_imports(ast.parse(source), {"nopad", "nopad.target"}) == {"nopad.target"}


def test_import_graph_has_no_cycle(syntax_trees):
    graph = {name: find_imports(tree, syntax_trees) for name, tree in syntax_trees.items()}
    TopologicalSorter(graph).prepare()  # This raises a CycleError that lists the cycle.


def test_modules_import_no_private_names(syntax_trees):
    """Private submodules, such as `nopad._C`, are shared within the package."""
    private_imports = [
        f"{module_name} imports {alias.name} from {node.module}"
        for module_name, tree in syntax_trees.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom) and node.module in syntax_trees
        for alias in node.names
        if alias.name.startswith("_")
        and not alias.name.endswith("__")
        and f"{node.module}.{alias.name}" not in syntax_trees
    ]
    assert private_imports == []


def test_inference_does_not_import_training_libraries():
    script = f"""
import sys
import nopad
from nopad._cli.main import main
from nopad.ops import nms

image = {str(SAMPLES / "astronaut.png")!r}
assert len(nopad.Detector(nopad._C.default_model_path())(image)[0]["boxes"]) > 0
assert main(["detect", image]) == 0
slow_modules = {{"torchvision", "torch._dynamo", "huggingface_hub"}} & sys.modules.keys()
assert not slow_modules, slow_modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)


def test_every_public_name_is_listed_and_importable():
    assert set(nopad.__all__) <= set(dir(nopad))
    for name in nopad.__all__:
        assert getattr(nopad, name).__name__.rpartition(".")[2] == name
