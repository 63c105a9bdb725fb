"""`engine run`."""

from __future__ import annotations

import functools
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from engine.cli import console
from engine.cli.options import Atol, Format, OutputFormat, Rtol, Verbose
from engine.errors import EngineError, RuntimeFailure
from engine.files import require_file, write_whole
from engine.runtime.isolation import ChildCrashed, in_child
from engine.text import plain

# Apple's frameworks cannot be used after a fork.
_START_METHOD = "spawn" if sys.platform == "darwin" else "fork"
# The text, the JSON, and whether the run passed. The parent process need not import torch to read it.
_Outcome = tuple[str, dict[str, Any], bool]


def run(
    file: Annotated[Path, typer.Argument(metavar="FILE.pte", help="The program to run.")],
    checks: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Replay what `lower --checks` saved. Exits 1 on a miss.")
    ] = None,
    method: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A method to call. May be repeated. Default: each, once.")
    ] = None,
    inputs: Annotated[
        list[Path] | None, typer.Option("--input", metavar="FILE.npy", help="A tensor input. Give one for each.")
    ] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="FILE.npz", help="Save the outputs.")] = None,
    atol: Atol = None,
    rtol: Rtol = None,
    output_format: Format = OutputFormat.text,
    verbose: Verbose = False,
) -> None:
    """Run a .pte on ExecuTorch's runtime: with real Core ML on a Mac, and with simulated Core ML on Linux."""
    with console.working(verbose) as step:
        given = [file, *filter(None, [checks]), *(inputs or ())]
        for path in given:
            require_file(path)
            console.check_all_writable([output], str(path))
        if checks and (method or inputs or output):
            raise EngineError("--checks holds its own calls, so leave out --method, --input and --output")
        if not checks and (atol, rtol) != (None, None):
            raise EngineError("--atol and --rtol are tolerances for --checks, which is not given")
        if checks:
            work = functools.partial(_replay, file, checks, atol, rtol)
        else:
            work = functools.partial(_call_methods, file, method or [], inputs or [], output)
        step(f"running {file}")
        try:
            text, data, passed = in_child(work, _START_METHOD)
        except ChildCrashed as error:
            raise RuntimeFailure(
                f"ExecuTorch's runtime crashed on {file} ({error}). The file is damaged, or a kernel cannot handle "
                "its arguments; --verbose shows the runtime's log"
            ) from None
    console.show(output_format, lambda: text, lambda: data)
    if not passed:
        raise typer.Exit(console.CHECK_FAILED)


def _replay(file: Path, checks: Path, atol: float | None, rtol: float | None) -> _Outcome:
    from engine.checks.file_format import read_checks
    from engine.checks.replaying import replay_checks
    from engine.coreml.pte_files import read_pte

    result = replay_checks(read_pte(file), read_checks(checks), atol, rtol)
    return str(result), result.to_dict(), result.passed


def _call_methods(file: Path, methods: list[str], inputs: list[Path], output: Path | None) -> _Outcome:
    from engine.coreml.pte_files import read_pte
    from engine.runtime.trial_run import run_methods

    result = run_methods(read_pte(file), methods, inputs)
    if output:
        write_whole(output, result.save_outputs)
    text = str(result) + plain(f"\nwrote {output}") * bool(output)
    return text, result.to_dict() | {"output": output and str(output)}, True
