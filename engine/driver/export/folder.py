"""Writes an export folder so that it changes whole or not at all, and so that no file of the user's is touched."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from engine.driver.export.manifest import MANIFEST, Manifest, read_manifest
from engine.errors import EngineError, first_line

_SCRATCH = ".engine-"


def check_replaceable(folder: Path) -> None:
    """Called before the work starts, so that a mistyped path does not waste an export."""
    with _reporting_failure(folder):
        place = folder.resolve()
        if not place.parent.is_dir():
            raise EngineError(f"cannot write {folder}: there is no folder {folder.parent}")
        _earlier_files(folder)
        tempfile.TemporaryFile(dir=place if place.exists() else place.parent).close()


@contextlib.contextmanager
def new_folder(folder: Path, manifest: Manifest) -> Iterator[Path]:
    """Yields an empty folder to fill. Its files then get the manifest, and replace those of an earlier export."""
    place = folder.resolve()
    beside = place if place.is_dir() else place.parent  # A file can be moved only within its volume.
    with _reporting_failure(folder), tempfile.TemporaryDirectory(dir=beside, prefix=_SCRATCH) as scratch:
        new = Path(scratch, "new")
        new.mkdir()
        yield new
        manifest.files = sorted([MANIFEST, *(path.name for path in new.iterdir())])
        (new / MANIFEST).write_bytes(manifest.to_bytes())
        earlier = _earlier_files(folder)
        if taken := [name for name in manifest.files if name not in earlier and os.path.lexists(place / name)]:
            raise EngineError(f"cannot write {folder}: the export would replace {taken[0]}, which is not ours")
        if place.exists():
            _exchange_files(place, earlier, new, manifest)
        else:
            new.rename(place)


def _exchange_files(place: Path, earlier: set[str], new: Path, manifest: Manifest) -> None:
    """The folder itself stays, since a program may have it or one of the user's files open.

    Any failure undoes the moves. If the process is killed between two, the manifest says that the folder is unfinished.
    """
    old, marker = new.with_name("old"), new.with_name("unfinished")
    old.mkdir()
    if earlier:
        (old / MANIFEST).write_bytes((place / MANIFEST).read_bytes())
    both = sorted({*earlier, *manifest.files})
    marker.write_bytes(manifest.model_copy(update={"files": both, "unfinished": True}).to_bytes())
    moves = [(place / name, old / name) for name in earlier - {MANIFEST}]
    moves += [(new / name, place / name) for name in manifest.files if name != MANIFEST]
    begun = []
    try:
        marker.replace(place / MANIFEST)
        for source, target in moves:
            begun.append((source, target))
            source.replace(target)
        (new / MANIFEST).replace(place / MANIFEST)
    except BaseException:
        for source, target in reversed(begun):
            if os.path.lexists(target):
                target.replace(source)
        if earlier:
            (old / MANIFEST).replace(place / MANIFEST)
        else:
            (place / MANIFEST).unlink(missing_ok=True)
        raise


def _earlier_files(folder: Path) -> set[str]:
    """What an earlier export wrote in this folder. Raises if the folder has content, and is not one of ours."""
    if not folder.exists():
        return set()
    if not folder.is_dir():
        raise EngineError(f"cannot write the folder {folder}: it is a file")
    # The Finder leaves a .DS_Store in an empty folder.
    names = {path.name for path in folder.iterdir() if not path.name.startswith((".DS_Store", _SCRATCH))}
    try:
        return names and names.intersection(read_manifest(folder).files)
    except EngineError as error:
        raise EngineError(f"{error}. It is left as it is; name a new or an empty folder") from None


@contextlib.contextmanager
def _reporting_failure(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise EngineError(f"cannot write {folder}: {error.strerror or first_line(error)}") from None
