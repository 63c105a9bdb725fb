"""`engine extract`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from engine.cli import console
from engine.cli.options import Format, OutputFormat, Verbose
from engine.output_files import require_file
from engine.terminal import plain


def extract(
    file: Annotated[Path, typer.Argument(metavar="FILE.pte", help="The program whose delegates to save.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FOLDER", help="Where to write the packages.")],
    output_format: Format = OutputFormat.text,
    verbose: Verbose = False,
) -> None:
    """Save each Core ML delegate of a .pte as an .mlpackage, for Xcode's performance report."""
    with console.working(verbose) as step:
        require_file(file)
        step(f"reading {file}")
        from engine.backend.coreml.extraction import extract_models
        from engine.backend.coreml.pte_files import read_pte

        models = extract_models(read_pte(file), output)
    console.show(
        output_format,
        lambda: plain("\n".join(f"wrote {each.path} ({each.method}, delegate {each.delegate})" for each in models)),
        lambda: {"packages": [vars(each) | {"path": str(each.path)} for each in models]},
    )
