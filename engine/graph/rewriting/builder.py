"""Tensors as a node rule's `replace:` sees them: each op on them adds a node to the graph."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable
from typing import Any

import torch

from engine import limits, torch_internals
from engine.graph import ops
from engine.graph.facts.declarations import fact
from engine.graph.facts.nodes import Call, Value
from engine.graph.facts.tensors import MetaTensor, plain_number
from engine.graph.rewriting.size_nodes import SizeNodes
from engine.language.expressions.frame import OutOfSteps
from engine.language.expressions.unknowns import Size
from engine.language.expressions.vocabulary import COMPLEX_DTYPES

_aten = torch.ops.aten
MOST_AXES = 5
_OWN_META = ("val", "tensor_meta", "example_value", "unbacked_bindings", "original_aten")


def _operator(on_tensors: Any, on_sizes: Any, reflected: bool = False) -> Any:
    """An operator has torch's meaning on a tensor, and Python's on sizes. MilTensor's operators mean the same."""

    def apply(self: FxTensor, other: Any) -> Any:
        builder = self.builder
        left, right = builder.operand([other, self] if reflected else [self, other])
        if not (_is_tensor(left) or _is_tensor(right)):
            return builder.add(on_sizes, [left, right], {})
        if not _is_tensor(left):  # These ops take a number only on their right.
            left = builder.add(_aten.scalar_tensor, [left], {"dtype": _dtype_for(left, right, on_sizes)})
        return builder.add(on_tensors, [left, right], {})

    return apply


def _is_tensor(operand: Any) -> bool:
    return isinstance(operand, FxTensor) and not operand.is_size


def _dtype_for(number: Any, tensor: FxTensor, operation: Any) -> torch.dtype:
    """The dtype in which torch computes an operation on a number, or a size, and a tensor."""
    if isinstance(number, FxTensor):
        number = 1.0 if number.dtype == "float32" else 1
    return torch.result_type(tensor.meta, 1.0 * number if operation is operator.truediv else number)


