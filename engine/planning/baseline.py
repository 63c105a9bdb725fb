"""Saved plans, and what got better or worse since one."""

from __future__ import annotations

import json
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from engine.errors import EngineError
from engine.planning.plan import PLAN_FORMAT, Plan


@dataclass
class Changes:
    better: list[str] = field(default_factory=list)
    worse: list[str] = field(default_factory=list)


def read_plan(path: Path) -> Plan:
    try:
        data = json.loads(path.read_bytes())
        if isinstance(data, dict) and isinstance(written := data.get("format"), int) and written > PLAN_FORMAT:
            raise EngineError(f"{path}: plan format {written} is newer than this release reads; upgrade coreml-rules")
        return TypeAdapter(Plan).validate_python(data)
    except OSError as error:
        raise EngineError(f"{path}: {error.strerror}") from None
    except ValidationError as error:
        first = error.errors()[0]
        problem = f"{'.'.join(map(str, first['loc'])) or 'the file'}: {first['msg']}"
        raise EngineError(f"{path} is not a plan from `engine check --format json` ({problem})") from None
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise EngineError(f"{path} is not JSON ({error})") from None


def _counts(plan: Plan) -> Counter[str]:
    """Each is better when lower. Nodes are not matched by name, since an edit to the model renames them."""
    counts = Counter(
        {"delegates": len(plan.partitions), "ops outside Core ML": plan.summary.ops - plan.summary.ops_in_coreml}
    )
    counts["buffers outside Core ML"] = sum(state.placement == "cpu" for state in plan.state)
    for node in plan.nodes:
        counts.update({f"{f.verdict} by {f.rule}" for f in node.findings if f.verdict in ("cpu", "warn", "not_ane")})
    return counts


def compare_plans(before: Plan, now: Plan) -> Changes:
    old, new, changes = _counts(before), _counts(now), Changes()
    for measure in sorted({*old, *new}):
        if old[measure] != new[measure]:
            # No delegate at all is the worst number of them.
            from_or_to_none = measure == "delegates" and 0 in (old[measure], new[measure])
            improved = (new[measure] < old[measure]) != from_or_to_none
            (changes.better if improved else changes.worse).append(f"{measure}: {old[measure]} -> {new[measure]}")
    return changes
