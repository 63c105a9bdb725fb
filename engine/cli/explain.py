"""`engine explain`."""

from __future__ import annotations

from typing import Annotated

import typer

from engine.cli import console, rule_commands
from engine.cli.lowering_options import LoweringOptions, with_choices
from engine.cli.options import (
    MODEL_OR_PLAN_HELP,
    Format,
    OutputFormat,
    Verbose,
)
from engine.explanation.text import describe_node


@with_choices
def explain(
    node: Annotated[str, typer.Argument(metavar="NODE", help="A node's name, an op, a module path or file.py:line.")],
    choices: LoweringOptions,
    model: Annotated[str | None, typer.Option("--model", metavar="MODEL", help=MODEL_OR_PLAN_HELP)] = None,
    output_format: Format = OutputFormat.text,
    verbose: Verbose = False,
) -> None:
    """Say why a node lands where it does. Without --model, list an op's rules."""
    if model is None:
        rule_commands.explain_op(node, choices, output_format, verbose)
        return
    with console.working(verbose) as step:
        found = choices.answers(model, step).explain(node)
    console.show(
        output_format, lambda: "\n\n".join(map(describe_node, found)), lambda: {"nodes": [e.to_dict() for e in found]}
    )
