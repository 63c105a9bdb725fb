"""A small program as plain data, which can be varied, shrunk, and written as a rule's example."""

from __future__ import annotations

import itertools
import json
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from engine import torch_internals
from engine.graph import ops
from engine.numerics.dtypes import dtype_name
from engine.numerics.notation import Input, write_call, write_example, write_input, write_list, write_range

# Steps that are no op: one of several results, and a size of a tensor. Both take `a` and `b`.
ITEM, SIZE = "item", "size"
_INFIX = {"sym.add": "+", "sym.sub": "-", "sym.mul": "*", "sym.truediv": "/", "sym.floordiv": "//", "sym.mod": "%"}
# Of a larger tensor, an example gives only the shape.
_MOST_WRITTEN_VALUES = 200


@dataclass(frozen=True)
class Ref:
    """An input or the result of a step."""

    name: str


@dataclass(frozen=True)
class Step:
    # An overload such as aten.add.Tensor, an op such as mil.add or sym.add, ITEM or SIZE.
    op: str
    # By parameter. Dtypes and memory formats are text, as in a rule.
    arguments: dict[str, Any]

    def refs(self) -> list[Ref]:
        return [leaf for leaf in torch_internals.tree_leaves(self.arguments) if isinstance(leaf, Ref)]


@dataclass(frozen=True)
class Setting:
    ios: int
    precision: str
    chip: str | None = None
    os: str | None = None


@dataclass(frozen=True)
class SmallProgram:
    setting: Setting
    inputs: dict[str, Input] = field(default_factory=dict)
    # Each reads only inputs and earlier steps.
    steps: dict[str, Step] = field(default_factory=dict)
    outputs: tuple[Ref, ...] = ()

    @property
    def is_mil(self) -> bool:
        return any(step.op.startswith("mil.") for step in self.steps.values())

    @property
    def elements(self) -> int:
        return sum(given.tensor.numel() for given in self.inputs.values())

    def unused_name(self, stem: str) -> str:
        return next(name for n in itertools.count() if (name := f"{stem}{n}") not in self.inputs | self.steps)

    def with_input(self, given: Input, name: str | None = None) -> tuple[SmallProgram, Ref]:
        name = name or self.unused_name("x")
        return replace(self, inputs=self.inputs | {name: given}), Ref(name)

    def with_step(self, step: Step, name: str | None = None) -> tuple[SmallProgram, Ref]:
        """A new step goes last. `pruned` puts the steps in order again."""
        name = name or self.unused_name("t")
        return replace(self, steps=self.steps | {name: step}), Ref(name)

    def with_arguments(self, name: str, arguments: dict[str, Any]) -> SmallProgram:
        return self.with_step(Step(self.steps[name].op, arguments), name)[0]

    def mapped(self, change: Callable[[Any], Any]) -> SmallProgram:
        """With every output and every leaf of an argument changed."""
        steps = {n: Step(s.op, torch_internals.tree_map(change, s.arguments)) for n, s in self.steps.items()}
        return replace(self, steps=steps, outputs=tuple(map(change, self.outputs)))

    def substituted(self, old: Ref, new: Ref) -> SmallProgram:
        return self.mapped(lambda leaf: new if isinstance(leaf, Ref) and leaf == old else leaf)

    def pruned(self) -> SmallProgram:
        """Only what the outputs need, each step after those that it reads."""
        order: dict[str, None] = {}

        def visit(ref: Ref) -> None:
            if ref.name not in order:
                for source in self.steps[ref.name].refs() if ref.name in self.steps else ():
                    visit(source)
                order[ref.name] = None

        for output in self.outputs:
            visit(output)
        inputs = {name: self.inputs[name] for name in order if name in self.inputs}
        steps = {name: self.steps[name] for name in order if name in self.steps}
        return replace(self, inputs=inputs, steps=steps, outputs=tuple(dict.fromkeys(self.outputs)))

    def as_example(self, values: dict[str, torch.Tensor] | None = None) -> dict[str, Any]:
        """The keys of an entry of `examples`. `values` are written out for the inputs that they name."""
        inputs = {name: _input_text(given, (values or {}).get(name)) for name, given in self.inputs.items()}
        return write_example(self._call(), inputs, self.setting.ios, self.setting.precision)

    def _call(self) -> str:
        """A result that is read twice is named by a comprehension, since an expression has no other way."""
        uses = Counter([*self.outputs, *(ref for step in self.steps.values() for ref in step.refs())])
        shared = [name for name in self.steps if uses[Ref(name)] > 1]

        def text(value: Any, named: bool = True) -> str:
            if isinstance(value, list):
                return write_list(map(text, value))
            if not isinstance(value, Ref):
                return repr(value)
            if value.name in self.inputs or (named and value.name in shared):
                return value.name
            return _step_text(self.steps[value.name], text)

        results = text(self.outputs[0] if len(self.outputs) == 1 else list(self.outputs))
        loops = "".join(f" for {name} in [{text(Ref(name), named=False)}]" for name in shared)
        return f"[{results}{loops}]" if loops else results


def _step_text(step: Step, text: Callable[[Any], str]) -> str:
    given = {name: text(value) for name, value in step.arguments.items()}
    if step.op in (ITEM, SIZE):
        return f"{given['a']}{'.shape' * (step.op == SIZE)}[{given['b']}]"
    if step.op in _INFIX:
        return f"({given['a']} {_INFIX[step.op]} {given['b']})"
    if step.op.startswith("sym."):
        return write_call(step.op.replace(".", "_"), {}, given.values())
    if step.op.startswith("mil."):
        return write_call(step.op, given)
    leading = itertools.takewhile(lambda p: p.name in given and not p.keyword_only, ops.parameters(step.op))
    positional = [given.pop(parameter.name) for parameter in list(leading)]
    namespace, name, _ = step.op.split(".")
    op = f"{namespace}.{name}" if len(torch_internals.overloads(namespace, name)) == 1 else step.op
    return write_call(op, given, positional)


def _input_text(given: Input, values: torch.Tensor | None) -> str:
    tensor = given.tensor
    ranges = {dim: write_range(low and tensor.shape[dim], high) for dim, (low, high) in given.dynamic.items()}
    shape = [ranges.get(dim, size) for dim, size in enumerate(tensor.shape)]
    if values is None or values.shape != tensor.shape:
        values = tensor if given.role == "const" or not tensor.is_floating_point() else None
    numbers = [] if values is None else values.flatten().tolist()
    if len(numbers) > _MOST_WRITTEN_VALUES:
        numbers = numbers[:1] if len(set(numbers)) == 1 else []
    return write_input(dtype_name(tensor.dtype), shape, given.role, numbers, not tensor.is_contiguous())


def example_text(example: dict[str, Any]) -> str:
    """One line of YAML, as the bundled files write an example."""
    return "- {" + ", ".join(f"{key}: {json.dumps(value)}" for key, value in example.items()) + "}"


def operand_slots(program: SmallProgram) -> Iterator[tuple[str, str, int | None]]:
    """Each place where a step reads a tensor: the step, the parameter, and the position in a list."""
    for name, step in program.steps.items():
        for parameter, value in step.arguments.items() if is_op(step) else ():
            if isinstance(value, Ref):
                yield name, parameter, None
            elif isinstance(value, list):
                yield from ((name, parameter, n) for n, item in enumerate(value) if isinstance(item, Ref))


def is_op(step: Step) -> bool:
    """Whether it computes tensors, and is no arithmetic on sizes."""
    return step.op not in (ITEM, SIZE) and not step.op.startswith("sym.")
