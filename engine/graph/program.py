"""The parts of an exported program: its weights, its inputs, its outputs, and the nodes behind a result."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind


def weights_of(program: Any) -> dict[str, Any]:
    return {**program.constants, **program.state_dict}


def user_inputs(program: Any) -> list[Any]:
    """The placeholders that a call fills."""
    pairs = zip(program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True)
    return [fx for spec, fx in pairs if spec.kind == InputKind.USER_INPUT]


def returned_nodes(program: Any) -> list[Any]:
    outputs = zip(program.graph_signature.output_specs, program.graph.output_node().args[0], strict=True)
    return [node for spec, node in outputs if spec.kind == OutputKind.USER_OUTPUT]


def cone(results: Iterable[Any], is_inner: Callable[[Any], bool]) -> tuple[list[Any], list[Any]]:
    """The inner nodes that the results come from, and the other nodes that those read. Both are in graph order."""
    reached = list(dict.fromkeys(results))
    seen = set(reached)
    for fx in reached:
        sources = [source for source in fx.all_input_nodes if source not in seen] if is_inner(fx) else []
        reached += sources
        seen.update(sources)
    reached.sort()
    return [fx for fx in reached if is_inner(fx)], [fx for fx in reached if not is_inner(fx)]


def checks_metadata(fx: Any) -> bool:
    """Whether the node is the metadata assertion that export puts before each cast. ExecuTorch drops it."""
    return fx.target is torch.ops.aten._assert_tensor_metadata.default
