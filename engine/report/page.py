"""`engine report`: a plan as one HTML file that needs no network."""

from __future__ import annotations

import itertools
from collections import Counter
from typing import Any

import jinja2

from engine.ane.eligibility import PREDICTION
from engine.ane.outlook import MAY_USE_GPU
from engine.report.findings import neural_engine_entries, plan_entries
from engine.report.picture import Run, run_of
from engine.report.rows import DEVICES, FLOAT16_MARKS, Row, float16_mark, rows_of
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
    estimate = eligibility if eligibility and eligibility.ops and eligibility.is_estimated else None
    marks = Counter(mark for row in rows for mark in row.float16)
    devices = Counter(row.device for row in rows if estimate)
    return _TEMPLATES.get_template("report.html").render(
        title=saved.model,
        notes=list(dict.fromkeys(note for plan in plans for note in plan.notes)) + saved.notes,
        several=several,
        plans=plans,
        methods=saved.methods,
        runs=runs,
        float16_marks=[(mark, words, marks[mark]) for mark, words in FLOAT16_MARKS.items() if marks[mark]],
        entries=plan_entries(plans, rows),
        ane=eligibility.summary() if eligibility and eligibility.ops else None,
        estimated_for=estimate and estimate.device_name + f" ({CHIPS[0]})" * (not estimate.chip),
        gpu_note=MAY_USE_GPU if estimate and estimate.may_use_gpu else None,
        devices=[(device, words, devices[device]) for device, words in DEVICES.items() if devices[device]],
        ane_nodes=Counter(row.eligibility for row in rows),
        ane_entries=neural_engine_entries(eligibility, rows) if eligibility else [],
        prediction=PREDICTION,
        data=_script_data(rows, runs, bool(estimate)),
    )


def _script_data(rows: list[Row], runs: list[Run], has_devices: bool) -> dict[str, Any]:
    block_of = {id(row): block.number for run in runs for block in run.blocks for row in block.rows}
    # Layers repeat, so each distinct source line and paragraph of the explanations is stored once.
    paragraphs: dict[str, int] = {}
    listed = [
        {
            "name": row.name,
            "method": row.method,
            "op": row.node.op,
            "module": row.node.module,
            "source": row.node.source or "",
            "code": paragraphs.setdefault(row.node.code or "", len(paragraphs)),
            "flops": row.node.flops,
            "delegate": row.node.partition,
            "block": block_of[id(row)],
            "findings": [[*tag, tag in row.inherited, float16_mark(f)] for tag, f in row.findings.items()],
            "ane": row.eligibility,
            "device": row.device if has_devices else "",
            "stays": row.stays,
            "text": [paragraphs.setdefault(part, len(paragraphs)) for part in row.explanation.split("\n\n")],
        }
        for row in rows
    ]
    return {"rows": listed, "paragraphs": list(paragraphs), "devices": DEVICES}
