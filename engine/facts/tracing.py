"""Tensors as a node rule's `replace:` sees them: each op on them adds a node to the graph."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch

from engine.conditions.frame import Frame
from engine.conditions.values import Size
from engine.conditions.vocabulary import Function, Namespace
from engine.facts import ops, torch_internals
from engine.facts.declaring import fact
from engine.facts.nodes import Call, Value
from engine.facts.tensors import Described

_aten = torch.ops.aten
# A new node takes all else from the one that it replaces, and so keeps its module and its line.
_OWN_META = ("val", "tensor_meta", "example_value", "unbacked_bindings", "original_aten")


def _operator(on_tensors: Any, on_sizes: Any, reflected: bool = False) -> Any:
    def apply(self: Traced, other: Any) -> Any:
        operands = [other, self] if reflected else [self, other]
        if not any(isinstance(operand, Traced) and not operand.is_size for operand in operands):
            return self.tracer.add(on_sizes, operands, {})
        if not isinstance(first := operands[0], Traced) or first.is_size:
            wanted = torch.result_type(operands[1].meta, 1.0 if isinstance(first, float) else 1)
            operands[0] = self.tracer.add(_aten.scalar_tensor, [first], {"dtype": wanted})
        return self.tracer.add(on_tensors, operands, {})

    return apply


class Traced(Described):
    def __init__(self, tracer: Tracer, fx: Any, known: Value | None = None) -> None:
        super().__init__(fx.meta["val"])
        self.tracer, self.fx, self._known = tracer, fx, known

    @fact("list[number]")
    def shape(self) -> list[Any]:
        """A dynamic size is a node too. Those that go unused are removed."""
        sizes = enumerate(self._shape)
        return [self.tracer.add(_aten.sym_size.int, [self, d], {}) if isinstance(n, Size) else n for d, n in sizes]

    @fact("bool")
    def constant(self) -> bool:
        return self._known is not None and self._known.folds

    def data(self) -> Any:
        return self._known.data() if self._known else None

    def __bool__(self) -> bool:
        raise TypeError("a tensor is not true or false in a replacement; use aten.where")

    def __neg__(self) -> Any:
        return self.tracer.add(operator.neg if self.is_size else _aten.neg, [self], {})

    def __abs__(self) -> Any:
        return self.tracer.add(_aten.abs, [self], {})

    __add__, __radd__ = _operator(_aten.add.Tensor, operator.add), _operator(_aten.add.Tensor, operator.add, True)
    __sub__, __rsub__ = _operator(_aten.sub.Tensor, operator.sub), _operator(_aten.sub.Tensor, operator.sub, True)
    __mul__, __rmul__ = _operator(_aten.mul.Tensor, operator.mul), _operator(_aten.mul.Tensor, operator.mul, True)
    __pow__, __rpow__ = _operator(_aten.pow, operator.pow), _operator(_aten.pow, operator.pow, True)
    __truediv__ = _operator(_aten.div.Tensor, operator.truediv)
    __rtruediv__ = _operator(_aten.div.Tensor, operator.truediv, True)
    __floordiv__ = _operator(_aten.floor_divide.default, operator.floordiv)
    __mod__ = _operator(_aten.remainder, operator.mod)
    __lt__, __le__ = _operator(_aten.lt, operator.lt), _operator(_aten.le, operator.le)
    __gt__, __ge__ = _operator(_aten.gt, operator.gt), _operator(_aten.ge, operator.ge)
    __eq__, __ne__ = _operator(_aten.eq, operator.eq), _operator(_aten.ne, operator.ne)


class Tracer:
    """The subject of a `replace:`. It adds nodes just before the call that they are to stand for."""

    def __init__(self, call: Call, add_constant: Callable[[str, Any, Any], Any]) -> None:
        """`add_constant` takes a name, a tensor and its stand-in, and gives the placeholder for it."""
        self.call, self.add_constant = call, add_constant
        self.added: list[Any] = []

    def seen(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self.seen(item) for item in value]
        if isinstance(value, Size):
            sizes = (v for v in self.call.graph.values.values() if v.is_size and v.fx < self.call.fx)
            value = next(
                (v for v in sizes if getattr(v.meta, "node", None) and v.meta.node.expr == value.symbol), value
            )
        return Traced(self, value.fx, value) if isinstance(value, Value) else value

    def lookup(self, name: str) -> Any:
        found = self.call.lookup(name)
        return found if name in ("result", "results") else self.seen(found)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.call, name)

    def add(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        args, kwargs = torch.fx.node.map_aggregate((tuple(args), kwargs), _as_argument)
        examples, keywords = torch.fx.map_arg((args, kwargs), lambda node: node.meta["val"])
        made = torch_internals.tree_leaves(self.call.fx.meta["val"])
        with next(leaf.fake_mode for leaf in made if torch.is_tensor(leaf)), torch.no_grad():
            op = torch_internals.overload_for(op, examples, keywords)
            overload = torch_internals.overload_of(op)
            if overload and torch_internals.schema(overload).is_mutable:
                raise ValueError(f"{op} writes in place, which a replacement may not")
            if overload and torch_internals.may_copy_or_not(overload):
                with _Unfolding(self, torch_internals.tree_leaves((args, kwargs))) as unfolding:
                    return self.seen_result(unfolding.node_of(op(*examples, **keywords)))
            return self.seen_result(self.node(op, args, kwargs, op(*examples, **keywords)))

    def node(self, op: Any, args: Any, kwargs: Any, result: Any) -> Any:
        root = self.call.fx
        with root.graph.inserting_before(root):
            node = root.graph.call_function(op, tuple(args), dict(kwargs))
        node.meta = {key: value for key, value in root.meta.items() if key not in _OWN_META} | {"val": result}
        self.added.append(node)
        return node

    def seen_result(self, node: Any) -> Any:
        if not isinstance(result := node.meta["val"], list | tuple):
            return Traced(self, node)
        return [Traced(self, self.node(operator.getitem, (node, n), {}, item)) for n, item in enumerate(result)]


class _Unfolding(torch_internals.TorchDispatchMode):
    """A functional graph has no op such as reshape, only the views and copies that it comes down to."""

    def __init__(self, tracer: Tracer, given: list[Any]) -> None:
        super().__init__()
        self._tracer, self._nodes = tracer, [node for node in given if isinstance(node, torch.fx.Node)]

    def node_of(self, value: Any) -> Any:
        if isinstance(value, torch.SymInt):
            return next((node for node in self._nodes if str(node.meta["val"]) == str(value)), -1)
        return next(node for node in self._nodes if node.meta["val"] is value) if torch.is_tensor(value) else value

    def __torch_dispatch__(self, op: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if any(map(torch.is_tensor, torch_internals.tree_leaves(result))):
            given = torch.fx.node.map_aggregate((tuple(args), kwargs or {}), self.node_of)
            self._nodes.append(self._tracer.node(op, given[0], given[1], result))
        return result


def _as_argument(value: Any) -> Any:
    if isinstance(value, Size | Value):
        raise TypeError("`result` cannot be built on; take a size from an operand's shape, and the call from stock()")
    return value.fx if isinstance(value, Traced) else ops.as_argument(value)


def _call_aten(frame: Frame, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
    op = functools.reduce(getattr, name.split("."), _aten)
    return frame.subject.add(op, args, {key.removesuffix("_"): value for key, value in kwargs.items()})


def _stock(frame: Frame, *args: Any, **changes: Any) -> Any:
    call = frame.subject.call
    changes = dict(zip(call.parameter_names, args, strict=False)) | changes
    return frame.subject.add(
        call.fx.target, *ops.with_arguments(call.target_name, call.fx.args, call.fx.kwargs, changes)
    )


def _stored(frame: Frame) -> Any:
    tracer, result = frame.subject, frame.subject.call.result
    values = {value: value.stored for value in result.ancestry() if value.made_by is None}
    if not result.folds or any(tensor is None for tensor in values.values()):
        raise ValueError("the result does not come of stored tensors alone")
    calls = {value.made_by for value in result.ancestry() if value.made_by}
    with torch.no_grad():
        for call in sorted(calls, key=lambda call: call.position):
            args, kwargs = torch.fx.map_arg((call.fx.args, call.fx.kwargs), lambda fx: values[result.graph.values[fx]])
            made = call.fx.target(*args, **kwargs)
            values.update(zip(call.makes, made if isinstance(made, list | tuple) else [made], strict=False))
    tensor = values[result].clone(memory_format=torch.contiguous_format)
    with result.meta.fake_mode:
        example = torch.empty(tensor.shape, dtype=tensor.dtype)
    return Traced(tracer, tracer.add_constant(tracer.call.fx.name, tensor, example))


ATEN_NAMESPACE = Namespace(functools.partial(ops.callable_ops, "aten"), _call_aten)
REPLACE_FUNCTIONS = {
    "stored": Function(_stored, "any", "stored()", "A constant result, computed now and stored.", takes_frame=True),
    "stock": Function(
        _stock,
        "any",
        "stock(first, ..., name=value)",
        "The call itself, with the given arguments replaced.",
        takes_frame=True,
        names_arguments=True,
    ),
}
