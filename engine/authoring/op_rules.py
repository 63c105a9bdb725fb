"""`engine explain OP`: the rules that apply to an op."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from engine.backend.coreml import specs
from engine.backend.coreml.vocabulary import LANGUAGE
from engine.backend.executorch import internals
from engine.backend.executorch.settings import OLDEST_TARGET, Settings
from engine.errors import EngineError
from engine.graph import ops
from engine.language.rules.devices import Device
from engine.language.rules.rule_file import Rule
from engine.language.rules.rule_text import describe_rule, list_rules, rule_to_dict
from engine.language.rules.ruleset import RuleSet
from engine.terminal import plain


@dataclass(frozen=True)
class OpRules:
    op: str
    target: str
    # For each overload, what coremltools and ExecuTorch do with it by themselves.
    support: dict[str, str]
    named: list[Rule]
    general: list[Rule]

    def to_dict(self) -> dict[str, Any]:
        rules = {"rules": [rule_to_dict(rule) for rule in self.named], "general": [rule.id for rule in self.general]}
        return {"op": self.op, "target": self.target, "support": self.support, **rules}

    def describe(self, unfolded: bool) -> str:
        head = "\n".join([f"{self.op} at {self.target}", *(f"  {op}: {text}" for op, text in self.support.items())])
        if unfolded:
            named = list(map(describe_rule, self.named))
            ending = f"Rules that see every op: {', '.join(rule.id for rule in self.general)}"
        else:
            named = [list_rules(self.named)] * bool(self.named)
            ending = f"{len(self.general)} other rules see every op. `engine rule ID` shows a rule, and --all each."
        return plain("\n\n".join([head, *(named or ["No rule names this op."]), ending]))


def rules_of_op(op: str, rules: RuleSet, precision: str, ignore: Collection[str], device: Device) -> OpRules:
    try:
        names = sorted(LANGUAGE.resolve(op))
    except ValueError as error:
        raise EngineError(f"{error} (a node, a module or a line needs --model)") from None
    settings = Settings(rules, specs.specs_for(precision), ignore=ignore, device=device)
    rulebook = settings.book(settings.target or OLDEST_TARGET)
    scopes = ("mil",) if op.startswith("mil.") else ("node", "boundary")
    applicable = [rule for rule in rulebook.compiled if rule.scope in scopes and any(map(rule.covers, names))]
    # A guard names MIL ops, so only its examples show which torch ops can trigger it.
    called = {f"{'.'.join(name.split('.')[:2])}(" for name in names}
    guards = [
        r for r in rulebook.compiled if r.points and any(c in e.call for e in r.rule.spec.examples for c in called)
    ]
    support = {name: _support(overload) for name in names if (overload := ops.overload_named(name))}
    named, general = ([rule.rule for rule in applicable if (rule.ops is None) is wanted] for wanted in (False, True))
    named += [rule.rule for rule in guards if rule not in applicable]
    return OpRules(op, f"iOS{rulebook.environment.ios}", support, named, general)


def _support(overload: Any) -> str:
    libraries = internals.libraries()
    if libraries.has_converter(overload):
        return "coremltools has a converter"
    return "no converter; " + ("it is decomposed" if libraries.decomposes(overload) else "it runs outside Core ML")
