"""Builds a decomposition with the real MIL Builder, and runs its ops in the interpreter."""

from types import SimpleNamespace

import torch
from coremltools import target
from coremltools.converters.mil.mil import get_new_symbol, types

from engine.backend.coreml import internals
from engine.backend.coreml.conversion.tensors import MilTensor, call, unwrap
from engine.backend.coreml.facts import MilOp, MilProgram
from engine.backend.coreml.passes.replacement import replace_op
from engine.numerics.interpreter.execution import Interpreter
from tests.numerics.interpreter.support import build, spec


def function_of(body, tensors, dynamic=(), opset=target.iOS18):
    """An axis whose size is in `dynamic` is dynamic."""
    symbols = {size: get_new_symbol() for size in dynamic}
    dtypes = {torch.float32: types.fp32, torch.int64: types.int32, torch.bool: types.bool}
    specs = {
        f"x{n}": spec(*(symbols.get(size, size) for size in tensor.shape), dtype=dtypes[tensor.dtype])
        for n, tensor in enumerate(tensors)
    }
    return build(lambda **inputs: unwrap(body(*map(MilTensor, inputs.values()))), opset, **specs)


def run(function, tensors):
    results = Interpreter(function).run({f"x{n}": tensor for n, tensor in enumerate(tensors)})
    return results[0] if len(results) == 1 else results


def assert_gives(wanted, body, *tensors, atol=1e-5, **options):
    function = function_of(body, tensors, **options)
    torch.testing.assert_close(run(function, tensors), wanted, rtol=1e-5, atol=atol, equal_nan=True)
    return function


def stored(tensor):
    return call("const", val=(tensor.int() if tensor.dtype == torch.int64 else tensor).numpy())


def replace(function, operation, replacement, subject=lambda op, as_tensor: op):
    """Puts `replacement(frame)` in the place of the op, as a guard's `replace:` does, but without its check."""
    op = MilOp(MilProgram(internals.environment(18, "fp16"), function), operation)
    replace_op(op, SimpleNamespace(branch=SimpleNamespace(replace=replacement), subject=subject), lambda old, new: None)


def count_of(op_type, function):
    return sum(op.op_type == op_type for op in function.operations)
