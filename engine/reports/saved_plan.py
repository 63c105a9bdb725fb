"""All that the commands can say of one lowering, and the file that `--plan` keeps it in. Imports no torch.

The file is what `engine check --format json` prints, with more keys, so either serves as MODEL and as a baseline.
"""

from __future__ import annotations

import dataclasses
import functools
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from engine.errors import EngineError, LoweringError, first_line
from engine.graph.planning.plan import Plan
from engine.graph.planning.plan_text import describe_plan
from engine.graph.planning.records import PLAN_FORMAT, NodePlan, QuietRule
from engine.reports.explanation.nodes import Explainer, NodeExplanation, select_nodes
from engine.reports.neural_engine.eligibility import Eligibility
from engine.reports.neural_engine.outlook import Outlook, outlook_of


@dataclass(frozen=True)
class MethodAnswers:
    plan: Plan
    # By node, the rules that were checked and did not fire.
    quiet: dict[str, list[QuietRule]]
    # None if there is no converted program.
    eligibility: Eligibility | None
    # What went wrong, if there is a converted program but no prediction.
    prediction_error: Exception | None = None

    @functools.cached_property
    def outlook(self) -> Outlook | None:
        return outlook_of(self.eligibility)

    def describe(self, brief: bool = False, unfolded: bool = False) -> str:
        error = self.prediction_error
        missing = [f"Neural Engine: there is no prediction ({first_line(error)})."] if error else []
        return describe_plan(self.plan, brief, unfolded, self.outlook.lines() if self.outlook else missing)

    def to_dict(self) -> dict[str, Any]:
        return self.plan.to_dict() | {"neural_engine_summary": self.outlook and self.outlook.to_dict()}

    def fired(self) -> dict[str | None, set[str]]:
        """By node, the rules with a finding on it or on its MIL ops."""
        found: dict[str | None, set[str]] = {node.name: {f.rule for f in node.findings} for node in self.plan.nodes}
        for op in self.eligibility.ops if self.eligibility else ():
            found.setdefault(op.node, set()).update(finding.rule for finding in op.findings)
        return found

    def checked(self) -> dict[str | None, set[str]]:
        return {name: {rule.rule for rule in rules} for name, rules in self.quiet.items()}

    def explain(self, nodes: list[NodePlan]) -> list[NodeExplanation]:
        explainer = Explainer(self.plan, self.eligibility)
        return [explainer(node, self.quiet.get(node.name)) for node in nodes]


@dataclass(frozen=True)
class SavedPlan:
    model: str
    # The command's options that differ from their defaults.
    options: dict[str, Any]
    methods: list[MethodAnswers]
    # Why the model does not lower, if it does not.
    failure: str | None = None

    @property
    def plans(self) -> list[Plan]:
        return [method.plan for method in self.methods]

    def eligibility(self) -> Eligibility | None:
        if any(method.prediction_error for method in self.methods):
            return None
        predictions = [method.eligibility for method in self.methods if method.eligibility]
        delegates = [delegate for each in predictions for delegate in each.delegates]
        return dataclasses.replace(predictions[0], delegates=delegates) if predictions else None

    def neural_engine(self) -> Eligibility:
        """Like `eligibility`, but raises if there is none, and adds the share of FLOPs outside Core ML."""
        if result := self.eligibility():
            summaries = [plan.summary for plan in self.plans]
            outside = sum(each.flops - each.flops_in_coreml for each in summaries)
            return dataclasses.replace(result, share_outside=outside / (sum(each.flops for each in summaries) or 1))
        if self.failure:
            raise LoweringError(self.failure)
        if error := next(filter(None, (method.prediction_error for method in self.methods)), None):
            raise error
        raise EngineError(f"the plan of {self.model} holds no Neural Engine findings; save it with --plan")

    def explain(self, query: str) -> list[NodeExplanation]:
        selected = zip(self.methods, self._selected(query), strict=True)
        found = [explanation for method, nodes in selected for explanation in method.explain(nodes)]
        return [dataclasses.replace(each, notes=each.notes + self.notes) for each in found]

    def _selected(self, query: str) -> list[list[NodePlan]]:
        """A rule's id selects the nodes that it fired on or, if there are none, those that it was checked on."""
        for rules_of in (MethodAnswers.fired, MethodAnswers.checked):
            by_node = [(method.plan, rules_of(method)) for method in self.methods]
            if any(found := [[n for n in plan.nodes if query in rules.get(n.name, ())] for plan, rules in by_node]):
                return found
        return select_nodes(self.plans, query, self.rule_ids())

    def rule_ids(self) -> set[str]:
        """The rules that fired or were checked anywhere."""
        by_node = [rules for method in self.methods for rules in (method.fired(), method.checked())]
        return {rule for rules in by_node for own in rules.values() for rule in own}

    @property
    def notes(self) -> list[str]:
        errors = {first_line(method.prediction_error) for method in self.methods if method.prediction_error}
        notes = [f"There is no Neural Engine prediction: {error}" for error in sorted(errors)]
        return [f"The model does not lower: {self.failure.splitlines()[0]}"] if self.failure else notes

    def to_json(self) -> str:
        about = {"model": self.model, "options": self.options, "failure": self.failure}
        return json.dumps(one_or_several([_method_to_dict(method) for method in self.methods]) | about)


