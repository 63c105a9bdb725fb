"""The outcome of `engine verify` as text."""

from __future__ import annotations

from engine.planning.verification import MEANING, Verification
from engine.reporting.text import counted, plain, table


def describe_verification(report: Verification) -> str:
    calls = len({output.call for output in report.outputs})
    lines = [
        f"{report.status}: {counted(report.delegates, 'delegate')} at {report.precision}, "
        f"{counted(calls, 'call')} against eager"
    ]
    rows = [
        [
            o.call,
            str(o.output),
            "-" if o.error is None else f"{o.error:.3g}",
            f"{o.allowed:.3g}",
            "ok" if o.passed else f"MISS: {o.problem}",
        ]
        for o in report.outputs
    ]
    lines += [table([["call", "output", "error", "allowed", ""], *rows], "  ")] * bool(rows)
    lines += [f"fault: {fault}" for fault in report.faults] + [f"not checked: {text}" for text in report.not_checked]
    if culprit := report.culprit:
        lines.append(f"culprit: {culprit.cause}" + (f", at {culprit.node} ({culprit.op})" if culprit.node else ""))
        lines += [f"  {mark} {text}" for mark, text in (("-->", culprit.source), (" | ", culprit.code)) if text]
        lines.append(f"  {culprit.detail}")
    return plain("\n".join([*lines, *report.notes, MEANING]))
