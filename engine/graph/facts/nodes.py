"""Facts about a graph's calls and values. They share a module because each refers to the other."""

from __future__ import annotations

import functools
from collections.abc import Container, Mapping
from typing import Any, Protocol

import torch

from engine import torch_internals
from engine.graph import ops
from engine.graph.facts.constant_search import NumberTest
from engine.graph.facts.declarations import ContextRead, Declared, context_fact, fact, note_read
from engine.graph.facts.integer_bounds import INT32_MAX, ORDINARY_ID, largest_size
from engine.graph.facts.rounded_sizes import integer_form
from engine.graph.facts.tensors import NUMBER_DTYPES, MetaTensor, plain_number
from engine.language.expressions.unknowns import UNKNOWN, Size, as_size
from engine.language.expressions.vocabulary import INT_DTYPES, Entry
from engine.language.rules.versions import Environment
from engine.numerics.dtypes import dtype_name

# Constant-only ops are run to learn their values, unless that would copy a weight.
MAX_COMPUTED_ELEMENTS = 1 << 20
_SEQUENCES = (list, tuple)

TARGET_NAMES = {
    "ios": Entry("number", "The deployment target, such as 18."),
    "precision": Entry("str", "`'fp16'` or `'fp32'`."),
}
CALL_NAMES = {
    "node": Entry("node", "The call itself."),
    "args": Entry("list[any]", "Every argument, in the schema's order, with defaults filled in."),
    "inputs": Entry("list[value]", "The tensors and sizes that it reads."),
    "result": Entry("value", "Its first result."),
    "results": Entry("list[value]", "All its results."),
}


GRAPH_NAMES = {
    "sizes_cross_edges": Entry(
        "bool", "For a `replace`: whether a dynamic size would cross a delegate boundary without the rewrite."
    ),
}


def literal(argument: Any) -> Any:
    """Converts a non-tensor argument to the form that expressions see."""
    if isinstance(argument, torch.dtype):
        return dtype_name(argument)
    return (
        str(argument).removeprefix("torch.")
        if isinstance(argument, torch.memory_format | torch.layout | torch.device)
        else argument
    )


class Support(Protocol):
    """What the installed libraries can do with an op."""

    def has_converter(self, target: Any) -> bool: ...

    def has_kernel(self, target: Any) -> bool: ...

    def decomposes(self, target: Any) -> bool: ...


class GraphContext(Protocol):
    """What a call or a value asks of the graph that it is in."""

    environment: Environment
    support: Support
    values: dict[Any, Value]
    new_states: set[Value]
    constants: Container[Value]
    context_log: dict[ContextRead, None] | None
    sizes_cross_edges: bool
    outside: Container[Any]

    def interned(self, form: Any) -> str: ...

    def from_integers(self, through: tuple[str, ...]) -> Container[Value]: ...

    def is_from_constant(self, value: Value, test: NumberTest, number: float, through: tuple[str, ...]) -> bool: ...

    @property
    def is_dynamic(self) -> bool: ...

    @property
    def expressions(self) -> Mapping[Value, int]: ...

    @property
    def integer_bounds(self) -> Mapping[Value, float]: ...

    @property
    def finite_masks(self) -> Container[Value]: ...


