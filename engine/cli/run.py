"""`engine run`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from engine.cli import console
from engine.cli.chat import run_chat
from engine.cli.options import Atol, Format, OutputFormat, Rtol, TrustRemoteCode, Verbose
from engine.driver.export.inference.answer import Question, printable
from engine.driver.export.inference.messages import read_messages
from engine.driver.export.inference.run import ask
from engine.driver.export.manifest import MODEL, read_manifest
from engine.errors import EngineError, RuntimeFailure
from engine.output_files import require_file, write_whole
from engine.runtime.execution.isolation import ChildCrashed, in_child, streamed_from_child
from engine.terminal import plain

# The text, the JSON, and whether the run passed. The parent process need not import torch to read it.
_Outcome = tuple[str, dict[str, Any], bool]


def run(
    file: Annotated[
        Path, typer.Argument(metavar="FOLDER_OR_FILE", help="A folder that `engine export` wrote, or a .pte.")
    ],
    prompt: Annotated[str | None, typer.Option(metavar="TEXT", help="The text for a folder's model.")] = None,
    messages: Annotated[
        Path | None,
        typer.Option(metavar="FILE.json", help="A conversation to answer: a list of turns, with role and content."),
    ] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Answer each line that you type, as one conversation.")] = False,
    inputs: Annotated[
        list[Path] | None,
        typer.Option(
            "--input", metavar="FILE", help="For a folder, a sound or a picture. For a .pte, a .npy for each tensor."
        ),
    ] = None,
    pair: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The second text of a pair, or the passage for a question.")
    ] = None,
    threshold: Annotated[
        float | None, typer.Option(metavar="SCORE", help="List the objects with a higher score. Default: 0.5.")
    ] = None,
    max_new_tokens: Annotated[
        int | None, typer.Option(metavar="N", help="The most tokens to write. Default: as many as fit.")
    ] = None,
    temperature: Annotated[
        float | None, typer.Option(metavar="T", help="Sample a language model's tokens. Default: 0, which is greedy.")
    ] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Do not put the prompt into the chat template.")] = False,
    language: Annotated[
        str | None,
        typer.Option(metavar="CODE", help="The language of the speech, or the one to translate into, such as de."),
    ] = None,
    source_language: Annotated[
        str | None, typer.Option(metavar="CODE", help="The language to translate from. Default: the tokenizer's.")
    ] = None,
    trust_remote_code: TrustRemoteCode = False,
    checks: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Replay what `export` or `lower --checks` saved. Exits 1 on a miss."),
    ] = None,
    method: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A method to call. May be repeated. Default: each, once.")
    ] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="FILE.npz", help="Save the outputs.")] = None,
    atol: Atol = None,
    rtol: Rtol = None,
    output_format: Format = OutputFormat.text,
    verbose: Verbose = False,
) -> None:
    """Run an exported folder or a .pte on ExecuTorch's runtime: with real Core ML on a Mac, and simulated on Linux."""
    question = Question(
        prompt, None, pair, max_new_tokens, temperature, raw or None, language, source_language, threshold
    )
    if messages:
        with console.working(verbose):
            question = dataclasses.replace(question, messages=read_messages(messages))
    if file.is_dir() and not checks:
        for_files = {"--method": method or None, "--output": output, "--atol": atol, "--rtol": rtol}
        unused = [flag for flag, value in for_files.items() if value is not None]
        with console.working(verbose):
            read_manifest(file)
            if unused:
                raise EngineError(f"{unused[0]} is for a .pte, and {file} is a folder; name {file / MODEL}")
            if len(inputs or ()) > 1:
                raise EngineError("a folder takes one --input")
        question = dataclasses.replace(question, input=next(iter(inputs or ()), None))
        (run_chat if chat else _run_folder)(file, question, trust_remote_code, output_format, verbose)
        return
    with console.working(verbose) as step:
        file = file / MODEL if file.is_dir() else file
        for_folders = question.given() + ["chat"] * chat
        if for_folders and not file.exists():
            raise EngineError(f"{file}: no such folder; `engine export` writes one")
        given = [file, *filter(None, [checks]), *(inputs or ())]
        for path in given:
            require_file(path)
            console.check_all_writable([output], str(path))
        if for_folders:
            flag = for_folders[0].replace("_", "-")
            raise EngineError(f"--{flag} is for a folder that `engine export` wrote, and not for a .pte or --checks")
        if checks and (method or inputs or output):
            raise EngineError("--checks holds its own calls, so leave out --method, --input and --output")
        if not checks and (atol, rtol) != (None, None):
            raise EngineError("--atol and --rtol are tolerances for --checks, which is not given")
        if checks:
            work = functools.partial(_replay, file, checks, atol, rtol)
        else:
            work = functools.partial(_call_methods, file, method or [], inputs or [], output)
        step(f"running {file}")
        with _reporting_crash(file):
            text, data, passed = in_child(work)
    console.show(output_format, lambda: text, lambda: data)
    if not passed:
        raise typer.Exit(console.CHECK_FAILED)


def _run_folder(
    folder: Path,
    question: Question,
    trust_remote_code: bool,
    output_format: OutputFormat,
    verbose: bool,
) -> None:
    """In text, the standard output gets the answer alone, so that it can be piped."""
    streamed = False
    with console.unsilenced(sys.stdout) as stream, console.working(verbose) as step:

        def write(piece: str) -> None:
            nonlocal streamed
            if streamed := output_format == OutputFormat.text:
                step("")
                print(printable(piece), end="", file=stream, flush=True)

        step(f"running {folder}")
        with _reporting_crash(folder):
            answer = streamed_from_child(functools.partial(ask, folder, question, trust_remote_code), write)
    console.show(output_format, lambda: "" if streamed else str(answer), answer.to_dict)
    if output_format == OutputFormat.text:
        sys.stdout.flush()
        print(*answer.notes, answer.meaning, sep="\n", file=sys.stderr)


@contextlib.contextmanager
def _reporting_crash(file: Path) -> Iterator[None]:
    try:
        yield
    except ChildCrashed as error:
        raise RuntimeFailure(
            f"ExecuTorch's runtime crashed on {file} ({error}). The file is damaged, or a kernel cannot handle "
            "its arguments; --verbose shows the runtime's log"
        ) from None


def _replay(file: Path, checks: Path, atol: float | None, rtol: float | None) -> _Outcome:
    from engine.backend.coreml.pte_files import read_pte
    from engine.runtime.checks.file_format import read_checks
    from engine.runtime.checks.replay import replay_checks

    result = replay_checks(read_pte(file), read_checks(checks), atol, rtol)
    return str(result), result.to_dict(), result.passed


def _call_methods(file: Path, methods: list[str], inputs: list[Path], output: Path | None) -> _Outcome:
    from engine.backend.coreml.pte_files import read_pte
    from engine.runtime.execution.trial_run import run_methods

    result = run_methods(read_pte(file), methods, inputs)
    if output:
        write_whole(output, result.save_outputs)
    text = str(result) + plain(f"\nwrote {output}") * bool(output)
    return text, result.to_dict() | {"output": output and str(output)}, True
