"""From a lowered program to the file."""

from __future__ import annotations

from typing import Any

import torch
from executorch.exir import ExecutorchBackendConfig
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass


def to_executorch(edge: Any) -> Any:
    """Also stores the initial values of the buffers that stay in the program, which ExecuTorch would drop."""
    import executorch.kernels.quantized  # noqa: F401 (out variants for quantized ops left on the CPU)

    names = []
    for program in map(edge.exported_program, edge.methods):
        data, signature = {**program.constants, **program.state_dict}, program.graph_signature
        written = set(signature.buffers_to_mutate.values())
        names += [
            name
            for name, target in signature.inputs_to_buffers.items()
            if target in written and torch.any(data[target])
        ]
    return edge.to_executorch(ExecutorchBackendConfig(passes=[InitializedMutableBufferPass(names)] if names else []))
