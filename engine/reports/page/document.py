"""`engine report`: a plan as one HTML file that needs no network."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from typing import Any

import jinja2
import markupsafe

from engine.graph.planning.plan_text import alike_states
from engine.graph.planning.weight_summary import totals_by_format
from engine.language.rules.chips import CHIPS
from engine.reports.neural_engine.eligibility import PREDICTION
from engine.reports.neural_engine.outlook import MAY_USE_GPU
from engine.reports.page.findings import FindingEntry, neural_engine_entries, plan_entries, urgent_entries
from engine.reports.page.rows import DEVICES, FLOAT16_MARKS, Row, float16_mark, rows_of
from engine.reports.page.timeline import Run, run_of
from engine.reports.page.weights import weight_rows
from engine.reports.saved_plan import SavedPlan
from engine.terminal import counted, share, size_in_bytes


def _share(part: float, whole: float) -> str:
    """Formats a share, with "<0.1%" for a tiny one, since 0% would look wrong beside a visible block."""
    return "<0.1%" if 0 < 1000 * part < whole else share(part, whole)


def _breakable(text: str) -> markupsafe.Markup:
    """Lets a long name wrap between its words."""
    return markupsafe.Markup("<wbr>").join(re.split(r"(?<=\w)(?=[._:][^\W\d])|(?<=[/\\])", text))


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("engine.reports.page"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
)
_TEMPLATES.globals.update(share=_share, counted=counted, size_in_bytes=size_in_bytes, alike_states=alike_states)
_TEMPLATES.filters.update(breakable=_breakable)


def render_page(saved: SavedPlan) -> str:
    plans, eligibility, several = saved.plans, saved.eligibility(), len(saved.methods) > 1
    rows, runs, numbers = list[Row](), [], itertools.count()
    for method in saved.methods:
        own = list(rows_of(method, several))
        rows += own
        runs.append(run_of(method.plan.method, own, method.eligibility, numbers))
    estimate = eligibility if eligibility and eligibility.ops and eligibility.is_estimated else None
    marks = Counter(mark for row in rows for mark in row.float16)
    devices = Counter(device for row in rows for device in row.devices if estimate)
    drawn = {span.kind for run in runs for block in run.blocks for span in block.devices if estimate}
    entries, weights = plan_entries(plans, rows), weight_rows(plans)
    ane_entries = neural_engine_entries(eligibility, rows) if eligibility else []
    can_be_raised = any(method.outlook and method.outlook.change for method in saved.methods)
    return _TEMPLATES.get_template("report.html").render(
        title=saved.model,
        notes=list(dict.fromkeys(note for plan in plans for note in plan.notes)) + saved.notes,
        several=several,
        plans=plans,
        methods=saved.methods,
        runs=runs,
        float16_marks=[(mark, words, marks[mark]) for mark, words in FLOAT16_MARKS.items() if marks[mark]],
        entries=entries,
        urgent=urgent_entries(entries, ane_entries if can_be_raised else []),
        weights=weights,
        formats=totals_by_format([row.weight for row in weights]),
        ane=eligibility.summary() if eligibility and eligibility.ops else None,
        estimated_for=estimate and estimate.device_name + f" ({CHIPS[0]})" * (not estimate.chip),
        gpu_note=MAY_USE_GPU if estimate and estimate.may_use_gpu else None,
        devices=[
            (device, words, devices[device]) for device, words in DEVICES.items() if devices[device] or device in drawn
        ],
        drawn=drawn,
        ane_nodes=Counter(row.eligibility for row in rows),
        ane_entries=ane_entries,
        prediction=PREDICTION,
        data=_script_data(rows, runs, entries, bool(estimate)),
    )


def _script_data(rows: list[Row], runs: list[Run], entries: list[FindingEntry], has_devices: bool) -> dict[str, Any]:
    work = Counter[str]()
    for piece in (piece for run in runs for block in run.blocks for piece in block.pieces):
        work[piece.row.name] += piece.flops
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
            "flops": work[row.name],
            "delegate": row.node.partition,
            "block": block_of[id(row)],
            "findings": [[*tag, tag in row.inherited, float16_mark(f)] for tag, f in row.findings.items()],
            "ane": row.eligibility,
            "devices": row.devices if has_devices else [],
            "staying": [paragraphs.setdefault(text, len(paragraphs)) for text in row.staying],
            "quiet": [paragraphs.setdefault(text, len(paragraphs)) for text in row.quiet],
            "text": [paragraphs.setdefault(part, len(paragraphs)) for part in row.explanation.split("\n\n")],
        }
        for row in rows
    ]
    causes = [
        {"id": f"{entry.tag.rule} at {variant.row}", **entry.tag._asdict(), "node": variant.row, "rows": variant.rows}
        for entry in entries
        for variant in entry.variants
    ]
    return {"rows": listed, "paragraphs": list(paragraphs), "devices": DEVICES, "causes": causes}
