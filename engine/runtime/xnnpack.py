"""Runs an XNNPACK delegate on ExecuTorch's own runtime."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from executorch.exir import schema
from executorch.exir.tensor import scalar_type_enum
from executorch.runtime import Runtime
from flatbuffers.table import Table
from torch import Tensor

from engine.executorch import internals
from engine.interpreter.execution import NotChecked
from engine.runtime.delegates import EdgeFault
from engine.runtime.isolation import execute

# The runtime lists others too, but those need hardware or libraries of their own.
_XNNPACK = "XnnpackBackend"
# `output_ids` is the sixth field of XNNGraph.
_OUTPUT_IDS_SLOT = 4 + 2 * 5
_ALIGNMENT = 64


@dataclass(frozen=True)
class ForeignDelegate:
    backend: str
    data: bytes
    compile_specs: Sequence[Any]
    named_data: Any

    def __post_init__(self) -> None:
        if self.backend != _XNNPACK or not Runtime.get().backend_registry.is_available(self.backend):
            raise NotChecked(self.backend, "this machine cannot run that backend's delegates")

    def result_count(self) -> int:
        """A file lists a call's arguments and results as one, so XNNPACK's own flatbuffer is asked."""
        start = struct.unpack_from("<I", self.data, 10)[0] if self.data[4:8] == b"XH00" else 0
        graph = Table(self.data, start + struct.unpack_from("<I", self.data, start)[0])
        return graph.VectorLen(graph.Offset(_OUTPUT_IDS_SLOT))

    def __call__(self, args: Sequence[Any], results: Sequence[Tensor]) -> list[Tensor]:
        """`results` have the dtypes and dim orders of the real ones, and at least their sizes."""
        inputs = [torch.as_tensor(argument).clone() for argument in args]
        try:
            outputs = execute(internals.serialize(self._alone(inputs, results), self.named_data), inputs)
        except TimeoutError as error:
            raise NotChecked(self.backend, str(error)) from None
        if outputs is None:
            raise EdgeFault(f"a delegate of {self.backend} fails on ExecuTorch's runtime")
        return outputs

    def _alone(self, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> Any:
        """A program that calls this delegate and does nothing else."""
        values, size = [], 0
        for tensor in (*inputs, *results):
            values.append(schema.EValue(_planned(tensor, size)))
            size += (tensor.numel() * tensor.element_size() // _ALIGNMENT + 2) * _ALIGNMENT
        positions = list(range(len(values)))
        given, returned = positions[: len(inputs)], positions[len(inputs) :]
        reference = schema.BackendDelegateDataReference(schema.DataLocation.INLINE, 0)
        plan = schema.ExecutionPlan(
            name="forward",
            container_meta_type=schema.ContainerMetadata("", ""),
            values=values,
            inputs=given,
            outputs=returned,
            chains=[schema.Chain(given, returned, [schema.Instruction(schema.DelegateCall(0, positions))], None)],
            operators=[],
            delegates=[schema.BackendDelegate(self.backend, reference, list(self.compile_specs))],
            non_const_buffer_sizes=[0, size],
        )
        data = [schema.BackendDelegateInlineData(self.data)]
        return schema.Program(0, [plan], [schema.Buffer(b"")], data, [], schema.SubsegmentOffsets(0, []))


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
