"""The `engine` command. Argument handling only; torch is imported inside the commands that need it."""

from __future__ import annotations

import contextlib
import gc
import os
import sys
from collections.abc import Callable
from importlib import metadata
from typing import Annotated

import typer

from engine.cli import ane, check, explain, export, extract, lower, report, rule_commands, run, verify
from engine.runtime.execution.isolation import exit_on_termination

app = typer.Typer(
    help="Lower PyTorch models to Core ML through ExecuTorch, and see why each op runs where it does.",
    epilog="Exit status: 0 fine, 1 a check failed, 2 bad usage or input.",
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"coreml-rules {metadata.version('coreml-rules')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Holds the options that come before a command."""


_COMMANDS: tuple[Callable[..., None], ...] = (
    export.export,
    lower.lower,
    check.check,
    explain.explain,
    verify.verify,
    run.run,
    extract.extract,
    ane.ane,
    report.report,
    *rule_commands.COMMANDS,
)
for command in _COMMANDS:
    app.command()(command)


def main() -> None:
    exit_on_termination()
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="engine")
    except SystemExit:
        # The libraries report leaks as the interpreter shuts down, and collecting their objects takes a second.
        for descriptor, stream in enumerate((sys.stdout, sys.stderr), start=1):
            with contextlib.suppress(BrokenPipeError):
                stream.flush()
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        gc.freeze()
        raise
