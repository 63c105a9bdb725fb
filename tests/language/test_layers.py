"""The tree that docs/design.md draws."""

import ast
import graphlib
import re

from tests.commands.support import ROOT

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


def test_imports_point_up_the_table_of_folders():
    rows = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/design.md").read_text(), re.MULTILINE)
    row_of = {name: number for number, row in enumerate(rows) for name in re.findall(r"`(\w+)(?:/|\.py)`", row)}
    inner = [module for module in MODULES if module not in ("engine", "engine.__main__")]
    assert set(row_of) == {module.split(".")[1] for module in inner}
    pairs = [(module, imported) for module in inner for imported in imports_of(module)]
    assert [(a, b) for a, b in pairs if row_of[b.split(".")[1]] > row_of[a.split(".")[1]]] == []
