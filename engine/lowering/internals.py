"""The private names of ExecuTorch and coremltools that lowering rests on. A new release is checked here first."""

from __future__ import annotations

import contextlib
import functools
import gc
import logging
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import coremltools as ct
import executorch.backends.apple.coreml.compiler  # noqa: F401 (registers ExecuTorch's own converters)
import torch
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.frontend.milproto.load import load as load_mil
from coremltools.converters.mil.frontend.torch.converter import TorchConverter, TranscriptionContext
from coremltools.converters.mil.frontend.torch.internal_graph import InternalTorchIRNode
from coremltools.converters.mil.frontend.torch.torch_op_registry import _TORCH_OPS_REGISTRY
from coremltools.converters.mil.frontend.torch.utils import TorchFrontend, sanitize_op_kind
from coremltools.converters.mil.mil import Function, Operation, Var, types
from coremltools.converters.mil.mil.input_type import InternalInputType
from coremltools.converters.mil.mil.passes.graph_pass import AbstractGraphPass
from coremltools.converters.mil.mil.passes.pass_pipeline import PassPipelineManager
from coremltools.converters.mil.mil.passes.pass_registry import PASS_REGISTRY, register_pass
from coremltools.converters.mil.mil.scope import ScopeInfo, ScopeSource
from coremltools.converters.mil.mil.types.symbolic import k_used_symbols
from executorch.exir._serialize._program import deserialize_pte_binary
from executorch.exir.dialects.edge.op.api import to_variant
from executorch.exir.operator.util import _QUANT_PRIMITIVES
from executorch.exir.tracer import _default_decomposition_table
from executorch.exir.verification.verifier import EXIRATenDialectVerifier
from executorch.runtime import Runtime
from torch._export import utils as export_utils
from torch._export.verifier import SpecViolationError
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map
from torchgen.model import SchemaKind

from engine.facts import torch_internals
from engine.rules.versions import Environment, in_range

__all__ = [
    "AbstractGraphPass",
    "TorchDispatchMode",
    "deserialize_pte_binary",
    "load_mil",
    "register_pass",
    "tree_leaves",
    "tree_map",
]

# The key in node.meta under which a node carries its conversion to coremltools.
CONVERSION = "coreml_rules_conversion"
_CONVERTED_KIND = "coreml_rules::convert"
EXECUTORCH = metadata.version("executorch")
COPIES_LISTED_WEIGHTS = in_range(EXECUTORCH, ">=1.6")
_stock_node = InternalTorchIRNode.from_exir_node
_stock_converter = _TORCH_OPS_REGISTRY.get_func


def environment(ios: int, precision: str) -> Environment:
    return Environment(ios, precision, ct.__version__, EXECUTORCH)


@functools.cache
def decomposition_table() -> dict[Any, Any]:
    return dict(_default_decomposition_table().items())


def decompose_except(program: Any, kept: list[Any]) -> Any:
    return program.run_decompositions({op: rule for op, rule in decomposition_table().items() if op not in kept})


@contextlib.contextmanager
def on_sizes_of(tensors: list[Any]) -> Iterator[None]:
    """Lets ops run on these tensors' dynamic sizes, without narrowing the ranges that the user gave."""
    dynamic = [tensor for tensor in tensors if not all(type(size) is int for size in tensor.shape)]
    if not dynamic:
        yield
        return
    with dynamic[0].fake_mode as mode, mode.shape_env.suppress_guards():
        yield


class Libraries:
    """What the installed libraries can do with an op."""

    def __init__(self) -> None:
        self._kernels = set(Runtime.get().operator_registry.operator_names)

    def has_converter(self, target: Any) -> bool:
        overload = torch_internals.overload_of(target)
        if overload is None:
            return sanitize_op_kind(getattr(target, "__name__", "")) in _TORCH_OPS_REGISTRY.name_to_func_mapping
        forms = [overload, *torch_internals.edge_forms(overload)] if overload.is_view else [overload]
        return any(map(_is_registered, forms))

    def has_kernel(self, target: Any) -> bool:
        """Only ATen's kernels are known here. An app links those of other namespaces itself."""
        overload = torch_internals.overload_of(target)
        if overload is None or overload.namespace != "aten" or not overload._schema.returns:
            return True
        forms = [overload, *torch_internals.edge_forms(overload)]
        return any(op.name() in self._kernels or _out_variant(op) in self._kernels for op in forms)

    def decomposes(self, target: Any) -> bool:
        """Never true in an edge graph, where it is too late."""
        return isinstance(target, torch._ops.OpOverload) and (
            target in decomposition_table() or (target.namespace != "aten" and _is_composite(target))
        )


libraries = functools.cache(Libraries)


def _is_registered(overload: Any) -> bool:
    return sanitize_op_kind(overload.name()) in _TORCH_OPS_REGISTRY.name_to_func_mapping


def _is_composite(overload: Any) -> bool:
    return overload not in _QUANT_PRIMITIVES and overload._can_decompose()


@functools.cache
def _out_variant(overload: Any) -> str | None:
    try:
        with silence():
            return to_variant(overload, SchemaKind.out).name()
    except (RuntimeError, AssertionError):
        return None


@functools.cache
def passes_edge_verifier(overload: Any) -> bool:
    """Whether ExecuTorch accepts an op that no partitioner asked to keep."""
    try:
        EXIRATenDialectVerifier().check_valid_op(overload)
    except SpecViolationError:
        return overload.is_view
    return True


@dataclass(frozen=True)
class Caller:
    """The lowering that called `partition()`."""

    method: str
    # With their real weights, which the partitioner's own copy lacks.
    programs: Mapping[str, Any]


