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
class FindingEntry:
    tag: Tag
    # The first finding that is not a side effect of another node.
    finding: Finding
    nodes: int
    delegates_saved: int = 0
    # The number of MIL ops that cannot be traced to a node, and so have no row.
    untraced: int = 0
    # The estimated time that its ineligible ops add, and the row of those that add most.
    microseconds: float = 0.0
    costliest: str = ""


def _rows_by_tag(rows: list[Row]) -> dict[Tag, list[Row]]:
    found = defaultdict(list)
    for row in rows:
        for tag in row.findings:
            found[tag].append(row)
    return found


def plan_entries(plans: list[Plan], rows: list[Row]) -> list[FindingEntry]:
    """Returns the plan's findings, merged over all methods, costliest first."""
    saved, tagged = Counter[Tag](), _rows_by_tag(rows)
    for cause in (cause for plan in plans for cause in causes(plan)):
        saved[Tag(cause.verdict, cause.rule)] += cause.delegates_saved
    return [
        FindingEntry(
            tag, min(tagged[tag], key=lambda row: tag in row.inherited).findings[tag], len(tagged[tag]), delegates
        )
        for tag, delegates in saved.most_common()
    ]


def neural_engine_entries(eligibility: Eligibility, rows: list[Row]) -> list[FindingEntry]:
    """Returns the Neural Engine findings: ineligible ops before warnings, then by added time and by FLOPs."""
    first, flops, untraced, tagged = dict[Tag, Finding](), Counter[Tag](), Counter[Tag](), _rows_by_tag(rows)
    for op in eligibility.ops:
        for tag, finding in objections(op).items():
            first.setdefault(tag, finding)
            flops[tag] += op.flops
            untraced[tag] += op.node is None
    time, costliest = defaultdict[Tag, float](float), dict[Tag, str]()
    names = {(row.method, row.node.name): row.name for row in rows}
    for blocker in eligibility.costliest:
        for tag in (Tag("not_ane", rule) for rule in blocker.rules):
            time[tag] += blocker.microseconds
            costliest.setdefault(tag, names.get((blocker.method, blocker.node or ""), ""))
    return [
        FindingEntry(tag, first[tag], len(tagged[tag]), 0, untraced[tag], time[tag], costliest.get(tag, ""))
        for tag in sorted(first, key=lambda tag: (tag.verdict != "not_ane", -time[tag], -flops[tag]))
    ]
