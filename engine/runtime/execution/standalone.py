"""Builds a .pte that calls one delegate and does nothing else, so that the runtime can run it in isolation."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from executorch.exir import schema
from executorch.exir.tensor import scalar_type_enum
from torch import Tensor

from engine.backend.executorch import internals

_ALIGNMENT = 64


@dataclass(frozen=True)
class DelegateData:
    """All that the runtime needs to load a delegate."""

    backend: str
    data: bytes
    compile_specs: Sequence[Any]
    named_data: Any


def standalone_program(
    delegate: DelegateData, inputs: Sequence[Tensor], results: Sequence[Tensor], method: str = "forward"
) -> bytes:
    """`inputs` and `results` give the dtypes, the dim orders and the largest sizes. Their data is not read."""
    values, size = [], 0
    for tensor in (*inputs, *results):
        values.append(schema.EValue(_planned(tensor, size)))
        size += (tensor.numel() * tensor.element_size() // _ALIGNMENT + 2) * _ALIGNMENT
    positions = list(range(len(values)))
    given, returned = positions[: len(inputs)], positions[len(inputs) :]
    reference = schema.BackendDelegateDataReference(schema.DataLocation.INLINE, 0)
    plan = schema.ExecutionPlan(
        name=method,
        container_meta_type=schema.ContainerMetadata("", ""),
        values=values,
        inputs=given,
        outputs=returned,
        chains=[schema.Chain(given, returned, [schema.Instruction(schema.DelegateCall(0, positions))], None)],
        operators=[],
        delegates=[schema.BackendDelegate(delegate.backend, reference, list(delegate.compile_specs))],
        non_const_buffer_sizes=[0, size],
    )
    data = [schema.BackendDelegateInlineData(delegate.data)]
    program = schema.Program(0, [plan], [schema.Buffer(b"")], data, [], schema.SubsegmentOffsets(0, []))
    return internals.serialize(program, delegate.named_data)


def _planned(tensor: Tensor, offset: int) -> Any:
    return schema.Tensor(
        scalar_type=scalar_type_enum(tensor.dtype),
        storage_offset=0,
        sizes=list(tensor.shape),
        dim_order=list(range(tensor.dim()) if tensor.is_contiguous() else tensor.dim_order()),
        requires_grad=False,
        layout=0,
        data_buffer_idx=0,
        allocation_info=schema.AllocationDetails(1, offset & 0xFFFFFFFF, offset >> 32),
        shape_dynamism=schema.TensorShapeDynamism.DYNAMIC_BOUND,
    )