class FxTensor(MetaTensor):
    def __init__(self, builder: Any, fx: Any, known: Value | None = None) -> None:
        super().__init__(fx.meta["val"])
        self.builder, self.fx, self._known = builder, fx, known

    @fact("list[number]")
    def shape(self) -> list[Any]:
        """A dynamic size is a node too. Those that go unused are removed."""
        if self.rank > MOST_AXES or self.dtype in COMPLEX_DTYPES:  # Reading it would keep what is meant to go.
            return self.builder.operand(self._shape)
        sizes = enumerate(self._shape)
        return [self.builder.add(_aten.sym_size.int, [self, d], {}) if isinstance(n, Size) else n for d, n in sizes]

    @fact("bool")
    def constant(self) -> bool:
        return self._known is not None and self._known.folds

    @fact("bool")
    def contiguous(self) -> bool:
        return self._known.contiguous if self._known else not torch_internals.has_odd_strides(self.meta)

    @fact("node")
    def producer(self) -> Call | None:
        return self._known.producer if self._known else None

    def data(self) -> Any:
        return self._known.data() if self._known else None

    def to(self, dtype: torch.dtype) -> FxTensor:
        """As in torch, a tensor that has this dtype already is returned as it is."""
        return self if self.meta.dtype == dtype else self.apply(_aten._to_copy.default, dtype=dtype)

    def with_operand(self, x: Any) -> Any:
        """The op that computed this value, with `x` as its first operand."""
        return self.builder.add(self.fx.target, (x, *self.fx.args[1:]), self.fx.kwargs)

    def apply(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        """Calls an op with this as its first operand. A decomposition names its ops through `builder.aten`."""
        return self.builder.add(op, [self, *args], kwargs)

    def __bool__(self) -> bool:
        raise TypeError("a tensor is not true or false in a replacement; use aten.where")

    def __neg__(self) -> Any:
        return self.builder.add(operator.neg if self.is_size else _aten.neg, [self], {})

    def __abs__(self) -> Any:
        return self.apply(torch.sym_max, -self) if self.is_size else self.apply(_aten.abs)

    __add__, __radd__ = _operator(_aten.add.Tensor, operator.add), _operator(_aten.add.Tensor, operator.add, True)
    __sub__, __rsub__ = _operator(_aten.sub.Tensor, operator.sub), _operator(_aten.sub.Tensor, operator.sub, True)
    __mul__, __rmul__ = _operator(_aten.mul.Tensor, operator.mul), _operator(_aten.mul.Tensor, operator.mul, True)
    __pow__, __rpow__ = _operator(_aten.pow, operator.pow), _operator(_aten.pow, operator.pow, True)
    __truediv__ = _operator(_aten.div.Tensor, operator.truediv)
    __rtruediv__ = _operator(_aten.div.Tensor, operator.truediv, True)
    __floordiv__ = _operator(_aten.floor_divide.default, operator.floordiv)
    __rfloordiv__ = _operator(_aten.floor_divide.default, operator.floordiv, True)
    __mod__, __rmod__ = _operator(_aten.remainder, operator.mod), _operator(_aten.remainder, operator.mod, True)
    __lt__, __le__ = _operator(_aten.lt, operator.lt), _operator(_aten.le, operator.le)
    __gt__, __ge__ = _operator(_aten.gt, operator.gt), _operator(_aten.ge, operator.ge)
    __eq__, __ne__ = _operator(_aten.eq, operator.eq), _operator(_aten.ne, operator.ne)


class _Ops:
    """Lets Python write `aten.slice(x, 0, 1)` as a rule does. Calling an op adds its node."""

    def __init__(self, builder: FxBuilder, target: Any) -> None:
        self._builder, self._target = builder, target

    def __getattr__(self, name: str) -> _Ops:
        return _Ops(self._builder, getattr(self._target, name))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._builder.add(self._target, args, kwargs)


class FxBuilder:
    """Adds nodes to a graph, just before one of its nodes."""

    def __init__(self, before: Any, example: Any) -> None:
        """`example` is any fake tensor of the graph."""
        self._before, self._example = before, example
        self.added: list[Any] = []
        self._sizes = SizeNodes(before, lambda op, *args: self.add(op, args, {}).fx)

    @property
    def aten(self) -> _Ops:
        return _Ops(self, _aten)

    def operand(self, value: Any) -> Any:
        """A value of the graph, or a dynamic size, as an operand to build on."""
        if isinstance(value, list | tuple):
            return [self.operand(item) for item in value]
        if isinstance(value, Size):
            return value.low if value.low == value.high else FxTensor(self, self._sizes.node_for(value.symbol))
        return FxTensor(self, value.fx, value) if isinstance(value, Value) else value

    def add(self, op: Any, args: Any, kwargs: dict[str, Any], in_pieces: bool = False) -> Any:
        """`in_pieces` adds the ops that torch composes this one of."""
        args, kwargs = torch.fx.node.map_aggregate((tuple(args), kwargs), self.as_argument)
        examples, keywords = torch.fx.map_arg((args, kwargs), lambda node: node.meta["val"])
        with torch_internals.like(self._example):
            op = torch_internals.overload_for(op, examples, keywords)
            overload = torch_internals.overload_of(op)
            # A functional graph has no op such as reshape, only the views and copies that it comes down to.
            if in_pieces or (overload and torch_internals.may_copy_or_not(overload)):
                with _Unfolding(self, torch_internals.tree_leaves((args, kwargs))) as unfolding:
                    made = op(*examples, **keywords)
                return torch_internals.tree_map(lambda value: FxTensor(self, unfolding.node_of(value)), made)
            return self.results_of(self.node(op, args, kwargs, op(*examples, **keywords)))

    def node(self, op: Any, args: Any, kwargs: Any, result: Any) -> Any:
        if (overload := torch_internals.overload_of(op)) and torch_internals.schema(overload).is_mutable:
            raise ValueError(f"{op} writes in place, which a replacement may not")
        self.added.append(insert_before(self._before, op, args, kwargs, result))
        return self.added[-1]

    def results_of(self, node: Any) -> Any:
        if not isinstance(result := node.meta["val"], list | tuple):
            return FxTensor(self, node)
        return [FxTensor(self, self.node(operator.getitem, (node, n), {}, item)) for n, item in enumerate(result)]

    def as_argument(self, value: Any) -> Any:
        value = self.operand(plain_number(value))
        return value.fx if isinstance(value, FxTensor) else ops.as_argument(value)


class ReplacementBuilder(FxBuilder):
    """The subject of a `replace:`. It builds just before the call that is to be replaced."""

    def __init__(self, call: Call, add_constant: Callable[[str, Any, Any], Any]) -> None:
        """`add_constant` takes a name, a tensor and its fake tensor, and returns the placeholder for it."""
        # An op on sizes has no tensor of its own, so an input of the graph stands in.
        nodes = itertools.chain([call.fx], call.fx.graph.nodes)
        examples = (leaf for fx in nodes for leaf in torch_internals.tree_leaves(fx.meta.get("val")))
        super().__init__(call.fx, next(filter(torch.is_tensor, examples), None))
        self.call, self._add_constant = call, add_constant

    def lookup(self, name: str) -> Any:
        found = self.call.lookup(name)
        return found if name in ("result", "results") else self.operand(found)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.call, name)

    def stock(self, /, *args: Any, **changes: Any) -> Any:
        """The call itself, with the given arguments replaced."""
        call = self.call
        changes = dict(zip(call.parameter_names, args, strict=False)) | changes
        return self.add(call.fx.target, *ops.with_arguments(call.target_name, call.fx.args, call.fx.kwargs, changes))

    def stock_on(self, operands: list[Any]) -> Any:
        """The call itself, with these in the place of the values that it reads."""
        call = self.call
        new = dict(zip(call.reads, operands, strict=True))
        given = torch.fx.map_arg((call.fx.args, call.fx.kwargs), lambda fx: new[call.graph.values[fx]])
        return self.add(call.fx.target, *given)

    def node(self, op: Any, args: Any, kwargs: Any, result: Any) -> Any:
        # A loop in a decomposition costs the rule no steps, so its ops are counted here.
        if len(self.added) >= limits.REPLACEMENT_OPS:
            raise OutOfSteps(f"a replacement may add {limits.REPLACEMENT_OPS:,} ops")
        return super().node(op, args, kwargs, result)

    def constant(self, tensor: torch.Tensor) -> FxTensor:
        with torch_internals.like(self._example):
            example = torch.empty(tensor.shape, dtype=tensor.dtype)
        stored = tensor.clone(memory_format=torch.contiguous_format)
        return FxTensor(self, self._add_constant(self.call.fx.name, stored, example))

    def as_argument(self, value: Any) -> Any:
        if isinstance(value, Value) and value.made_by is self.call:
            raise TypeError("`result` cannot be built on; take the call from stock()")
        return super().as_argument(value)


