"""Builds a rule's example: an exported program or, from `mil.*` calls, a MIL function."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import Function as MilFunction
from coremltools.converters.mil.mil import get_new_symbol, types

from engine import limits, torch_internals
from engine.backend.coreml import internals
from engine.backend.coreml.conversion.tensors import unwrap, wrap
from engine.backend.coreml.vocabulary import MIL_NAMESPACE
from engine.errors import LimitError, RuleError, first_line
from engine.graph import ops
from engine.graph.facts.declarations import Declared, fact
from engine.graph.facts.tensors import SYMBOLIC, MetaTensor
from engine.language.expressions.compiler import compile_expression
from engine.language.expressions.frame import Frame
from engine.language.expressions.functions import FUNCTIONS
from engine.language.expressions.parser import Source
from engine.language.expressions.vocabulary import Entry, Function, Namespace, Vocabulary
from engine.language.rules.chips import CHIPS
from engine.language.rules.devices import Device
from engine.language.rules.rule_file import Rule
from engine.language.rules.versions import TARGETS, in_range
from engine.numerics.dtypes import dtype_name
from engine.numerics.notation import Input, parse_input

_NAMESPACES = (
    "aten",
    "dim_order_ops",
    "quant",
    "quantized_decomposed",
    "torchao",
    "coreml_rules",
    *ops.OPTIONAL_LIBRARIES,
)
# The default target is the first of these that the rule applies to.
_PREFERRED_TARGETS = (18, *reversed(TARGETS))


class _Tensor(Declared):
    """A tensor or a size in an example. It is wrapped so that an expression can reach only its shape."""

    kind = "example"

    def __init__(self, value: Any) -> None:
        self.value = value

    @fact("list[any]")
    def shape(self) -> list[Any]:
        return _wrapped(list(self.value.shape))


def _size_operator(name: str) -> Any:
    return lambda self, other: _Tensor(getattr(self.value, name)(_unwrapped(other)))


for _name in ("add", "radd", "sub", "rsub", "mul", "rmul", "truediv", "floordiv", "mod", "lt", "le", "gt", "ge"):
    setattr(_Tensor, f"__{_name}__", _size_operator(f"__{_name}__"))


def _wrapped(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_wrapped(item) for item in value]
    return _Tensor(value) if isinstance(value, (torch.Tensor, *SYMBOLIC)) else value


def _unwrapped(value: Any) -> Any:
    if isinstance(value, list):
        return [_unwrapped(item) for item in value]
    return value.value if isinstance(value, _Tensor) else ops.as_argument(value)


def _call_op(namespace: str, frame: Frame, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
    if namespace == "mil":
        return MIL_NAMESPACE.call(frame, name, args, kwargs)
    op: Any = functools.reduce(getattr, [namespace, *name.split(".")], torch.ops)
    return _wrapped(
        op(*_unwrapped(args), **{key.removesuffix("_"): _unwrapped(value) for key, value in kwargs.items()})
    )


def _unary_op(name: str) -> Any:
    if name.removeprefix("aten.") not in ops.callable_ops("aten"):
        raise ValueError(f"{name!r} is not the name of an aten op")
    return ops.overload_named(f"{name}.default")


def _cond(predicate: _Tensor, first: str, second: str, operand: _Tensor) -> Any:
    then, otherwise = _unary_op(first), _unary_op(second)
    return _wrapped(torch.cond(predicate.value, lambda x: then(x), lambda x: otherwise(x), (operand.value,)))


def _repeat_op(count: _Tensor, name: str, operand: _Tensor) -> Any:
    op, start = _unary_op(name), (count.value, operand.value)
    return _wrapped(torch.while_loop(lambda left, x: left > 0, lambda left, x: (left - 1, op(x)), start)[1])


def _on_sizes(function: Any) -> Any:
    return lambda *sizes: _wrapped(function(*map(_unwrapped, sizes)))


# The ops on sizes that an example writes as a call, with how they are written and what they give.
SIZE_FUNCTIONS = {
    "sym.min": ("sym_min(a, b)", "The smaller of two sizes."),
    "sym.max": ("sym_max(a, b)", "The larger of two sizes."),
    "sym.float": ("sym_float(a)", "A size as a float."),
    "sym.ceil": ("sym_ceil(a)", "A float that is computed from sizes, rounded up."),
    "sym.floor": ("sym_floor(a)", "The same, rounded down."),
    "sym.trunc": ("sym_trunc(a)", "The same, rounded towards zero."),
}
EXAMPLE_FUNCTIONS = {
    "cond": Function(
        _cond, "any", "cond(predicate, 'aten.a', 'aten.b', x)", "`torch.cond` between two ops of one operand."
    ),
    "repeat_op": Function(
        _repeat_op, "any", "repeat_op(count, 'aten.a', x)", "`torch.while_loop` over an op of one operand."
    ),
    **{
        call.partition("(")[0]: Function(_on_sizes(ops.SIZE_OPS[op]), "any", call, description)
        for op, (call, description) in SIZE_FUNCTIONS.items()
    },
}


@dataclass
class Names:
    values: dict[str, Any]

    def lookup(self, name: str) -> Any:
        return self.values[name]


# Takes the tensors by their names, and returns the results.
Computation = Callable[[dict[str, Any]], Any]


class ExampleModel(torch.nn.Module):
    """Its constants and its state are buffers."""

    def __init__(self, compute: Computation, inputs: Mapping[str, Input]) -> None:
        super().__init__()
        self._compute, self._fed = compute, {name: given for name, given in inputs.items() if given.role == "input"}
        self._stored = [name for name in inputs if name not in self._fed]
        for name in self._stored:
            self.register_buffer(f"stored_{name}", inputs[name].tensor.clone())

    def forward(self, *tensors: torch.Tensor) -> Any:
        stored = {name: getattr(self, f"stored_{name}") for name in self._stored}
        return self._compute(dict(zip(self._fed, tensors, strict=True)) | stored)

    def example_inputs(self) -> tuple[torch.Tensor, ...]:
        return tuple(given.tensor.clone() for given in self._fed.values())

    def export(self) -> Any:
        shapes = tuple({dim: _dynamic(*ends) for dim, ends in given.dynamic.items()} for given in self._fed.values())
        return torch.export.export(self, self.example_inputs(), dynamic_shapes=(shapes,) if any(shapes) else None)


def compile_call(source: Source, inputs: Collection[str], is_mil: bool = False) -> Computation:
    """It runs on torch's tensors or, with `is_mil`, on MilTensors."""
    call = compile_expression(source, example_vocabulary(inputs, is_mil, _call_op, EXAMPLE_FUNCTIONS), {})
    if is_mil:
        return lambda values: call(Frame(Names(values)))
    return lambda values: _unwrapped(call(Frame(Names({name: _Tensor(each) for name, each in values.items()}))))


