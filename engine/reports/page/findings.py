"""The page's two lists of findings. Each entry counts the rows that its link shows."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from engine.graph.planning.causes import SEVERITY, causes
from engine.graph.planning.plan import Plan
from engine.graph.planning.records import MEASURED, Finding
from engine.reports.neural_engine.eligibility import Eligibility
from engine.reports.page.rows import EDGE, Row, Tag, objections


@dataclass(frozen=True)
class MethodPart:
    """What a finding amounts to in one method. Methods run separately, so their costs are not added up."""

    method: str
    nodes: int
    delegates_saved: int = 0
    # The estimated time that its ineligible ops add.
    microseconds: float = 0.0


@dataclass
class VariantEntry:
    """The rows of a finding that have one reason, such as one scale."""

    reason: str
    help: str | None
    # The name of the row that the reason speaks of.
    row: str
    rows: list[str]


@dataclass(frozen=True)
class FindingEntry:
    tag: Tag
    # The finding that is shown, and the name of its row, which the link opens.
    finding: Finding
    row: str
    parts: list[MethodPart]
    # The number of MIL ops that cannot be traced to a node, and so have no row.
    untraced: int = 0
    # Empty if one reason holds for all its rows.
    variants: list[VariantEntry] = field(default_factory=list)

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
    variants, names = defaultdict[Tag, dict[str, VariantEntry]](dict), {(r.method, r.node.name): r.name for r in rows}
    for plan in plans:
        for cause in causes(plan):
            tag = Tag(cause.verdict, cause.rule)
            nodes = sum(row.method == plan.method for row in tagged[tag])
            parts[tag].append(MethodPart(plan.method, nodes, cause.delegates_saved))
            routine[tag] = cause.routine
            for each in cause.variants:
                # Methods quote other sizes in one reason, but each has its own scales.
                key = each.reason if len(cause.variants) > 1 or cause.rule in MEASURED else ""
                entry = VariantEntry(each.reason, each.help, names[plan.method, each.node], [])
                variants[tag].setdefault(key, entry).rows += [names[plan.method, name] for name in each.nodes]

    def rank(tag: Tag) -> tuple[int, bool, int]:
        return -max(part.delegates_saved for part in parts[tag]), routine[tag], SEVERITY.index(tag.verdict)

    entries = []
    for tag in sorted(parts, key=rank):
        listed = sorted(variants[tag].values(), key=lambda variant: -len(variant.rows))
        row = next(row for row in tagged[tag] if row.name == listed[0].row)
        entries.append(FindingEntry(tag, row.findings[tag], row.name, parts[tag], 0, listed if listed[1:] else []))
    return entries


def neural_engine_entries(eligibility: Eligibility, rows: list[Row]) -> list[FindingEntry]:
    """Returns the Neural Engine findings: ineligible ops before warnings, then by added time and by FLOPs.

    Last come the casts at a delegate's edge that some row's explanation cites.
    """
    first, flops, untraced, tagged = dict[Tag, Finding](), Counter[Tag](), Counter[Tag](), _rows_by_tag(rows)
    for op in eligibility.ops:
        for tag, finding in objections(op).items():
            first.setdefault(tag, finding)
            flops[tag] += op.flops
            untraced[tag] += op.node is None
    first |= {tag: own[0].findings[tag] for tag, own in tagged.items() if tag.verdict == EDGE}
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

    def rank(entry: FindingEntry) -> tuple[int, float, int]:
        added = max((part.microseconds for part in entry.parts), default=0)
        return ("not_ane", "warn", EDGE).index(entry.tag.verdict), -added, -flops[entry.tag]

    return sorted(entries, key=rank)


def urgent_entries(of_plan: list[FindingEntry], of_neural_engine: list[FindingEntry]) -> list[FindingEntry]:
    """Returns the plan's costliest cause, or else the Neural Engine's, and then each of the plan's warnings."""
    costly = [entry for entry in (*of_plan, *of_neural_engine) if entry.tag.verdict in ("cpu", "not_ane", "float32")]
    return costly[:1] + [entry for entry in of_plan if entry.tag.verdict == "warn"]
