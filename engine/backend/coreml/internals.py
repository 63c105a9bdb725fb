"""The private coremltools APIs that we depend on. Check this file first after an upgrade."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import gc
import logging
import traceback
import warnings
from collections.abc import Callable, Iterator
from importlib import metadata
from types import SimpleNamespace
from typing import Any

import coremltools as ct
import numpy as np
import torch

from engine import hooks, torch_internals
from engine.errors import private_names
from engine.graph.program import weights_of
from engine.language.rules.versions import Environment
from engine.numerics.dtypes import FLOAT16_MAX
from engine.process_settings import silence

with private_names():
    from coremltools.converters import _converters_entry
    from coremltools.converters.mil import Builder as mb
    from coremltools.converters.mil.frontend.milproto.load import load as load_mil
    from coremltools.converters.mil.frontend.torch.converter import TorchConverter, TranscriptionContext
    from coremltools.converters.mil.frontend.torch.internal_graph import InternalTorchIRNode
    from coremltools.converters.mil.frontend.torch.torch_op_registry import _TORCH_OPS_REGISTRY
    from coremltools.converters.mil.frontend.torch.utils import TorchFrontend, sanitize_op_kind
    from coremltools.converters.mil.mil import Function, Operation, Var, types
    from coremltools.converters.mil.mil.block import is_current_opset_version_compatible_with
    from coremltools.converters.mil.mil.input_type import InternalInputType
    from coremltools.converters.mil.mil.passes.graph_pass import AbstractGraphPass
    from coremltools.converters.mil.mil.passes.pass_pipeline import PassPipelineManager, tqdm
    from coremltools.converters.mil.mil.passes.pass_registry import PASS_REGISTRY, register_pass
    from coremltools.converters.mil.mil.scope import ScopeInfo, ScopeSource
    from coremltools.converters.mil.mil.types.symbolic import k_used_symbols
    from executorch.backends.apple.coreml.compiler import CoreMLBackend
    from executorch.exir._serialize._program import deserialize_pte_binary
    from torchao.prototype.quantization.codebook_coreml import codebook_ops  # noqa: F401 (registers an op of the rules)

    _stock_node = InternalTorchIRNode.from_exir_node
    _stock_converter = _TORCH_OPS_REGISTRY.get_func
    _stock_pipeline = PassPipelineManager.apply_pipeline
    _stock_conversion = CoreMLBackend._convert_to_mlmodel
    _stock_preprocess, _stock_preprocess_methods = CoreMLBackend.preprocess, CoreMLBackend.preprocess_multimethod

__all__ = ["AbstractGraphPass", "deserialize_pte_binary", "load_mil", "register_pass"]

FLOAT16_PASS = "common::add_fp16_cast"
# The passes that take an `op_selector`.
SELECTIVE_PASSES = (FLOAT16_PASS, "common::add_int16_cast")
LAST_PIPELINE = "backend_mlprogram"
_SCOPES = (ScopeSource.EXIR_STACK_TRACE, ScopeSource.EXIR_DEBUG_HANDLE)
_pipeline_runner: contextvars.ContextVar[Callable[[Any, Any], None]] = contextvars.ContextVar("pipeline_runner")
_CONVERTED_KIND = "coreml_rules::convert"
_FEW_WEIGHTS = 30_000_000
EXECUTORCH = metadata.version("executorch")


def environment(ios: int, precision: str) -> Environment:
    return Environment(ios, precision, ct.__version__, EXECUTORCH)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Hides the progress bars and notices of a conversion, unless the logger `coremltools` has been given a level."""
    loggers = [logging.getLogger(name) for name in ("coremltools", _stock_preprocess.__module__)]
    if loggers[0].level:
        yield
        return
    with contextlib.ExitStack() as stack:
        stack.enter_context(hooks.patched(tqdm, "tqdm.__init__", functools.partialmethod(tqdm.__init__, disable=True)))
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module="coremltools")
        for logger in loggers:
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield


