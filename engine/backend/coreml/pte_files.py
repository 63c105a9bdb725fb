"""Parses a .pte, which may be damaged, and finds the data of its delegates."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from executorch.exir import schema

from engine.backend.coreml import internals
from engine.errors import EngineError, first_line
from engine.numerics.interpreter.execution import NotChecked
from engine.output_files import read_bytes

BACKEND = "CoreMLBackend"
# A .pte as the API takes it: its path or its bytes.
PteSource = str | os.PathLike[str] | bytes | bytearray | memoryview


@dataclass(frozen=True)
class PteFile:
    # What error messages call it.
    name: str
    data: bytes
    # The result of ExecuTorch's deserializer, with `program`, `mutable_data` and `named_data`.
    parsed: Any

    @property
    def plans(self) -> dict[str, Any]:
        """The execution plan of each method."""
        return {plan.name: plan for plan in self.parsed.program.execution_plan}

    def coreml_delegates(self, method: str) -> list[Any]:
        return [delegate for delegate in self.plans[method].delegates if delegate.id == BACKEND]

    def payload(self, delegate: Any) -> bytes:
        return bytes(self.parsed.program.backend_delegate_data[delegate.processed.index].data)

    def require_method(self, method: str) -> None:
        if method not in self.plans:
            raise EngineError(f"there is no method {method!r}; the methods are {', '.join(self.plans)}")


def read_pte(source: PteSource, name: str = "the program") -> PteFile:
    """`name` is for a program that is given as bytes."""
    if isinstance(source, bytes | bytearray | memoryview):
        data = bytes(source)
    elif isinstance(source, str | os.PathLike):
        name, data = os.fspath(source), read_bytes(Path(source))
    else:
        raise EngineError(f"a .pte is given as a path or as bytes, not as a {type(source).__name__}")
    with reporting_damage(name):
        if data[4:6] != b"ET":
            raise ValueError("it does not start with ExecuTorch's file identifier")
        parsed = internals.deserialize_pte_binary(data)
        for plan in parsed.program.execution_plan:
            _check_indices(plan, len(parsed.program.backend_delegate_data))
    return PteFile(name, data, parsed)


@contextlib.contextmanager
def reporting_damage(name: str, suffix: str = ".pte") -> Iterator[None]:
    """The libraries raise all kinds of exceptions on a damaged file. This turns each into an EngineError."""
    try:
        yield
    except (EngineError, NotChecked):
        raise
    except Exception as error:
        raise EngineError(f"{name} is not a readable {suffix} file ({first_line(error, 120)})") from None


def instructions_of(plan: Any, kind: Any = object) -> list[Any]:
    return [step.instr_args for step in plan.chains[0].instructions if isinstance(step.instr_args, kind)]


def _check_indices(plan: Any, payloads: int) -> None:
    """A valid flatbuffer may still refer to a value, an operator or a delegate that does not exist."""
    kernels, delegates = instructions_of(plan, schema.KernelCall), instructions_of(plan, schema.DelegateCall)
    values = [*plan.inputs, *plan.outputs, *(index for call in kernels + delegates for index in call.args)]
    tables = {
        "a value": (values, len(plan.values)),
        "an operator": ([call.op_index for call in kernels], len(plan.operators)),
        "a delegate": ([call.delegate_index for call in delegates], len(plan.delegates)),
        "delegate data": ([delegate.processed.index for delegate in plan.delegates], payloads),
    }
    for what, (indices, count) in tables.items():
        if not all(0 <= index < count for index in indices):
            raise ValueError(f"method {plan.name!r} refers to {what} that does not exist")
