"""Translates deprecated keys of rule files into the general keys that replaced them."""

from __future__ import annotations

from typing import Any

KEYS = ("rewrite", "unless_converted")


def translate(rule: dict[str, Any]) -> dict[str, Any]:
    """Returns the rule without deprecated keys. A value of the wrong type is left for validation to report."""
    rule = dict(rule)
    if isinstance(rule.get("unless_converted"), bool) and rule.pop("unless_converted"):
        _also_require(rule, "not converted_by_rule()")
    if isinstance(rule.get("rewrite"), dict) and (changes := rule.pop("rewrite")):
        rule.setdefault("replace", f"stock({', '.join(f'{name}=({value})' for name, value in changes.items())})")
        # Unlike `replace`, it also applied under an unknown condition.
        if "when" in rule:
            rule["when"] = f"not static(({rule['when']})) or ({rule['when']})"
        _also_require(rule, "sizes_cross_edges or not any(t.is_size for t in inputs)")
    return rule


def _also_require(rule: dict[str, Any], condition: str) -> None:
    rule["when"] = f"({rule['when']}) and ({condition})" if "when" in rule else condition