def has_converter(target: Any) -> bool:
    overload = torch_internals.overload_of(target)
    if overload is None:
        return sanitize_op_kind(getattr(target, "__name__", "")) in _TORCH_OPS_REGISTRY.name_to_func_mapping
    forms = [overload, *torch_internals.edge_forms(overload)] if overload.is_view else [overload]
    return any(map(_is_registered, forms))


def _is_registered(overload: Any) -> bool:
    return sanitize_op_kind(overload.name()) in _TORCH_OPS_REGISTRY.name_to_func_mapping


def hook_converter() -> None:
    """Patches coremltools and the backend so that marked nodes and delegates use our conversions.

    No op is registered, and anything unmarked takes the stock path, so the stock partitioner is unaffected.
    """
    hooks.patch(InternalTorchIRNode, "InternalTorchIRNode.from_exir_node", staticmethod(_marked_node))
    hooks.patch(_TORCH_OPS_REGISTRY, "TorchOpsRegistry.get_func", _converter_for)
    hooks.patch(CoreMLBackend, "CoreMLBackend._convert_to_mlmodel", staticmethod(_marked_delegate))
    hooks.patch(PassPipelineManager, "PassPipelineManager.apply_pipeline", staticmethod(_apply_pipeline))
    hooks.patch(CoreMLBackend, "CoreMLBackend.preprocess", staticmethod(_preprocess))
    hooks.patch(CoreMLBackend, "CoreMLBackend.preprocess_multimethod", staticmethod(_preprocess_methods))


def _preprocess(edge_program: Any, compile_specs: list[Any]) -> Any:
    with quietly() if delegate_of(edge_program) else contextlib.nullcontext():
        return _stock_preprocess(edge_program, compile_specs)


def _preprocess_methods(edge_programs: dict[str, list[Any]], compile_specs: dict[str, Any]) -> Any:
    is_marked = any(delegate_of(program) for programs in edge_programs.values() for program in programs)
    with quietly() if is_marked else contextlib.nullcontext():
        return _stock_preprocess_methods(edge_programs, compile_specs)


def _converter_for(kind: str) -> Any:
    return _run_marked if kind == _CONVERTED_KIND else _stock_converter(kind)


def _marked_delegate(edge_program: Any, compile_specs: list[Any], skip_model_load: bool = True) -> Any:
    if (delegate := delegate_of(edge_program)) is None:
        return _stock_conversion(edge_program, compile_specs, skip_model_load)
    return delegate.convert(edge_program, compile_specs, skip_model_load)


def delegate_of(program: Any) -> Any:
    # An input has a copy of the metadata of the op that makes it, which may be the first op of another delegate.
    ops = (node for node in program.graph.nodes if node.op != "placeholder")
    return next((node.meta[hooks.DELEGATE] for node in ops if hooks.DELEGATE in node.meta), None)


def _apply_pipeline(prog: Any, pass_pipeline: Any) -> None:
    _pipeline_runner.get(_stock_pipeline)(prog, pass_pipeline)


@quietly()
def convert(
    program: Any,
    specs: list[Any],
    run_pipeline: Callable[[Any, Any], None],
    skip_load: bool = True,
    finish: Callable[[Any], Any] = lambda model: model,
) -> Any:
    """Runs ExecuTorch's conversion of a delegate, and then `finish` on the Core ML model.

    Every pass pipeline, including the quantizer's, goes to `run_pipeline`.
    """
    token = _pipeline_runner.set(run_pipeline)
    # coremltools ends with a full garbage collection, which scans all of torch's objects.
    # That is worthwhile only if it frees many weights.
    is_small = sum(weight.numel() for weight in weights_of(program).values() if torch.is_tensor(weight)) < _FEW_WEIGHTS
    collector = SimpleNamespace(collect=functools.partial(gc.collect, 1 if is_small else 2))
    try:
        with hooks.patched(_converters_entry, "_converters_entry.gc", collector):
            return finish(_stock_conversion(program, specs, skip_load))
    finally:
        _pipeline_runner.reset(token)
        forget_scratch_names()


def function_of(model: Any) -> Any:
    """The MIL function of a model that was just converted, with its debug handles."""
    return model._mil_program.functions["main"]


