"""Runs an XNNPACK delegate on ExecuTorch's own runtime."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from executorch.runtime import Runtime
from flatbuffers.table import Table
from torch import Tensor

from engine.numerics.interpreter.execution import NotChecked
from engine.runtime.execution.delegates import EdgeFault
from engine.runtime.execution.isolation import execute
from engine.runtime.execution.standalone import DelegateData, standalone_program

# The runtime registers other backends too, but those need hardware or libraries of their own.
_XNNPACK = "XnnpackBackend"
# `output_ids` is the sixth field of XNNGraph.
_OUTPUT_IDS_SLOT = 4 + 2 * 5


@dataclass(frozen=True)
class ForeignDelegate(DelegateData):
    """A delegate of another backend than Core ML."""

    def __post_init__(self) -> None:
        if self.backend != _XNNPACK or not Runtime.get().backend_registry.is_available(self.backend):
            raise NotChecked(self.backend, "this machine cannot run that backend's delegates")

    def result_count(self) -> int:
        """A file has one list for a call's arguments and results, so the count is read from XNNPACK's flatbuffer."""
        start = struct.unpack_from("<I", self.data, 10)[0] if self.data[4:8] == b"XH00" else 0
        graph = Table(self.data, start + struct.unpack_from("<I", self.data, start)[0])
        return graph.VectorLen(graph.Offset(_OUTPUT_IDS_SLOT))

    def __call__(self, args: Sequence[Any], results: Sequence[Tensor]) -> list[Tensor]:
        """`results` have the dtypes and dim orders of the real ones, and at least their sizes."""
        inputs = [torch.as_tensor(argument).clone() for argument in args]
        try:
            outputs = execute(standalone_program(self, inputs, results), inputs)
        except TimeoutError as error:
            raise NotChecked(self.backend, str(error)) from None
        if outputs is None:
            raise EdgeFault(f"a delegate of {self.backend} fails on ExecuTorch's runtime")
        return outputs
