"""Builds a small program as a functional FX graph or as a MIL function, far faster than an export would."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.export.graph_signature import (
    ExportGraphSignature,
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    TensorArgument,
)

from engine import limits, torch_internals
from engine.authoring.examples.builder import mil_function
from engine.authoring.fuzz.programs import ITEM, SIZE, Ref, SmallProgram, Step
from engine.backend.coreml.conversion import tensors as mil_tensors
from engine.graph import ops
from engine.graph.evaluation.eager import repeatable
from engine.graph.evaluation.preconditions import is_safe_to_call
from engine.graph.op_groups import ops_in_group
from engine.graph.rewriting.builder import FxBuilder, FxTensor


@dataclass
class GraphProgram:
    """As much of an ExportedProgram as rewriting and planning read."""

    graph: torch.fx.Graph
    graph_signature: ExportGraphSignature
    _constants: dict[str, Any]
    # What each input and step of the small program became.
    steps: dict[str, Any]
    _state_dict: dict[str, Any] = field(default_factory=dict)

    constants = property(lambda self: self._constants)
    state_dict = property(lambda self: self._state_dict)
    graph_module = property(lambda self: self)

    def recompile(self) -> None:
        """Its graph is only ever interpreted."""


def call_arguments(step: Step, resolve: Callable[[Any], Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """As export writes them: by position where that is possible, and without the trailing defaults."""
    given = dict(step.arguments)
    for parameter in reversed(ops.parameters(step.op)):
        value = given.get(parameter.name, parameter.default)
        if not parameter.required and type(value) is type(parameter.default) and value == parameter.default:
            given.pop(parameter.name, None)
    changes = {name: torch_internals.tree_map(resolve, value) for name, value in given.items()}
    return ops.with_arguments(step.op, (), {}, changes)


def run_steps(program: SmallProgram, values: dict[str, Any], apply: Callable[..., Any]) -> dict[str, Any]:
    """Adds each step's result to `values`, which has the inputs. `apply` takes an op, its args and its kwargs."""

    def resolve(leaf: Any) -> Any:
        # MIL names a dtype by its text.
        return values[leaf.name] if isinstance(leaf, Ref) else leaf if program.is_mil else ops.as_argument(leaf)

    for name, step in program.steps.items():
        if step.op in (ITEM, SIZE):
            a, b = resolve(step.arguments["a"]), resolve(step.arguments["b"])
            values[name] = (a.shape if step.op == SIZE else a)[b]
        elif on_sizes := ops.SIZE_OPS.get(step.op):
            sizes = tuple(map(resolve, step.arguments.values()))
            is_plain = all(isinstance(size, int | float) for size in sizes)
            values[name] = on_sizes(*sizes) if is_plain else apply(on_sizes, sizes, {})
        elif step.op.startswith("mil."):
            values[name] = apply(step.op, (), torch_internals.tree_map(resolve, step.arguments))
        else:
            values[name] = apply(ops.overload_named(step.op), *call_arguments(step, resolve))
    return values


def evaluate(program: SmallProgram) -> dict[str, Any]:
    """The value of every input and step, from torch. Raises if the program is not valid."""
    inputs = {name: given.tensor for name, given in program.inputs.items()}
    with repeatable():
        return run_steps(program, inputs, _call)


def values_of(program: SmallProgram) -> dict[str, Any]:
    """Empty if torch cannot run it."""
    try:
        return {} if program.is_mil else evaluate(program)
    except Exception:
        return {}


