"""A few nodes of an FX graph as a function of the values that they read, to run on generated inputs."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from operator import getitem
from typing import Any

import torch

from engine import torch_internals
from engine.graph import ops
from engine.graph.evaluation.eager import EagerInterpreter, repeatable
from engine.graph.evaluation.preconditions import is_safe_to_call
from engine.graph.facts.tensors import SYMBOLIC
from engine.graph.inputs.shapes import Sizes
from engine.graph.op_groups import is_in_group, ops_in_group
from engine.graph.program import cone
from engine.numerics.criterion import Run
from engine.numerics.distributions import Operand
from engine.numerics.perturbation import Float16Rounding, Perturbation
from engine.numerics.thresholds import FLOAT32_MASK, SMALL_CONSTANT_ELEMENTS

_aten = torch.ops.aten
# ExecuTorch makes a copy for each of these views, so nothing that reads one can fail on its strides.
AS_COPIES = {_aten.view.default: _aten.reshape.default, _aten._unsafe_view.default: _aten.reshape.default}
# At other sizes than the example's, a tensor may have this many elements, or this many times the example's.
_ALWAYS_AFFORDABLE, _MOST_GROWTH = 1 << 22, 8


class Subgraph:
    """A copy, so it stays as it is when the graph changes."""

    def __init__(self, results: Sequence[Any], inputs: Sequence[Any]) -> None:
        """The results must be computable from `inputs` alone."""
        self.graph, outside = torch.fx.Graph(), set(inputs)
        copies = {fx: self.graph.placeholder(f"input_{n}") for n, fx in enumerate(inputs)}
        for fx in inputs:
            copies[fx].meta["val"] = fx.meta.get("val")
        for fx in cone(results, lambda node: node not in outside)[0]:
            copies[fx] = self.graph.call_function(
                fx.target, *torch.fx.map_arg((fx.args, fx.kwargs), copies.__getitem__)
            )
            copies[fx].meta["val"] = fx.meta.get("val")
            uses_indices = any(user.args[1:] == (1,) and user.users for user in fx.users if user.target is getitem)
            copies[fx] = _made_definite(copies[fx], uses_indices)
        self.graph.output([copies[fx] for fx in results])

    def structure(self) -> str:
        """Equal for subgraphs that compute the same from their inputs."""
        return repr([(str(fx.target), fx.args, fx.kwargs) for fx in self.graph.nodes])

    def bound(self, fixed: Mapping[int, Any]) -> Run:
        """With the inputs at these positions given. The function takes the others, in order."""
        placeholders = self.graph.find_nodes(op="placeholder")

        def run(values: list[Any], rounding: Perturbation | None) -> list[Any]:
            rest = iter(values)
            args = [fixed[n] if n in fixed else next(rest) for n in range(len(placeholders))]
            args = [arg.resolve_conj() if torch.is_tensor(arg) else arg for arg in args]
            exact = _from_no_data(self.graph) if isinstance(rounding, Float16Rounding) else ()
            walk = EagerInterpreter(self.graph, rounding, weights=[placeholders[n] for n in fixed], exact=exact)
            with repeatable():
                return [torch.as_tensor(result) for result in walk.run(*args)]  # A size is compared as a tensor.

        return run


def _from_no_data(graph: torch.fx.Graph) -> set[Any]:
    """The ops that a lowering computes in float32: positions from dynamic sizes, and the steps of a folded constant."""
    literals, positions = set[Any](), set[Any]()
    for fx in graph.nodes:
        sources = [source for source in fx.all_input_nodes if source not in literals]
        if isinstance(fx.meta.get("val"), SYMBOLIC) or (sources and positions.issuperset(sources)):
            positions.add(fx)
        elif not sources and fx.op == "call_function":
            literals.add(fx)
    without_data = literals | positions
    return positions | {fx for fx in literals if without_data.issuperset(fx.users)}


def _made_definite(fx: Any, uses_indices: bool) -> Any:
    """Settles what torch leaves unspecified: the values of an empty tensor, complex infinities, an unsorted order."""
    fx.target = AS_COPIES.get(fx.target, fx.target)
    if is_in_group(fx, "UNINITIALIZED"):
        filler = math.nan if fx.meta["val"].is_floating_point() else 0
        return fx.graph.call_function(_aten.full_like.default, (fx, filler))
    if torch.is_tensor(meta := fx.meta["val"]) and meta.is_complex():
        return fx.graph.call_function(_plain_complex, (fx,))
    if is_in_group(fx, "BAG_LOOKUPS") or (is_in_group(fx, "ANY_OF_TIES") and uses_indices):
        with fx.graph.inserting_before(fx):
            fx.graph.call_function(_require_defined, (ops.name_of(fx.target), fx.args, fx.kwargs))
    if is_in_group(fx, "UNORDERED_TIES") and "sorted" in ops.bind(name := ops.name_of(fx.target), fx.args, fx.kwargs):
        fx.args, fx.kwargs = ops.with_arguments(name, fx.args, fx.kwargs, {"sorted": True})
    return fx


def _require_defined(op: str, args: Any, kwargs: Any) -> None:
    """Raises for values on which the op has no one result, so that others are drawn."""
    has_ties = op in ops_in_group("ANY_OF_TIES") and args[0].unique().numel() < args[0].numel()
    if has_ties or not is_safe_to_call(op, ops.bind(op, args, kwargs)):
        raise ValueError(f"{op} is not defined for these values")


def _plain_complex(z: torch.Tensor) -> torch.Tensor:
    """With NaN for each value at or near infinity. A lazy conjugation is carried out, for `view_as_real`."""
    z = z.resolve_conj()
    return z if (fits := z.abs() < FLOAT32_MASK).all() else z.masked_fill(~fits, complex(math.nan, math.nan))


def size_choices(nodes: Collection[Any]) -> list[Sizes]:
    """The example's sizes, and then the smallest and slightly larger ones, as far as the export allows those."""
    metas = [leaf for fx in nodes for leaf in torch_internals.tree_leaves(fx.meta.get("val"))]
    numbers = [n for meta in metas for n in getattr(meta, "shape", [meta]) if isinstance(n, SYMBOLIC)]
    ranges = torch_internals.symbol_ranges(numbers)
    choices: list[Sizes] = [
        {symbol: int(size.example) for symbol, size in ranges.items()},
        {symbol: int(min(max(size.low, 2), size.example)) for symbol, size in ranges.items()},
        {symbol: int(min(size.example + 3, size.high)) for symbol, size in ranges.items()},
    ]
    others = [each for n, each in enumerate(choices) if each not in choices[:n]][1:]
    if not others:
        return choices[:1]
    # A few more along each of many dynamic axes would multiply to more than the memory holds.
    most = max(_ALWAYS_AFFORDABLE, _MOST_GROWTH * largest_tensor(nodes, choices[0]))
    allowed = (each for each in others if torch_internals.guards_allow(numbers[0], each))
    return [choices[0], *(each for each in allowed if largest_tensor(nodes, each) <= most)]


