"""The package's imports run one way."""

import ast
from pathlib import Path

import ckptd

PACKAGE = Path(ckptd.__file__).parent
# Each may import from itself and from those after it. "" is the modules of the public classes.
LAYERS = ["integrations", "_exchange", "", "_handlers", "_core"]


def layer_of(name):
    return LAYERS.index("_core" if name == "_native" else name if name in LAYERS else "")


def imports_of(path):
    """Each import from the package, as the names that follow "ckptd"."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "ckptd":
            yield from ([*node.module.split(".")[1:], alias.name] for alias in node.names)


def test_no_module_imports_from_a_layer_above_its_own():
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        own = layer_of(path.relative_to(PACKAGE).with_suffix("").parts[0])
        assert not [names for names in imports_of(path) if layer_of(names[0]) < own], path


def test_an_adapter_imports_only_its_own_package_and_the_kit_from_the_integrations():
    for path in PACKAGE.glob("integrations/*/*.py"):
        used = {names[1] for names in imports_of(path) if names[0] == "integrations"}
        assert used <= {"_kit", path.parent.name}, path
