"""`engine report`: a plan as one HTML file that needs no network."""

from __future__ import annotations

import dataclasses
import itertools
from collections import Counter
from typing import Any

import jinja2

from engine.ane.eligibility import PREDICTION, Eligibility
from engine.planning.records import Summary
from engine.report.findings import neural_engine_entries, plan_entries
from engine.report.picture import Run, run_of
from engine.report.rows import DEVICES, FLOAT16_MARKS, Row, rows_of
from engine.rules.chips import CHIPS
from engine.saved_plan import SavedPlan
from engine.text import counted, share


def _share(part: float, whole: float) -> str:
    """Formats a share, with "<0.1%" for a tiny one, since 0% would look wrong beside a visible block."""
    return "<0.1%" if 0 < 1000 * part < whole else share(part, whole)


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("engine.report"), autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
)
_TEMPLATES.globals.update(share=_share, counted=counted)


def render_page(saved: SavedPlan) -> str:
    plans, eligibility, several = saved.plans, saved.eligibility(), len(saved.methods) > 1
    rows, runs, numbers = list[Row](), [], itertools.count()
    for method in saved.methods:
        own = list(rows_of(method, several))
        rows += own
        runs.append(run_of(method.plan.method, own, numbers))
    marks, devices = Counter(mark for row in rows for mark in row.float16), Counter(row.device for row in rows)
    return _TEMPLATES.get_template("report.html").render(
        title=saved.model,
        notes=list(dict.fromkeys(note for plan in plans for note in plan.notes)) + saved.notes,
        several=several,
        plans=plans,
        summary=Summary(*map(sum, zip(*(dataclasses.astuple(plan.summary) for plan in plans), strict=True))),
        runs=runs,
        float16_marks=[(mark, words, marks[mark]) for mark, words in FLOAT16_MARKS.items() if marks[mark]],
        entries=plan_entries(plans, rows),
        ane=eligibility.summary() if eligibility and eligibility.ops else None,
        estimated_for=_device_of(eligibility) if eligibility and eligibility.ops and eligibility.is_estimated else None,
        devices=[(device, words, devices[device]) for device, words in DEVICES.items() if devices[device]],
        ane_nodes=Counter(row.eligibility for row in rows),
        ane_entries=neural_engine_entries(eligibility, rows) if eligibility else [],
        prediction=PREDICTION,
        data=_script_data(rows, runs),
    )


def _device_of(estimate: Eligibility) -> str:
    chip = f"an {estimate.chip}" if estimate.chip else f"the oldest chips ({CHIPS[0]})"
    return chip + f" with OS {estimate.os}" * bool(estimate.os)


def _script_data(rows: list[Row], runs: list[Run]) -> dict[str, Any]:
    block_of = {id(row): block.number for run in runs for block in run.blocks for row in block.rows}
    # Layers repeat, so each distinct paragraph of the explanations is stored once.
    paragraphs: dict[str, int] = {}
    listed = [
        {
            "name": row.name,
            "op": row.node.op,
            "module": row.node.module,
            "source": row.node.source or "",
            "delegate": row.node.partition,
            "block": block_of[id(row)],
            "findings": [[*tag, tag in row.inherited] for tag in row.findings],
            "float16": row.float16,
            "ane": row.eligibility,
            "device": row.device,
            "text": [paragraphs.setdefault(part, len(paragraphs)) for part in row.explanation.split("\n\n")],
        }
        for row in rows
    ]
    return {"rows": listed, "paragraphs": list(paragraphs), "devices": DEVICES}
