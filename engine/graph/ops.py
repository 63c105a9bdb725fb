"""The names and schemas of torch's ops, the same for ATen graphs and ExecuTorch's edge graphs."""

from __future__ import annotations

import functools
import importlib
import keyword
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from engine import torch_internals
from engine.errors import near_matches

# Arithmetic on sizes is written in a graph with Python's own functions.
_SIZE_FUNCTIONS = [
    *(getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "neg")),
    *(getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge", "and_", "or_")),
    *(math.ceil, math.floor, math.trunc, round),
    *(torch.sym_float, torch.sym_int, torch.sym_max, torch.sym_min, torch.sym_not),
]
SIZE_OPS: dict[str, Any] = {f"sym.{each.__name__.removeprefix('sym_').rstrip('_')}": each for each in _SIZE_FUNCTIONS}
# Ops that a rule may name although their library is not imported, or not installed.
_OPTIONAL_SCHEMAS = {"torchvision.nms.default": "nms(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"}
OPTIONAL_LIBRARIES = frozenset(name.partition(".")[0] for name in _OPTIONAL_SCHEMAS)


@dataclass(frozen=True)
class Parameter:
    # As rules write it: Python's keywords, such as `from`, gain an underscore.
    name: str
    keyword: str
    kind: str
    default: Any = None
    keyword_only: bool = False
    # A tensor or a scalar that the op computes with, as opposed to a size or a dim.
    is_operand: bool = False
    required: bool = False


class OpName(str):
    """An overload's name, which also equals any shorter name that stands for it."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, str) and (str.__eq__(self, other) or str(self) in _resolve(_plain(str(other))))

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


@functools.cache
def name_of(target: Any) -> str:
    """Such as aten.add.Tensor, sym.mul or higher_order.cond."""
    if overload := torch_internals.overload_of(target):
        return str(overload)
    name = getattr(target, "__name__", str(target))
    if torch_internals.is_higher_order(target):
        return f"higher_order.{name}"
    return f"sym.{name.removeprefix('sym_').rstrip('_')}" if target in _SIZE_FUNCTIONS else name


@functools.cache
def overload_named(name: str) -> Any:
    """The torch op of a full name, or None."""
    try:
        return torch_internals.overload_of(functools.reduce(getattr, name.split("."), torch.ops))
    except (AttributeError, RuntimeError, ValueError):
        return None


def _plain(name: str) -> str:
    """Normalizes the spellings `torch.ops.aten.add` and `aten::add` to `aten.add`."""
    return name.removeprefix("torch.ops.").replace("::", ".")


def resolve(name: str) -> frozenset[str]:
    """The overloads that a name in a rule stands for, with the forms that they take in an edge graph."""
    name = _plain(name)
    if not _resolve(name):  # The op may have been registered since it was last looked up.
        _resolve.cache_clear()
        overload_named.cache_clear()
    if found := _resolve(name):
        return found
    packet = ".".join(name.split(".")[:2])
    known = {".".join(op.split(".")[:2]) for op in torch_internals.registered_ops()} | SIZE_OPS.keys()
    hint = near_matches(name, _resolve(packet) or known) or near_matches(f"aten.{name}", known)
    raise ValueError(f"unknown op {name!r}{hint}")


@functools.cache
def _resolve(name: str) -> frozenset[str]:
    if name in SIZE_OPS or name in torch_internals.higher_order_ops():
        return frozenset([name])
    if optional := {name, f"{name}.default"} & _OPTIONAL_SCHEMAS.keys():
        return frozenset(optional)
    parts = name.split(".")
    if not all(part.isidentifier() for part in parts) or len(parts) > 3:
        return frozenset()
    if len(parts) == 1 or parts[0] not in torch_internals.namespaces():
        return _resolve(f"aten.{name}") if len(parts) < 3 and parts[0] != "aten" else frozenset()
    overloads = [op for op in torch_internals.overloads(*parts[:2]) if parts[2:] in ([], [str(op).rpartition(".")[2]])]
    return frozenset(str(form) for op in overloads for form in (op, *torch_internals.edge_forms(op)))


def resolve_loosely(name: str) -> frozenset[str]:
    """Like `resolve`, but also accepts the lower-case names that `skip_ops_for_coreml_delegation` uses."""
    name = _plain(name)
    head, _, last = name.rpartition(".")
    spelled = frozenset(op for op in _resolve(head) if op.lower().endswith(f".{last.lower()}"))
    return (_resolve(name) | _resolve(f"sym.{name}")) or spelled or resolve(name)


@functools.cache
def parameters(op: str) -> tuple[Parameter, ...]:
    if op in _OPTIONAL_SCHEMAS:
        schema = torch_internals.parse_schema(_OPTIONAL_SCHEMAS[op])
    elif overload := overload_named(op):
        schema = torch_internals.schema(overload)
    else:
        return (Parameter("a", "a", "any"), Parameter("b", "b", "any")) if op in SIZE_OPS else ()
    return tuple(
        Parameter(
            a.name + "_" * keyword.iskeyword(a.name),
            a.name,
            _kind(a),
            _default(a),
            a.kwarg_only,
            _is_operand(a),
            not a.has_default_value(),
        )
        for a in schema.arguments
    )


def _is_operand(argument: Any) -> bool:
    return any(word in str(argument.real_type) for word in ("Tensor", "number"))


def _default(argument: Any) -> Any:
    value = argument.default_value
    return torch_internals.dtype_numbered(value) if value is not None and _kind(argument) == "dtype" else value


def _kind(argument: Any) -> str:
    written = str(argument.real_type).replace("Optional", "")
    kinds = {"Tensor": "value", "ScalarType": "dtype", "bool": "bool", "str": "str", "nt": "number", "loat": "number"}
    kind = next((kind for word, kind in kinds.items() if word in written), "number" if "number" in written else "any")
    return f"list[{kind}]" if "List" in written else kind


def bind(op: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Returns the arguments that a call passes explicitly, by name."""
    declared = parameters(op)
    positional = {parameter.name: value for parameter, value in zip(declared, args, strict=False)}
    return positional | {p.name: kwargs[p.keyword] for p in declared if p.keyword in kwargs}


