"""A .pte in the reference interpreter, called as an app calls the runtime. This is what `engine.interpret` returns."""

from __future__ import annotations

from typing import Any

import torch

from engine.backend.coreml.pte_files import PteFile
from engine.errors import EngineError, first_line
from engine.numerics.interpreter.execution import ArithmeticOf, InvalidProgram, NotChecked
from engine.runtime.execution.delegates import EdgeFault
from engine.runtime.execution.input_validation import checked_inputs
from engine.runtime.execution.pte import PteRunner


class InterpretedProgram:
    def __init__(self, file: PteFile, arithmetic: ArithmeticOf | None = None) -> None:
        try:
            runner = PteRunner(file, share_all_arenas=True)
            self.file, self.runner = file, runner.with_arithmetic(arithmetic) if arithmetic else runner
        except NotChecked as error:
            raise EngineError(f"{file.name} cannot be interpreted: {error}") from error

    def __call__(self, method: str, *inputs: Any) -> list[Any]:
        """Raises EngineError for a call that the runtime or its Core ML delegate would reject or get wrong."""
        given = checked_inputs(self.file, method, inputs)
        try:
            for delegate in self.runner.delegates[method].values():
                delegate.require_no_faults()
            with torch.no_grad():
                return self.runner(method, given)
        except NotChecked as error:
            raise EngineError(f"{method} cannot be interpreted: {error}") from error
        except (EdgeFault, InvalidProgram) as error:
            raise EngineError(f"{method} fails: {error}") from error
        except Exception as error:  # An op outside Core ML rejects its arguments, or the instructions are damaged.
            raise EngineError(f"{method} fails: {first_line(error)}") from error
