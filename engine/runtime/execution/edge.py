"""Runs lowered edge programs. Each method has buffers of its own, since only a file can share them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from executorch.exir.delegate import executorch_call_delegate

from engine import torch_internals
from engine.backend.coreml.packages import read_lowered
from engine.backend.coreml.pte_files import BACKEND
from engine.graph.evaluation.eager import EagerInterpreter, cloned, run_program
from engine.graph.program import returned_nodes, user_inputs, weights_of
from engine.runtime.execution.delegates import DeclaredResult, SavedDelegate
from engine.runtime.execution.runner import BufferValue, Runner
from engine.runtime.execution.xnnpack import ForeignDelegate


class EdgeRunner(Runner):
    def __init__(self, programs: Mapping[str, Any]) -> None:
        self.programs = programs
        self.delegates = {
            method: {m: _saved(m) for m in program.graph_module.modules() if getattr(m, "backend_id", None) == BACKEND}
            for method, program in programs.items()
        }
        self.restart()

    def keeps_bfloat16(self, method: str) -> bool:
        return has_bfloat16_inside(self.programs[method])

    def _reset_buffers(self) -> None:
        self._written = {
            method: {name: cloned(weights_of(p)[name]) for name in p.graph_signature.buffers_to_mutate.values()}
            for method, p in self.programs.items()
        }

    def _buffers(self, method: str) -> list[BufferValue]:
        return [BufferValue(name, value.clone()) for name, value in self._written[method].items()]

    def _run(self, method: str, inputs: list[Any]) -> list[Any]:
        program = self.programs[method]
        walk = _EdgeInterpreter(program.graph_module, self, method)
        return run_program(program, walk, weights_of(program) | self._written[method], inputs)

    def _fed_inputs(self, method: str) -> Iterator[tuple[SavedDelegate, list[int | None]]]:
        program = self.programs[method]
        positions = {node: position for position, node in enumerate(user_inputs(program))}
        for node in program.graph.find_nodes(op="call_function", target=executorch_call_delegate):
            if delegate := self.delegates[method].get(getattr(program.graph_module, node.args[0].target)):
                yield delegate, [positions.get(argument) for argument in node.args[1:]]


def has_bfloat16_inside(program: Any) -> bool:
    edge = {*user_inputs(program), *returned_nodes(program)}
    inside = (node for node in program.graph.nodes if node not in edge and node.users)
    return any(getattr(node.meta.get("val"), "dtype", None) == torch.bfloat16 for node in inside)


def _saved(module: Any) -> SavedDelegate:
    results = [
        DeclaredResult(node.name, meta.dtype, meta.dim(), not torch_internals.has_odd_strides(meta))
        if isinstance(meta := node.meta["val"], torch.Tensor)
        else DeclaredResult(node.name, None)
        for node in returned_nodes(module.original_module)
    ]
    return SavedDelegate(read_lowered(module), module.compile_specs, results, module.original_module)


class _EdgeInterpreter(torch.fx.Interpreter):
    """Not an EagerInterpreter, since that computes the reference which `verify` judges these results by."""

    def __init__(self, module: Any, runner: EdgeRunner, method: str) -> None:
        super().__init__(module)
        self.runner, self.method, self.extra_traceback = runner, method, False

    def run_node(self, node: Any) -> Any:
        if node.op != "call_function":
            return super().run_node(node)
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        if node.target is executorch_call_delegate:
            module, *given = args
            is_coreml = module.backend_id == BACKEND
            return self.runner.call_coreml(self.method, module, given) if is_coreml else _call_foreign(module, given)
        if node.target is torch.ops.higher_order.cond:
            return _EdgeInterpreter(args[1] if args[0] else args[2], self.runner, self.method).run(*args[3])
        if torch_internals.overload_of(node.target):
            self.runner.note_cpu_call(node, args, kwargs)
        return node.target(*args, **kwargs)


def _call_foreign(module: Any, args: list[Any]) -> list[torch.Tensor]:
    delegate = ForeignDelegate(
        module.backend_id, module.processed_bytes, module.compile_specs, module.named_data_store_output
    )
    # The runtime needs the sizes of the results beforehand, and running the delegate's original graph gives them.
    own = module.original_module
    data = weights_of(own) | {name: cloned(weights_of(own)[name]) for name in own.graph_signature.buffers}
    return delegate(args, run_program(own, EagerInterpreter(own.graph_module), data, list(map(cloned, args))))
