"""Runs the `convert:` expressions of the rules that fired on a node."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from coremltools.converters.mil import Builder as mb

from engine import torch_internals
from engine.backend.coreml import internals
from engine.backend.coreml.conversion.tensors import MilTensor, cast_exactly, unwrap, working_dtype, wrap
from engine.errors import LimitError, LoweringError, first_line
from engine.graph import ops
from engine.graph.facts.declarations import Declared, fact
from engine.graph.facts.nodes import TARGET_NAMES, Call, literal
from engine.graph.facts.tensors import MetaTensor
from engine.language.expressions.compiler import Expression
from engine.language.expressions.frame import Frame
from engine.language.expressions.vocabulary import FLOAT_DTYPES, Function
from engine.language.rules.format import Assumptions
from engine.language.rules.rule_file import Rule
from engine.language.rules.rulebook import Firing
from engine.language.rules.versions import Environment

_RESULT_DTYPES = ("bool", "int32", "int64", *FLOAT_DTYPES)


class BrokenConversion(LoweringError):
    """A rule's `convert:` expression raised an error itself, outside the stock converter that it calls."""

    def __init__(self, rule: Rule, problem: str) -> None:
        super().__init__(rule, problem)
        self.rule, self.problem = rule, problem

    def __str__(self) -> str:
        return f"{self.rule.place}: the `convert:` of rule {self.rule.id} failed ({self.problem})"


class _StockFailed(Exception):
    """Wraps an error of the stock converter, so that it is not blamed on the calling expressions."""


@dataclass(frozen=True)
class Conversion:
    """A chain of expressions. `stock(...)` in one calls the next, and after the last comes coremltools' converter."""

    steps: tuple[tuple[Rule, Expression], ...]
    environment: Environment
    # Whether the last step builds the op by itself.
    replaces_converter: bool = False
    assumes: Assumptions = field(default_factory=Assumptions, compare=False)

    @classmethod
    def of(cls, firings: Sequence[Firing], environment: Environment) -> Conversion | None:
        """Chains the conversions that fired. Those that call `stock()` come first, then at most one that builds the op
        itself.

        Among the latter, a user's rule wins over a bundled one, and then the last defined wins.
        """
        applied = [firing for firing in firings if firing.applied and firing.branch.convert]
        applied.sort(key=lambda firing: (firing.rule.scope == "node", firing.rule.rule.bundled))
        wrappers = [firing for firing in applied if not firing.branch.replaces_converter]
        whole = [firing for firing in applied if firing.branch.replaces_converter]
        last = [max(reversed(whole), key=lambda firing: not firing.rule.rule.bundled)] if whole else []
        steps = tuple(dict.fromkeys((f.rule.rule, f.branch.convert) for f in wrappers + last if f.branch.convert))
        if not steps:
            return None
        return cls(steps, environment, bool(last), Assumptions.of_all([f.branch.assumes for f in wrappers + last]))

    def __deepcopy__(self, memo: object) -> Conversion:
        return self

    def build(self, fx: Any, variable_of: Callable[[Any], Any]) -> Any:
        """Builds the node's MIL variable, or a tuple of them, in the dtype that torch declares."""
        sources = {source: wrap(variable_of(source)) for source in fx.all_input_nodes}
        as_float32 = {s: cast_exactly(w, "float32") if w.dtype == "float16" else w for s, w in sources.items()}

        def operand(argument: Any) -> Any:
            if isinstance(argument, list | tuple):
                return [operand(item) for item in argument]
            return as_float32[argument] if isinstance(argument, torch.fx.Node) else argument

        written = ops.bind(ops.name_of(fx.target), fx.args, fx.kwargs)
        try:
            result = _Step(self, 0, fx, {name: operand(argument) for name, argument in written.items()}).run()
        except _StockFailed as failure:
            raise failure.args[0] from None
        meta = fx.meta.get("val")
        if isinstance(meta, list | tuple):
            results = [*(result if isinstance(result, list) else [result]), *[None] * len(meta)]
            return tuple(unwrap(_in_dtype(item, wanted)) for item, wanted in zip(results, meta, strict=False))
        if result is None:
            return None
        variable = _in_dtype(result, meta).var
        if any(variable is tensor.var for tensor in sources.values()):
            # coremltools folds some scalars to a Python float, and then cannot fold an identity of one.
            if type(variable.val) is float:
                variable = _in_dtype(variable.val, meta).var
            return mb.identity(x=variable, name=fx.name)
        variable.name = fx.name
        return variable


