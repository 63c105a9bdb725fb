"""Calls the function that `file.py:function` or `package.module:function` names. Imports no torch."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import sys
import traceback
import zipfile
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from engine.errors import EngineError, first_line, near_matches
from engine.output_files import require_file

_FORMS = "a .pt2 file, file.py:function or package.module:function"


def names_a_function(written: str) -> bool:
    where, _, _ = written.rpartition(":")
    return written.endswith(".py") or where.endswith(".py") or (_is_dotted(where) and not Path(written).exists())


def _is_dotted(text: str) -> bool:
    return len(text) > 1 and all(part.isidentifier() for part in text.split("."))  # One letter is a drive.


def require_model(written: str) -> None:
    """Raises for what is wrong with a MODEL by its name and its file alone."""
    path = Path(written)
    if names_a_function(written):
        locate_function(written)
    elif not path.is_file():
        raise EngineError(f"{path}: {'is a folder' if path.is_dir() else 'no such file'}; MODEL is {_FORMS}")
    elif path.suffix != ".pt2":
        raise EngineError(f"{path}: MODEL is {_FORMS}")
    elif not zipfile.is_zipfile(path):
        raise EngineError(f"{path} is cut short, or was not written by torch.export.save")


def locate_function(written: str) -> tuple[str, Path | None, str]:
    """Returns the file or the module as it is written, the file's path, and the function's name."""
    where, _, function = (written, "", "") if written.endswith(".py") else written.rpartition(":")
    path = Path(where) if where.endswith(".py") else None
    if path:
        require_file(path)
    return where, path, function


def call_function(written: str) -> Any:
    where, path, function = locate_function(written)
    try:
        with _as_if_run_alone(where):
            module = _import_file(path.resolve()) if path else _import_module(where)
            if callable(build := getattr(module, function, None)):
                return build()
    except (Exception, SystemExit) as error:
        own = str(path.resolve()) if path else where.replace(".", "/") + ".py"
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename.endswith(own)]
        raise EngineError(f"{where}{f':{lines[-1]}' if lines else ''}: {first_line(error)}") from error
    defined = [name for name, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
    hint = near_matches(function, defined) or f"; it defines {', '.join(defined) or 'nothing'}"
    raise EngineError(f"{where} has no function {function!r}{hint}" if function else f"write {where}:FUNCTION{hint}")


@contextlib.contextmanager
def _as_if_run_alone(name: str) -> Iterator[None]:
    """Hides our command-line arguments from the model's own argparse."""
    ours, sys.argv = sys.argv, [name]
    try:
        yield
    finally:
        sys.argv = ours


def _search_first(*folders: Path) -> None:
    sys.path[:] = dict.fromkeys([*map(str, folders), *sys.path])
    importlib.invalidate_caches()


def _import_module(name: str) -> ModuleType:
    _search_first(Path.cwd())
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    """Imports a file so that it can import its siblings, modules in the working folder, and its own package."""
    root = next((folder for folder in path.parents if not (folder / "__init__.py").is_file()), path.parent)
    if root == path.parent and path.is_relative_to(Path.cwd()):
        root = Path.cwd()  # Folders without __init__.py are packages too.
    package = ".".join(path.parent.relative_to(root).parts)
    # Beside pkg/pkg.py, `import pkg` must still find the package.
    hides_package = bool(package) and (path.parent / f"{package.partition('.')[0]}.py").exists()
    _search_first(*([] if hides_package else [path.parent]), root, Path.cwd())
    # Use a unique module name, so that the file is read afresh and shadows no module of the same name.
    name = f"{package}." * bool(package and _is_dotted(f"_.{package}")) + f"_engine_model_{path.stem.replace('.', '_')}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
