"""Unpacks the folder that ExecuTorch flattens into a Core ML delegate's bytes.

The bytes are the files' contents, followed by a JSON index that is written backwards. ExecuTorch's own unpacker is C++
that aborts the process on a damaged index, so the index is read and checked here.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

_LONGEST_INDEX = 1_000_000
_FILE, _FOLDER = 0, 1


def unpack(data: bytes, folder: Path) -> None:
    """Writes the files into `folder`. Raises ValueError if the index is damaged."""
    end = data[-_LONGEST_INDEX:].rstrip(b"\0")  # Above 1 GiB, ExecuTorch puts zeros after the index.
    try:
        index, _ = json.JSONDecoder().raw_decode(end[::-1].decode(errors="replace"))
        nodes = dict(enumerate(index["nodes"]))
        _write_folder(nodes.pop(len(nodes) - 1), nodes, memoryview(data), folder)  # The root comes last.
    except (json.JSONDecodeError, LookupError, TypeError, AttributeError, RecursionError):
        raise ValueError("its index of files is damaged") from None


def _write_folder(node: Any, unvisited: dict[int, Any], data: memoryview, folder: Path) -> None:
    for name, number in node["children"].items():
        child = unvisited.pop(number)  # Removing it rules out a cycle.
        if name != child["name"] or name in ("", "..") or Path(name).name != name:
            raise ValueError(f"its index has a damaged file name, {name[:40]!r}")
        start, size = child["dataRegion"]["offset"], child["dataRegion"]["size"]
        if child["kind"] == _FOLDER:
            (folder / name).mkdir()
            _write_folder(child, unvisited, data, folder / name)
        elif child["kind"] == _FILE and 0 <= start <= start + size <= len(data):
            (folder / name).write_bytes(data[start : start + size])
        else:
            raise ValueError(f"its index places {name[:40]!r} outside the data")