class Value(MetaTensor):
    """A tensor or a size in a graph."""

    # The magnitudes beyond float16's range that a weight holds, or that an input's samples do. None until looked for.
    large_magnitudes: list[float] | None = None
    # For an integer input: the largest magnitude in the example and the samples.
    sampled_magnitude: float | None = None

    def __init__(self, graph: GraphContext, fx: Any, meta: Any, made_by: Call | None = None) -> None:
        super().__init__(meta)
        self.graph, self.fx, self.made_by = graph, fx, made_by
        self.readers: list[Call] = []
        # For an input of the program: "input", "weight" or "state", and the weight's own name and data.
        self.role, self.label = "computed", ""
        self.stored: Any = None
        self.returned = self.shared = False
        sizes = tuple([size.symbol if type(size) is Size else size for size in self._shape])
        self.form = graph.interned((self._dtype, sizes, str(meta) if type(meta) in NUMBER_DTYPES else None))

    @property
    def folds(self) -> bool:
        return self in self.graph.constants

    def data(self) -> Any:
        data = self.folded if self.folds or self.role == "state" else None
        note_read(self, Value.data if data is None or (data.numel() == 1 and not data.is_meta) else None)
        return data

    @functools.cached_property
    def folded(self) -> Any:
        """What the stored tensors make of it, or None. Unlike `data`, it does not depend on the plan."""
        if self.made_by is None:
            return self.stored
        if any(as_size(value.numel).high > MAX_COMPUTED_ELEMENTS for value in (self, *self.made_by.reads)):
            return None
        try:
            if any(value.folded is None for value in self.made_by.reads):
                return None
            result = ops.call_node(self.made_by.fx, lambda node: self.graph.values[node].folded)
        except (RuntimeError, TypeError):
            return None
        return result[self.made_by.makes.index(self)] if isinstance(result, list | tuple) else result

    @fact("bool")
    def constant(self) -> bool:
        """Whether Core ML sees it as a constant: a weight, or computed from weights alone in the same delegate."""
        return self.folds

    @fact("bool")
    def is_computed(self) -> bool:
        """Whether a node computes it. If not, it is an input, a weight or a buffer."""
        return self.made_by is not None

    @context_fact("str", unique=True)
    def name(self) -> str:
        """Its name in the graph or, for a weight or a buffer, in the model."""
        return self.label or self.fx.name

    @context_fact("number", unique=True)
    def expression(self) -> int:
        """An id that is equal for values that the same ops compute from the same inputs."""
        return self.graph.expressions[self]

    @context_fact("bool")
    def contiguous(self) -> bool:
        """Whether it is laid out in the default dim order once views have become copies."""
        # A non-default order begins at an input or at an op that asks for it, and is handed on by all but views.
        pending, seen = [self] * torch_internals.has_odd_strides(self.meta), {self}
        while pending:
            if (call := pending.pop().made_by) is None:
                return False
            if not call.is_view:
                if not (odd := [value for value in call.reads if torch_internals.has_odd_strides(value.meta)]):
                    return False
                pending += sorted((value for value in odd if value not in seen), key=lambda value: not value.made_by)
                seen.update(odd)
        return True

    @context_fact("number")
    def bound(self) -> Any:
        """The largest magnitude that an integer may have on ordinary inputs. Unknown for any other value."""
        if self._dtype not in INT_DTYPES:
            return UNKNOWN
        if self.is_size:
            return float(largest_size(plain_number(self.meta)))
        return float(self.graph.integer_bounds.get(self, ORDINARY_ID))

    @context_fact("bool")
    def from_wide_constant(self) -> bool:
        """Whether it is an int64 whose `bound` is beyond 32 bits."""
        return self._dtype == "int64" and self.bound > INT32_MAX

    @context_fact("bool")
    def holds_finite_mask(self) -> bool:
        """Whether it may hold a mask between 65,504 and 1e38, or a mask that an input's samples show beyond 65,504."""
        return self in self.graph.finite_masks

    @context_fact("bool")
    def data_dependent(self) -> bool:
        """Whether its shape depends on the values in a tensor."""
        return isinstance(self.meta, torch.Tensor) and torch_internals.has_free_unbacked_symbols(self.meta)

    @context_fact("bool")
    def from_dynamic_shape(self) -> bool:
        """Whether it is computed from a dynamic size, or from a tensor that has one."""
        sources = self.ancestry() if self.graph.is_dynamic else []
        return any(value.is_size or any(isinstance(n, Size) for n in value.shape) for value in sources)

    @context_fact("bool")
    def has_integer_form(self) -> bool:
        """Whether it is a size that is rounded from a float, as `ceil(n / 4)` is, and integers can compute it too."""
        return isinstance(self.meta, torch.SymInt) and integer_form(self.meta.node.expr) is not None

    @context_fact("bool")
    def is_state(self) -> bool:
        """Whether it is a buffer that the model writes."""
        return self.role == "state"

    @context_fact("number")
    def weight_bytes(self) -> int:
        """For a constant: the bytes of the stored tensors that it is computed from and that only constants use."""
        stored = [value for value in self.ancestry() if value.made_by is None]
        own = [value for value in stored if all(made.folds for reader in value.readers for made in reader.makes)]
        return sum(value.numel * value.meta.element_size() for value in own if torch.is_tensor(value.meta))

    def is_from_integers(self, through: tuple[str, ...]) -> bool:
        note_read(self, Value.is_from_integers, through)
        return self in self.graph.from_integers(through)

    def is_from_constant(self, test: NumberTest, number: float, through: tuple[str, ...]) -> bool:
        note_read(self, Value.is_from_constant, test, number, through)
        return self.graph.is_from_constant(self, test, number, through)

    def ancestry(self) -> list[Value]:
        """Returns this value and all values that it is computed from."""
        found, seen = [self], {self}
        for value in found:
            sources = [source for source in (value.made_by.reads if value.made_by else ()) if source not in seen]
            found += sources
            seen.update(sources)
        return found

    @context_fact("bool")
    def is_output(self) -> bool:
        """Whether the model returns it."""
        return self.returned

    @context_fact("bool")
    def is_new_state(self) -> bool:
        """Whether the model writes it to a buffer."""
        return self in self.graph.new_states

    @context_fact("node")
    def producer(self) -> Call | None:
        """The node that computes it, or None."""
        return self.made_by

    @context_fact("list[node]")
    def users(self) -> list[Call]:
        """The nodes that read it."""
        return self.readers


