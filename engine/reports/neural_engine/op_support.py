"""Applies the rules of scope mil, and the estimates of time, to saved Core ML models."""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from coremltools.converters.mil.mil import types

from engine.backend.coreml import internals
from engine.backend.coreml.facts import MilOp, MilProgram, MilValue
from engine.backend.coreml.packages import SavedFunction, read_file, read_lowered
from engine.backend.coreml.source_nodes import NodeFinder
from engine.backend.coreml.weights.inventory import stored_bytes
from engine.backend.executorch.settings import Settings
from engine.graph.planning.plan import Plan
from engine.graph.planning.records import MODEL_TOO_LARGE
from engine.graph.planning.verdicts import finding_of
from engine.language.expressions.unknowns import Size
from engine.language.rules.chips import ACCUMULATOR
from engine.language.rules.devices import OLDEST, Device
from engine.language.rules.rulebook import Rulebook
from engine.numerics.interpreter.execution import sums_floats
from engine.process_settings import collector_paused
from engine.reports.neural_engine.eligibility import (
    Basis,
    Charges,
    Claim,
    DelegateEligibility,
    Eligibility,
    MilOpPlan,
    OpBasis,
    Work,
)
from engine.reports.neural_engine.prediction import predict, resolve_claims
from engine.reports.neural_engine.size_limit import size_claims
from engine.torch_internals import size_of

# A constant of integers that is no longer than this is an attribute, such as the strides.
_LONGEST_ATTRIBUTE = 10


def judge_op(rulebook: Rulebook, op: MilOp) -> MilOpPlan:
    """Returns the op's eligibility on the rulebook's device."""
    return _plan(op, _claims(rulebook, op), _flops(rulebook, op))


def _claims(rulebook: Rulebook, op: MilOp) -> list[Claim]:
    return [
        Claim(finding_of(firing), **dict(spec.devices_of(firing.branch.name)), overrules=spec.overrules)
        for firing in rulebook.evaluate("mil", op, op.op)
        for spec in [firing.rule.rule.spec]
    ]


def _plan(op: MilOp, claims: list[Claim], flops: int) -> MilOpPlan:
    status, findings = resolve_claims(claims)
    return MilOpPlan(repr(op), op.operation.op_type, status, flops, findings)


def _flops(rulebook: Rulebook, op: MilOp) -> int:
    return rulebook.flops(op, op.op, op.results and op.result.numel)


def _work(rulebook: Rulebook, op: MilOp) -> Work:
    flops = _flops(rulebook, op)
    return Work(flops, rulebook.microseconds(op, op.op, flops))


def _analyze_function(rulebook: Rulebook, saved: SavedFunction, method: str, number: int) -> DelegateEligibility:
    """Evaluates the rules for all devices at once. `predict` then selects one."""
    function, sizes = saved.function, _input_sizes(saved, saved.default_shapes)
    program = MilProgram(
        rulebook.environment, function, saved.weight_file, saved.flexibility, saved.compute_units, sizes
    )
    fixed = replace(program, flexibility="fixed", as_if_fixed=True) if sizes else program
    has_ranges, example_sizes = saved.flexibility == "range", _input_sizes(saved, saved.example_shapes)
    at_example = replace(fixed, default_sizes=sizes | example_sizes) if has_ranges and example_sizes else None
    delegate_result = DelegateEligibility(method, number, f"iOS{saved.ios}", [], [], 0, saved.compute_units)
    delegate_result.basis = Basis(saved.ios, Charges(**dict(rulebook.charges)), [], has_ranges)
    too_large = [] if MODEL_TOO_LARGE in rulebook.ignore else size_claims(stored_bytes(function))
    for operation in function.operations:
        if operation.outputs and not operation.op_type.startswith("const"):
            op, fixed_op = MilOp(program, operation), MilOp(fixed, operation)
            claims, work = _claims(rulebook, op) + too_large, _work(rulebook, fixed_op)
            listed = delegate_result.edge_casts if _is_edge_cast(operation, function) else delegate_result.ops
            listed.append(_plan(op, claims, work.flops))
            basis = replace(
                _basis(op, work, claims),
                objections_to_sizes=_objections_to_sizes(rulebook, fixed_op, claims) if sizes else [],
                at_example=_work(rulebook, MilOp(at_example, operation)) if at_example else None,
            )
            delegate_result.basis.ops.append(basis)
    return delegate_result


