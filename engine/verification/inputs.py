"""The calls that a program is verified on: its example, more calls if it has state, other sizes if it is dynamic."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.export.graph_signature import InputKind

from engine.conditions.values import Size
from engine.errors import EngineError
from engine.facts import torch_internals
from engine.facts.tensors import Described

STATEFUL_CALLS = 3


def calls_for(program: Any, stateful: bool) -> Iterator[tuple[str, list[Any]]]:
    """Pairs of a label and the flat inputs."""
    if program.example_inputs is None:
        raise EngineError("the program was saved without example inputs, so there is nothing to verify it on")
    example, generator = torch_internals.tree_leaves(program.example_inputs), torch.Generator().manual_seed(0)
    yield "example", example
    for number in range(2, STATEFUL_CALLS + 1) if stateful else ():
        yield f"call {number}", [_varied(value, generator) for value in example]

    placeholders = [node for node in program.graph.nodes if node.op == "placeholder"]
    given = zip(program.graph_signature.input_specs, placeholders, strict=True)
    shapes = [Described(node.meta.get("val")).shape for spec, node in given if spec.kind == InputKind.USER_INPUT]
    for symbols in _other_sizes(program, shapes):
        wanted = [[int(n.symbol.subs(symbols)) if isinstance(n, Size) else n for n in shape] for shape in shapes]
        label = " ".join(
            str(new) for new, old in zip(wanted, shapes, strict=True) if not all(type(n) is int for n in old)
        )
        yield label, [_varied(_resized(value, shape), generator) for value, shape in zip(example, wanted, strict=True)]


def _other_sizes(program: Any, shapes: list[list[Any]]) -> Iterator[dict[Any, int]]:
    """The smallest that the ranges allow, and about twice the example."""
    sizes = [size for shape in shapes for size in shape if isinstance(size, Size)]
    examples = {symbol: size.example for size in sizes for symbol in size.symbol.free_symbols}
    examples |= {size.symbol: size.example for size in sizes if size.symbol in examples}
    ranges = {symbol: program.range_constraints[symbol] for symbol in examples if symbol in program.range_constraints}
    if examples and ranges.keys() == examples.keys():
        smallest = {symbol: max(int(allowed.lower), 1) for symbol, allowed in ranges.items()}
        larger = {
            symbol: int(min(float(allowed.upper), 2 * examples[symbol] + 1)) for symbol, allowed in ranges.items()
        }
        yield from (choice for choice in (smallest, larger) if choice != examples)


def _resized(value: Any, shape: list[int]) -> Any:
    """By repeating its own entries, so that ids and masks stay valid."""
    for dim, size in enumerate(shape):
        value = value.index_select(dim, torch.arange(size) % value.shape[dim])
    return value


def _varied(value: Any, generator: torch.Generator) -> Any:
    """Floats move a little toward zero. Integers may be positions or ids, and stay."""
    if not isinstance(value, torch.Tensor) or not value.is_floating_point():
        return value
    return (value * (1 - 0.1 * torch.rand(value.shape, generator=generator))).to(value.dtype)
