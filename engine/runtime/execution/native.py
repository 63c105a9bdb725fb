"""A .pte on ExecuTorch's own runtime, with real Core ML on a Mac and the simulated backend elsewhere."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, Literal

from executorch.runtime import Runtime

from engine.backend.coreml.pte_files import PteFile, reporting_damage
from engine.errors import EngineError, RuntimeFailure, first_line
from engine.runtime.execution.input_validation import checked_inputs
from engine.runtime.execution.simulator import backend

CoreMLKind = Literal["real", "simulated", "unused"]
RUNTIME_DESCRIPTIONS: dict[CoreMLKind, str] = {
    "real": "This ran on ExecuTorch's runtime, with real Core ML.",
    "simulated": "This ran on ExecuTorch's runtime, with Core ML simulated by the reference interpreter. "
    "It is not a run on Apple hardware.",
    "unused": "This ran on ExecuTorch's runtime. The file has no Core ML delegate.",
}


def prepare_coreml(file: PteFile) -> CoreMLKind:
    """Starts the simulator if the file needs Core ML and this machine lacks it."""
    if not any(map(file.coreml_delegates, file.plans)):
        return "unused"
    backend.simulate()
    return "simulated" if backend.is_simulated() else "real"


class NativeProgram:
    def __init__(self, file: PteFile, methods: list[str] | None = None) -> None:
        """Loads `methods`, or all, before any runs, since loading one resets its buffers to their initial values."""
        import executorch.kernels.quantized  # noqa: F401 (the out variants that a file may call)

        self.file, self.coreml = file, prepare_coreml(file)
        with reporting_damage(file.name):
            self._program = Runtime.get().load_program(file.data)
        self._methods = {}
        for method in file.plans if methods is None else methods:
            file.require_method(method)
            with reporting_failure(f"{method} does not load (the file is damaged, or a kernel or backend is missing)"):
                self._methods[method] = self._load(method)

    def _load(self, method: str) -> Any:
        try:
            return self._program.load_method(method)
        except (RuntimeError, ValueError):
            if cause := backend.take_error():  # The simulated backend could not read a delegate.
                with reporting_damage(self.file.name):
                    raise cause from None
            raise

    def __call__(self, method: str, *inputs: Any) -> list[Any]:
        given = checked_inputs(self.file, method, inputs)
        with reporting_failure(f"{method} fails"):
            return list(self._methods[method].execute(given))


@contextlib.contextmanager
def reporting_failure(what: str) -> Iterator[None]:
    backend.take_error()
    try:
        yield
    except EngineError:
        raise
    except (RuntimeError, ValueError, MemoryError) as error:
        cause = backend.take_error() or error  # The runtime sees only an error code from the simulated backend.
        if not isinstance(cause, Exception):
            raise cause from None  # An interruption.
        raise RuntimeFailure(f"{what}: {first_line(cause) if cause is error else backend.describe(cause)}") from cause
