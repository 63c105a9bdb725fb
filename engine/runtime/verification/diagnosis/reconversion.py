"""Finds the converter or the MIL pass that changes a delegate's meaning, by converting it once more."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import coremltools as ct
import torch

from engine import hooks
from engine.backend.coreml import facts as mil
from engine.backend.coreml import internals, specs
from engine.backend.coreml.passes.guards import PassObserver
from engine.graph.evaluation.eager import EagerInterpreter, cloned, run_program
from engine.graph.program import weights_of
from engine.numerics.dtypes import FLOAT16_MAX
from engine.numerics.interpreter.execution import InvalidProgram, NotChecked
from engine.numerics.thresholds import GROSS_ERROR
from engine.numerics.tolerance import Tolerance, relative_error
from engine.runtime.execution.delegates import DelegateCall, SavedDelegate
from engine.runtime.verification.diagnosis.float16 import RENAMING, blame
from engine.runtime.verification.result import Culprit

# The name of a stage in which rules replace ops begins so, and goes on with their ids.
_REPLACEMENT = "the `replace:` of "
_FLOAT16_ONLY = (internals.FLOAT16_PASS, "common::add_int16_cast")
# A stage is to blame once it has this share of the saved program's error.
_SHARE_OF_THE_ERROR = 0.3
# Gets the pass that has just run (None for the frontend), the function, and the frontend's variable of each node.
AfterStage = Callable[[str | None, Any, Callable[[str], Any]], bool]


class _Found(Exception):
    pass


class _Stages(PassObserver):
    def __init__(self, after: Callable[[str | None], bool]) -> None:
        self._after = after

    def begin(self, program: Any) -> None:
        self._show(None)

    def run_pass(self, name: str, run: Callable[[], None]) -> None:
        run()
        self._show(name)

    def apply_intended_change(self, change: Callable[[], None], rules: Sequence[str] = ()) -> None:
        change()
        self._show(_REPLACEMENT + " or ".join(f"rule {rule}" for rule in rules))

    def _show(self, stage: str | None) -> None:
        if self._after(stage):
            raise _Found


def convert_in_stages(program: Any, delegate: SavedDelegate, after: AfterStage) -> None:
    """Converts `program`, a copy of the delegate's, as its lowering did. Stops when `after` returns True."""
    given = delegate.compile_specs
    main = [p for p in specs.passes_in(given) if specs.precision_of(given) == "fp16" or p not in _FLOAT16_ONLY]
    first, last = (ct.PassPipeline.get_pipeline(name).passes for name in ("frontend_pytorch", "backend_mlprogram"))
    converted, variable_of = internals.run_frontend(program, delegate.saved.ios)
    stages, names = _Stages(lambda stage: after(stage, converted.functions["main"], variable_of)), first + main + last
    with contextlib.suppress(_Found):
        if ours := internals.delegate_of(program):
            ours.guarded(stages).run_pipeline(converted, ct.PassPipeline(names))
        else:
            stages.begin(converted)
            for name in names:
                stages.run_pass(name, functools.partial(internals.run_passes, converted, [name]))


