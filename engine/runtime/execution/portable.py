"""Runs each kind of call that is left outside Core ML on ExecuTorch's portable kernels, with its real dtypes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from executorch.exir import EdgeCompileConfig, to_edge

from engine import torch_internals
from engine.backend.executorch import internals
from engine.backend.executorch.pte_writer import to_executorch
from engine.graph import ops
from engine.graph.planning.recorder import source_of
from engine.numerics.dtypes import dtype_name
from engine.runtime.execution.isolation import execute

CpuCall = tuple[Any, Any, Any]


class _Calls(torch.nn.Module):
    def __init__(self, calls: list[CpuCall]) -> None:
        super().__init__()
        self.calls = calls

    def forward(self, *tensors: torch.Tensor) -> Any:
        given = iter(tensors)
        results = []
        for node, *arguments in self.calls:
            args, kwargs = torch_internals.tree_map(
                lambda a: next(given) if isinstance(a, torch.Tensor) else a, arguments
            )
            results += torch_internals.tree_leaves(torch_internals.overload_of(node.target)(*args, **kwargs))
        return [result for result in results if isinstance(result, torch.Tensor)]


def check_portable(calls: Iterable[CpuCall]) -> tuple[list[str], list[str]]:
    """Returns two lists of messages: for the calls that fail, and for those that could not be tried."""
    tried = [
        call
        for call in calls
        if any(isinstance(v, torch.Tensor) for v in torch_internals.tree_leaves(call[0].meta.get("val")))
    ]
    portable = [call for call in tried if _is_portable(call)]
    untried = [
        f"{_describe(call)}: its kernel is not one of ExecuTorch's portable ones"
        for call in tried
        if not _is_portable(call)
    ]
    outcomes = list(_bisect(portable)) if portable else []
    faults = [f"{_describe(call)} fails on the portable kernels" for call, ran in outcomes if ran is False]
    return faults, untried + [f"{_describe(call)} could not be exported alone" for call, ran in outcomes if ran is None]


def _is_portable(call: CpuCall) -> bool:
    return ops.name_of(call[0].target).startswith(("aten.", "dim_order_ops."))


def _describe(call: CpuCall) -> str:
    node, (source, _) = call[0], source_of(call[0])
    dtypes = ", ".join(dict.fromkeys(dtype_name(tensor.dtype) for tensor in _tensors([call])))
    return f"{node.name} ({ops.name_of(node.target)}{f' on {dtypes}' * bool(dtypes)}){f' at {source}' * bool(source)}"


def _tensors(calls: list[CpuCall]) -> list[torch.Tensor]:
    return [leaf for call in calls for leaf in torch_internals.tree_leaves(call[1:]) if isinstance(leaf, torch.Tensor)]


def _bisect(calls: list[CpuCall]) -> Iterator[tuple[CpuCall, bool | None]]:
    """All the calls go into one program, which is split only if it fails."""
    ran = _runs(calls)
    if ran or len(calls) == 1:
        yield from ((call, ran) for call in calls)
    else:
        yield from _bisect(calls[: len(calls) // 2])
        yield from _bisect(calls[len(calls) // 2 :])


def _runs(calls: list[CpuCall]) -> bool | None:
    tensors = tuple(tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in _tensors(calls))
    if not all(internals.libraries().has_kernel(node.target) for node, _, _ in calls):
        return False
    whole = [op for node, _, _ in calls if (op := torch_internals.overload_of(node.target)).namespace == "aten"]
    try:
        config = EdgeCompileConfig(_check_ir_validity=False, preserve_ops=whole)
        pte = to_executorch(to_edge(torch.export.export(_Calls(calls), tensors), compile_config=config)).buffer
    except Exception:
        return None
    try:
        return execute(pte, tensors) is not None
    except TimeoutError:
        return None
