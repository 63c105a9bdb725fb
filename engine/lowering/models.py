"""Turns what a user names as MODEL into an exported program. This runs the model's code."""

from __future__ import annotations

import importlib.util
import os
import sys
import traceback
import zipfile
from pathlib import Path
from typing import Any

import torch

from engine.errors import EngineError, first_line, near_matches

_FORMS = "a .pt2 file, or file.py:function returning an ExportedProgram or (module, example_inputs)"


def load_model(model: str | os.PathLike[str]) -> Any:
    written = os.fspath(model)
    file, _, function = written.rpartition(":")
    path = Path(file if file.endswith(".py") else written)
    if not path.is_file():
        raise EngineError(f"{path}: {'is a folder' if path.is_dir() else 'no such file'}; MODEL is {_FORMS}")
    if path.suffix == ".py":
        return as_program(_call(path, function if file.endswith(".py") else ""), written)
    if path.suffix != ".pt2":
        raise EngineError(f"{path}: MODEL is {_FORMS}")
    if not zipfile.is_zipfile(path):
        raise EngineError(f"{path} is cut short, or was not written by torch.export.save")
    try:
        return torch.export.load(path)
    except Exception as error:
        raise EngineError(f"{path} cannot be read as a file of torch.export.save ({first_line(error, 160)})") from error


def as_program(made: Any, name: str = "the model") -> Any:
    if isinstance(made, torch.export.ExportedProgram):
        return made
    if not (isinstance(made, tuple | list) and len(made) == 2 and isinstance(made[0], torch.nn.Module)):
        raise EngineError(f"{name} is a {type(made).__name__}, not an ExportedProgram or (module, example_inputs)")
    module, inputs = made
    args, kwargs = (
        ((), inputs) if isinstance(inputs, dict) else (inputs if isinstance(inputs, tuple | list) else [inputs], {})
    )
    try:
        return torch.export.export(module, tuple(args), kwargs)
    except Exception as error:
        returns_cache = "transformers.cache_utils" in str(error)
        problem = "it returns a cache object; load it with use_cache=False" if returns_cache else first_line(error)
        raise EngineError(f"torch.export failed on {name}: {problem}") from error


def _call(path: Path, function: str) -> Any:
    spec = importlib.util.spec_from_file_location(f"_engine_model_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.resolve().parent))  # As when the file is run as a script.
    try:
        spec.loader.exec_module(module)
        if callable(build := getattr(module, function, None)):
            return build()
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == spec.origin]
        raise EngineError(f"{path}{f':{lines[-1]}' if lines else ''}: {first_line(error)}") from error
    own = [name for name, value in vars(module).items() if getattr(value, "__module__", None) == spec.name]
    hint = near_matches(function, own) or f"; it defines {', '.join(own) or 'nothing'}"
    raise EngineError(f"{path} has no function {function!r}{hint}" if function else f"write {path}:FUNCTION{hint}")
