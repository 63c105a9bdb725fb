"""The errors for a program that cannot be lowered as asked."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from engine import torch_internals
from engine.backend.executorch import internals
from engine.errors import LoweringError
from engine.graph import ops
from engine.graph.buffer_copies import lost_copies
from engine.graph.planning.layout import Layout
from engine.graph.planning.plan import Plan
from engine.graph.planning.recorder import source_of
from engine.graph.planning.records import NO_KERNEL, Finding, NodePlan
from engine.terminal import plain

_NO_KERNEL_HELP = (
    "Write it with other ops, or move it out of the model and into the app. "
    f"If your app links its own kernel, pass ignore=['{NO_KERNEL}']."
)
_NO_KERNEL_FINDING = Finding(NO_KERNEL, None, "warn", "ExecuTorch has no portable kernel for this op", _NO_KERNEL_HELP)


class FullGraphError(LoweringError, NotImplementedError):
    """The stock partitioner raises NotImplementedError for the same cause."""


def with_missing_kernels(plan: Plan, layout: Layout) -> Plan:
    """Warns of ops outside Core ML that have no kernel. It is no error yet, since a later partitioner may take them."""
    lacking = {d.call.label for d in layout.decisions.values() if not d.inside and not d.call.has_kernel}
    if not lacking:
        return plan
    nodes = [replace(n, findings=[*n.findings, _NO_KERNEL_FINDING]) if n.name in lacking else n for n in plan.nodes]
    return replace(plan, nodes=nodes)


def _why(node: NodePlan) -> list[str]:
    return [f"  {f.rule}: {f.reason}" + (f"\n    {f.help}" if f.help else "") for f in node.refusals]


def require_full_graph(plan: Plan, has_enumerated_shapes: bool) -> None:
    outside = [node for node in plan.nodes if node.placement == "cpu"]
    first = [node for node in outside if any(finding.cause is None for finding in node.refusals)] or outside
    if first:
        lines = [f"lower_full_graph=True, but {len(outside)} of {len(plan.nodes)} ops cannot run in Core ML."]
        for node in first[:5]:
            lines += [f"{node.name} ({node.op})" + (f" at {node.source}" if node.source else ""), *_why(node)]
        lines.append(
            "ExecuTorch allows enumerated shapes only with the whole graph in Core ML. Remove these causes, or export "
            "with a range of sizes and pass lower_full_graph=False."
            if has_enumerated_shapes
            else "Change the model, or pass lower_full_graph=False to run these ops outside Core ML."
        )
        raise FullGraphError(plain("\n".join(lines)))


def require_kernels(lowered: Any, plans: list[Plan]) -> None:
    """Raises if an op outside all delegates has no kernel. Called after every partitioner has run."""
    for module in lowered.graph_module.modules():
        for fx in module.graph.nodes if hasattr(module, "graph") else ():
            if fx.op == "call_function" and not internals.libraries().has_kernel(fx.target):
                op = ops.name_of(fx.target)
                planned = [
                    n for plan in plans for n in plan.nodes if (n.name.rpartition(".")[2], n.op) == (fx.name, op)
                ]
                lines = [
                    f"{_described(fx)} can run nowhere: it is outside Core ML and has no portable kernel.",
                    *(_why(planned[0]) if planned else []),
                ]
                raise LoweringError(plain("\n".join([*lines, _NO_KERNEL_HELP])))


def require_bounded_sizes(lowered: Any) -> None:
    """Raises if a shape outside the delegates depends on data and has no upper bound, which memory planning needs."""
    for fx in lowered.graph.nodes:
        for meta in torch_internals.tree_leaves(fx.meta.get("val")):
            if torch_internals.has_unbounded_data_size(meta):
                raise LoweringError(
                    f"{_described(fx)} has a size that depends on data and has no upper bound, so ExecuTorch cannot "
                    "plan its memory.\nBound the size right after that line, as with torch._check(y.shape[0] <= 1000)."
                )


def require_copies(program: Any) -> None:
    """Raises if the program was decomposed before we saw it, and lost a copy into a buffer that it needs."""
    if lost := lost_copies(program):
        raise LoweringError(
            f"The copy into the buffer `{lost[0]}` broadcasts, casts, or reads another buffer that is written. torch "
            "dropped it when the program was decomposed, so results may be wrong.\nPass the result of "
            "torch.export.export straight to to_edge_transform_and_lower, without to_edge or run_decompositions."
        )


def _described(fx: Any) -> str:
    source, _ = source_of(fx)
    return f"{fx.name} ({ops.name_of(fx.target)})" + (f" at {source}" if source else "")
