"""Finds where a delegate first goes wrong: in a converter, in a MIL pass, or in float16."""

from __future__ import annotations

import bisect
import contextlib
import copy
import re
from dataclasses import dataclass, field
from typing import Any

import coremltools as ct
import torch

from engine.coreml import facts as mil
from engine.coreml import internals, specs
from engine.facts import ops, torch_internals
from engine.interpreter.execution import Interpreter, InvalidProgram, NotChecked
from engine.planning.recording import source_of
from engine.verification.result import Culprit
from engine.verification.running import DelegateCall, ProgramRunner, feed
from engine.verification.tolerance import Tolerance

_FLOAT16_PASS = "common::add_fp16_cast"
_FLOAT16_ONLY = (_FLOAT16_PASS, "common::add_int16_cast")
_FLOAT16_MAX = torch.finfo(torch.float16).max
# What passes add to the name of a value that they rebuild.
_RENAMING = re.compile(r"^_inversed_|(_cast_(fp16|u?int16))+$")


@dataclass
class _Run:
    """The delegate after some of its passes, interpreted."""

    wrong: bool = False
    # By node, in the order of the graph.
    values: dict[Any, torch.Tensor] = field(default_factory=dict)
    invalid: tuple[Any, str] | None = None
    overflow: tuple[Any, str] | None = None


class Inquiry:
    """One call of one delegate, compared with torch on the very inputs that it got."""

    def __init__(self, call: DelegateCall, tolerance: Tolerance) -> None:
        self.call, self.tolerance, self.program = call, tolerance, call.delegate.program
        reference = ProgramRunner(self.program, keep_values=True)
        written = set(self.program.graph_signature.buffers_to_mutate.values())
        self.buffers = [name for name in self.program.graph_signature.buffers if name in written]
        reference.data |= {
            n: s.to(reference.data[n].dtype) for n, s in zip(self.buffers, call.state_before, strict=True)
        }
        self.wanted = reference(call.args)
        self.wanted_state = [reference.data[name] for name in self.buffers]
        self.expected = reference.values
        self.nodes = [node for node in self.program.graph.nodes if node.op == "call_function"]

    def went_wrong(self) -> bool:
        results = self.call.results
        state = list(self.call.delegate.interpreter.state.values())
        return results is None or self._differs(results + state)

    def _differs(self, results: list[torch.Tensor]) -> bool:
        wanted = self.wanted + self.wanted_state
        return any(self._problem(got, want) for got, want in zip(results, wanted, strict=True))

    def _problem(self, got: torch.Tensor, want: Any) -> str:
        want = torch.as_tensor(want)
        return self.tolerance.compare(got.reshape(()) if want.dim() == 0 and got.numel() == 1 else got, want).problem

    def culprit(self) -> Culprit:
        given = self.call.delegate.module.compile_specs
        main = [p for p in specs.passes_in(given) if specs.precision_of(given) == "fp16" or p not in _FLOAT16_ONLY]
        passes = [*ct.PassPipeline.get_pipeline("frontend_pytorch").passes, *main]
        passes += ct.PassPipeline.get_pipeline("backend_mlprogram").passes
        first = bisect.bisect_left(range(len(passes) + 1), True, key=lambda count: self._run(passes[:count]).wrong)
        if first > len(passes):
            detail = "the results are right until they are stored as the delegate's float16 outputs"
            return self._blame("float16 range", self.call.delegate.returned[0], detail)
        run = self._run(passes[:first])
        node, problem = run.invalid or self._first_divergence(run)
        if first == 0:
            return self._blame("converter", node, f"coremltools' converter gives {problem}")
        if passes[first - 1] != _FLOAT16_PASS:
            return self._blame(
                "pass", node, f"right until the MIL pass {passes[first - 1]}, then {problem}", passes[first - 1]
            )
        if run.overflow:
            return self._blame("float16 range", *run.overflow)
        kind = "float16 range" if self._underflows(node) else "float16 rounding"
        return self._blame(kind, node, f"right in float32, but in float16 it gives {problem}")

    def _blame(self, cause: Any, node: Any, detail: str, pass_name: str | None = None) -> Culprit:
        return Culprit(cause, detail, node.name, ops.name_of(node.target), *source_of(node), pass_name)

    def _first_divergence(self, run: _Run) -> tuple[Any, str]:
        comparable = (
            node for node in self.nodes if node in run.values and isinstance(self.expected[node], torch.Tensor | int)
        )
        problems = ((node, self._problem(run.values[node], self.expected[node])) for node in comparable)
        return next((pair for pair in problems if pair[1]), (self.call.delegate.returned[0], "a wrong result"))

    def _underflows(self, culprit: Any) -> bool:
        """Whether a value in or just before the culprit is too small for float16."""
        for node in (culprit, *culprit.all_input_nodes):
            want = self.expected[node]
            if isinstance(want, torch.Tensor) and want.is_floating_point() and ((want != 0) & (want.half() == 0)).any():
                return True
        return False

    def _run(self, passes: list[str]) -> _Run:
        program = copy.deepcopy(self.program)  # Passes write into the constants that they are given.
        for handle, node in enumerate((node for node in program.graph.nodes if node.op == "call_function"), start=1):
            node.meta["debug_handle"] = handle
        converted, variable_of = internals.run_frontend(program, self.call.delegate.saved.ios)
        run, node_named = _Run(), {}
        for node in reversed(self.nodes):
            if hasattr(variable := variable_of(node.name), "sym_type") and not variable.dtype.__name__.startswith(
                "complex"
            ):
                node_named[variable.name] = node
                if variable.op and variable.op.op_type == "const" and (data := mil.data_of(variable)) is not None:
                    run.values[node] = data
        internals.run_passes(converted, passes)
        function = converted.functions["main"]

        def node_of(operation: Any) -> Any:
            return self.nodes[(internals.debug_handle(operation) or len(self.nodes)) - 1]

        def observe(operation: Any, results: list[torch.Tensor]) -> None:
            for variable, result in zip(operation.outputs, results, strict=True):
                if node := node_named.get(_RENAMING.sub("", variable.name)):
                    run.values[node] = result
                if (
                    not run.overflow
                    and mil.dtype_of(variable) == "float16"
                    and self._overflows(result, node_of(operation))
                ):
                    run.overflow = (
                        node_of(operation),
                        f"MIL's {operation.op_type} passes {_FLOAT16_MAX:,.0f} and overflows float16",
                    )

        interpreter = Interpreter(function)
        interpreter.state = dict(zip(interpreter.state, self.call.state_before, strict=True))
        names = [name for name in function.inputs if name not in interpreter.state]
        try:
            with contextlib.suppress(NotChecked):  # Complex ops have kernels only after the pass that lowers them.
                results = interpreter.run(feed(function, names, self.call.args), observe)
                run.wrong = self._differs(results + list(interpreter.state.values()))
        except InvalidProgram as error:
            run.wrong, run.invalid = True, (node_of(error.op), f"an invalid program ({error})")
        return run

    def _overflows(self, result: torch.Tensor, node: Any) -> bool:
        """An infinity that torch has too, as in a mask, is no overflow."""
        wanted = [
            t
            for t in torch_internals.tree_leaves([self.expected[n] for n in (node, *node.all_input_nodes)])
            if torch.is_tensor(t)
        ]
        return bool(result.isinf().any()) and not any(tensor.isinf().any() for tensor in wanted)