def call_node(fx: Any, value_of: Callable[[Any], Any], op: Any = None) -> Any:
    """Runs a node's op, or another in its place, on what `value_of` gives for each node that it reads."""
    args, kwargs = torch.fx.map_arg((fx.args, fx.kwargs), value_of)
    return (op or fx.target)(*args, **kwargs)


def with_arguments(
    op: str, args: tuple[Any, ...], kwargs: dict[str, Any], changes: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Returns the call's arguments with some replaced. Names that the op does not have are ignored."""
    new_args, new_kwargs = list(args), dict(kwargs)
    declared = parameters(op)
    for position, parameter in enumerate(declared):
        if parameter.name in changes and parameter.keyword_only:
            new_kwargs[parameter.keyword] = changes[parameter.name]
        elif parameter.name in changes:
            new_args += [new_kwargs.pop(p.keyword, p.default) for p in declared[len(new_args) : position + 1]]
            new_args[position] = changes[parameter.name]
    return tuple(new_args), new_kwargs


@functools.cache
def callable_ops(namespace: str) -> frozenset[str]:
    """Returns the ops that a rule may call. Those that access files or print are excluded."""
    names = {
        name.removeprefix(f"{namespace}.")
        for name in (*torch_internals.registered_ops(), *_OPTIONAL_SCHEMAS)
        if name.startswith(f"{namespace}.")
    }
    names = {name for name in names if not any(word in name for word in ("file", "save", "print"))}
    return frozenset(
        names | {f"{name}.default" for name in names if "." not in name} | {name.split(".")[0] for name in names}
    )


def import_library(name: str) -> bool:
    """Registers the ops of one of OPTIONAL_LIBRARIES. False if it is not installed."""
    try:
        importlib.import_module(name)
    except ImportError:
        return False
    overload_named.cache_clear()
    return True


def as_argument(value: Any) -> Any:
    """Converts a dtype or a memory format, which rules write as text, to torch's object."""
    named = vars(torch).get(value) if isinstance(value, str) else None
    return named if isinstance(named, torch.dtype | torch.memory_format) else value
