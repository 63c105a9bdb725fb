"""Runs the quantizer that `op_linear_quantizer_config` asks for, on learned weights only.

Left alone it takes every large constant, and a quantized mask gives NaN.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import coremltools.optimize.coreml as optimize
import numpy as np
from coremltools.converters.mil.mil import types
from executorch.backends.apple.coreml.compiler import CoreMLBackend

from engine.backend.coreml import internals
from engine.graph.op_groups import ops_in_group
from engine.numerics.thresholds import MASK_CONSTANT


def _nodes_with_parameters(program: Any) -> set[int]:
    """The debug handles of the nodes that read a parameter, or a value that follows from stored tensors and one."""
    signature, stored, learned, handles = program.graph_signature, set[Any](), set[Any](), set[Any]()
    for fx in program.graph.nodes:
        sources = fx.all_input_nodes
        if fx.name not in signature.user_inputs and stored.issuperset(sources):
            stored.add(fx)
        reads_one = not learned.isdisjoint(sources)
        learned.update([fx] if fx.name in signature.inputs_to_parameters or (reads_one and fx in stored) else [])
        handles.update([fx.meta.get("debug_handle")] * reads_one)
    return handles - {None}


def quantizer_for(specs: Sequence[Any], program: Any) -> Callable[[Any], Any]:
    """Returns a function that quantizes the delegate's Core ML model. As in the backend, embeddings are left alone."""
    if (config := CoreMLBackend.op_linear_quantizer_config_from_compile_specs(specs)) is None:
        return lambda model: model
    learned, lookups = _nodes_with_parameters(program), ops_in_group("MIL_TABLE_LOOKUPS")

    def is_learned_weight(constant: Any) -> bool:
        readers = [op for op in constant.child_ops if f"mil.{op.op_type}" not in lookups]
        if not (types.is_tensor(constant.sym_type) and types.is_float(constant.dtype) and np.size(constant.val)):
            return False
        # A learned bias may have been folded into a mask.
        return (
            any(internals.debug_handle(op) in learned for op in readers) and float(constant.val.min()) > MASK_CONSTANT
        )

    def quantize(model: Any) -> Any:
        constants = (op for op in internals.function_of(model).operations if op.op_type == "const")
        chosen = {op.name: config if is_learned_weight(op.outputs[0]) else None for op in constants}
        return optimize.linear_quantize_weights(model, optimize.OptimizationConfig(op_name_configs=chosen))

    return quantize
