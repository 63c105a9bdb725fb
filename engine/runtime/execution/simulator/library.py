"""Compiles backend.cpp against the installed ExecuTorch, once, into a cache folder."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shlex
import signal
import subprocess
import tempfile
from importlib import metadata
from pathlib import Path

from executorch.extension.pybindings import portable_lib

from engine.errors import EngineError

_SOURCE = Path(__file__).with_name("backend.cpp")
_EXECUTORCH = Path(portable_lib.__file__).parents[2]
_RUNTIME = "lib/libexecutorch.so"
# The definitions must be those that the wheel's library was built with. Its pkg-config file lists them.
_FLAGS = ["-std=c++17", "-shared", "-fPIC", "-DC10_USING_CUSTOM_GENERATED_MACROS", "-DET_EVENT_TRACER_ENABLED"]
_QUOTED_LINES = 10


class SimulatorUnavailable(EngineError):
    """The simulated Core ML backend cannot be built on this machine."""


def compiler_arguments() -> list[str]:
    """Those for a shared library that uses the installed runtime."""
    headers = _EXECUTORCH / "include"
    if not ((_EXECUTORCH / _RUNTIME).is_file() and headers.is_dir()):
        raise SimulatorUnavailable(
            f"simulating Core ML needs the runtime as a library ({_RUNTIME}) with its headers, and the installed "
            f"ExecuTorch {metadata.version('executorch')} lacks them. Its Linux wheels of 1.5.1 and 1.6 have both"
        )
    arguments = [*_FLAGS, f"-I{headers}", f"-I{headers}/executorch/runtime/core/portable_type/c10"]
    # No rpath is needed, since importing the Python bindings has loaded the runtime's library already.
    return [*arguments, f"-L{(_EXECUTORCH / _RUNTIME).parent}", "-lexecutorch"]


def built_library() -> Path:
    arguments, runtime = compiler_arguments(), (metadata.version("executorch"), (_EXECUTORCH / _RUNTIME).stat().st_size)
    key = hashlib.sha256(repr((_SOURCE.read_bytes(), arguments, *runtime)).encode())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "coreml-rules")
    library = cache / f"simulator-{key.hexdigest()[:16]}.so"
    try:
        if not _is_intact(library):
            cache.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=cache) as folder:  # Another process may be building it too.
                built = Path(folder, "built.so")
                _compile([str(_SOURCE), *arguments, "-o", str(built)], folder)
                built.write_bytes((code := built.read_bytes()) + hashlib.sha256(code).digest())
                built.replace(library)
    except OSError as error:
        raise SimulatorUnavailable(
            f"cannot write the simulator to {cache} ({error.strerror}); set XDG_CACHE_HOME to a writable folder"
        ) from None
    return library


def _is_intact(library: Path) -> bool:
    """Loading a damaged library can crash the process. So the file ends with its digest, which the loader ignores."""
    content, digest = library.read_bytes() if library.is_file() else b"", hashlib.sha256()
    digest.update(content[: -digest.digest_size])
    return content.endswith(digest.digest())


def _compile(arguments: list[str], scratch: str) -> None:
    compiler = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    try:
        process = subprocess.Popen(
            [*compiler, *arguments], stderr=subprocess.PIPE, env=os.environ | {"TMPDIR": scratch}, process_group=0
        )
    except OSError as error:
        raise SimulatorUnavailable(
            f"simulating Core ML needs a C++17 compiler, and {compiler[0]} cannot be run ({error.strerror}). "
            "Install g++ or clang++, or name a compiler in CXX"
        ) from None
    with process:
        try:
            messages = process.communicate()[1].decode(errors="replace")
        except BaseException:  # The compiler has started programs of its own, which an interruption must end too.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            raise
    if process.returncode:
        output = "\n".join(messages.splitlines()[:_QUOTED_LINES])
        raise SimulatorUnavailable(f"the compiler {compiler[0]} failed to build the Core ML simulator:\n{output}")