def origin_of(node: Any) -> dict[str, Any]:
    """The entries of a node's metadata that say which module and line it comes from."""
    return {key: node.meta[key] for key in ("stack_trace", "nn_module_stack", "from_node") if key in node.meta}


def insert_before(node: Any, op: Any, args: Any, kwargs: Any, result: Any) -> Any:
    """The new node takes all but its result from the other, and so has its module and its line."""
    with node.graph.inserting_before(node):
        new = node.graph.call_function(op, tuple(args), dict(kwargs))
    new.meta = {key: value for key, value in node.meta.items() if key not in _OWN_META} | {"val": result}
    return new


class _Unfolding(torch_internals.TorchDispatchMode):
    """Adds a node for each op that a composite one calls."""

    def __init__(self, builder: FxBuilder, given: list[Any]) -> None:
        super().__init__()
        self._builder, self._nodes = builder, [node for node in given if isinstance(node, torch.fx.Node)]

    def node_of(self, value: Any) -> Any:
        if torch.is_tensor(value):
            return next(node for node in self._nodes if node.meta["val"] is value)
        return self._builder.as_argument(value)

    def __torch_dispatch__(self, op: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if any(map(torch.is_tensor, torch_internals.tree_leaves(result))):
            given = torch.fx.node.map_aggregate((tuple(args), kwargs or {}), self.node_of)
            made = self._builder.results_of(self._builder.node(op, given[0], given[1], result))
            self._nodes += [each.fx for each in torch_internals.tree_leaves(made)]
        return result