def _objections_to_sizes(rulebook: Rulebook, fixed: MilOp, claims: list[Claim]) -> list[str]:
    """Returns the rules that object to an op, but would not to `fixed`: the same op in a model of fixed sizes."""
    objecting = {claim.finding.rule for claim in claims if claim.finding.verdict != "eligible"}
    if fixed.operation.outputs[0] in fixed.program.folded:
        return sorted(objecting)
    rules = (rule for rule in rulebook.rules_for("mil", fixed.op) if rule.rule.id in objecting)
    return sorted(rule.rule.id for rule in rules if not rulebook.apply(rule, fixed, fixed.op))


def _input_sizes(saved: SavedFunction, given: Mapping[str, list[int]]) -> dict[Any, int]:
    """Returns the value of each dynamic input size, for inputs of the given shapes."""
    shapes = [(var.shape, given.get(name, ())) for name, var in saved.function.inputs.items()]
    pairs = (pair for declared, default in shapes if default for pair in zip(declared, default, strict=False))
    return {symbol: max(size, 1) for symbol, size in pairs if types.symbolic.is_symbolic(symbol)}


def _is_edge_cast(op: Any, function: Any) -> bool:
    return op.op_type == "cast" and (op.x.op is None or op.outputs[0] in function.outputs)


def _basis(op: MilOp, work: Work, claims: list[Claim]) -> OpBasis:
    reads = [repr(value.producer) for value in op.inputs if value.producer and not value.constant]
    shape = [-1 if isinstance(size, Size) else size for size in op.result.shape] if op.results else []
    is_mixed = {"warn", "not_ane"} <= {claim.finding.verdict for claim in claims}
    kept = claims if is_mixed or any(claim.chip or claim.os for claim in claims) else []
    return OpBasis(repr(op), reads, work.microseconds, shape, _condition(op), kept)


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


@collector_paused()
def products_on_neural_engine(functions: Sequence[SavedFunction]) -> set[Any]:
    """The MIL ops that sum float16 products and are predicted there: on the oldest chips, or on one whose sums were
    recorded. The bundled rules decide, since a finished file comes with no others."""
    found: set[Any] = set()
    for saved in functions:
        ops = saved.function.operations
        products = {op.outputs[0].name: op for op in ops if sums_floats(op) and op.outputs[0].dtype == types.fp16}
        if products:
            judged = Eligibility([_analyze_function(_bundled_rulebook(saved.ios), saved, "", 0)])
            for device in (OLDEST, *map(Device, ACCUMULATOR.measured_on)):
                (delegate,) = predict(judged, device, ranked=False).delegates
                found.update(products[op.name] for op in delegate.ops if op.device == "ane" and op.name in products)
    return found


@functools.cache
def _bundled_rulebook(ios: int) -> Rulebook:
    return Settings(f"ios{ios}").rulebook_for_saved(ios)


def judge_file(path: Path, settings: Settings, compute_units: str | None = None) -> Eligibility:
    """Predicts for a .pte or an .mlpackage. `compute_units` are those that the app will load a package with."""
    methods = {
        method: [replace(saved, compute_units=saved.compute_units or compute_units) for saved in functions]
        for method, functions in read_file(path).items()
    }
    return judge_saved(methods, settings)


@collector_paused()
def judge_lowered(modules: list[Any], plan: Plan, settings: Settings) -> Eligibility:
    """Like `judge_saved`, but also traces each op back to its node in the plan."""
    functions = [replace(read_lowered(module), example_shapes=_example_shapes(module)) for module in modules]
    result, planned = _analyze_all({plan.method: functions}, settings), {node.name: node for node in plan.nodes}
    for module, saved, delegate in zip(modules, functions, result.delegates, strict=True):
        finder = NodeFinder(fx for fx in module.original_module.graph.nodes if fx.name in planned)
        conversion = internals.delegate_of(module.original_module)
        for op in delegate.ops + delegate.edge_casts:
            handles = saved.handles.get(op.name) or [conversion and conversion.handles.get(op.name)]
            if name := finder.find(op.name, handles):
                op.node, op.source = name, planned[name].source
    return predict(result, settings.device)


def _example_shapes(module: Any) -> dict[str, list[int]]:
    inputs = module.original_module.graph.find_nodes(op="placeholder")
    shapes = {fx.name: getattr(fx.meta.get("val"), "shape", ()) for fx in inputs}
    sizes = {name: [n if isinstance(n, int) else size_of(n) for n in shape] for name, shape in shapes.items()}
    return {name: [int(n.example) if isinstance(n, Size) else n for n in shape] for name, shape in sizes.items()}