def run_pass(program: Any, name: str, options: Any = None, spared: Callable[[Any], bool] | None = None) -> None:
    graph_pass = PASS_REGISTRY[name]
    graph_pass.set_options(options)
    # The passes are shared with the stock partitioner, so our changes last for this run only.
    with contextlib.ExitStack() as stack:
        if name == FLOAT16_PASS:
            stack.enter_context(hooks.patched(graph_pass, "AbstractGraphPass.fp16_overflow", _has_large_constant))
        if spared:
            stack.enter_context(hooks.patched(graph_pass, "AbstractGraphPass.op_selector", lambda op: not spared(op)))
        graph_pass(program)


def narrows(operation: Any) -> bool:
    """Whether the float16 pass would cast this op. It skips ops with a finite constant too large for float16."""
    if operation.op_type == "const" or operation.op_type in PASS_REGISTRY[FLOAT16_PASS]._UNSUPPORTED_FP16_OPS:
        return False
    return not _has_large_constant(operation)


def _has_large_constant(operation: Any) -> bool:
    """Replaces the pass's own overflow test, which spends most of the pass's time copying each weight three times."""
    stored = [v for v in operation.get_flattened_inputs() if v.op and v.op.op_type == "const"]
    return any(_overflows(np.asarray(v.val)) for v in stored if v.is_tensor_or_scalar_of("fp32"))


def _overflows(array: Any) -> bool:
    if not array.size or (array.max() <= FLOAT16_MAX and array.min() >= -FLOAT16_MAX):
        return False
    sizes = np.abs(array)
    return bool(((sizes > FLOAT16_MAX) & (sizes < 1e38)).any())


def set_operands(operation: Any, operands: dict[str, Any]) -> None:
    """Replaces operands without type inference. The new ones must have the same types."""
    changed = {name: new for name, new in operands.items() if new is not operation.inputs[name]}
    operation.set_inputs(
        no_check_var_types=True, **{n: tuple(v) if isinstance(v, list) else v for n, v in changed.items()}
    )


def retype(variable: Any, dtype: Any) -> None:
    """Changes a result's dtype alone. Inferring its type again would give its dynamic sizes new symbols."""
    variable._sym_type = types.tensor(dtype, variable.shape) if types.is_tensor(variable.sym_type) else dtype


def op_after(operation: Any) -> Any:
    """Returns the next op in the block, or None for the last."""
    following = operation.enclosing_block.operations._get_node_from_op(operation).next
    return following and following.op


def failing_op(error: BaseException) -> Any:
    """Finds in the traceback the op that coremltools was working on. Ops still under construction are ignored."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    theirs = [frame for frame in frames if frame.f_globals.get("__name__", "").startswith("coremltools")]
    # In frames below a pass's own code, the local ops are only the consumers being rewired.
    theirs = [frame for frame in theirs if ".passes." in frame.f_globals["__name__"]] or theirs
    found = [[value for value in frame.f_locals.values() if isinstance(value, Operation)] for frame in theirs]
    placed = [[op for op in ops if op.outputs and op.op_type != "const"] for ops in found]
    return next((ops for ops in reversed(placed) if ops), [None])[-1]


def _marked_node(node: Any) -> Any:
    if hooks.CONVERSION not in node.meta:
        return _stock_node(node)
    inputs = [source.name for source in node.all_input_nodes]
    return InternalTorchIRNode(_CONVERTED_KIND, inputs, [node.name], name=node.name, attr={"fx": node}, meta=node.meta)


def _run_marked(context: Any, node: Any) -> None:
    result = node.meta[hooks.CONVERSION].build(node.attr["fx"], lambda source: context[source.name])
    if result is not None:
        context.add(result, torch_name=node.name)


@quietly()
def run_stock_converter(target: Any, args: Any, kwargs: Any, name: str) -> Any:
    """Runs coremltools' converter on one call, whose tensors are given as MIL variables."""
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


def opset(ios: int) -> Any:
    return getattr(ct.target, f"iOS{ios}")


def is_building_for(ios: int) -> bool:
    """Whether the function that is being built has this target or a later one."""
    return is_current_opset_version_compatible_with(opset(ios))