def _in_dtype(result: Any, meta: Any) -> Any:
    dtype = MetaTensor(meta).dtype
    if result is None or (isinstance(result, MilTensor) and dtype not in _RESULT_DTYPES):
        return result
    return cast_exactly(result, "float16" if dtype == "float16" else working_dtype(dtype))


@dataclass
class _Op(Declared):
    """The value of `node` during conversion, when the surrounding graph is no longer available."""

    name: str

    @fact("op")
    def op(self) -> str:
        return ops.OpName(self.name)


@dataclass
class _Step:
    """The subject of one `convert:` expression."""

    conversion: Conversion
    position: int
    fx: Any
    written: dict[str, Any]

    @property
    def parameters(self) -> tuple[ops.Parameter, ...]:
        return ops.parameters(ops.name_of(self.fx.target))

    def run(self) -> Any:
        if self.position < len(self.conversion.steps):
            rule, expression = self.conversion.steps[self.position]
            try:
                return expression(Frame(self))
            except (_StockFailed, BrokenConversion, LimitError):
                raise
            except Exception as error:
                raise BrokenConversion(rule, first_line(error)) from error
        changes = {name: unwrap(argument) for name, argument in self.written.items()}
        args, kwargs = ops.with_arguments(ops.name_of(self.fx.target), (), {}, changes)
        try:
            return wrap(internals.run_stock_converter(self.fx.target, args, kwargs, f"{self.fx.name}_stock"))
        except Exception as error:
            raise _StockFailed(error) from error

    def call_next(self, changes: dict[str, Any]) -> Any:
        return _Step(self.conversion, self.position + 1, self.fx, self.written | changes).run()

    def lookup(self, name: str) -> Any:
        meta = self.fx.meta.get("val")
        if name in ("result", "results"):
            results = [MetaTensor(item) for item in (meta if isinstance(meta, list | tuple) else [meta])]
            return results if name == "results" else results[0]
        if name in TARGET_NAMES:
            return getattr(self.conversion.environment, name)
        if name == "node":
            return _Op(ops.name_of(self.fx.target))
        if name == "args":
            return [self.lookup(parameter.name) for parameter in self.parameters]
        if name == "inputs":
            return [leaf for leaf in torch_internals.tree_leaves(self.written) if isinstance(leaf, MilTensor)]
        return literal(self.written.get(name, next((p.default for p in self.parameters if p.name == name), None)))

    def is_used(self, position: int) -> bool:
        return any(user.args[1] == position and user.users for user in self.fx.users)


def _stock(frame: Frame, *args: Any, **changes: Any) -> Any:
    step: _Step = frame.subject
    frame.spend(5000)
    return step.call_next({p.name: value for p, value in zip(step.parameters, args, strict=False)} | changes)


def _stock_with_defaults(frame: Frame) -> Any:
    step: _Step = frame.subject
    return _stock(
        frame, **{p.name: p.default for p in step.parameters if not p.keyword_only and p.name not in step.written}
    )


STOCK_FUNCTIONS = {
    "stock": Function(
        _stock,
        "any",
        "stock(first, ..., name=value)",
        "Converts the call with the remaining rules and coremltools' converter, replacing the given arguments.",
        takes_frame=True,
        names_arguments=True,
    ),
    "stock_with_defaults": Function(
        _stock_with_defaults,
        "any",
        "stock_with_defaults()",
        "`stock()` with every default written out.",
        takes_frame=True,
    ),
}


def convert_call(call: Call, conversion: Conversion | None, variable_of: Callable[[Any], Any]) -> list[Any]:
    fx = call.fx
    if conversion:
        result = conversion.build(fx, variable_of)
    else:
        args, kwargs = torch.fx.map_arg((fx.args, fx.kwargs), variable_of)
        result = internals.run_stock_converter(fx.target, args, kwargs, fx.name)
    return list(result) if isinstance(result, list | tuple) else [result]
