"""Formats a device's report and its comparison with the prediction."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import yaml

from engine.reports.neural_engine.device_comparison import DeviceComparison, Disagreement, every_op
from engine.reports.neural_engine.eligibility import Eligibility, MeasuredOp, MilOpPlan
from engine.terminal import counted, share, table

_LISTED_NAMES, _LISTED_ROWS, _LISTED_DRAFTS = 4, 20, 3


def some_of(names: list[str]) -> str:
    return ", ".join(names[:_LISTED_NAMES]) + f" and {len(names) - _LISTED_NAMES:,} more" * (len(names) > _LISTED_NAMES)


def tally(words: Iterable[str | None]) -> str:
    return ", ".join(f"{word} ({count:,})" for word, count in Counter(words).most_common())


def describe_measured(measured: MeasuredOp) -> str:
    return f"{'supported' if measured.supported else 'not supported'}, on {measured.device}"


def describe_comparison(found: DeviceComparison, result: Eligibility) -> list[str]:
    (delegate,) = (d for d in result.delegates if (d.method, d.delegate) == (found.method, found.delegate))
    device = "".join(f", {part}" for part in (found.chip, found.os and f"OS {found.os}") if part)
    lines = [
        f"measured ({found.report}{device}): {share(found.measured_share, 1)} of the work of {found.method}, delegate "
        f"{found.delegate} went to the Neural Engine"
    ]
    by_line: dict[str, list[tuple[MilOpPlan, MeasuredOp]]] = defaultdict(list)
    for op in every_op(delegate):
        if op.measured:
            by_line[op.source or op.op].append((op, op.measured))
    rows = [
        [
            line,
            tally(measured.device for _, measured in ops),
            tally(op.device for op, _ in ops),
            tally(op.op for op, measured in ops if not measured.supported),
        ]
        for line, ops in by_line.items()
    ]
    lines.append(table([["line or op", "measured", "expected", "refused by the device"], *rows], "  "))
    for label, names in (("only in the report", found.only_in_report), ("not in the report", found.only_in_model)):
        lines += [f"  {label}: {some_of(names)}"] * bool(names)
    return ["\n".join(lines), _disagreements(found)]


def _disagreements(found: DeviceComparison) -> str:
    if not found.disagreements:
        return f"of {counted(found.matched, 'measured op')}, none differs from the prediction"
    groups: dict[tuple[str, ...], list[Disagreement]] = defaultdict(list)
    for each in sorted(found.disagreements, key=lambda d: ("support", "no evidence", "device").index(d.about)):
        rules = f" ({', '.join(each.rules)})" * (each.status == "not eligible")
        texts = describe_measured(each.measured), f"{each.status}{rules}, on {each.device}", each.measured.refusal or ""
        groups[(each.op, each.source or "", *texts)].append(each)
    lines = [f"of {counted(found.matched, 'measured op')}, {len(found.disagreements):,} mispredicted:"]
    for (op, source, measured, predicted, refusal), ops in list(groups.items())[:_LISTED_ROWS]:
        more = f" and {len(ops) - 1:,} more" * (len(ops) > 1)
        lines.append(f"  {op} `{ops[0].name}`{more}  {source}".rstrip())
        lines.append(f"    measured: {measured}; predicted: {predicted}")
        lines += [f"    Core ML says: {refusal}"] * bool(refusal)
    return "\n".join(lines + ["  and more; --all lists every op"] * (len(groups) > _LISTED_ROWS))


def describe_drafts(drafts: list[dict[str, Any]]) -> str:
    shown = yaml.safe_dump({"rules": drafts[:_LISTED_DRAFTS]}, sort_keys=False, width=110, default_flow_style=None)
    first = f", of which the first {_LISTED_DRAFTS} follow" * (len(drafts) > _LISTED_DRAFTS)
    return f"--draft-rules FILE writes {counted(len(drafts), 'draft')}{first}:\n{shown.rstrip()}"
