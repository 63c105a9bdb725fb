"""The private torch APIs that we depend on, and the ExecuTorch ones that facts need.

ExecuTorch, sympy and torch's compiler take seconds to import, and a rule file is checked before that. So they are
imported where they are used.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from engine.errors import private_names
from engine.language.expressions.unknowns import UNKNOWN, Size

with private_names():
    from torch._dispatch.python import enable_python_dispatcher
    from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket, _higher_order_ops
    from torch._subclasses.fake_tensor import FakeTensorMode, is_fake
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves, tree_map

__all__ = ["FakeTensorMode", "TorchDispatchMode", "is_fake", "tree_leaves", "tree_map"]


@functools.cache
def _shapes() -> Any:
    with private_names():
        from torch.fx.experimental import symbolic_shapes
    return symbolic_shapes


def has_free_unbacked_symbols(value: Any) -> bool:
    return _shapes().has_free_unbacked_symbols(value)


def overload_of(target: Any) -> Any:
    """An edge op of ExecuTorch holds torch's as `_op`."""
    overload = target if isinstance(target, OpOverload) else getattr(target, "_op", None)
    return overload if isinstance(overload, OpOverload) else None


def schema(overload: Any) -> Any:
    return overload._schema


def parse_schema(text: str) -> Any:
    return torch._C.parse_schema(text)


def is_higher_order(target: Any) -> bool:
    return isinstance(target, HigherOrderOperator)


def higher_order_ops() -> list[str]:
    return [f"higher_order.{name}" for name in _higher_order_ops]


def registered_ops() -> list[str]:
    return [name.replace("::", ".") for name in torch._C._dispatch_get_all_op_names()]


def namespaces() -> set[str]:
    return {"aten", *torch.ops} - {"higher_order"}


def overloads(namespace: str, name: str) -> list[Any]:
    """Returns the overloads that an exported graph can contain, without out= and TorchScript-only variants."""
    packet = getattr(getattr(torch.ops, namespace), name, None)
    if not isinstance(packet, OpOverloadPacket):
        return []
    found = [getattr(packet, overload) for overload in packet.overloads()]
    found = [op for op in found if not any(argument.is_out for argument in op._schema.arguments)]
    return [op for op in found if torch._C._dispatch_has_kernel(op.name())] or found


def takes_memory_format(overload: Any) -> bool:
    return any(argument.name == "memory_format" for argument in overload._schema.arguments)


def edge_forms(overload: Any) -> list[Any]:
    """What ExecuTorch renames an op to: a view becomes a copy, and a memory format a dim order."""
    namespace, name, variant = str(overload).split(".")
    copies = [op for op in overloads(namespace, f"{name}_copy") if overload.is_view and str(op).endswith(f".{variant}")]
    if not takes_memory_format(overload):
        return copies
    with private_names():
        from executorch.exir.passes.dim_order_ops_registry import DimOrderOpsMap
    return copies + [new._op for old, new in DimOrderOpsMap.items() if old._op is overload]


def dtype_numbered(number: int) -> torch.dtype:
    return torch.ops.aten.empty([], dtype=number).dtype


def size_of(number: Any) -> Any:
    """Converts a symbolic number to its range. It avoids comparisons, which would add a guard to the user's program."""
    node = number.node
    if not node.expr.free_symbols:
        return node.pytype(node.expr)
    if node.pytype is bool:
        return UNKNOWN
    low, high = _bounds(node.shape_env.bound_sympy(node.expr))
    example = node.hint if node.hint is not None else min(max(low, 1), high)
    return Size(low, high, node.pytype(example), node.expr)


@functools.cache
def _bounds(bounds: Any) -> tuple[float, float]:
    low, high = (
        float(end) if math.isinf(float(end)) or not end.is_integer else int(end) for end in (bounds.lower, bounds.upper)
    )
    return low, high


def has_unbounded_data_size(meta: Any) -> bool:
    """Whether a tensor has a size that depends on data, and that has no upper bound."""
    sizes = [size for size in getattr(meta, "shape", ()) if has_free_unbacked_symbols(size)]
    return any(getattr(size_of(size), "high", 0) == math.inf for size in sizes)


def shape_where(example: Any, sizes: dict[str, int]) -> list[int]:
    """A fake tensor's shape when the sizes that are written this way, such as `s0` or `2*s1`, have these values."""
    import sympy

    equations = [sympy.sympify(text) - size for text, size in sizes.items() if not text.isdigit()]
    known = {str(symbol): size for symbol, size in sympy.solve(equations, dict=True)[0].items()}
    exprs = [size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size) for size in example.shape]
    return [int(expr.subs({symbol: known[str(symbol)] for symbol in expr.free_symbols})) for expr in exprs]


def range_of(size: Any) -> tuple[Any, Any]:
    """A symbolic size as a key and a value of a program's range_constraints."""
    return size.node.expr, size.node.shape_env.bound_sympy(size.node.expr)


def symbol_ranges(numbers: list[Any]) -> dict[Any, Size]:
    """The range and the example of each symbol in these symbolic numbers."""
    found: dict[Any, Size] = {}
    for number in numbers:
        sizes = number.node.shape_env
        examples = getattr(sizes, "backed_var_to_val", None) or getattr(sizes, "var_to_val", {})
        for symbol in sorted(number.node.expr.free_symbols - found.keys(), key=str):
            low, high = _bounds(sizes.bound_sympy(symbol))
            # A size that depends on data has no example.
            found[symbol] = Size(low, high, int(examples[symbol]) if symbol in examples else min(max(low, 2), high))
    return found


