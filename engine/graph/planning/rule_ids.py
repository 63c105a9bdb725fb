"""Checks the ids that options and rules name, among the rules and the engine's own findings. Imports no torch."""

from __future__ import annotations

from collections.abc import Collection

from engine.errors import EngineError
from engine.graph.planning.records import IGNORABLE, MEASURED
from engine.language.rules.ruleset import RuleSet, check_ids


def check_rule_ids(known: RuleSet, ignore: Collection[str], fix: Collection[str]) -> None:
    check_ids("ignore", ignore, [*known.rules, *IGNORABLE])
    for rule in (rule for rule in known if rule.spec.overrules):
        check_ids(f"{rule.place}: overrules", rule.spec.overrules, known.rules)
    check_ids("fix", fix, [*known.rules, *MEASURED])
    for rule_id in fix:
        if rule_id in known and not known[rule_id].spec.has_fix and known[rule_id].spec.verdict != "repair":
            raise EngineError(f"fix: rule {rule_id!r} has no optional conversion")
