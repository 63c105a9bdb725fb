"""Runs an expression in the notation of examples, and records its ops as the steps of a small program."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from engine import torch_internals
from engine.authoring.examples.builder import SIZE_FUNCTIONS, Names, example_vocabulary
from engine.authoring.fuzz.programs import ITEM, SIZE, Ref, SmallProgram, Step
from engine.graph import ops
from engine.graph.facts.declarations import Declared, fact
from engine.language.expressions.compiler import compile_expression
from engine.language.expressions.frame import Frame
from engine.language.expressions.parser import Source
from engine.language.expressions.vocabulary import Function
from engine.numerics.notation import Input


class _Symbol(Declared):
    """A tensor or a size of an example that is being recorded."""

    kind = "example"

    def __init__(self, recorder: ProgramRecorder, ref: Ref, value: Any) -> None:
        self.recorder, self.ref, self.value = recorder, ref, value

    @fact("list[any]")
    def shape(self) -> list[Any]:
        return [self.recorder.add(SIZE, {"a": self, "b": dim}, size) for dim, size in enumerate(self.value.shape)]


def _operator(name: str, reflected: bool) -> Any:
    def apply(self: _Symbol, other: Any) -> Any:
        a, b = (other, self) if reflected else (self, other)
        if self.recorder.is_mil:
            return self.recorder.add(f"mil.{name}", {"x": a, "y": b}, None)
        return self.recorder.add(f"sym.{name}", {"a": a, "b": b}, ops.SIZE_OPS[f"sym.{name}"](value_of(a), value_of(b)))

    return apply


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod"):
    setattr(_Symbol, f"__{_name}__", _operator(_name, reflected=False))
    setattr(_Symbol, f"__r{_name}__", _operator(_name, reflected=True))


def value_of(leaf: Any) -> Any:
    """What an argument is when the example runs."""
    return leaf.value if isinstance(leaf, _Symbol) else ops.as_argument(leaf)


class ProgramRecorder:
    def __init__(self, program: SmallProgram, is_mil: bool = False) -> None:
        self.program, self.is_mil = program, is_mil

    def record(
        self, call: Source, names: dict[str, Any], functions: Mapping[str, Callable[..., Any]] | None = None
    ) -> tuple[Ref, ...]:
        """Adds the expression's steps, and returns its results. A tensor among `names` is given as a `symbol`."""
        own: dict[str, Any] = {op.replace(".", "_"): functools.partial(self._on_sizes, op) for op in SIZE_FUNCTIONS}
        callables = {name: Function(run, "any", "", "") for name, run in (own | dict(functions or {})).items()}
        words = example_vocabulary(names, self.is_mil, self._call, callables)
        results = compile_expression(call, words, {})(Frame(Names(names)))
        return tuple(leaf.ref for leaf in torch_internals.tree_leaves(results))

    def symbol(self, ref: Ref, value: Any) -> Any:
        return _Symbol(self, ref, value)

    def constant(self, tensor: torch.Tensor, name: str) -> Any:
        """A new constant, unless the program has one of this name."""
        given = self.program.inputs.get(name) or Input(tensor, "const", {})
        self.program, ref = self.program.with_input(given, name)
        return self.symbol(ref, given.tensor)

    def add(self, op: str, arguments: dict[str, Any], value: Any) -> Any:
        written = torch_internals.tree_map(lambda leaf: leaf.ref if isinstance(leaf, _Symbol) else leaf, arguments)
        self.program, ref = self.program.with_step(Step(op, written))
        if not isinstance(value, list | tuple):
            return _Symbol(self, ref, value)
        return [self.add(ITEM, {"a": ref, "b": position}, item) for position, item in enumerate(value)]

    def _on_sizes(self, op: str, *sizes: Any) -> Any:
        return self.add(op, dict(zip("ab", sizes, strict=False)), ops.SIZE_OPS[op](*map(value_of, sizes)))

    def _call(self, namespace: str, frame: Frame, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if self.is_mil:
            return self.add(f"mil.{name}", kwargs, None)
        kwargs = {key.removesuffix("_"): value for key, value in kwargs.items()}
        real_args, real_kwargs = torch_internals.tree_map(value_of, (args, kwargs))
        packet = functools.reduce(getattr, [namespace, *name.split(".")], torch.ops)
        op = torch_internals.overload_for(packet, real_args, real_kwargs)
        if torch_internals.schema(op).is_mutable:
            raise ValueError("a generated program writes nothing in place")
        return self.add(str(op), ops.bind(str(op), tuple(args), kwargs), op(*real_args, **real_kwargs))
