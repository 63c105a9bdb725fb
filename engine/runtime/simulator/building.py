"""Compiles backend.cpp against the installed ExecuTorch, once, into a cache folder."""

from __future__ import annotations

import hashlib
import os
import shlex
import subprocess
import tempfile
from importlib import metadata
from pathlib import Path

from executorch.extension.pybindings import portable_lib

from engine.errors import EngineError

_SOURCE = Path(__file__).with_name("backend.cpp")
_EXECUTORCH = Path(portable_lib.__file__).parents[2]
# The definitions must be those that the wheel's library was built with. Its pkg-config file lists them.
_FLAGS = ["-std=c++17", "-shared", "-fPIC", "-DC10_USING_CUSTOM_GENERATED_MACROS", "-DET_EVENT_TRACER_ENABLED"]
_QUOTED_LINES = 10


class SimulatorUnavailable(EngineError):
    """The simulated Core ML backend cannot be built on this machine."""


def built_library() -> Path:
    runtime, headers, version = (
        _EXECUTORCH / "lib/libexecutorch.so",
        _EXECUTORCH / "include",
        metadata.version("executorch"),
    )
    if not (runtime.is_file() and headers.is_dir()):
        raise SimulatorUnavailable(
            f"simulating Core ML needs the runtime as a library (lib/libexecutorch.so) with its headers, and the "
            f"installed ExecuTorch {version} lacks them. Its Linux wheels of 1.5.1 and 1.6 have both"
        )
    arguments = [*_FLAGS, f"-I{headers}", f"-I{headers}/executorch/runtime/core/portable_type/c10"]
    # No rpath is needed, since importing the Python bindings has loaded the runtime's library already.
    arguments += [f"-L{runtime.parent}", "-lexecutorch"]
    key = hashlib.sha256(repr((_SOURCE.read_bytes(), arguments, version, runtime.stat().st_size)).encode())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "coreml-rules")
    library = cache / f"simulator-{key.hexdigest()[:16]}.so"
    try:
        if not library.is_file():
            cache.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=cache) as folder:  # Another process may be building it too.
                _compile([str(_SOURCE), *arguments, "-o", f"{folder}/built.so"])
                os.replace(f"{folder}/built.so", library)
    except OSError as error:
        raise SimulatorUnavailable(
            f"cannot write the simulator to {cache} ({error.strerror}); set XDG_CACHE_HOME to a writable folder"
        ) from None
    return library


def _compile(arguments: list[str]) -> None:
    compiler = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    try:
        done = subprocess.run([*compiler, *arguments], capture_output=True, text=True, errors="replace", check=False)
    except OSError as error:
        raise SimulatorUnavailable(
            f"simulating Core ML needs a C++17 compiler, and {compiler[0]} cannot be run ({error.strerror}). "
            "Install g++ or clang++, or name a compiler in CXX"
        ) from None
    if done.returncode:
        output = "\n".join(done.stderr.splitlines()[:_QUOTED_LINES])
        raise SimulatorUnavailable(f"the compiler {compiler[0]} failed to build the Core ML simulator:\n{output}")
