"""Writes output files so that a failure or an interruption leaves the old ones as they were."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from engine.errors import EngineError


def write_whole(path: Path, write: Callable[[Any], object]) -> None:
    """Calls `write` with a binary file. An existing file is replaced only by a finished one, with its permissions."""
    try:
        if path.exists() and not path.is_file():  # Such as /dev/null.
            with path.open("wb") as device:
                write(device)
            return
        with tempfile.TemporaryDirectory(dir=path.resolve().parent, prefix=".engine-") as folder:
            with Path(folder, "part").open("wb") as file:
                write(file)
            if path.exists():
                shutil.copymode(path, file.name)
            os.replace(file.name, path.resolve())
    except OSError as error:
        raise EngineError(f"cannot write {path}: {error.strerror}") from None


def require_file(path: Path) -> None:
    if not path.is_file():
        raise EngineError(f"{path}: {'is a folder' if path.is_dir() else 'no such file'}")


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise EngineError(f"{path}: {(error.strerror or 'unreadable').lower()}") from None