def example_vocabulary(
    inputs: Collection[str], is_mil: bool, call_op: Callable[..., Any], functions: Mapping[str, Function]
) -> Vocabulary:
    """`call_op` takes an op's namespace, and then what a Namespace passes to its `call`."""
    namespaces = {
        name: Namespace(functools.partial(ops.callable_ops, name), functools.partial(call_op, name))
        for name in _NAMESPACES
    }
    if is_mil:
        namespaces = {"mil": replace(MIL_NAMESPACE, call=functools.partial(call_op, "mil"))}
    return Vocabulary(
        dict.fromkeys(inputs, Entry("any")), {**FUNCTIONS, **functions}, {"example": _Tensor.facts}, namespaces
    )


class BuiltExample:
    def __init__(self, rule: Rule, position: int) -> None:
        self.spec, applies = rule.spec.examples[position], rule.spec.applies
        self.where = rule.where("examples", position)
        self.ios = self.spec.target or next((t for t in _PREFERRED_TARGETS if in_range(str(t), applies.ios)), 18)
        case = self.spec.fires if isinstance(self.spec.fires, str) else next(iter(self.spec.near), None)
        allowed = rule.spec.devices_of(case).chip
        self.chip = self.spec.chip or next((c for c in CHIPS if Device(c).within(allowed, None, self.ios)), None)
        for_neural_engine = rule.spec.scope == "mil" and not rule.spec.is_guard
        self.precision = self.spec.precision or applies.precision or ("fp16" if for_neural_engine else "fp32")
        generator = torch.Generator().manual_seed(0)
        self.inputs = {
            name: parse_input(written, rule.source(str(written), "examples", position, name), generator)
            for name, written in self.spec.inputs.items()
        }
        self.is_mil = rule.spec.scope == "mil" and self.spec.call.lstrip("[").startswith("mil.")
        called = (name for name in ops.OPTIONAL_LIBRARIES if f"{name}." in self.spec.call)
        self.missing_library = next((name for name in called if not ops.import_library(name)), None)
        source = rule.source(self.spec.call, "examples", position, "call")
        self.call, self._compute = source, compile_call(source, self.inputs, self.is_mil)

    def export(self) -> Any:
        """Exported anew each time, since ExecuTorch may fix a dynamic size of the program that it lowers."""
        try:
            program = ExampleModel(self._compute, self.inputs).export()
        except RuleError:
            raise
        except Exception as error:
            raise RuleError(self.where, f"the example does not export: {first_line(error)}") from error
        sizes = [
            MetaTensor(meta).numel
            for node in program.graph.nodes
            for meta in torch_internals.tree_leaves(node.meta.get("val"))
        ]
        if any(
            getattr(size, "example", size) > limits.EXAMPLE_ELEMENTS
            for size in sizes
            if isinstance(getattr(size, "example", size), int)
        ):
            raise LimitError(self.where, f"an example's tensor may have {limits.EXAMPLE_ELEMENTS:,} elements")
        return program

    def build_mil(self) -> Any:
        try:
            return mil_function(self._compute, self.inputs, self.ios)
        except RuleError:
            raise
        except Exception as error:
            raise RuleError(self.where, f"the example does not build: {first_line(error)}") from error
        finally:
            internals.forget_scratch_names()


def _dynamic(low: int, high: int | None) -> Any:
    """Only a named size keeps a lower bound of 0."""
    return torch.export.Dim.DYNAMIC(min=low, max=high) if low else torch.export.Dim(f"up_to_{high}", max=high)


def mil_function(compute: Computation, inputs: Mapping[str, Input], ios: int) -> Any:
    fed = {name: _mil_placeholder(given) for name, given in inputs.items() if given.role != "const"}
    function = MilFunction(fed, opset_version=internals.opset(ios))
    with internals.building(function):
        stored = {name: mb.const(val=v.tensor.numpy()[()].copy()) for name, v in inputs.items() if name not in fed}
        results = compute({name: wrap(variable) for name, variable in (function.inputs | stored).items()})
        function.set_outputs(torch_internals.tree_leaves(unwrap(results)))
    return function


def _mil_placeholder(given: Input) -> Any:
    shape = [get_new_symbol() if dim in given.dynamic else size for dim, size in enumerate(given.tensor.shape)]
    dtype = dtype_name(given.tensor.dtype).replace("float", "fp").replace("int64", "int32")
    if given.role == "state":
        return mb.state_tensor_placeholder(shape, types.string_to_builtin(dtype))
    return mb.placeholder(shape, types.string_to_builtin(dtype), allow_rank0_input=True)