def operand_for(fx: Any, sizes: Sizes, example: torch.Tensor | None = None) -> Operand:
    meta = fx.meta["val"]
    order = torch_internals.dims_by_stride(meta) if torch_internals.has_odd_strides(meta) else None
    shape = [torch_internals.value_at(size, sizes) for size in meta.shape]
    return Operand(fx.name, shape, meta.dtype, order, example)


def largest_tensor(nodes: Iterable[Any], sizes: Sizes) -> int:
    tensors = (
        leaf for fx in nodes for leaf in torch_internals.tree_leaves(fx.meta.get("val")) if torch.is_tensor(leaf)
    )
    return max((math.prod(torch_internals.value_at(n, sizes) for n in t.shape) for t in tensors), default=0)


def dtypes_of(nodes: Iterable[Any]) -> set[torch.dtype]:
    metas = (leaf for fx in nodes for leaf in torch_internals.tree_leaves(fx.meta.get("val")))
    return {meta.dtype for meta in metas if torch.is_tensor(meta)}


def is_sized_by_data(nodes: Iterable[Any]) -> bool:
    metas = (leaf for fx in nodes for leaf in torch_internals.tree_leaves(fx.meta.get("val")))
    return any(torch.is_tensor(meta) and torch_internals.has_free_unbacked_symbols(meta) for meta in metas)


def written_numbers(nodes: Iterable[Any]) -> set[float]:
    """The numbers that these nodes take as operands, and not as dims or sizes."""
    found: set[float] = set()
    for fx in (fx for fx in nodes if fx.op == "call_function" and torch_internals.overload_of(fx.target)):
        written = ops.bind(name := ops.name_of(fx.target), fx.args, fx.kwargs)
        given = ((parameter, written.get(parameter.name)) for parameter in ops.parameters(name))
        found.update(n for parameter, n in given if type(n) is float or (type(n) is int and parameter.is_operand))
    return found


def numbers_in(constants: Iterable[Any]) -> set[float]:
    """The values of the small ones among these tensors."""
    small = (each for each in constants if torch.is_tensor(each) and each.numel() <= SMALL_CONSTANT_ELEMENTS)
    return {float(number) for each in small if not each.is_complex() for number in each.flatten().tolist()}
