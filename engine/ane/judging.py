"""Applies the rules of scope mil, and the estimates of time, to saved Core ML models."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from coremltools.converters.mil.mil import types

from engine.ane.eligibility import Basis, Charges, Claim, DelegateEligibility, Eligibility, MilOpPlan, OpBasis
from engine.ane.predicting import predict, resolve_claims
from engine.conditions.values import Size
from engine.coreml.facts import MilOp, MilProgram, MilValue
from engine.coreml.packages import SavedFunction, read_file, read_lowered
from engine.coreml.tracing import NodeFinder, nodes_by_name
from engine.executorch.settings import Settings
from engine.planning.plan import Plan
from engine.planning.verdicts import finding_of
from engine.rules.rulebook import Rulebook

# A constant of integers that is no longer than this is an attribute, such as the strides.
_LONGEST_ATTRIBUTE = 10


def judge_op(rulebook: Rulebook, op: MilOp) -> MilOpPlan:
    """Returns the op's eligibility on the rulebook's device."""
    return _plan(rulebook, op, _claims(rulebook, op))


def _claims(rulebook: Rulebook, op: MilOp) -> list[Claim]:
    return [
        Claim(finding_of(firing), **dict(spec.devices_of(firing.branch.name)), overrules=spec.overrules)
        for firing in rulebook.evaluate("mil", op, op.op)
        for spec in [firing.rule.rule.spec]
    ]


def _plan(rulebook: Rulebook, op: MilOp, claims: list[Claim]) -> MilOpPlan:
    status, findings = resolve_claims(claims)
    flops = rulebook.flops(op, op.op, op.results and op.result.numel)
    return MilOpPlan(repr(op), op.operation.op_type, status, flops, findings)


def _analyze_function(rulebook: Rulebook, saved: SavedFunction, method: str, number: int) -> DelegateEligibility:
    """Evaluates the rules for all devices at once. `predict` then selects one."""
    function = saved.function
    program = MilProgram(
        rulebook.environment, function, saved.weight_file, saved.flexibility, saved.compute_units, _default_sizes(saved)
    )
    delegate_result = DelegateEligibility(method, number, f"iOS{saved.ios}", [], [], 0, saved.compute_units)
    delegate_result.basis = Basis(saved.ios, Charges(**dict(rulebook.charges)), [])
    for operation in function.operations:
        if operation.outputs and not operation.op_type.startswith("const"):
            op = MilOp(program, operation)
            claims = _claims(rulebook, op)
            plan = _plan(rulebook, op, claims)
            (delegate_result.edge_casts if _is_edge_cast(operation, function) else delegate_result.ops).append(plan)
            delegate_result.basis.ops.append(_basis(rulebook, op, plan.flops, claims))
    return delegate_result


def _default_sizes(saved: SavedFunction) -> dict[Any, int]:
    """Returns the value of each dynamic input size at the model's default shape."""
    shapes = [(var.shape, saved.default_shapes.get(name, ())) for name, var in saved.function.inputs.items()]
    pairs = (pair for declared, default in shapes if default for pair in zip(declared, default, strict=False))
    return {symbol: max(size, 1) for symbol, size in pairs if types.symbolic.is_symbolic(symbol)}


def _is_edge_cast(op: Any, function: Any) -> bool:
    return op.op_type == "cast" and (op.x.op is None or op.outputs[0] in function.outputs)


def _basis(rulebook: Rulebook, op: MilOp, flops: int, claims: list[Claim]) -> OpBasis:
    reads = [repr(value.producer) for value in op.inputs if value.producer and not value.constant]
    shape = [-1 if isinstance(size, Size) else size for size in op.result.shape] if op.results else []
    limited = claims if any(claim.chip or claim.os for claim in claims) else []
    return OpBasis(repr(op), reads, rulebook.microseconds(op, op.op, flops), shape, _condition(op), limited)


def _condition(op: MilOp) -> str:
    """Builds a condition that matches ops like this one.

    It tests dtypes first, so no later test meets a missing input.
    """
    tensors = op.inputs + op.results
    tests = [f"[t.dtype for t in inputs + results] == {json.dumps([t.dtype for t in tensors])}"]
    shapes = [[-1 if isinstance(size, Size) else size for size in t.shape] for t in tensors]
    tests.append(f"[[n if static(n) else -1 for n in t.shape] for t in inputs + results] == {shapes}")
    tests.append(f"[t.constant for t in inputs] == {[t.constant for t in op.inputs]}")
    for name in op.parameter_names:
        given = op.argument(name)
        if isinstance(given, str):
            tests.append(f'argument(node, "{name}") == {json.dumps(given)}')
        elif isinstance(given, MilValue) and _is_attribute(given):
            tests.append(f'argument(node, "{name}").values == {given.values}')
    return " and ".join(tests)


def _is_attribute(value: MilValue) -> bool:
    return value.known and value.dtype in ("int32", "uint32", "bool") and value.numel <= _LONGEST_ATTRIBUTE


def _analyze_all(methods: Mapping[str, list[SavedFunction]], settings: Settings) -> Eligibility:
    rulebooks = {
        ios: settings.rulebook_for_saved(ios) for ios in {saved.ios for each in methods.values() for saved in each}
    }
    return Eligibility(
        [
            _analyze_function(rulebooks[saved.ios], saved, method, number)
            for method, functions in methods.items()
            for number, saved in enumerate(functions)
        ]
    )


def judge_saved(methods: Mapping[str, list[SavedFunction]], settings: Settings) -> Eligibility:
    """Predicts eligibility, each model at the deployment target that it was saved for."""
    return predict(_analyze_all(methods, settings), settings.device)


def judge_file(path: Path, settings: Settings, compute_units: str | None = None) -> Eligibility:
    """Predicts for a .pte or an .mlpackage. `compute_units` are those that the app will load a package with."""
    methods = {
        method: [replace(saved, compute_units=saved.compute_units or compute_units) for saved in functions]
        for method, functions in read_file(path).items()
    }
    return judge_saved(methods, settings)


def judge_lowered(modules: list[Any], plan: Plan, settings: Settings) -> Eligibility:
    """Like `judge_saved`, but also traces each op back to its node in the plan."""
    functions = [read_lowered(module) for module in modules]
    result, planned = _analyze_all({plan.method: functions}, settings), {node.name: node for node in plan.nodes}
    for module, saved, delegate in zip(modules, functions, result.delegates, strict=True):
        nodes = [fx for fx in module.original_module.graph.nodes if fx.name in planned]
        finder = NodeFinder(nodes)
        # ExecuTorch keeps no debug handles for methods that share their weights.
        by_name = {} if saved.handles else nodes_by_name(saved.function, {fx.name for fx in nodes})
        for op in delegate.ops + delegate.edge_casts:
            if name := finder.find(op.name, saved.handles.get(op.name, [])) or by_name.get(op.name):
                op.node, op.source = name, planned[name].source
    return predict(result, settings.device)
