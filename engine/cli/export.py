"""`engine export`."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from engine.cli import console
from engine.cli.lowering_options import LoweringOptions, with_choices
from engine.cli.options import Format, OutputFormat, TrustRemoteCode, Verbose
from engine.driver.export.manifest import TASK_LIST, Prefill


@with_choices
def export(
    source: Annotated[
        str, typer.Argument(metavar="SOURCE", help="A model's name on the Hugging Face hub, or a checkpoint's folder.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FOLDER", help="The folder to write.")],
    choices: LoweringOptions,
    task: Annotated[
        str | None, typer.Option(metavar="NAME", help=f"One of {TASK_LIST}. Default: the checkpoint's own.")
    ] = None,
    context: Annotated[
        int | None,
        typer.Option(metavar="N", help="The most tokens that the file takes. The default depends on the task."),
    ] = None,
    prefill: Annotated[
        Prefill | None,
        typer.Option(help="How a language model takes its prompt: in chunks (the default), by token, or all at once."),
    ] = None,
    chunk: Annotated[
        int | None, typer.Option(metavar="N", help="The most tokens in one call of a chunked model. Default: 32.")
    ] = None,
    min_db: Annotated[float | None, typer.Option(help="Exit 1 if compression leaves a lower signal to noise.")] = None,
    max_kl: Annotated[
        float | None, typer.Option(min=0, help="Exit 1 if compression gives a language model a higher KL divergence.")
    ] = None,
    trust_remote_code: TrustRemoteCode = False,
    output_format: Format = OutputFormat.text,
    verbose: Verbose = False,
) -> None:
    """Turn a transformers checkpoint into a verified folder for ExecuTorch's runners.

    --fix is always on. The --samples function may also return texts, or the paths of sounds or pictures.
    """
    from engine.driver.export.request import request_export

    with console.working(verbose) as step:
        choices = dataclasses.replace(choices, fix=True)
        result = request_export(
            source,
            output,
            task=task,
            context=context,
            prefill=prefill,
            chunk=chunk,
            min_db=min_db,
            max_kl=max_kl,
            trust_remote_code=trust_remote_code,
            rules=choices.rules,
            options=choices.keywords(),
            recorded_options=choices.given(),
            step=step,
        )
    console.show(output_format, lambda: str(result), result.to_dict)
