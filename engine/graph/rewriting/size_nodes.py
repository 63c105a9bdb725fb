"""Nodes that compute a dynamic size, from the program's inputs and from sizes that the graph has already."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch

from engine import torch_internals
from engine.graph.facts.rounded_sizes import integer_form

_READ_SIZE = torch.ops.aten.sym_size.int
# By the name of sympy's or torch's class for the expression.
_OPERATORS: dict[str, Any] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": torch.sym_max,
    "Min": torch.sym_min,
}


def _is_set_by_data(size: Any) -> bool:
    return size.node.expr.is_Symbol and torch_internals.has_free_unbacked_symbols(size)


class SizeNodes:
    """No size is read off a computed tensor, which would keep that tensor in the graph when its rule replaces it."""

    def __init__(self, before: Any, add: Callable[..., Any]) -> None:
        """`add` takes an op and its arguments, and gives the node that it has put ahead of `before`."""
        self._before, self._add = before, add

    @functools.cached_property
    def _sources(self) -> dict[Any, Callable[[], Any]]:
        found: dict[Any, Callable[[], Any]] = {}
        for fx in self._before.graph.nodes:
            if fx is self._before:
                break
            example = fx.meta.get("val")
            if isinstance(example, torch.SymInt | torch.SymFloat | torch.SymBool):
                found[example.node.expr] = functools.partial(lambda node: node, fx)
            elif torch.is_tensor(example):
                for dim, size in enumerate(example.shape):
                    # A size that depends on data is read off the first tensor that has it.
                    if isinstance(size, torch.SymInt) and (fx.op == "placeholder" or _is_set_by_data(size)):
                        found.setdefault(size.node.expr, functools.partial(self._add, _READ_SIZE, fx, dim))
        return found

    def node_for(self, expression: Any) -> Any:
        """A plain integer is returned as it is."""
        if expression is None:
            raise ValueError("a dynamic size is known only by its range")
        if expression.is_Integer:
            return int(expression)
        if form := integer_form(expression):  # Core ML cannot compute a size through floats.
            size = self.node_for(form.size)
            size = self._add(operator.mul, size, form.factor) if form.factor != 1 else size
            size = self._add(operator.add, size, form.offset) if form.offset else size
            return self._add(operator.floordiv, size, form.divisor)
        if expression in self._sources:
            return self._sources[expression]()
        if expression.is_Symbol:
            return self._solved(expression)
        kind, parts = type(expression).__name__, expression.args
        if kind == "floor":
            return self._add(operator.floordiv, *map(self.node_for, parts[0].as_numer_denom()))
        if kind == "Pow" and parts[1].is_Integer and parts[1] > 0:
            kind, parts = "Mul", [parts[0]] * int(parts[1])
        if kind not in _OPERATORS:
            raise ValueError(f"the size {expression} cannot be computed in the graph")
        return functools.reduce(functools.partial(self._add, _OPERATORS[kind]), map(self.node_for, parts))

    def _solved(self, symbol: Any) -> Any:
        """An input's size may be derived, such as 4 * n + 1, with no n to read."""
        for known, source in self._sources.items():
            if known.free_symbols == {symbol}:
                offset, term = known.as_coeff_Add()
                factor, rest = term.as_coeff_Mul()
                if rest == symbol:
                    return self._add(operator.floordiv, self._add(operator.sub, source(), int(offset)), int(factor))
        raise ValueError(f"the size {symbol} is not that of an input")
