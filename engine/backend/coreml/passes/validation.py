"""Validates that no MIL pass crashes or changes what the program computes.

The first conversion compares values only at the start and the end. If that fails, a second conversion compares them
after every pass that changed the program, which finds the pass to skip.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from coremltools.converters.mil.mil import types

from engine.backend.coreml import internals
from engine.backend.coreml.function_runner import MilInputs, Values, precision_of
from engine.backend.coreml.passes.guards import PassObserver
from engine.errors import LimitError, first_line
from engine.numerics.comparison import Comparison, Reruns, is_all_nan
from engine.numerics.interpreter.execution import InvalidProgram, NotChecked
from engine.numerics.tolerance import Tolerance

# A snapshot of a program: each op's inputs.
Structure = dict[Any, dict[str, Any]]
# Returns real values for the delegate's inputs in each call, by name, as far as they are known.
GivenCalls = Callable[[], Sequence[Mapping[str, torch.Tensor]]]
_SAMPLED_ELEMENTS = 64


class OutputMismatch(Exception):
    """The passes changed the outputs, but which pass did so is not known yet."""


class PassFault(Exception):
    def __init__(self, name: str, problem: str, crashed: bool, op: Any, structure: Structure) -> None:
        """`op` is the op that the pass failed on, if known. `structure` is the program before the pass."""
        super().__init__(name, problem)
        self.name, self.problem, self.crashed, self.op, self.structure = name, problem, crashed, op, structure


def _rounds_on_purpose(name: str) -> bool:
    return name == internals.FLOAT16_PASS or name.startswith("compression::")


class PassValidator(PassObserver):
    def __init__(self, given: GivenCalls) -> None:
        self._given = given
        self._calls: list[MilInputs] = []
        # The first of the calls on which the program has values to compare.
        self._inputs: Any = None
        self._program: Any = None
        self._values: Values | None = None
        # Why there are no values now, and the unsupported op type whose removal may change that.
        self._obstacle: str | None = None
        self._unsupported_op: str | None = None
        # The first reason why some passes went unvalidated. Values that can be computed later do not clear it.
        self.unvalidated: str | None = None

    @property
    def _function(self) -> Any:
        return next(iter(self._program.functions.values()))

    def begin(self, program: Any) -> None:
        self._program = program
        self._calls = self._calls or [MilInputs.of(self._function.inputs, call) for call in self._given() or [{}]]
        self._record_values()

    def run_pass(self, name: str, run: Callable[[], None]) -> None:
        if _rounds_on_purpose(name):
            self.apply_intended_change(run)
        else:
            run()
            self._retry_if_lowered()

    def apply_intended_change(self, change: Callable[[], None], rules: Sequence[str] = ()) -> None:
        self._end_stretch()
        change()
        self._record_values()

    def example(self) -> Mapping[Any, Any]:
        state = [variable for variable in self._function.inputs.values() if types.is_state(variable.sym_type)]
        return self._inputs.by_variable(self._function) | dict(zip(state, self._inputs.state, strict=True))

    def end(self) -> None:
        self._end_stretch()
        self._program = self._values = None

    def _end_stretch(self) -> None:
        self._require_same_values()
        self.unvalidated = self.unvalidated or self._obstacle

    def _record_values(self) -> None:
        self._values = self._unsupported_op = None
        for call in self._calls:
            self._inputs = call
            try:
                values = self._run()
            except NotChecked as error:
                self._obstacle, self._unsupported_op = f"the interpreter cannot run {error}", error.op_type
                return
            except (InvalidProgram, ValueError) as error:
                self._values = None
                self._obstacle = f"it does not run on the example's values ({first_line(error, 160)})"
                continue
            self._values, self._obstacle = values, None
            if not all(map(is_all_nan, values.values())):
                return
            self._obstacle = "all its results are NaN on the example's values"

    def _retry_if_lowered(self) -> None:
        """Retries once a pass has lowered the unsupported op.

        Frontend-only ops, such as complex ones, have no kernels.
        """
        if self._unsupported_op and all(op.op_type != self._unsupported_op for op in self._function.operations):
            self._record_values()

    def _run(self) -> Values:
        return self._inputs.run(self._function)

    def _describe_change(self, reruns: Reruns | None = None) -> str | None:
        """Describes how the results differ from the recorded ones, if they do. `reruns` are of the earlier program."""
        if self._values is None:
            return None
        try:
            now = self._run()
        except NotChecked as error:
            self._values, self._obstacle = None, f"the interpreter cannot run {error}"
            return None
        except (InvalidProgram, ValueError) as error:
            return f"an invalid program ({first_line(error, 160)})"
        if reruns:
            return changed_by_pass(now, self._values, self._function, reruns)
        # The earlier program is gone, so the present one serves as the reference.
        own_reruns = self._inputs.reruns(self._function, precision_of(self._function))
        return changed_by_pass(self._values, now, self._function, own_reruns)

    def _require_same_values(self) -> None:
        if self._describe_change():
            raise OutputMismatch


def changed_by_pass(after: Values, before: Values, function: Any, reruns: Reruns) -> str | None:
    """Describes how a pass changed the results beyond rounding, or returns None."""
    if len(after) != len(before):
        return f"{len(after)} results for {len(before)}"
    return Comparison(after, before, Tolerance(precision_of(function), reference="the earlier program"), reruns).problem


class PerPassValidator(PassValidator):
    def __init__(self, given: GivenCalls, required: Mapping[str, Any]) -> None:
        """`required` passes are known to change values, but cannot be skipped."""
        super().__init__(given)
        self._required = required
        self._reruns: Reruns | None = None
        # A checksum of each value, by name.
        self._checksums: dict[str, float] = {}

    def run_pass(self, name: str, run: Callable[[], None]) -> None:
        before, weights, checksums = _structure(self._function), _weight_samples(self._function), self._checksums
        try:
            run()
            self._program.validate()
        except LimitError:
            raise
        except Exception as error:
            raise PassFault(name, first_line(error), True, internals.failing_op(error), before) from error
        if _rounds_on_purpose(name) or name in self._required:
            self._end_stretch()
            self._record_values()
        elif self._values is None:
            self._retry_if_lowered()
        elif self._touched(before, weights) and (problem := self._describe_change(self._reruns)):
            raise PassFault(name, problem, False, self._first_changed(before, checksums), before)

    def _touched(self, structure: Structure, weights: list[bytes]) -> bool:
        return _structure(self._function) != structure or _weight_samples(self._function) != weights

    def _require_same_values(self) -> None:
        """Each pass has been validated already."""

    def _record_values(self) -> None:
        super()._record_values()
        if self._values is not None:
            # A faulty pass may make the program sensitive to rounding, so make the perturbed runs before it.
            self._reruns = self._inputs.reruns(self._function, precision_of(self._function)).precomputed()

    def _run(self) -> Values:
        checksums = self._checksums = {}

        def observe(op: Any, results: list[torch.Tensor]) -> None:
            for variable, result in zip(op.outputs, results, strict=True):
                flat = result.flatten().float().nan_to_num(0, 0, 0)
                checksums[variable.name] = float((flat.abs() + flat.relu()) @ torch.linspace(1, 2, len(flat)))

        return self._inputs.run(self._function, observe=observe)

    def _first_changed(self, before: Structure, checksums: dict[str, float]) -> Any:
        """Finds the op that a pass broke: the first whose checksum changed, or else the last that was removed.

        This works for fusions because they name their result after the last op that they replace.
        """
        changed = {
            name for name, new in self._checksums.items() if not np.isclose(new, checksums.get(name, new), rtol=1e-4)
        }
        now = _structure(self._function)
        touched = [op for op in before if op.op_type != "const" and now.get(op) != before[op]]
        gone = [op for op in touched if op not in now]
        named = [op for op in [*gone, *touched, *before] if changed.intersection(v.name for v in op.outputs)]
        return next(iter([*named, *gone[-1:], *touched[:1]]), None)


def _structure(function: Any) -> Structure:
    return {op: dict(op.inputs) for op in function.operations}


def _weight_samples(function: Any) -> list[bytes]:
    """Samples each constant, since a pass may modify a constant without changing any op."""
    arrays = [np.asarray(op.outputs[0].val) for op in function.operations if op.op_type == "const"]
    return [array.flat[:: max(array.size // _SAMPLED_ELEMENTS, 1)].tobytes() for array in arrays]
