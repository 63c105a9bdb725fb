"""`engine report`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from engine.cli import console
from engine.cli.lowering_options import LoweringOptions, with_choices
from engine.cli.options import Format, ModelOrPlan, OutputFormat, Verbose
from engine.graph.planning.plan_text import headline
from engine.reports.saved_plan import one_or_several
from engine.terminal import plain


@with_choices
def report(
    model: ModelOrPlan,
    output: Annotated[Path, typer.Option("--output", "-o", help="The HTML file to write.")],
    choices: LoweringOptions,
    output_format: Format = OutputFormat.text,
    verbose: Verbose = False,
) -> None:
    """Write the plan as one page that works offline."""
    from engine.reports.page.document import render_page

    with console.working(verbose) as step:
        console.check_writable(output, model)
        saved = choices.answers(model, step)
        console.write_text(output, render_page(saved))
    console.show(
        output_format,
        lambda: plain("\n".join([*map(headline, saved.plans), *saved.notes, f"wrote {output}"])),
        lambda: one_or_several([plan.to_dict() for plan in saved.plans]) | {"output": str(output)},
    )