@contextlib.contextmanager
def building(function: Any, like: Any = None) -> Iterator[None]:
    """A context for adding ops to `function`. They get the debug handle and stack trace of the op `like`."""
    with editing(function), scope_of(like):
        yield


@contextlib.contextmanager
def editing(function: Any) -> Iterator[None]:
    """Leaving it walks the whole function. So a loop over the ops enters it once, and `scope_of` for each."""
    with silence(), function:
        yield


def scope_of(like: Any) -> Any:
    scopes = [ScopeInfo(source=s, data=list(like.scopes.get(s) or [None]) if like else [None]) for s in _SCOPES]
    return mb.scope(*scopes)


def scratch_function(ios: int) -> Any:
    return Function({}, opset_version=opset(ios))


def free_variable(function: Any, dtype: Any, shape: list[Any]) -> Any:
    """Adds a placeholder variable to a function that is being built."""
    variable = Var("input", types.tensor(dtype, shape) if shape else dtype)
    function._internal_vars.add(variable)
    return variable


def forget_scratch_names() -> None:
    """Resets coremltools' name counters and symbols, as it does after a conversion, so later names are unaffected."""
    mb.name_count.clear()
    k_used_symbols.clear()


def size_ranges(function: Any) -> list[Any]:
    """The RangeDim of each dynamic size of an input, while the program is being converted."""
    shapes = [given.shape for given in getattr(function, "input_types", None) or () if given.shape]
    return [size for shape in shapes for size in getattr(shape, "shape", ()) if hasattr(size, "upper_bound")]


def enumerated_by_form(listed: Any) -> dict[tuple[str, ...], list[list[int]]]:
    """ExecuTorch's enumerated shapes, by the symbolic shape that they are for, such as `('1', 's0')`."""
    return {tuple(str(getattr(n, "key_name", n)) for n in form.shape): listed[form] for form in listed.emap}


def flexibility_of(function: Any) -> str:
    """`'fixed'`, `'enumerated'` or `'range'`, while the program is being converted."""
    if size_ranges(function):
        return "range"
    shapes = [given.shape for given in getattr(function, "input_types", None) or ()]
    return "enumerated" if any(isinstance(shape, ct.EnumeratedShapes) for shape in shapes) else "fixed"


def untyped_constants(function: Any) -> list[Any]:
    computed = (var for op in function.operations if op.op_type != "const" for var in op.outputs)
    untyped = [
        var for var in computed if getattr(getattr(var._sym_val, "val", None), "dtype", None) == np.dtype(object)
    ]
    return [var for var in untyped if var.val is not None]


def give_dtype(variable: Any) -> None:
    variable._sym_val._val = variable.val.astype(types.nptype_from_builtin(variable.dtype))


def constant_parameters(operation: Any) -> Iterator[tuple[str, Any]]:
    """Yields the arguments that MIL requires to be constants."""
    for name, value in operation.inputs.items():
        declared = operation.input_spec.input_types[name]
        if declared.const and not isinstance(declared, InternalInputType):
            yield name, value


def pass_names() -> list[str]:
    return list(PASS_REGISTRY.passes)


@quietly()
def run_passes(program: Any, names: list[str]) -> None:
    PassPipelineManager.apply_pipeline(program, ct.PassPipeline(list(names)))


@quietly()
def run_frontend(program: Any, ios: int) -> tuple[Any, Callable[[str], Any]]:
    """Converts a delegate to MIL without running passes. Also returns a lookup from node name to variable."""
    converter = TorchConverter(program, [], opset_version=opset(ios))
    return converter.convert(), lambda name: converter.context[name] if name in converter.context else None  # noqa: SIM401


def delegate_input_name(name: str) -> str:
    """Returns the delegate's name for a MIL input. ExecuTorch adds a suffix when it wraps a rank-0 input."""
    return name.removesuffix("_wrapped_as_tensor_for_coreml")


def debug_handle(operation: Any) -> int | None:
    return next(iter(operation.scopes.get(ScopeSource.EXIR_DEBUG_HANDLE, [])), None)
