"""Formats rules as a list or in detail. The reference page uses the same fields."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

from engine.language.rules.format import Example, RuleSpec
from engine.language.rules.rule_file import Rule
from engine.terminal import plain, table


def rule_to_dict(rule: Rule) -> dict[str, Any]:
    return {"id": rule.id, "scope": rule.spec.scope, "place": rule.place} | rule.spec.model_dump(
        mode="json", exclude_defaults=True
    )


def verdict_label(spec: RuleSpec) -> str:
    return spec.verdict + " (fix)" * spec.has_fix


def list_rules(rules: Iterable[Rule]) -> str:
    rows = [
        [r.id, verdict_label(r.spec), r.spec.evidence[0].grade if r.spec.evidence else "", r.spec.summary]
        for r in rules
    ]
    return plain(table([["rule", "verdict", "evidence", "summary"], *rows]))


def example_text(example: Example) -> str:
    inputs = [
        f"{name} = {value if isinstance(value, str) else json.dumps(value)}" for name, value in example.inputs.items()
    ]
    setting = [f"iOS{example.target}"] * bool(example.target) + [example.precision or ""] * bool(example.precision)
    setting += filter(None, [example.chip, example.os and f"OS {example.os}"])
    setting += [example.compute_units] * (example.compute_units != "all")
    setting += [f"{rule} ignored" for rule in example.ignore]
    return example.call + (f"  with {', '.join(inputs + setting)}" if inputs or setting else "")


def rule_fields(rule: Rule) -> list[tuple[str, str, bool]]:
    """Returns each field's label, its text, and whether the text is code."""
    spec = rule.spec
    excepted = f" except {', '.join(spec.except_ops)}" * bool(spec.except_ops)
    fields: list[tuple[str, str | None, bool]] = [
        ("verdict", f"{verdict_label(spec)}, scope {spec.scope}", False),
        ("why", spec.why, False),
        ("ops", ", ".join(spec.ops) + excepted, True),
        ("modules", ", ".join(spec.modules), True),
        ("applies", str(spec.applies), False),
        ("overrules", ", ".join(spec.overrules), True),
        ("before", ", ".join(spec.before), True),
        *(("match", text, True) for text in spec.match),
        ("through", ", ".join(spec.through), True),
        *((f"let {name}", text, True) for name, text in spec.let.items()),
        ("when", spec.when, True),
        ("reason", spec.reason, True),
        ("fixed", spec.fixed, True),
    ]
    parts: dict[str, Any] = {"": spec} | {f"case {name}: ": case for name, case in spec.cases.items()}
    for label, part in parts.items():
        passes = part.passes and "; ".join(f"{key} {', '.join(names)}" for key, names in part.passes if names)
        if label:
            fields += [(f"{label}applies", str(part.applies), False)] * bool(part.applies.chip or part.applies.os)
            fields += [(f"{label}before", ", ".join(part.before), True), (f"{label}ops", ", ".join(part.ops), True)]
            fields += [(f"{label}match", text, True) for text in part.match]
            fields += [(f"{label}let {name}", text, True) for name, text in part.let.items()]
            fields.append((f"{label}when", part.when, True))
            fields += [(f"{label}reason", part.reason, True), (f"{label}fixed", part.fixed, True)]
            fields.append((f"{label}help", part.help, False))
        fields += [
            (f"{label}convert", part.convert, True),
            (f"{label}replace", part.replace, True),
            (f"{label}passes", passes or None, True),
            (f"{label}assumes", str(part.assumes or ""), False),
        ]
    fields += [("scale", f"{spec.scale:g}" if spec.scale else None, True), ("widen", spec.widen, True)]
    fields.append(("avoids", spec.avoids, True))
    if spec.converted:
        fields.append(("once converted", f"{', '.join(spec.converted.ops)} when {spec.converted.when}", True))
    fields += [
        ("evidence", ". ".join(filter(None, [e.grade, e.note, e.source])).replace(".. ", ". "), False)
        for e in spec.evidence
    ]
    for label, fires in (("fires on", True), ("quiet on", False)):
        fields += [(label, example_text(e), True) for e in spec.examples if bool(e.fires) is fires][:1]
    fields += [("help", spec.help, False), ("file", rule.place, False)]
    return [(label, " ".join(text.split()), code) for label, text, code in fields if text]


def describe_rule(rule: Rule) -> str:
    lines = [f"  {label}: {text}" for label, text, _ in rule_fields(rule)]
    return plain("\n".join([f"{rule.id}: {rule.spec.summary}", *lines]))
