"""Writes the draft rules from trial conversions and measurements as a rule file."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

import yaml

from engine.graph.planning.records import PlanRecord
from engine.language.rules.format import FORMAT
from engine.language.rules.paths import DATA


def drafted_rules(plans: Iterable[PlanRecord]) -> list[dict[str, Any]]:
    """Returns one draft for each distinct failure or float16 fix, and for each weight format that was chosen."""
    plans, rules = list(plans), dict[Any, dict[str, Any]]()
    for node in (node for plan in plans for node in plan.nodes):
        for draft in (finding.draft for finding in node.findings if finding.draft):
            taken = {rule["id"] for rule in rules.values()}
            ids = itertools.chain([draft["id"]], (f"{draft['id']}-{number}" for number in itertools.count(2)))
            rules.setdefault(
                tuple(str(draft.get(key)) for key in ("ops", "before", "match", "when", "verdict", "scale")),
                draft | {"id": next(i for i in ids if i not in taken)},
            )
    return [*rules.values(), *_weight_rules(plans)]


def _weight_rules(plans: list[PlanRecord]) -> list[dict[str, Any]]:
    names: dict[str, list[str]] = {}
    for name, chosen in {name: chosen for plan in plans for name, chosen in plan.chosen_formats.items()}.items():
        names.setdefault(chosen, []).append(name)
    summary = "the format that was chosen to meet a size"
    return [
        {"id": f"weights-{chosen}", "summary": summary, "modules": modules, "verdict": "repair", "weights": chosen}
        for chosen, modules in names.items()
    ]


def rule_file_text(rules: list[dict[str, Any]]) -> str:
    header = f"# yaml-language-server: $schema={(DATA / 'schema' / 'rules.schema.json').as_uri()}\n"
    advice = "# Each draft matches only the observed case. Generalize it, and add an example that does not fire.\n"
    body = yaml.safe_dump({"format": FORMAT, "rules": rules}, sort_keys=False, width=110, allow_unicode=True)
    return header + advice + body
