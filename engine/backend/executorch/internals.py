"""The private ExecuTorch APIs that we depend on. Check this file first after an upgrade."""

from __future__ import annotations

import functools
import sys
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from engine import hooks, torch_internals
from engine.backend.coreml.internals import EXECUTORCH, has_converter
from engine.errors import LibraryError, private_names
from engine.graph.buffer_copies import needed_copies
from engine.graph.facts.graph import GraphSource
from engine.language.rules.versions import Environment, in_range
from engine.process_settings import silence

with private_names():
    from executorch.exir.dialects.edge.op.api import to_variant
    from executorch.exir.operator.util import _QUANT_PRIMITIVES
    from executorch.exir.program import _program
    from executorch.exir.tracer import _default_decomposition_table
    from executorch.exir.verification import verifier as edge_verifier
    from executorch.exir.verification.verifier import EXIRATenDialectVerifier
    from executorch.runtime import Runtime
    from torch._export.verifier import SpecViolationError, Verifier
    from torch.export import exported_program
    from torchgen.model import SchemaKind

    _remove_copies = exported_program._remove_unnecessary_copy_op_pass
    _generate_edge_program = _program._generate_edge_program

# Namespaces whose kernels come with ExecuTorch. The out variants of some appear only when their library is loaded.
_EXECUTORCHS_OWN = ("dim_order_ops", "quantized_decomposed", "executorch_prim", "prim", "prims")
# ExecuTorch accepts these in an edge graph, but has no instructions for them.
_UNSUPPORTED_CONTROL_FLOW = ("while_loop", "while_loop_stack_output", "associative_scan")
_BEFORE_1_6 = in_range(EXECUTORCH, "<1.6")
COPIES_LISTED_WEIGHTS = not _BEFORE_1_6


@functools.cache
def decomposition_table() -> dict[Any, Any]:
    return dict(_default_decomposition_table().items())


def decompose_except(program: Any, kept: list[Any]) -> Any:
    return program.run_decompositions({op: rule for op, rule in decomposition_table().items() if op not in kept})


class Libraries:
    """What the installed libraries can do with an op."""

    def __init__(self) -> None:
        self._kernels = set(Runtime.get().operator_registry.operator_names)

    def has_converter(self, target: Any) -> bool:
        return has_converter(target)

    def has_kernel(self, target: Any) -> bool:
        """Whether a portable kernel exists.

        An app links its own non-ATen kernels, so such an op needs only an out variant.
        """
        if torch_internals.is_higher_order(target):
            return target.name() not in _UNSUPPORTED_CONTROL_FLOW
        overload = torch_internals.overload_of(target)
        if overload is None or not overload._schema.returns or overload.namespace in _EXECUTORCHS_OWN:
            return True
        if overload.namespace != "aten":
            return self.decomposes(target) or _has_out_variant(overload)
        forms = [overload, *torch_internals.edge_forms(overload)]
        return any(op.name() in self._kernels or _out_variant(op) in self._kernels for op in forms)

    def decomposes(self, target: Any) -> bool:
        """Whether ExecuTorch will decompose the op.

        Always false for an edge op, since decomposition is over by then.
        """
        return isinstance(target, torch._ops.OpOverload) and (
            target in decomposition_table() or (target.namespace != "aten" and _is_composite(target))
        )


libraries = functools.cache(Libraries)


def _is_composite(overload: Any) -> bool:
    return overload not in _QUANT_PRIMITIVES and overload._can_decompose()


def _has_out_variant(overload: Any) -> bool:
    packet = overload.overloadpacket
    return any(argument.is_out for name in packet.overloads() for argument in getattr(packet, name)._schema.arguments)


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


def allow_sym_min_and_max() -> None:
    """Patches ExecuTorch 1.5.1's edge verifier, which rejects sym_min and sym_max although their kernels exist."""
    if _BEFORE_1_6:
        accepted = {*edge_verifier._EXECUTORCH_SYM_OPS, torch.sym_min, torch.sym_max}
        hooks.patch(edge_verifier, "verifier._EXECUTORCH_SYM_OPS", accepted)


def allow_non_core_ops(partitioner_class: type) -> None:
    """Exempts a program's ops from ExecuTorch's Core ATen check, if a partitioner of this class is to lower it.

    A partitioner cannot ask to keep an op with several results or a data-dependent shape, or one that a decomposition
    brings in. The check would then reject it, even where it has a kernel, and without naming the model's line.
    """

    def generate(config: Any, program: Any, *args: Any, **kwargs: Any) -> Any:
        names = sys._getframe(1).f_locals
        partitioners = (names.get("partitioner") or {}).get(names.get("name"), ())
        if any(isinstance(each, partitioner_class) for each in partitioners):
            graphs = (module.graph for module in program.graph_module.modules() if hasattr(module, "graph"))
            overloads = {torch_internals.overload_of(fx.target) for graph in graphs for fx in graph.nodes}
            rejected = [op for op in overloads if op and not passes_edge_verifier(op)]
            # ExecuTorch adds the ops that were kept whole to this list in the same way.
            config._core_aten_ops_exception_list = [*{*config._core_aten_ops_exception_list, *rejected}]
        return _generate_edge_program(config, program, *args, **kwargs)

    hooks.patch(_program, "_program._generate_edge_program", generate)


