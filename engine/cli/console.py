"""What all commands share: silenced libraries, a progress display, one-line errors and checks on output paths."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

import typer

from engine.errors import EngineError, LoweringError, RuntimeFailure, first_line
from engine.output_files import write_whole
from engine.process_settings import flush_standard_output
from engine.terminal import plain

CHECK_FAILED, BAD_INPUT = 1, 2


@contextlib.contextmanager
def working(verbose: bool = False) -> Iterator[Callable[[str], None]]:
    """Runs a command's work, and yields a function that names the current step. An empty name hides the display."""
    # A level of its own makes coremltools' output show.
    logging.getLogger("coremltools").setLevel(logging.WARNING if verbose else logging.NOTSET)
    try:
        with _scratch_folder(), _library_output_redirected(verbose) as terminal, _progress(terminal) as step:
            yield step
    except Exception as error:
        if verbose:
            traceback.print_exc()
        known = isinstance(error, EngineError)
        message = str(error) if known else f"{first_line(error)} (--verbose shows where)"
        print(f"error: {plain(message)}", file=sys.stderr)
        bad_input = known and not isinstance(error, LoweringError | RuntimeFailure)
        raise typer.Exit(BAD_INPUT if bad_input else CHECK_FAILED) from None


@contextlib.contextmanager
def _scratch_folder() -> Iterator[None]:
    """The libraries remove their temporary folders only when they finish, so all of them go into one of ours."""
    outer = tempfile.gettempdir()
    with tempfile.TemporaryDirectory(prefix="engine-", ignore_cleanup_errors=True) as tempfile.tempdir:
        try:
            yield
        finally:
            # torch records its cache folder in the environment, and would create our deleted folder again.
            if os.environ.get("TORCHINDUCTOR_CACHE_DIR", "").startswith(tempfile.gettempdir()):
                del os.environ["TORCHINDUCTOR_CACHE_DIR"]
            tempfile.tempdir = outer


@contextlib.contextmanager
def _library_output_redirected(verbose: bool) -> Iterator[TextIO | None]:
    """Descriptors are redirected too, since native code writes to them. Yields the terminal, if there is one."""
    sys.stdout.flush()
    saved = [os.dup(1), os.dup(2)]
    # Left open: loggers that are made meanwhile keep writing to it.
    sink = sys.stderr if verbose else open(os.devnull, "w")  # noqa: SIM115
    try:
        for descriptor in (1, 2):
            os.dup2(saved[1] if verbose else sink.fileno(), descriptor)
        with contextlib.redirect_stdout(sink), contextlib.redirect_stderr(sink):
            yield os.fdopen(saved[1], "w", closefd=False) if os.isatty(saved[1]) and not verbose else None
    finally:
        flush_standard_output()
        for descriptor, original in enumerate(saved, start=1):
            os.dup2(original, descriptor)
            os.close(original)


@contextlib.contextmanager
def _progress(terminal: TextIO | None) -> Iterator[Callable[[str], None]]:
    if terminal is None:
        yield lambda text: None
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    display = Progress(
        *columns, console=Console(file=terminal), transient=True, redirect_stdout=False, redirect_stderr=False
    )
    task = display.add_task("")

    def step(text: str) -> None:
        display.update(task, description=plain(text))
        if text:
            display.start()
        elif display.live.is_started:
            display.stop()

    try:
        yield step
    finally:
        if display.live.is_started:
            display.stop()


@contextlib.contextmanager
def unsilenced(standard: TextIO) -> Iterator[TextIO]:
    """The standard output or error as a stream that `working` does not silence."""
    if standard not in (sys.__stdout__, sys.__stderr__):
        yield standard
        return
    with open(os.dup(standard.fileno()), "w", encoding=standard.encoding, errors="backslashreplace") as stream:
        yield stream


def show(output_format: str, text: Callable[[], str], data: Callable[[], Any]) -> None:
    print(json.dumps(data(), indent=1) if output_format == "json" else text())


def finish(problems: list[str]) -> None:
    for problem in problems:
        print(f"failed: {plain(problem)}", file=sys.stderr)
    if problems:
        raise typer.Exit(CHECK_FAILED)


def check_all_writable(paths: list[Path | None], model: str) -> None:
    given = [path for path in paths if path]
    for position, path in enumerate(given):
        check_writable(path, model)
        if path.resolve() in [earlier.resolve() for earlier in given[:position]]:
            raise EngineError(f"cannot write {path}: it is named for two outputs")


def check_writable(path: Path, model: str = "") -> None:
    """Called before the work starts, so that a mistyped path does not waste a lowering."""
    if path.is_dir():
        raise EngineError(f"cannot write {path}: it is a folder")
    if not path.parent.is_dir():
        raise EngineError(f"cannot write {path}: there is no folder {path.parent}")
    if any(path.resolve() == Path(name).resolve() for name in (model, model.rpartition(":")[0])):
        raise EngineError(f"cannot write {path}: it is the model")
    try:
        if path.is_file() or not path.exists():
            tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise EngineError(f"cannot write {path}: {error.strerror}") from None


def check_unwritten(path: Path, model: str) -> None:
    """Draft rules never overwrite a file, since the user may have edited it."""
    check_writable(path, model)
    if path.is_file() and path.stat().st_size:
        raise EngineError(f"{path} exists, and drafts would replace what it holds")


def write_text(path: Path, text: str) -> None:
    write_whole(path, lambda file: file.write(text.encode()))