def value_at(number: Any, symbols: Mapping[Any, int]) -> Any:
    """A symbolic number's value. A plain one is returned as it is."""
    node = getattr(number, "node", None)
    return number if node is None else node.pytype(node.expr.subs(symbols))


def guards_allow(number: Any, symbols: Mapping[Any, int]) -> bool:
    """Whether what the export has assumed of its sizes still holds for these values of their symbols."""
    sizes = number.node.shape_env
    asserted = [each for listed in sizes.deferred_runtime_asserts.values() for each in listed]
    conditions = {each.expr for each in (*sizes.guards, *asserted) if each.expr.free_symbols & symbols.keys()}
    return not any(str(condition.subs(symbols)) == "False" for condition in conditions)


def fake_mode(dynamic: bool) -> Any:
    return FakeTensorMode(shape_env=_shapes().ShapeEnv() if dynamic else None)


def fake_like(mode: Any, name: str, tensor: Any, dynamic: Mapping[int, tuple[int, int | None]]) -> Any:
    """`dynamic` has the bounds of each dynamic dim. Dynamic sizes that are equal share a symbol."""
    if not dynamic:
        return mode.from_tensor(tensor, static_shapes=True)
    with private_names():
        from torch._dynamo.source import LocalSource
        from torch.fx.experimental.symbolic_shapes import DimDynamic, StatelessSymbolicContext
    kinds = [DimDynamic.DUCK if dim in dynamic else DimDynamic.STATIC for dim in range(tensor.dim())]
    context = StatelessSymbolicContext(dynamic_sizes=kinds)
    fake = mode.from_tensor(tensor, static_shapes=False, source=LocalSource(name), symbolic_context=context)
    for dim, (low, high) in dynamic.items():
        if not isinstance(fake.shape[dim], int):
            mode.shape_env.constrain_symbol_range(fake.shape[dim].node.expr, max(low, 2), high or 1 << 40)
    return fake


def operator_infos() -> list[Any]:
    """PyTorch's descriptions of its ops, with their samples. Importing them takes seconds."""
    with private_names():
        from torch.testing._internal.common_methods_invocations import op_db
    return op_db


def _strides(meta: Any) -> list[Any]:
    """Returns the example's strides. A dynamic stride counts as greater than 1, even if its example is 1."""
    sizes = [stride if type(stride) is int else size_of(stride) for stride in meta.stride()]
    return [size.example + 0.5 * (size.example == 1) if isinstance(size, Size) else size for size in sizes]


def _is_long(size: Any) -> bool:
    return type(size) is not int or size > 1


def has_odd_strides(meta: Any) -> bool:
    if not isinstance(meta, torch.Tensor) or meta.dim() < 2 or meta.layout != torch.strided:
        return False
    strides = meta.stride()
    if all(type(stride) is int for stride in strides) and 0 not in strides and list(strides) == sorted(strides)[::-1]:
        return False
    # ExecuTorch derives a dim order by descending stride, whatever the sizes.
    spread = [stride for stride, size in zip(_strides(meta), meta.shape, strict=True) if _is_long(size)]
    return 0 in spread or spread != sorted(spread, reverse=True)


def dims_by_stride(meta: Any) -> list[int]:
    """Returns the dims by descending stride. A dim of size 1 keeps its position, since its stride is meaningless."""
    strides, long = _strides(meta), [dim for dim, size in enumerate(meta.shape) if _is_long(size)]
    falling = iter(sorted(long, key=lambda dim: -strides[dim]))
    return [next(falling) if dim in long else dim for dim in range(meta.dim())]


@contextlib.contextmanager
def on_sizes_of(tensors: list[Any]) -> Iterator[None]:
    """Lets ops run on these tensors' dynamic sizes, without narrowing the ranges that the user gave."""
    dynamic = [tensor for tensor in tensors if not all(type(size) is int for size in tensor.shape)]
    if not dynamic:
        yield
        return
    with dynamic[0].fake_mode as mode, _unguarded(mode.shape_env):
        yield


@contextlib.contextmanager
def like(example: Any) -> Iterator[None]:
    """A context in which ops make fake tensors in the example's fake mode, without adding guards."""
    sizes = example.fake_mode.shape_env
    with example.fake_mode, torch.no_grad(), _unguarded(sizes) if sizes else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def _unguarded(sizes: Any) -> Iterator[None]:
    # As in export. Without the Python dispatcher, some ops give the example's size for a dynamic one.
    with sizes.suppress_guards(), sizes.ignore_fresh_unbacked_symbols(), enable_python_dispatcher():
        yield


def overload_for(packet: Any, args: Any, kwargs: Any) -> Any:
    """The overload that torch would choose for these arguments."""
    if not isinstance(packet, OpOverloadPacket):
        return packet
    return getattr(packet, torch._C._jit_resolve_packet(packet._qualified_op_name, *args, **kwargs))


def may_copy_or_not(overload: Any) -> bool:
    return overload.is_view and overload._can_decompose()


def names_strides(target: Any) -> bool:
    """Whether an op addresses its operand's memory itself, as as_strided does."""
    overload = overload_of(target)
    return bool(overload) and any(argument.name == "storage_offset" for argument in overload._schema.arguments)


def own_weights(program: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Gives the program its own copies of the state dict and constants dict, so that edits do not reach the user's."""
    program._state_dict, program._constants = dict(program.state_dict), dict(program.constants)
    return program.state_dict, program.constants
