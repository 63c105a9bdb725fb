"""The sizes that a program was exported for."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from engine.conditions.values import Size
from engine.facts.program import user_inputs
from engine.facts.tensors import MetaTensor

# By the position of an input.
Shapes = dict[int, list[int]]


def other_shapes(program: Any, enumerated: Mapping[int, list[list[int]]]) -> Iterator[Shapes]:
    """Yields input shapes to test: each enumerated one, or else the smallest allowed and about twice the example."""
    if enumerated:
        for turn in range(max(map(len, enumerated.values()))):
            yield {position: listed[min(turn, len(listed) - 1)] for position, listed in enumerated.items()}
        return
    shapes = [MetaTensor(node.meta.get("val")).shape for node in user_inputs(program)]
    dynamic = {position: shape for position, shape in enumerate(shapes) if any(isinstance(n, Size) for n in shape)}
    sizes = [size for shape in dynamic.values() for size in shape if isinstance(size, Size)]
    examples = {symbol: size.example for size in sizes for symbol in size.symbol.free_symbols}
    examples |= {size.symbol: size.example for size in sizes if size.symbol in examples}
    ranges = {symbol: program.range_constraints[symbol] for symbol in examples if symbol in program.range_constraints}
    if examples and ranges.keys() == examples.keys():
        smallest = {symbol: max(int(allowed.lower), 1) for symbol, allowed in ranges.items()}
        larger = {symbol: int(min(float(ranges[symbol].upper), 2 * examples[symbol] + 1)) for symbol in ranges}
        for choice in (smallest, larger):
            yield {
                position: [int(n.symbol.subs(choice)) if isinstance(n, Size) else n for n in shape]
                for position, shape in dynamic.items()
            }


def outside_its_range(program: Any, inputs: list[Any]) -> str | None:
    """Describes the first size that the export does not allow.

    A minimum of 2 is export's default, so 1 is accepted there.
    """
    for node, value in zip(user_inputs(program), inputs, strict=True):
        for size, allowed in zip(getattr(value, "shape", ()), MetaTensor(node.meta.get("val")).shape, strict=False):
            if isinstance(allowed, Size) and (size > allowed.high or 2 < allowed.low > size):
                return f"{node.name} has a size of {size}, and was exported for {allowed.low} to {allowed.high}"
    return None