def find_caller() -> Caller | None:
    """ExecuTorch passes neither the method's name nor its weights, so they are read from its frame."""
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if frame.f_globals.get("__name__") == "executorch.exir.backend.backend_api":
            names = frame.f_locals
            if "method_to_edge_program" in names:
                return Caller(names["method_name"], names["method_to_edge_program"])
            if "edge_program" in names:
                return Caller("forward", {"forward": names["edge_program"]})
    return None


def hook_converter() -> None:
    """Sends marked nodes to their conversion. No op is registered, so the stock partitioner sees no change."""
    if InternalTorchIRNode.from_exir_node is not _marked_node:
        InternalTorchIRNode.from_exir_node = staticmethod(_marked_node)
        _TORCH_OPS_REGISTRY.get_func = lambda kind: _run_marked if kind == _CONVERTED_KIND else _stock_converter(kind)


def _marked_node(node: Any) -> Any:
    if CONVERSION not in node.meta:
        return _stock_node(node)
    inputs = [source.name for source in node.all_input_nodes]
    return InternalTorchIRNode(_CONVERTED_KIND, inputs, [node.name], name=node.name, attr={"fx": node}, meta=node.meta)


def _run_marked(context: Any, node: Any) -> None:
    result = node.meta[CONVERSION].build(node.attr["fx"], lambda source: context[source.name])
    if result is not None:
        context.add(result, torch_name=node.name)


def run_stock_converter(target: Any, args: Any, kwargs: Any, name: str) -> Any:
    """coremltools' converter for one call, whose tensors are given as MIL variables."""
    graph, context = torch.fx.Graph(), TranscriptionContext(frontend=TorchFrontend.EXECUTORCH)

    def as_node(argument: Any) -> Any:
        if not isinstance(argument, Var):
            return argument
        placeholder = graph.placeholder("operand")
        context.add(argument, torch_name=placeholder.name)
        return placeholder

    args, kwargs = torch.fx.node.map_aggregate((args, kwargs), as_node)
    if getattr(target, "is_view", False) and not _is_registered(target):
        target = torch_internals.edge_forms(target)[0]
    node = _stock_node(graph.create_node("call_function", target, args, kwargs, name=name))
    _stock_converter(node.kind)(context, node)
    return context[node.name] if node.name in context else None  # noqa: SIM401 (the context has no get)


@contextlib.contextmanager
def silence() -> Iterator[None]:
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)


@contextlib.contextmanager
def many_small_programs() -> Iterator[None]:
    """Spares two costs that do not depend on the program: torch's rescans of every op, and full garbage collections."""
    scan = export_utils._materialize_cpp_cia_ops
    export_utils._materialize_cpp_cia_ops = functools.cache(scan)
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
        export_utils._materialize_cpp_cia_ops = scan


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Our work makes many objects and frees few, so a garbage collection would only scan torch's heap in vain."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def opset(ios: int) -> Any:
    return getattr(ct.target, f"iOS{ios}")


@contextlib.contextmanager
def building(function: Any) -> Iterator[None]:
    scopes = [
        ScopeInfo(source=source, data=[None])
        for source in (ScopeSource.EXIR_STACK_TRACE, ScopeSource.EXIR_DEBUG_HANDLE)
    ]
    with silence(), function, mb.scope(*scopes):
        yield


def scratch_function(ios: int) -> Any:
    return Function({}, opset_version=opset(ios))


def free_variable(function: Any, dtype: Any, shape: list[Any]) -> Any:
    """A stand-in for an input, which can be added to a function that is being built."""
    variable = Var("input", types.tensor(dtype, shape) if shape else dtype)
    function._internal_vars.add(variable)
    return variable


def forget_scratch_names() -> None:
    """As coremltools does after a conversion, so that the next one names its values as it always would."""
    mb.name_count.clear()
    k_used_symbols.clear()


def constant_parameters(operation: Any) -> Iterator[tuple[str, Any]]:
    """The arguments that MIL insists are constants."""
    for name, value in operation.inputs.items():
        declared = operation.input_spec.input_types[name]
        if declared.const and not isinstance(declared, InternalInputType):
            yield name, value


def pass_names() -> list[str]:
    return list(PASS_REGISTRY.passes)


def run_passes(program: Any, names: list[str]) -> None:
    PassPipelineManager.apply_pipeline(program, ct.PassPipeline(list(names)))


def run_frontend(program: Any, ios: int) -> tuple[Any, Callable[[str], Any]]:
    """A delegate's program as MIL before any pass, and a way to find the variable of each node."""
    converter = TorchConverter(program, [], opset_version=opset(ios))
    return converter.convert(), lambda name: converter.context[name] if name in converter.context else None  # noqa: SIM401


def debug_handle(operation: Any) -> int | None:
    return next(iter(operation.scopes.get(ScopeSource.EXIR_DEBUG_HANDLE, [])), None)


@dataclass(frozen=True)
class PassCrash:
    pass_name: str | None
    # The debug handle of the op that was being worked on, if it can be told.
    handle: int | None
    # The nodes of the delegate that was being converted.
    nodes: list[str]


def find_pass_crash(error: BaseException) -> PassCrash | None:
    """Where a conversion that got past the frontend failed, read from the traceback."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    by_name = {frame.f_code.co_name: frame.f_locals for frame in frames}
    if "_convert_to_mlmodel" not in by_name or "convert_single_node" in by_name:
        return None
    operations = [value for frame in frames for value in frame.f_locals.values() if isinstance(value, Operation)]
    handles = [debug_handle(operation) for operation in operations if hasattr(operation, "scopes")]
    nodes = [node.name for node in by_name["_convert_to_mlmodel"]["edge_program"].graph.nodes]
    return PassCrash(by_name.get("apply_pipeline", {}).get("pass_name"), next(filter(None, handles), None), nodes)
