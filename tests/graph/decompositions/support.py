"""Builds a decomposition on fake tensors, as a rule's `replace:` does, and runs its nodes on real ones."""

import operator

import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

from engine.graph.facts.graph import Graph, GraphSource
from engine.graph.rewriting.builder import FxBuilder, FxTensor, ReplacementBuilder
from engine.language.rules.versions import Environment


class Built:
    """`call(aten, *tensors)` writes the model, whose last op is replaced by `decomposition(*tensors)`.

    An axis whose size is in `dynamic` is dynamic. It is built at another size, so no node can assume the real one.
    """

    def __init__(self, call, decomposition, tensors, dynamic=()):
        self.graph, self.values, mode = torch.fx.Graph(), {}, FakeTensorMode(shape_env=ShapeEnv())
        output = self.graph.output(None)
        inputs = [self._input("x", tensor, _fake(mode, tensor, dynamic)) for tensor in tensors]
        model = FxBuilder(output, inputs[0].meta["val"])
        call(model.aten, *(FxTensor(model, fx) for fx in inputs))
        last = next(fx for fx in reversed(model.added) if fx.target is not operator.getitem)
        facts = Graph(GraphSource(self.graph, Environment(18, "fp16", "9.0", "1.5"), None))
        self.builder = ReplacementBuilder(facts.call_at[last], self._input)
        self.made = decomposition(*(self.builder.operand(facts.values[fx]) for fx in inputs))

    def _input(self, name, tensor, fake):
        with self.graph.inserting_before(next(fx for fx in self.graph.nodes if fx.op != "placeholder")):
            fx = self.graph.placeholder(name)
        fx.meta["val"], self.values[fx] = fake, tensor
        return fx

    def _value(self, fx):
        if fx not in self.values:
            args, kwargs = torch.fx.map_arg((fx.args, fx.kwargs), self._value)
            self.values[fx] = fx.target(*args, **kwargs)
        return self.values[fx]

    def run(self):
        return torch.fx.node.map_aggregate(self.made, lambda made: self._value(made.fx))

    def ran(self):
        """The nodes that the result needs."""
        self.run()
        return [fx for fx in self.builder.added if fx in self.values]


def _fake(mode, tensor, dynamic):
    example = tensor.new_empty([size + 11 * (size in dynamic) for size in tensor.shape])
    kinds = [DimDynamic.DUCK if size in dynamic else DimDynamic.STATIC for size in tensor.shape]
    return mode.from_tensor(example, symbolic_context=StatelessSymbolicContext(dynamic_sizes=kinds))


def result_of(decomposition, *tensors, dynamic=()):
    """For a decomposition that does not read the call."""
    return Built(lambda aten, first, *_: aten.clone(first), decomposition, tensors, dynamic).run()


def assert_same(call, decomposition, *tensors, dynamic=(), atol=1e-5):
    """The decomposition gives what torch's own ops give for `call`."""
    built = Built(call, decomposition, tensors, dynamic)
    torch.testing.assert_close(built.run(), call(torch.ops.aten, *tensors), rtol=1e-5, atol=atol, equal_nan=True)
    return built


def operand_of(x, *path):
    """A value that a pattern would bind: the replaced call's argument, then that one's argument, and so on."""
    value = x.builder.call.result
    for position in path:
        value = value.producer.args[position]
    return x.builder.operand(value)
