"""`engine run FOLDER --chat`."""

from __future__ import annotations

import dataclasses
import itertools
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from engine.cli import console
from engine.cli.options import OutputFormat
from engine.driver.export.inference.answer import Question, printable
from engine.driver.export.inference.run import start_chat
from engine.errors import EngineError, RuntimeFailure
from engine.terminal import plain

_RESET = "/reset"


def run_chat(
    folder: Path, question: Question, trust_remote_code: bool, output_format: OutputFormat, verbose: bool
) -> None:
    """Answers each line of the standard input. It stays in this process, which has the terminal."""
    is_text, is_typed = output_format == OutputFormat.text, sys.stdin.isatty()
    with (
        console.unsilenced(sys.stdout) as answers,
        console.unsilenced(sys.stderr) as remarks,
        console.working(verbose) as step,
    ):
        step(f"loading {folder}")
        conversation = start_chat(folder, question, trust_remote_code)
        step("")
        opening, told = list(question.messages or []), set[str]()
        given = [opening.pop()["content"]] if opening and opening[-1]["role"] == "user" else []
        turns = opening

        def write(piece: str) -> None:
            print(printable(piece) * is_text, end="", file=answers, flush=True)

        for text in itertools.chain(given, filter(None, [question.prompt]), _lines(remarks if is_typed else None)):
            if text == _RESET:
                turns = opening
                continue
            asked = [*turns, {"role": "user", "content": text}]
            try:
                answer = conversation.answer(dataclasses.replace(question, prompt=None, messages=asked), write)
            except EngineError as error:
                if not is_typed or isinstance(error, RuntimeFailure):
                    raise
                print(f"error: {plain(str(error))}. {_RESET} starts again.", file=remarks, flush=True)
                continue
            turns = [*asked, {"role": "assistant", "content": answer.text}]
            print("" if is_text else json.dumps(answer.to_dict()), file=answers, flush=True)
            for note in (note for note in (*answer.notes, answer.meaning) if is_text and note not in told):
                print(plain(note), file=remarks, flush=True)
                told.add(note)


def _lines(terminal: TextIO | None) -> Iterator[str]:
    # A line that is not UTF-8 then gets the error that such a prompt gets.
    sys.stdin.reconfigure(errors="surrogateescape")  # type: ignore[union-attr]
    if terminal:
        print(f"Type a message. {_RESET} starts again, and Ctrl-D ends.", file=terminal)
    while True:
        if terminal:
            print("> ", end="", file=terminal, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.removeprefix("\ufeff").rstrip("\r\n")
