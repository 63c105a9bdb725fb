"""The Plan: what went where, and why, as users get it."""

from __future__ import annotations

import dataclasses
from typing import Any

from engine.graph.planning.causes import causes
from engine.graph.planning.draft_file import drafted_rules, rule_file_text
from engine.graph.planning.plan_text import describe_plan
from engine.graph.planning.records import PlanRecord


@dataclasses.dataclass
class Plan(PlanRecord):
    """One method's plan."""

    def to_dict(self) -> dict[str, Any]:
        derived = {"summary": dataclasses.asdict(self.summary), "causes": [dataclasses.asdict(c) for c in causes(self)]}
        return dataclasses.asdict(self) | derived

    def draft_rules(self) -> str:
        """Returns the draft rules from trial conversions and measurements, as the text of a rule file."""
        return rule_file_text(drafted_rules([self]))

    def describe(self, unfolded: bool = False) -> str:
        """The plan by cause. With `unfolded`, routine repairs are listed like other causes, and no op is left out."""
        return describe_plan(self, unfolded=unfolded)

    def __str__(self) -> str:
        return self.describe()