def keep_needed_copies() -> None:
    """Keeps the last copy into a buffer where it matters, in the programs that we decompose or lower.

    After each decomposition, torch puts the source of that copy in its place, for all later readers of the buffer. Some
    copies appear only then, as from `fill_`, so they cannot be rewritten beforehand.
    """

    def remove_copies(module: Any, signature: Any) -> Any:
        needed = needed_copies(module.graph, signature)
        if not needed or not _is_our_decomposition():
            return _remove_copies(module, signature)
        for fx in needed:  # The pass does not know the op in this form.
            fx.target = torch.ops.aten.copy
        _remove_copies(module, signature)
        for fx in needed:
            fx.target = torch.ops.aten.copy.default
        module.recompile()
        return module, signature

    hooks.patch(exported_program, "exported_program._remove_unnecessary_copy_op_pass", remove_copies)


def _is_our_decomposition() -> bool:
    """Whether ExecuTorch decomposes a method for a partitioner of ours, or we decompose one ourselves."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(2))]
    modules = [str(frame.f_globals.get("__name__")) for frame in frames]
    if lowering := next((f for f in frames if f.f_code is _program._gen_edge_manager_for_partitioners.__code__), None):
        partitioners = lowering.f_locals["partitioner"].get(lowering.f_locals["name"], ())
        modules = [base.__module__ for each in partitioners for base in type(each).__mro__]
    return any(module.startswith("engine.") for module in modules)


def restore_ranges(program: Any, exported: Any) -> None:
    """Restores the exported ranges. ExecuTorch 1.5.1 raises a minimum of 1 to 2, so a delegate would refuse size 1."""
    if not _BEFORE_1_6:
        return
    for size, bounds in exported.range_constraints.items():
        symbols = getattr(size, "free_symbols", None)
        if symbols and symbols <= program.range_constraints.keys():
            program.range_constraints[size] = bounds


def source_of_program(program: Any, environment: Environment, real: Any = None) -> GraphSource:
    return GraphSource.of(program, environment, libraries(), real)


def program_of(graph: torch.fx.Graph, signature: Any) -> Any:
    """Wraps a graph without weights as an exported program, which is much faster than exporting."""
    module = torch.fx.GraphModule(torch.nn.Module(), graph)
    return torch.export.ExportedProgram(module, module.graph, signature, {}, {}, [], verifiers=[Verifier])


@dataclass(frozen=True)
class Caller:
    """The lowering that called a partitioner."""

    method: str
    # Every method as the user gave it, and the partitioners that it was given.
    exported: Mapping[str, Any]
    partitioners: Mapping[str, Sequence[Any]]
    # During `partition()`: every method's edge program, with the real weights that the partitioner's copy lacks.
    edge: Mapping[str, Any]
    # False when a script calls the partitioner's methods itself.
    is_executorch: bool
    # The other keywords of `to_edge_transform_and_lower`, if that is the caller.
    keywords: Mapping[str, Any] = field(default_factory=dict)


def find_caller(partitioner: Any, program: Any) -> Caller:
    """Reads the method's name and the other methods from ExecuTorch's stack frames, since it does not pass them on."""
    frames: dict[str, dict[str, Any]] = {}
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        module = frame.f_globals.get("__name__")
        if module == "executorch.exir.backend.backend_api":
            frames.setdefault("to_backend", frame.f_locals)
        elif module == "executorch.exir.program._program":
            frames.setdefault(frame.f_code.co_name, frame.f_locals)
    method, edge, partitioners = "forward", {"forward": program}, {"forward": [partitioner]}
    try:
        if (names := frames.get("to_backend")) and "method_to_edge_program" in names:
            method, edge = names["method_name"], names["method_to_edge_program"]
            partitioners = {name: [each] for name, each in names["method_to_partitioner"].items()}
        elif names:
            edge = {method: names["edge_program"]}
        elif "to_edge_transform_and_lower" in frames:
            method = frames["_gen_edge_manager_for_partitioners"]["name"]
        if whole := frames.get("to_edge_transform_and_lower"):
            keywords = {name: whole[name] for name in ("transform_passes", "constant_methods", "compile_config")}
            return Caller(method, whole["aten_programs"], whole["partitioner"], edge, True, keywords)
    except KeyError as error:
        raise LibraryError(f"ExecuTorch's lowering has no {error} any more") from None
    return Caller(method, edge, partitioners, edge, bool(frames))


def serialize(program: Any, named_data: Any) -> bytes:
    """Serializes the objects of ExecuTorch's schema as a .pte."""
    with private_names():
        from executorch.exir._serialize._program import PTEFile, serialize_pte_binary

    return bytes(serialize_pte_binary(PTEFile(program, named_data=named_data), extract_delegate_segments=True))
