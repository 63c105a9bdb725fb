"""The sizes that a program was exported for."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from engine import torch_internals
from engine.graph.facts.tensors import MetaTensor
from engine.graph.op_groups import is_in_group
from engine.graph.program import returned_nodes, user_inputs
from engine.language.expressions.unknowns import Size

# By the position of an input.
Shapes = dict[int, list[int]]
Enumerated = Mapping[int, list[list[int]]]
# A value for each symbol of the dynamic sizes.
Sizes = Mapping[Any, int]

# The most that a run at the largest size may take, by estimate.
MEMORY_LIMIT, WORK_LIMIT = 1 << 30, 70e9
# A few of the largest tensors are alive at once, and a comparison makes many copies of an output.
_BYTES_AN_ELEMENT, _BYTES_AN_OUTPUT_ELEMENT = 16, 64


@dataclass(frozen=True)
class LargestShapes:
    # Empty if no size can grow.
    shapes: Shapes
    # If the declared sizes are beyond the limits, says so.
    shortfall: str | None = None


class DynamicSizes:
    """The symbols in the shapes of a program's inputs, with their examples and their ranges."""

    def __init__(self, program: Any) -> None:
        self._program = program
        shapes = enumerate(MetaTensor(node.meta.get("val")).shape for node in user_inputs(program))
        self._shapes = {position: shape for position, shape in shapes if any(isinstance(n, Size) for n in shape)}
        sizes = [size for shape in self._shapes.values() for size in shape if isinstance(size, Size)]
        examples = {symbol: size.example for size in sizes for symbol in size.symbol.free_symbols}
        examples |= {size.symbol: size.example for size in sizes if size.symbol in examples}
        ranges = program.range_constraints
        self._examples = {s: int(n) for s, n in examples.items()} if examples.keys() <= ranges.keys() else {}
        self._lowest = {symbol: max(int(ranges[symbol].lower), 1) for symbol in self._examples}
        self._highest = {symbol: float(ranges[symbol].upper) for symbol in self._examples}

    def near_the_example(self) -> Iterator[Shapes]:
        """Yields the smallest shapes that are allowed, and those of about twice the example."""
        if self._examples:
            yield self._at(self._lowest)
            yield self._at({s: int(min(self._highest[s], 2 * n + 1)) for s, n in self._examples.items()})

    def largest(self, enumerated: Enumerated) -> LargestShapes:
        """Returns the largest declared shapes, halved until a run is within the limits. An unbounded size stays."""
        declared = {s: int(n) if math.isfinite(n) else self._examples[s] for s, n in self._highest.items()}
        for position, listed in enumerated.items():
            for size, *choices in zip(self._shapes.get(position, ()), *listed, strict=False):
                declared |= {size.symbol: max(choices)} if isinstance(size, Size) and size.symbol in declared else {}
        sizes = declared
        while (growing := {s: n for s, n in sizes.items() if n > self._examples[s]}) and not self._is_affordable(sizes):
            longest = max(growing, key=growing.__getitem__)
            sizes = sizes | {longest: max(sizes[longest] // 2, self._examples[longest])}
        shortfall = (
            f"the largest declared size, {_written(self._at(declared))}, would take more than {MEMORY_LIMIT >> 30} GB "
            f"or {WORK_LIMIT / 1e9:.0f} billion multiply-adds, so the largest tried is {_written(self._at(sizes))}"
        )
        return LargestShapes(self._at(sizes) if growing else {}, shortfall if sizes != declared else None)

    def _at(self, sizes: Sizes) -> Shapes:
        return {
            position: [int(n.symbol.subs(sizes)) if isinstance(n, Size) else n for n in shape]
            for position, shape in self._shapes.items()
        }

    def _is_affordable(self, sizes: Sizes) -> bool:
        @functools.cache
        def evaluated(symbol: Any) -> int:
            size = symbol.subs(sizes)
            return 1 if size.free_symbols else int(size)  # A size that depends on data is not known.

        def shapes(node: Any) -> list[list[int]]:
            values = torch_internals.tree_leaves(node.meta.get("val") if isinstance(node, torch.fx.Node) else None)
            declared = (MetaTensor(value).shape for value in values if torch.is_tensor(value))
            return [[evaluated(n.symbol) if isinstance(n, Size) else n for n in shape] for shape in declared]

        def elements(node: Any) -> int:
            return sum(map(math.prod, shapes(node)))

        largest, work = 0, 0.0
        for node in (node for node in self._program.graph.nodes if node.op == "call_function"):
            largest = max(largest, elements(node))
            if is_in_group(node, "ATTENTIONS"):
                (query,), (key,) = map(shapes, node.args[:2])
                scores = math.prod(query[:-1]) * key[-2]
                largest, work = max(largest, scores), work + 2 * scores * query[-1]
            elif is_in_group(node, "INNER_SUMS"):
                # Exact for a product of two matrices, and of the right order for the other ops.
                factors = sorted(map(elements, node.all_input_nodes))[-2:]
                work += math.sqrt(math.prod(factors) * elements(node))
        outputs = sum(map(elements, returned_nodes(self._program)))
        return _BYTES_AN_ELEMENT * largest + _BYTES_AN_OUTPUT_ELEMENT * outputs <= MEMORY_LIMIT and work <= WORK_LIMIT


def _written(shapes: Shapes) -> str:
    return " ".join(map(str, shapes.values()))


def each_enumerated(enumerated: Enumerated) -> Iterator[Shapes]:
    for turn in range(max(map(len, enumerated.values()))):
        yield {position: listed[min(turn, len(listed) - 1)] for position, listed in enumerated.items()}


def outside_its_range(program: Any, inputs: list[Any]) -> str | None:
    """Describes the first size that the export does not allow.

    A minimum of 2 is export's default, so 1 is accepted there.
    """
    for node, value in zip(user_inputs(program), inputs, strict=True):
        for size, allowed in zip(getattr(value, "shape", ()), MetaTensor(node.meta.get("val")).shape, strict=False):
            if isinstance(allowed, Size) and (size > allowed.high or 2 < allowed.low > size):
                return f"{node.name} has a size of {size}, and was exported for {allowed.low} to {allowed.high}"
    return None