def _call(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if torch_internals.overload_of(op) and not is_safe_to_call(str(op), ops.bind(str(op), args, kwargs)):
        raise ValueError(f"{op} does not take these arguments")
    if torch_internals.overload_of(op) and _is_too_large(op, args, kwargs):
        raise ValueError(f"{op} would give too large a result")
    result = op(*args, **kwargs)
    if str(op) in ops_in_group("WRONG_ON_ONE_COLUMN") and result.shape[-1] == 1:
        raise ValueError(f"torch's {op} is no reference for one column")
    # A lazy negation fails only when it is carried out, as it does for bools.
    return result.resolve_neg() if torch.is_tensor(result) else result


def _is_too_large(op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Two long operands may broadcast to a result that fills the memory, so its shape is worked out first."""
    leaves = torch_internals.tree_leaves((args, kwargs))
    sizes = [leaf.numel() if torch.is_tensor(leaf) else abs(leaf) if type(leaf) is int else 1 for leaf in leaves]
    if math.prod(size for size in sizes if 0 < size < 2**31 - 1) <= limits.EXAMPLE_ELEMENTS:
        return False
    shapes = torch_internals.tree_map(lambda a: a.to("meta") if torch.is_tensor(a) else a, (args, kwargs))
    try:
        with torch.device("meta"):
            results = torch_internals.tree_leaves(op(*shapes[0], **shapes[1]))
    except (NotImplementedError, RuntimeError):  # Its shape depends on the data, or the real call fails too.
        return False
    elements = [result.numel() for result in results if torch.is_tensor(result)]
    if str(op) in ops_in_group("CONVOLUTIONS"):  # torch first copies out what each position of the result reads.
        weight = ops.bind(str(op), args, kwargs)["weight"]
        elements.append(results[0].shape[2 - weight.dim() :].numel() * weight.shape[1:].numel())
    return any(count > limits.EXAMPLE_ELEMENTS for count in elements)


def as_graph(program: SmallProgram) -> GraphProgram:
    graph, specs = torch.fx.Graph(), []
    mode = torch_internals.fake_mode(any(given.dynamic for given in program.inputs.values()))
    # Constants come before the user's inputs.
    for name, given in sorted(program.inputs.items(), key=lambda item: item[1].role != "const"):
        fx = graph.placeholder(name)
        fx.name = fx.target = name
        fx.meta["val"] = torch_internals.fake_like(mode, name, given.tensor, given.dynamic)
        is_constant = given.role == "const"
        kind = InputKind.CONSTANT_TENSOR if is_constant else InputKind.USER_INPUT
        specs.append(InputSpec(kind, TensorArgument(name), name if is_constant else None))
    output = graph.output(())
    builder = FxBuilder(output, torch_internals.fake_like(mode, "", torch.zeros(()), {}))
    inputs = {fx.name: FxTensor(builder, fx) for fx in graph.find_nodes(op="placeholder")}
    values = run_steps(program, inputs, builder.add)
    results = [leaf.fx for ref in program.outputs for leaf in torch_internals.tree_leaves(values[ref.name])]
    if any(fx.meta.get("val") is None for fx in results):
        raise ValueError("an op that returns nothing, such as an assertion, is no output of an exported graph")
    output.args = (tuple(results),)
    for fx in reversed(graph.nodes):
        if fx.op == "call_function" and not fx.users:
            graph.erase_node(fx)
        elif _mistakes_a_size(fx):
            raise ValueError("a dynamic size is taken for a fixed one of the same value")
    signature = ExportGraphSignature(
        specs, [OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(fx.name), None) for fx in results]
    )
    constants = {name: given.tensor for name, given in program.inputs.items() if given.role == "const"}
    return GraphProgram(graph, signature, constants, values)


def _mistakes_a_size(fx: Any) -> bool:
    """Without export's guards, a view may put a dynamic size where the example has an equal fixed one."""
    if fx.target not in (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default):
        return False
    pairs = zip(fx.args[1], fx.meta["val"].shape, strict=True)
    return any(isinstance(asked, int) and asked != -1 and not isinstance(size, int) for asked, size in pairs)


def as_mil(program: SmallProgram) -> Any:
    """For a program of mil.* steps."""

    def compute(inputs: dict[str, Any]) -> list[Any]:
        values = run_steps(program, inputs, lambda op, _, kwargs: mil_tensors.call(op.removeprefix("mil."), **kwargs))
        return [values[ref.name] for ref in program.outputs]

    return mil_function(compute, program.inputs, program.setting.ios)
