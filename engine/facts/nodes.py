"""Facts about one call of an op."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import torch

from engine.conditions.frame import Frame
from engine.conditions.values import as_size
from engine.conditions.vocabulary import Entry, Function
from engine.facts import ops, torch_internals
from engine.facts.declaring import Declared, context_fact, fact
from engine.facts.values import Value, dtype_name, plain_number

if TYPE_CHECKING:
    from engine.facts.graph import Graph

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


def literal(argument: Any) -> Any:
    """An argument that is no tensor, as an expression sees it."""
    if isinstance(argument, torch.dtype):
        return dtype_name(argument)
    return (
        str(argument).removeprefix("torch.")
        if isinstance(argument, torch.memory_format | torch.layout | torch.device)
        else argument
    )


class Call(Declared):
    """A call in a graph, together with the getitem nodes that unpack its results."""

    kind = "node"

    def __init__(self, graph: Graph, fx: Any, position: int, branch: str) -> None:
        self.graph, self.fx, self.position, self.branch = graph, fx, position, branch
        self.target_name = ops.name_of(fx.target)
        self.reads = list(dict.fromkeys(filter(None, map(graph.values.get, fx.all_input_nodes))))
        # The call as it is written, with each tensor given by its place in `reads`.
        self.arguments = graph.shared((self._form(fx.args), self._form(list(fx.kwargs.items())) if fx.kwargs else ()))
        self.makes: list[Value] = []
        self.getitems: list[Any] = []
        stack = fx.meta.get("nn_module_stack")
        self.module_path = next(reversed(stack.values()))[0] if stack else ""

    def __repr__(self) -> str:
        return self.label

    @property
    def label(self) -> str:
        return f"{self.branch}.{self.fx.name}" if self.branch else self.fx.name

    def signature(self) -> tuple[Any, ...]:
        """Equal for two calls that no `fact` can tell apart."""
        operands = [(value.form, value.folds) for value in self.reads]
        results = [value.form for value in self.makes]
        return self.graph.shared((self.target_name, bool(self.branch), self.arguments, *operands, *results))

    def _form(self, argument: Any) -> Any:
        if isinstance(argument, torch.fx.Node):
            value = self.graph.values.get(argument)
            return value and f"%{self.reads.index(value)}"
        if isinstance(argument, list | tuple):
            return tuple([item if type(item) is int else self._form(item) for item in argument])
        # 1, 1.0 and True are equal, but do not convert alike.
        return argument if type(argument) is int else repr(argument)

    @functools.cached_property
    def written(self) -> dict[str, Any]:
        return ops.bind(self.target_name, self.fx.args, self.fx.kwargs)

    def lookup(self, name: str) -> Any:
        if name in CALL_NAMES:
            return self if name == "node" else getattr(self, name)
        if name in TARGET_NAMES:
            return getattr(self.graph.environment, name)
        if name in self.written:
            return self._seen(self.written[name])
        return self._seen(next((p.default for p in ops.parameters(self.target_name) if p.name == name), None))

    def _seen(self, argument: Any) -> Any:
        if isinstance(argument, torch.fx.Node):
            value = self.graph.values.get(argument)
            # Even a size that export has pinned to one value reaches the converter as a tensor.
            return as_size(plain_number(value.meta)) if value and value.is_size else value
        return [self._seen(item) for item in argument] if isinstance(argument, list | tuple) else literal(argument)

    def is_used(self, position: int) -> bool:
        self.graph.context_reads += 1
        return any(value.readers or value.returned for value in self.makes[position : position + 1])

    @fact("op")
    def op(self) -> str:
        """The overload. `aten.add.Tensor` also equals `'aten.add'`."""
        return ops.OpName(self.target_name)

    @context_fact("str")
    def name(self) -> str:
        """Its name in the graph."""
        return self.label

    @context_fact("str")
    def module(self) -> str:
        """The path of the module that called it, such as `'layers.0.mlp'`."""
        return self.module_path

    @fact("list[any]")
    def args(self) -> list[Any]:
        """Every argument, in the schema's order."""
        return [self._seen(self.written.get(p.name, p.default)) for p in ops.parameters(self.target_name)]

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
    def in_branch(self) -> bool:
        """Whether it is inside `torch.cond`, `map` or a loop."""
        return bool(self.branch)


def _origin(frame: Frame, value: Any, through: list[str]) -> Any:
    while (producer := getattr(value, "producer", None)) is not None and producer.op in through:
        frame.spend(1)
        computed = [source for source in producer.inputs if not source.constant and not source.is_size]
        if len(computed) != 1:
            break
        value = computed[0]
    return value


GRAPH_FUNCTIONS = {
    "origin": Function(
        _origin,
        "value",
        "origin(value, ops)",
        "The value that this one comes from, looking back through any of `ops` that reads one computed tensor.",
        takes_frame=True,
    ),
}
CALL_FUNCTIONS = {
    "written": Function(
        lambda frame, name: name in frame.subject.written,
        "bool",
        "written('name')",
        "Whether the call writes an argument out. Export drops trailing arguments that have their default.",
        takes_frame=True,
        names_arguments=True,
    ),
    "used": Function(
        lambda frame, position: frame.subject.is_used(position),
        "bool",
        "used(i)",
        "Whether result `i` of the call is read or returned.",
        takes_frame=True,
    ),
}
