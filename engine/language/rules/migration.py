"""Lets rule files of formats 1 and 2 load as they always did. Nothing else in the engine knows these formats.

They differ from format 3 in three ways. Their groups, `let`s and patterns are shared with each other, and they can name
those of every bundled file. A rule may have the keys `rewrite` and `unless_converted`. One function had another name.
"""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

# What the bundled files once shared. An old file loads as if it included this one.
DEFINITIONS = Path(__file__).with_name("format_2_definitions.yaml")


def is_old(data: dict[str, Any]) -> bool:
    """Whether a file is of format 1 or 2. A file that states no format is of format 1."""
    return data.get("format", 1) in (1, 2)


def migrated(data: dict[str, Any]) -> dict[str, Any]:
    """Returns an old file with format 3's keys and names. A value of the wrong type is left for validation."""
    data = _renamed(data)
    if isinstance(data.get("rules"), list):
        data["rules"] = [_with_general_keys(rule) if isinstance(rule, dict) else rule for rule in data["rules"]]
    return data


def _renamed(value: Any, is_code: bool = False) -> Any:
    """Returns a copy in which `around` is `collapse_to_3d`, wherever it can be called."""
    if isinstance(value, dict):
        return {key: _renamed(item, is_code or key in ("let", "replace", "rewrite")) for key, item in value.items()}
    if isinstance(value, list):
        return [_renamed(item, is_code) for item in value]
    return (
        re.sub(r"(?<![\w.])around(?=\s*\()", "collapse_to_3d", value) if is_code and isinstance(value, str) else value
    )


def _with_general_keys(rule: dict[str, Any]) -> dict[str, Any]:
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
