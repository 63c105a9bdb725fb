"""Checks that no MIL pass crashes, or changes what the program computes.

A first conversion compares the values only at its ends. If that fails, a second one compares them after every pass
that touched the program, and so finds the pass to leave out.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from engine.coreml import internals
from engine.coreml.passes.guards import PassObserver
from engine.coreml.running import MilInputs, Values, precision_of
from engine.errors import LimitError, first_line
from engine.interpreter.execution import InvalidProgram, NotChecked
from engine.numerics.comparison import Comparison, Reruns
from engine.numerics.tolerance import Tolerance

# What a program is made of: for each op, what it reads.
Structure = dict[Any, dict[str, Any]]
_SAMPLED_ELEMENTS = 64


class OutputMismatch(Exception):
    """Some pass is at fault."""


class PassFault(Exception):
    def __init__(self, name: str, problem: str, crashed: bool, op: Any, structure: Structure) -> None:
        """`op` is the one that it went wrong on, if that can be told, in the `structure` that the pass was given."""
        super().__init__(name, problem)
        self.name, self.problem, self.crashed, self.op, self.structure = name, problem, crashed, op, structure


def _rounds_on_purpose(name: str) -> bool:
    return name == internals.FLOAT16_PASS or name.startswith("compression::")


class PassValidator(PassObserver):
    def __init__(self, given: Callable[[], Mapping[str, torch.Tensor]]) -> None:
        """`given` has real values for the delegate's inputs, by name, as far as they are known."""
        self._given = given
        self._inputs: Any = None
        self._program: Any = None
        self._values: Values | None = None
        # Why the values could not be computed, and the op whose going may change that.
        self.unchecked: str | None = None
        self._lacking: str | None = None

    @property
    def _function(self) -> Any:
        return next(iter(self._program.functions.values()))

    def begin(self, program: Any) -> None:
        self._program = program
        self._inputs = self._inputs or MilInputs.of(self._function, self._given())
        self._take_values()

    def run_pass(self, name: str, run: Callable[[], None]) -> None:
        if _rounds_on_purpose(name):
            self.change_on_purpose(run)
        else:
            run()
            self._try_again()

    def change_on_purpose(self, change: Callable[[], None]) -> None:
        self._require_same_values()
        change()
        self._take_values()

    def end(self) -> None:
        self._require_same_values()
        self._program = self._values = None

    def _take_values(self) -> None:
        self._values = self._lacking = None
        try:
            self._values, self.unchecked = self._run(), None
        except NotChecked as error:
            self.unchecked, self._lacking = f"the interpreter cannot run {error}", error.op_type
        except (InvalidProgram, ValueError) as error:
            self.unchecked = f"it does not run on the example's values ({first_line(error, 160)})"

    def _try_again(self) -> None:
        """The frontend's own ops, such as complex ones, have kernels only once a pass has lowered them."""
        if self._lacking and all(op.op_type != self._lacking for op in self._function.operations):
            self._take_values()

    def _run(self) -> Values:
        return self._inputs.run(self._function)

    def _change(self, reruns: Reruns | None = None) -> str | None:
        """How the results differ from the last ones. `reruns` are of the program that gave those."""
        if self._values is None:
            return None
        try:
            now = self._run()
        except NotChecked as error:
            self._values, self.unchecked = None, f"the interpreter cannot run {error}"
            return None
        except (InvalidProgram, ValueError) as error:
            return f"an invalid program ({first_line(error, 160)})"
        if reruns:
            return changed_by_pass(now, self._values, self._function, reruns)
        # The earlier program is gone, so the present one serves as the reference.
        own = self._inputs.reruns(self._function, precision_of(self._function))
        return changed_by_pass(self._values, now, self._function, own)

    def _require_same_values(self) -> None:
        if self._change():
            raise OutputMismatch


def changed_by_pass(after: Values, before: Values, function: Any, reruns: Reruns) -> str | None:
    """What a pass did to the results beyond rounding, if anything."""
    if len(after) != len(before):
        return f"{len(after)} results for {len(before)}"
    return Comparison(after, before, Tolerance(precision_of(function), reference="the earlier program"), reruns).problem


class PerPassValidator(PassValidator):
    def __init__(self, given: Callable[[], Mapping[str, torch.Tensor]], excused: Mapping[str, Any]) -> None:
        """`excused` passes are known to change values, and cannot be left out."""
        super().__init__(given)
        self._excused = excused
        self._reruns: Reruns | None = None
        # For each value by name, a number that changes if it does.
        self._sums: dict[str, float] = {}

    def run_pass(self, name: str, run: Callable[[], None]) -> None:
        before, weights, sums = _structure(self._function), _some_weights(self._function), self._sums
        try:
            run()
            self._program.validate()
        except LimitError:
            raise
        except Exception as error:
            raise PassFault(name, first_line(error), True, internals.op_at_fault(error), before) from error
        if _rounds_on_purpose(name) or name in self._excused:
            self._take_values()
        elif self._values is None:
            self._try_again()
        elif self._touched(before, weights) and (problem := self._change(self._reruns)):
            raise PassFault(name, problem, False, self._first_changed(before, sums), before)

    def _touched(self, structure: Structure, weights: list[bytes]) -> bool:
        return _structure(self._function) != structure or _some_weights(self._function) != weights

    def _require_same_values(self) -> None:
        """Each pass has been checked already."""

    def _take_values(self) -> None:
        super()._take_values()
        if self._values is not None:
            # A fault may itself make the program sensitive to rounding, so the runs are made before any pass.
            self._reruns = self._inputs.reruns(self._function, precision_of(self._function)).made_now()

    def _run(self) -> Values:
        sums = self._sums = {}

        def observe(op: Any, results: list[torch.Tensor]) -> None:
            for variable, result in zip(op.outputs, results, strict=True):
                flat = result.flatten().float().nan_to_num(0, 0, 0)
                sums[variable.name] = float((flat.abs() + flat.relu()) @ torch.linspace(1, 2, len(flat)))

        return self._inputs.run(self._function, observe=observe)

    def _first_changed(self, before: Structure, sums: dict[str, float]) -> Any:
        """A fusion names its result as the last op that it replaces. Failing that, the last op that is gone."""
        moved = {name for name, new in self._sums.items() if not np.isclose(new, sums.get(name, new), rtol=1e-4)}
        now = _structure(self._function)
        touched = [op for op in before if op.op_type != "const" and now.get(op) != before[op]]
        gone = [op for op in touched if op not in now]
        named = [op for op in [*gone, *touched, *before] if moved.intersection(v.name for v in op.outputs)]
        return next(iter([*named, *gone[-1:], *touched[:1]]), None)


def _structure(function: Any) -> Structure:
    return {op: dict(op.inputs) for op in function.operations}


def _some_weights(function: Any) -> list[bytes]:
    """A pass may write into a constant and leave the ops as they are."""
    arrays = [np.asarray(op.outputs[0].val) for op in function.operations if op.op_type == "const"]
    return [array.flat[:: max(array.size // _SAMPLED_ELEMENTS, 1)].tobytes() for array in arrays]