class Call(Declared):
    """A call in a graph, together with the getitem nodes that unpack its results."""

    kind = "node"

    def __init__(self, graph: GraphContext, fx: Any, position: int, branch: str) -> None:
        self.graph, self.fx, self.position, self.branch = graph, fx, position, branch
        self.target_name, self.label = ops.name_of(fx.target), f"{branch}.{fx.name}" if branch else fx.name
        self.reads = list(dict.fromkeys(filter(None, map(graph.values.get, fx.all_input_nodes))))
        self.producers = list({value.made_by: None for value in self.reads if value.made_by})
        # The call's arguments, with each tensor replaced by its index in `reads`.
        self.arguments = graph.interned((self._form(fx.args), self._form(list(fx.kwargs.items())) if fx.kwargs else ()))
        self.makes: list[Value] = []
        self.getitems: list[Any] = []
        self._form_text = ""
        stack = fx.meta.get("nn_module_stack")
        self.module_path = next(reversed(stack.values()))[0] if stack else ""

    def __repr__(self) -> str:
        note_read(self, None)
        return self.label

    @property
    def can_fold(self) -> bool:
        """Whether constant operands make its results constants."""
        return not self.branch and torch.Tag.nondeterministic_seeded not in getattr(self.fx.target, "tags", ())

    @property
    def form(self) -> str:
        """The op, its literal arguments, and the shapes and dtypes of its operands and results."""
        if not self._form_text:
            forms = tuple([value.form for value in self.reads]), tuple([value.form for value in self.makes])
            self._form_text = self.graph.interned((self.target_name, bool(self.branch), self.arguments, forms))
        return self._form_text

    def signature(self) -> tuple[Any, ...]:
        """Returns a key that is equal for two calls that no `fact` can tell apart."""
        constants = self.graph.constants
        return self.form, *[(value in constants) + 2 * (value.made_by is None) for value in self.reads]

    def _form(self, argument: Any) -> Any:
        if isinstance(argument, torch.fx.Node):
            value = self.graph.values.get(argument)
            return value and f"%{self.reads.index(value)}"
        if isinstance(argument, _SEQUENCES):
            return tuple([item if type(item) is int else self._form(item) for item in argument])
        # 1, 1.0 and True are equal, but do not convert alike.
        return argument if type(argument) is int else repr(argument)

    @functools.cached_property
    def written(self) -> dict[str, Any]:
        return ops.bind(self.target_name, self.fx.args, self.fx.kwargs)

    def lookup(self, name: str) -> Any:
        if name in CALL_NAMES:
            return self if name == "node" else getattr(self, name)
        if name in GRAPH_NAMES:
            return getattr(self.graph, name)
        if name in TARGET_NAMES:
            return getattr(self.graph.environment, name)
        return self.argument(name)

    @property
    def parameter_names(self) -> list[str]:
        return [parameter.name for parameter in ops.parameters(self.target_name)]

    def argument(self, name: str) -> Any:
        if name in self.written:
            return self._wrap(self.written[name])
        return self._wrap(next((p.default for p in ops.parameters(self.target_name) if p.name == name), None))

    def has_default(self, name: str) -> bool:
        (parameter,) = (p for p in ops.parameters(self.target_name) if p.name == name)
        return parameter.required or self.written.get(name, parameter.default) == parameter.default

    def _wrap(self, argument: Any) -> Any:
        if isinstance(argument, torch.fx.Node):
            value = self.graph.values.get(argument)
            # Even a size that export has pinned to one value reaches the converter as a tensor.
            return as_size(plain_number(value.meta)) if value and value.is_size else value
        return [self._wrap(item) for item in argument] if isinstance(argument, list | tuple) else literal(argument)

    def is_used(self, position: int) -> bool:
        note_read(self, Call.is_used, position)
        return any(value.readers or value.returned for value in self.makes[position : position + 1])

    @fact("op")
    def op(self) -> str:
        """The overload. `aten.add.Tensor` also equals `'aten.add'`."""
        return ops.OpName(self.target_name)

    @context_fact("str", unique=True)
    def name(self) -> str:
        """Its name in the graph."""
        return self.label

    @fact("str")
    def namespace(self) -> str:
        """The first part of the op's name, such as `'aten'`."""
        return self.target_name.partition(".")[0]

    @context_fact("str", unique=True)
    def module(self) -> str:
        """The path of the module that called it, such as `'layers.0.mlp'`."""
        return self.module_path

    @fact("list[any]")
    def args(self) -> list[Any]:
        """Every argument, in the schema's order."""
        return [self._wrap(self.written.get(p.name, p.default)) for p in ops.parameters(self.target_name)]

    @fact("list[value]")
    def inputs(self) -> list[Value]:
        """The tensors and sizes that it reads."""
        return self.reads

    @fact("value")
    def result(self) -> Value | None:
        """Its first result, or None."""
        return self.makes[0] if self.makes else None

    @fact("list[value]")
    def results(self) -> list[Value]:
        """All its results."""
        return self.makes

    @context_fact("list[node]")
    def users(self) -> list[Call]:
        """The nodes that read its results."""
        return list(dict.fromkeys(reader for value in self.makes for reader in value.readers))

    @fact("bool")
    def has_converter(self) -> bool:
        """Whether coremltools has a converter for the op."""
        return self.graph.support.has_converter(self.fx.target)

    @fact("bool")
    def has_kernel(self) -> bool:
        """Whether ExecuTorch has a portable kernel for the op."""
        return self.graph.support.has_kernel(self.fx.target)

    @fact("bool")
    def decomposes(self) -> bool:
        """Whether ExecuTorch breaks the op into others unless it is kept whole."""
        return self.graph.support.decomposes(self.fx.target)

    @fact("bool")
    def is_view(self) -> bool:
        """Whether its result shares memory with its input."""
        return getattr(torch_internals.overload_of(self.fx.target), "is_view", False)

    @fact("bool")
    def is_pointwise(self) -> bool:
        """Whether torch tags the op as pointwise (elementwise)."""
        return torch.Tag.pointwise in getattr(torch_internals.overload_of(self.fx.target), "tags", ())

    @fact("bool")
    def in_branch(self) -> bool:
        """Whether it is inside `torch.cond`, `map` or a loop."""
        return bool(self.branch)
