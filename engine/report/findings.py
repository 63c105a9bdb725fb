"""The page's two lists of findings. Each entry counts the rows that its link shows."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass

from engine.ane.eligibility import Eligibility
from engine.planning.causes import causes
from engine.planning.plan import Plan
from engine.planning.records import Finding
from engine.report.rows import Row, Tag, objections


@dataclass(frozen=True)
class MethodPart:
    """What a finding amounts to in one method. Methods run separately, so their costs are not added up."""

    method: str
    nodes: int
    delegates_saved: int = 0
    # The estimated time that its ineligible ops add.
    microseconds: float = 0.0


@dataclass(frozen=True)
class FindingEntry:
    tag: Tag
    # The finding that is shown, and the name of its row, which the link opens.
    finding: Finding
    row: str
    parts: list[MethodPart]
    # The number of MIL ops that cannot be traced to a node, and so have no row.
    untraced: int = 0

    @property
    def nodes(self) -> int:
        return sum(part.nodes for part in self.parts)


def _rows_by_tag(rows: list[Row]) -> dict[Tag, list[Row]]:
    found = defaultdict(list)
    for row in rows:
        for tag in row.findings:
            found[tag].append(row)
    return found


def plan_entries(plans: list[Plan], rows: list[Row]) -> list[FindingEntry]:
    """Returns the plan's findings, merged over all methods, costliest first."""
    parts, tagged, routine = defaultdict(list), _rows_by_tag(rows), {}
    for plan in plans:
        for cause in causes(plan):
            tag = Tag(cause.verdict, cause.rule)
            nodes = sum(row.method == plan.method for row in tagged[tag])
            parts[tag].append(MethodPart(plan.method, nodes, cause.delegates_saved))
            routine[tag] = cause.routine
    entries = []
    for tag in sorted(parts, key=lambda tag: (-max(part.delegates_saved for part in parts[tag]), routine[tag])):
        row = min(tagged[tag], key=lambda row: tag in row.inherited)
        entries.append(FindingEntry(tag, row.findings[tag], row.name, parts[tag]))
    return entries


def neural_engine_entries(eligibility: Eligibility, rows: list[Row]) -> list[FindingEntry]:
    """Returns the Neural Engine findings: ineligible ops before warnings, then by added time and by FLOPs."""
    first, flops, untraced, tagged = dict[Tag, Finding](), Counter[Tag](), Counter[Tag](), _rows_by_tag(rows)
    for op in eligibility.ops:
        for tag, finding in objections(op).items():
            first.setdefault(tag, finding)
            flops[tag] += op.flops
            untraced[tag] += op.node is None
    time, costliest = defaultdict[tuple[Tag, str], float](float), dict[Tag, tuple[str, str | None]]()
    for blocker in eligibility.costliest:
        for tag in (Tag("not_ane", rule) for rule in blocker.rules):
            time[tag, blocker.method] += blocker.microseconds
            costliest.setdefault(tag, (blocker.method, blocker.node))
    entries = []
    for tag, finding in first.items():
        counts = Counter(row.method for row in tagged[tag])
        methods = [method for method in eligibility.by_method() if counts[method] or time[tag, method]]
        parts = [MethodPart(method, counts[method], 0, time[tag, method]) for method in methods]
        row = min(tagged[tag], key=lambda row: (row.method, row.node.name) != costliest.get(tag), default=None)
        entries.append(
            FindingEntry(tag, row.findings[tag] if row else finding, row.name if row else "", parts, untraced[tag])
        )

    def rank(entry: FindingEntry) -> tuple[bool, float, int]:
        added = max((part.microseconds for part in entry.parts), default=0)
        return entry.tag.verdict != "not_ane", -added, -flops[entry.tag]

    return sorted(entries, key=rank)
