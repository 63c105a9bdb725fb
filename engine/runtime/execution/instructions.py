"""What a kernel call in a .pte computes, in torch."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from executorch.exir.tensor import get_scalar_type

from engine import torch_internals
from engine.numerics.interpreter.execution import NotChecked
from engine.runtime.execution.memory import Memory

_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "neg")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "ceil": math.ceil,
    "trunc": math.trunc,
    "round": round,
    "sym_float": float,
    "sym_int": int,
    "sym_max": max,
    "sym_min": min,
    "sym_not": operator.not_,
    "sym_ite": lambda condition, then, otherwise: then if condition else otherwise,
}
_MEMORY_FORMATS = (torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d)
# Arguments that a file stores as numbers.
_ENUMS: dict[str, Callable[[Any], Any]] = {
    "ScalarType": get_scalar_type,
    "MemoryFormat": _MEMORY_FORMATS.__getitem__,
    "Layout": lambda _: torch.strided,
}


def run_kernel(called: Any, indices: Sequence[int], memory: Memory, note: Callable[[Any, Any, Any], None]) -> None:
    """`indices` are the arguments in the order of the op's schema, and then what it returns."""
    namespace, _, name = called.name.partition("::")
    if namespace == "executorch_prim":
        _run_primitive(name, indices, memory)
        return
    overload = _overload(namespace, name, called.overload)
    parameters = list(zip(torch_internals.schema(overload).arguments, indices, strict=False))
    given = [
        (parameter, _argument(parameter, memory[index])) for parameter, index in parameters if not parameter.is_out
    ]
    args = [value for parameter, value in given if not parameter.kwarg_only]
    kwargs = {parameter.name: value for parameter, value in given if parameter.kwarg_only}
    outs = [index for parameter, index in parameters if parameter.is_out]
    if not outs:  # The op computes a size, or writes in place.
        memory[indices[-1]] = overload(*args, **kwargs)
        return
    functional = _functional(overload)
    if "dtype" not in kwargs and any(
        p.name == "dtype" for p in torch_internals.schema(functional).arguments[len(args) :]
    ):
        kwargs["dtype"] = get_scalar_type(memory.declared[outs[0]].scalar_type)  # The out variant reads it from `out`.
    note(_node_for(functional), args, kwargs)
    results = functional(*args, **kwargs)
    for index, result in zip(outs, results if len(outs) > 1 else [results], strict=True):
        memory.write(index, result)


def _run_primitive(name: str, indices: Sequence[int], memory: Memory) -> None:
    if name == "et_view":
        memory[indices[2]] = memory[indices[0]].reshape(memory[indices[1]])
    elif name == "et_copy_index":
        stacked, row, position = (memory[index] for index in indices[:3])
        memory.write(indices[0], torch.cat([stacked[:position], row[None]]) if position else row[None])
    elif name in _ON_NUMBERS:
        memory[indices[-1]] = _ON_NUMBERS[name](*(memory[index] for index in indices[:-1]))
    else:
        raise NotChecked(f"executorch_prim::{name}")


def _argument(parameter: Any, value: Any) -> Any:
    kind = str(parameter.real_type).removeprefix("Optional[").removesuffix("]")
    return _ENUMS[kind](value) if kind in _ENUMS and value is not None else value


def _overload(namespace: str, name: str, variant: str) -> Any:
    try:
        return getattr(getattr(getattr(torch.ops, namespace), name), variant or "default")
    except AttributeError:
        raise NotChecked(f"{namespace}::{name}", "torch does not know this op; import what defines it") from None


@functools.cache
def _functional(out_variant: Any) -> Any:
    """The op that takes the same arguments, and perhaps a dtype and a device too, and returns its result."""

    def signature(overload: Any) -> list[tuple[str, str]]:
        return [(p.name, str(p.type)) for p in torch_internals.schema(overload).arguments if not p.is_out]

    wanted, (namespace, name, _) = signature(out_variant), str(out_variant).split(".")
    fitting = [
        overload
        for overload in torch_internals.overloads(namespace, name)
        if [p for p in signature(overload) if p in wanted or p[0] not in _TENSOR_OPTIONS] == wanted
    ]
    if not fitting:
        raise NotChecked(str(out_variant), "torch has no functional form of it")
    return min(fitting, key=lambda overload: len(signature(overload)))


_TENSOR_OPTIONS = ("dtype", "layout", "device", "pin_memory")


@functools.cache
def _node_for(overload: Any) -> Any:
    """A dummy FX node. The check of the portable kernels identifies a call by its node, and a file has no graph."""
    node = torch.fx.Graph().call_function(overload)
    node.meta["val"] = torch.empty(0)
    return node
