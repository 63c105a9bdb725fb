"""Runs an exported or a lowered program: delegates through the MIL interpreter, the rest through torch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from executorch.exir.delegate import executorch_call_delegate
from torch.export.graph_signature import InputKind, OutputKind

from engine.coreml.packages import BACKEND, read_lowered
from engine.facts import torch_internals
from engine.interpreter.execution import Interpreter, NotChecked


class EdgeFault(Exception):
    """The Core ML runtime is known to fail at this delegate's edge, or to return wrong bytes."""


def feed(function: Any, names: Sequence[str], args: Sequence[Any]) -> dict[str, torch.Tensor]:
    """Core ML has no inputs of rank 0, so those arrive with one element."""
    tensors = map(torch.as_tensor, args)
    return {
        name: t.reshape(t.shape or (1,) * function.inputs[name].rank) for name, t in zip(names, tensors, strict=True)
    }


class Delegate:
    def __init__(self, module: Any) -> None:
        self.module, self.program, self.saved = module, module.original_module, read_lowered(module)
        self.interpreter = Interpreter(self.saved.function)
        outputs = zip(self.program.graph_signature.output_specs, self.program.graph.output_node().args[0], strict=True)
        self.returned = [node for spec, node in outputs if spec.kind == OutputKind.USER_OUTPUT]

    def edge_faults(self) -> list[str]:
        inputs, outputs = self.saved.inputs, self.saved.outputs
        faults = [f"`{node.name}` is int8, which the runtime cannot return" for node in self.returned if _is_int8(node)]
        if len(set(outputs)) < len(outputs):
            faults.append("one value is returned twice, and the runtime fills only one of the two outputs")
        if len(outputs) > 1 and set(outputs) & set(inputs):
            faults.append("an input is returned beside other outputs, which the runtime does not fill")
        return faults

    def __call__(self, args: Sequence[Any]) -> list[torch.Tensor]:
        saved = self.saved
        if (len(args), len(self.returned)) != (len(saved.inputs), len(saved.outputs)):
            raise EdgeFault("the call and the Core ML model differ in their numbers of inputs or outputs")
        try:
            results = self.interpreter.run(feed(saved.function, saved.inputs, args))
        except ValueError as error:
            raise EdgeFault(str(error)) from None
        by_name = {var.name: result for var, result in zip(saved.function.outputs, results, strict=True)}
        return [
            _as_declared(by_name[name], node.meta["val"])
            for name, node in zip(saved.outputs, self.returned, strict=True)
        ]


def _is_int8(node: Any) -> bool:
    return getattr(node.meta["val"], "dtype", None) == torch.int8


def _as_declared(result: torch.Tensor, meta: Any) -> torch.Tensor:
    if not isinstance(meta, torch.Tensor):
        raise EdgeFault("a size is returned, and the runtime returns only tensors")
    return (result.reshape(()) if meta.dim() == 0 and result.numel() == 1 else result).to(meta.dtype)


@dataclass
class DelegateCall:
    delegate: Delegate
    args: list[Any]
    state_before: list[torch.Tensor]
    # None if it did not finish.
    results: list[torch.Tensor] | None = None


class ProgramRunner:
    """Keeps the program's buffers from call to call, and never changes the program's own."""

    def __init__(self, program: Any, keep_values: bool = False) -> None:
        self.program, self.keep_values = program, keep_values
        self.data = {**program.constants, **program.state_dict}
        self.data |= {name: self.data[name].clone() for name in program.graph_signature.buffers}
        modules = program.graph_module.modules()
        self.delegates = {m: Delegate(m) for m in modules if getattr(m, "backend_id", None) == BACKEND}
        # Of the latest call.
        self.delegate_calls: list[DelegateCall] = []
        self.values: dict[Any, Any] = {}
        # For each op and set of dtypes that ran outside Core ML: a node, and the arguments that it had.
        self.cpu_calls: dict[Any, tuple[Any, Any, Any]] = {}

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        signature, given = self.program.graph_signature, iter(torch_internals.tree_map(_cloned, list(inputs)))
        args = [next(given) if s.kind == InputKind.USER_INPUT else self.data[s.target] for s in signature.input_specs]
        self.delegate_calls, walk = [], _Walk(self.program.graph_module, self)
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            results = list(zip(signature.output_specs, walk.run(*args), strict=True))
        self.values = walk.env if self.keep_values else {}
        self.data |= {s.target: result.clone() for s, result in results if s.kind == OutputKind.BUFFER_MUTATION}
        return [_cloned(result) for spec, result in results if spec.kind == OutputKind.USER_OUTPUT]


def _cloned(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


class _Walk(torch.fx.Interpreter):
    def __init__(self, module: Any, runner: ProgramRunner) -> None:
        super().__init__(module, garbage_collect_values=not runner.keep_values)
        self.runner, self.extra_traceback = runner, False

    def run_node(self, node: Any) -> Any:
        if node.op != "call_function":
            return super().run_node(node)
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        if node.target is executorch_call_delegate:
            return self._delegate(args[0], list(args[1:]))
        if node.target is torch.ops.higher_order.cond:
            return _Walk(args[1] if args[0] else args[2], self.runner).run(*args[3])
        if (
            self.runner.program.dialect == "EDGE"
            and not self.runner.keep_values
            and torch_internals.overload_of(node.target)
        ):
            kinds = [
                (getattr(leaf, "dtype", type(leaf)), getattr(leaf, "ndim", 0))
                for leaf in torch_internals.tree_leaves((args, kwargs))
            ]
            self.runner.cpu_calls.setdefault((node.target, *kinds), (node, args, kwargs))
        return node.target(*args, **kwargs)

    def _delegate(self, module: Any, args: list[Any]) -> Any:
        if module not in self.runner.delegates:
            raise NotChecked(module.backend_id, "only Core ML delegates can be interpreted")
        delegate = self.runner.delegates[module]
        call = DelegateCall(delegate, args, list(delegate.interpreter.state.values()))
        self.runner.delegate_calls.append(call)
        call.results = delegate(args)
        return call.results
