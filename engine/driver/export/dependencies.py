"""The optional packages that exporting a checkpoint, and running its folder, need."""

from __future__ import annotations

import importlib.util

from engine.errors import EngineError


def require_extra(*modules: str, needed_by: str = "this") -> None:
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        raise EngineError(
            f"{needed_by} needs {' and '.join(missing)}, from the `export` extra: pip install 'coreml-rules[export]'"
        )
