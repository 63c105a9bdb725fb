"""What holds for the source as a whole. The order of its layers is in pyproject.toml, for import-linter."""

import ast
import graphlib
import re
from collections import Counter

from engine import hooks
from tests.cli.support import ROOT

MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "engine").rglob("*.py")
}


def imports_of(module):
    """Late imports, and those for the type checker, count too."""
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("engine"):
            yield from (name if (name := f"{node.module}.{a.name}") in MODULES else node.module for a in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name.startswith("engine"))


def test_no_import_cycle():
    assert len(list(graphlib.TopologicalSorter({m: set(imports_of(m)) for m in MODULES}).static_order())) == len(
        MODULES
    )


def test_no_class_name_is_used_twice():
    trees = [ast.parse(path.read_text()) for path in MODULES.values()]
    names = [node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef)]
    assert [name for name, count in Counter(names).items() if count > 1 and not name.startswith("_")] == []


def test_hooks_lists_exactly_the_patches_and_metadata_keys_in_use():
    source = "".join(path.read_text() for module, path in MODULES.items() if module != "engine.hooks")
    tools = "".join(path.read_text() for path in (ROOT / "tools").glob("*.py"))
    assert set(re.findall(r'hooks\.patch(?:ed)?\(\s*[\w.]+,\s*"([\w.]+)"', source + tools)) == set(hooks.PATCHES)
    assert "mock.patch" not in source
    # The other keys that we write are torch's and ExecuTorch's own.
    assert set(re.findall(r'\.meta\["(\w+)"\](?:, [\w.]+)? = ', source)) <= {
        "val",
        "custom",
        "debug_handle",
        "from_node",
    }
