"""`engine explain`."""

from __future__ import annotations

from typing import Annotated

import typer

from engine.cli import console, rule_commands
from engine.cli.lowering_options import LoweringOptions, with_choices
from engine.cli.options import MODEL_OR_PLAN_HELP, Format, OutputFormat, Verbose
from engine.errors import EngineError
from engine.reports.explanation.summary import describe_nodes


@with_choices
def explain(
    node: Annotated[str, typer.Argument(metavar="NODE", help="A node, an op, a module, file.py:line or a rule.")],
    choices: LoweringOptions,
    model: Annotated[str | None, typer.Option("--model", metavar="MODEL", help=MODEL_OR_PLAN_HELP)] = None,
    rule: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="Also say why this rule did not fire. May be repeated.")
    ] = None,
    unfolded: Annotated[
        bool, typer.Option("--all", help="Describe every node, every MIL op and every rule that did not fire.")
    ] = False,
    output_format: Format = OutputFormat.text,
    verbose: Verbose = False,
) -> None:
    """Say why a node lands where it does. Without --model, list an op's rules."""
    with console.working(verbose) as step:
        if model is None and rule:
            raise EngineError("--rule says why a rule did not fire on a model's nodes, so it needs --model")
        if model is not None:
            named = choices.rule_ids(model, "--rule", rule)
            found = choices.answers(model, step).explain(node)
    if model is None:
        rule_commands.explain_op(node, choices, unfolded, output_format, verbose)
        return
    named += [node] * any(node in each.rules for each in found)
    console.show(
        output_format, lambda: describe_nodes(found, unfolded, named), lambda: {"nodes": [e.to_dict() for e in found]}
    )