class DelegateDiagnosis:
    """Compares one call of one delegate with torch on the same inputs, without rounding."""

    def __init__(self, call: DelegateCall, tolerance: Tolerance) -> None:
        self.call, self.tolerance, self.program = call, tolerance, call.delegate.program
        self.nodes = [node for node in self.program.graph.nodes if node.op == "call_function"]
        self._wanted = self._in_torch(EagerInterpreter(self.program.graph_module))
        try:
            self.error = self._error(call.interpret(wide=True))
        except (InvalidProgram, ValueError):
            self.error = torch.inf
        self._threshold = max(1.0, _SHARE_OF_THE_ERROR * self.error) if self.error < torch.inf else GROSS_ERROR
        self._node_named: dict[str, Any] = {}
        self._folded: dict[Any, torch.Tensor] = {}
        self._compared_wiring: list[Any] = []
        self._culprit: Culprit | None = None

    def culprit(self) -> Culprit | None:
        """Returns the first conversion stage that gives wrong values, or None if all are right."""
        program = copy.deepcopy(self.program)  # Passes write into the constants that they are given.
        for handle, node in enumerate((node for node in program.graph.nodes if node.op == "call_function"), start=1):
            node.meta["debug_handle"] = handle
        convert_in_stages(program, self.call.delegate, self._after)
        return self._culprit

    def _in_torch(self, walk: EagerInterpreter) -> list[Any]:
        signature, data = self.program.graph_signature, weights_of(self.program)
        written = [name for name in signature.buffers if name in signature.buffers_to_mutate.values()]
        for name, state in zip(written, self.call.state_before.values(), strict=False):
            data[name] = state.reshape(data[name].shape).to(data[name].dtype, copy=True)
        outputs = run_program(self.program, walk, data, [cloned(value) for value in self.call.args])
        return outputs + [data[name] for name in written]

    def _error(self, results: list[torch.Tensor]) -> float:
        pairs = zip(results, self._wanted, strict=False)
        return max((relative_error(got, want, self.tolerance) for got, want in pairs), default=0.0)

    def _after(self, pass_name: str | None, function: Any, variable_of: Callable[[str], Any]) -> bool:
        if pass_name is None:
            self._note_variables(variable_of)
        # Most passes change nothing, and running the program is what takes time.
        wiring = [*function.outputs, *(var for op in function.operations for var in op.get_flattened_inputs())]
        if len(wiring) == len(self._compared_wiring) and all(
            a is b for a, b in zip(wiring, self._compared_wiring, strict=True)
        ):
            return False
        self._compared_wiring = wiring
        try:
            if self._error(self.call.interpret(function, wide=True)) <= self._threshold:
                return False
            node, problem = self._first_divergence(function)
        except NotChecked:  # Complex ops have kernels only after the pass that lowers them.
            return False
        except InvalidProgram as error:
            handle = internals.debug_handle(error.op) or len(self.nodes)
            node, problem = self.nodes[handle - 1], f"an invalid program ({error})"
        if pass_name is None and (conversion := node.meta.get(hooks.CONVERSION)):
            rules = " or ".join(f"rule {rule.id}" for rule, _ in conversion.steps)
            self._culprit = blame("converter", node, f"the `convert:` of {rules} gives {problem}")
        elif pass_name is None:
            self._culprit = blame("converter", node, f"coremltools' converter gives {problem}")
        elif pass_name.startswith(_REPLACEMENT):
            self._culprit = blame("rewrite", node, f"right until {pass_name} on MIL, then {problem}")
        elif pass_name != internals.FLOAT16_PASS:
            self._culprit = blame("pass", node, f"right until the MIL pass {pass_name}, then {problem}", pass_name)
        elif lost := _constant_out_of_range(function):
            self._culprit = blame("float16 range", node, f"a constant {lost} float16, which gives {problem}")
        else:
            self._culprit = blame("float16 rounding", node, f"right in float32, but in float16 it gives {problem}")
        return True

    def _note_variables(self, variable_of: Callable[[str], Any]) -> None:
        for node in reversed(self.nodes):
            variable = variable_of(node.name)
            if hasattr(variable, "sym_type") and not variable.dtype.__name__.startswith("complex"):
                self._node_named[variable.name] = node
                if variable.op and variable.op.op_type == "const" and (data := mil.data_of(variable)) is not None:
                    self._folded[node] = data

    def _first_divergence(self, function: Any) -> tuple[Any, str]:
        values, walk = dict(self._folded), EagerInterpreter(self.program.graph_module, keep_values=True)

        def observe(operation: Any, results: list[torch.Tensor]) -> None:
            for variable, result in zip(operation.outputs, results, strict=True):
                if node := self._node_named.get(RENAMING.sub("", variable.name)):
                    values[node] = result

        self._in_torch(walk)
        self.call.interpret(function, wide=True, observe=observe)
        nodes = [n for n in self.nodes if n in values and isinstance(walk.env[n], torch.Tensor | int)]
        slight = None
        for node in nodes:
            if (size := relative_error(values[node], walk.env[node], self.tolerance)) > min(
                self._threshold, GROSS_ERROR
            ):
                return node, _problem(values[node], walk.env[node], self.tolerance)
            slight = slight or (node if size > 1 else None)
        if slight:
            return slight, _problem(values[slight], walk.env[slight], self.tolerance)
        return self.nodes[-1], "a wrong result"


def _problem(got: torch.Tensor, want: Any, tolerance: Tolerance) -> str:
    got = got.reshape(()) if got.numel() == 1 and torch.as_tensor(want).dim() == 0 else got
    return tolerance.compare(got, want).problem or Tolerance(tolerance.precision, 0, 0).compare(got, want).problem


def _constant_out_of_range(function: Any) -> str | None:
    """Detects a constant that does not fit float16. Just after the float16 pass, each is still a cast from float32."""
    for op in function.operations:
        if op.op_type == "cast" and op.x.val is not None and mil.dtype_of(op.outputs[0]) == "float16":
            size = torch.as_tensor(op.x.val).float().abs()
            if ((size > FLOAT16_MAX) & size.isfinite()).any():
                return "overflows"
            if size.numel() == 1 and 0 < size.max() < torch.finfo(torch.float16).tiny:
                return "underflows"
    return None
