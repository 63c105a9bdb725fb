"""Writes an export folder so that it appears whole or not at all, and so that no file of the user's is lost."""

from __future__ import annotations

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from engine.errors import EngineError, first_line
from engine.hub.manifest import MANIFEST, Manifest, read_manifest


def check_replaceable(folder: Path) -> None:
    """Called before the work starts, so that a mistyped path does not waste an export."""
    with _reporting_failure(folder):
        place = folder.resolve()
        if not place.parent.is_dir():
            raise EngineError(f"cannot write {folder}: there is no folder {folder.parent}")
        _added_by_user(folder)
        if Path.cwd().is_relative_to(place):
            raise EngineError(f"cannot write {folder}: an export replaces its folder, and you are working in this one")
        tempfile.TemporaryFile(dir=place.parent).close()


@contextlib.contextmanager
def new_folder(folder: Path, manifest: Manifest) -> Iterator[Path]:
    """Yields an empty folder to fill. It then gets the manifest, and takes the place of `folder`."""
    place = folder.resolve()
    with _reporting_failure(folder), tempfile.TemporaryDirectory(dir=place.parent, prefix=".engine-") as scratch:
        new, old = Path(scratch, "new"), Path(scratch, "old")
        new.mkdir()
        yield new
        manifest.files = sorted([MANIFEST, *(path.name for path in new.iterdir())])
        (new / MANIFEST).write_bytes(manifest.model_dump_json(indent=1).encode())
        for path in _added_by_user(folder):
            if path.name in manifest.files:
                raise EngineError(f"cannot write {folder}: the export would replace {path.name}, which is not ours")
            if path.is_dir() and not path.is_symlink():
                shutil.copytree(path, new / path.name, symlinks=True)
            else:
                shutil.copy2(path, new / path.name, follow_symlinks=False)
        try:
            if place.exists():
                shutil.copymode(place, new)
                place.rename(old)
            new.rename(place)
        finally:
            if old.exists() and not place.exists():
                old.rename(place)


def _added_by_user(folder: Path) -> list[Path]:
    """What an earlier export in this folder did not write. Raises if the folder has content, and is not one of ours."""
    if not folder.exists():
        return []
    if not folder.is_dir():
        raise EngineError(f"cannot write the folder {folder}: it is a file")
    entries = list(folder.iterdir())
    if all(path.name == ".DS_Store" for path in entries):  # The Finder leaves one in an empty folder.
        return entries
    try:
        ours = read_manifest(folder).files
    except EngineError as error:
        raise EngineError(f"{error}. It is left as it is; name a new or an empty folder") from None
    return [path for path in entries if path.name not in ours]


@contextlib.contextmanager
def _reporting_failure(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise EngineError(f"cannot write {folder}: {error.strerror or first_line(error)}") from None