def one_or_several(plans: list[dict[str, Any]]) -> dict[str, Any]:
    return plans[0] if len(plans) == 1 else {"format": PLAN_FORMAT, "plans": plans}


@dataclass
class MethodExtras:
    """The keys that the file adds to each method's plan."""

    # Layers repeat, so each rule that did not fire is stored once, and nodes list indices into these.
    quiet_rules: list[QuietRule] = field(default_factory=list)
    quiet_by_node: dict[str, list[int]] = field(default_factory=dict)
    neural_engine: Eligibility | None = None


@dataclass
class About:
    """The keys that the file has once for all methods."""

    model: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    failure: str | None = None


def _method_to_dict(method: MethodAnswers) -> dict[str, Any]:
    distinct = {repr(rule): rule for rules in method.quiet.values() for rule in rules}
    positions = {text: position for position, text in enumerate(distinct)}
    by_node = {name: [positions[repr(rule)] for rule in rules] for name, rules in method.quiet.items() if rules}
    extras = MethodExtras(list(distinct.values()), by_node, method.eligibility)
    return method.to_dict() | dataclasses.asdict(extras)


def read_saved_plan(path: Path) -> SavedPlan:
    try:
        data = json.loads(path.read_bytes())
        if isinstance(data, dict) and isinstance(written := data.get("format"), int) and written > PLAN_FORMAT:
            raise EngineError(f"{path}: plan format {written} is newer than this release reads; upgrade coreml-rules")
        about = TypeAdapter(About).validate_python(data)
        listed = data["plans"] if isinstance(data.get("plans"), list) and data["plans"] else [data]
        plans, extras = (TypeAdapter(list[kind]).validate_python(listed) for kind in (Plan, MethodExtras))  # type: ignore[valid-type]
    except OSError as error:
        raise EngineError(f"{path}: {error.strerror}") from None
    except ValidationError as error:
        first = error.errors()[0]
        problem = f"{'.'.join(map(str, first['loc'][1:] or first['loc'])) or 'the file'}: {first['msg']}"
        raise EngineError(f"{path} is not a plan from `--plan` or `check --format json` ({problem})") from None
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise EngineError(f"{path} is not JSON ({error})") from None
    methods = [_method_from(path, plan, extra) for plan, extra in zip(plans, extras, strict=True)]
    return SavedPlan(about.model or str(path), about.options, methods, about.failure)


def _method_from(path: Path, plan: Plan, extras: MethodExtras) -> MethodAnswers:
    earlier: set[str] = set()
    for node in plan.nodes:
        known = range(len(extras.quiet_rules))
        if not earlier.issuperset(node.inputs) or any(n not in known for n in extras.quiet_by_node.get(node.name, ())):
            raise EngineError(f"{path}: node {node.name!r} refers to something that the plan lacks; save it again")
        earlier.add(node.name)
    if extras.neural_engine and not all(delegate.is_consistent for delegate in extras.neural_engine.delegates):
        raise EngineError(f"{path}: its Neural Engine findings and their estimates do not agree; save it again")
    quiet = {name: [extras.quiet_rules[n] for n in extras.quiet_by_node.get(name, ())] for name in earlier}
    return MethodAnswers(plan, quiet, extras.neural_engine)
