"""Generates text with ExecuTorch's own LLM runner."""

from __future__ import annotations

import contextlib
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from engine.coreml.pte_files import read_pte
from engine.errors import EngineError, RuntimeFailure
from engine.hub import inputs
from engine.hub.manifest import MODEL, TOKENIZER
from engine.hub.running.answer import Question, TaskAnswer
from engine.hub.running.opened import OpenedFolder
from engine.hub.running.streaming import Listener, TextStream
from engine.process import flush_standard_output
from engine.runtime.native import NativeProgram, prepare_coreml, reporting_failure


def generate_text(folder: OpenedFolder, question: Question, listener: Listener) -> TaskAnswer:
    tokenizer, text = folder.tokenizer, question.prompt or ""
    inputs.check_text(text, folder.context)
    is_chat = bool(tokenizer.chat_template) and not question.raw
    prompt = inputs.chat_prompt(tokenizer, text) if is_chat else text
    wanted = tokenizer(prompt, add_special_tokens=not is_chat)["input_ids"]
    if not text:
        raise EngineError("the prompt is empty")
    inputs.require_fit(len(wanted), folder.context, reserved=1)
    coreml, ends = _settings(folder.path / MODEL)
    from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner

    stream, ended = TextStream(tokenizer, listener, after=wanted), False
    with _undecoded_tokenizer(folder) as path, _native_output_muted() as unmuted:
        starts, ids = _runner_encoding(path, prompt, wanted)
        if ids != wanted:
            folder.notes.append("The runner's tokenizer splits this prompt differently from the model's own.")
            inputs.require_fit(len(ids), folder.context, reserved=1)
        room = folder.context - len(ids)
        count = min(question.max_new_tokens or room, room)

        def receive(piece: str) -> None:
            nonlocal ended
            token = tokenizer.backend_tokenizer.token_to_id(piece)
            if ended := ended or token in ends:
                runner.stop()  # It would go on if the very first token ended the text.
            elif token is not None:
                with unmuted():
                    stream.add(token)

        config = GenerationConfig(
            echo=False, max_new_tokens=count, temperature=question.temperature or 0.0, num_bos=starts
        )
        with reporting_failure("the LLM runner fails"):
            runner = TextLLMRunner(str(folder.path / MODEL), str(path))
            runner.generate(prompt, config, receive)
    if not ended and count == room != question.max_new_tokens:
        folder.notes.append(f"The text is cut short, since the context of {folder.context:,} tokens is full.")
    return folder.answer(coreml, **stream.finish())


def _settings(path: Path) -> tuple[Any, list[int]]:
    """Prepares Core ML, and reads the tokens that end a text. The file is dropped before the runner loads it again."""
    file = read_pte(path)
    ends = NativeProgram(file, ["get_eos_ids"])("get_eos_ids") if "get_eos_ids" in file.plans else []
    return prepare_coreml(file), ends


@contextlib.contextmanager
def _undecoded_tokenizer(folder: OpenedFolder) -> Iterator[Path]:
    """The folder's tokenizer without its decoder, so that the runner reports each token's name.

    It would otherwise report each token's bytes, and its Python binding raises on a part of a UTF-8 character.
    """
    settings = json.loads((folder.path / TOKENIZER).read_bytes()) | {"decoder": None}
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, TOKENIZER).write_text(json.dumps(settings))
        yield Path(scratch, TOKENIZER)


def _runner_encoding(path: Path, prompt: str, wanted: list[int]) -> tuple[int, list[int]]:
    """The `num_bos` that brings the runner's tokens closest to the model's own, and those tokens."""
    from pytorch_tokenizers import CppHFTokenizer

    own = CppHFTokenizer()
    try:
        own.load(str(path))
        bare, started = own.encode(prompt, 0, 0), own.encode(prompt, 1, 0)
    except RuntimeError as error:
        raise RuntimeFailure(f"the LLM runner cannot use this {TOKENIZER}: {error}") from error
    return (1, started) if bare != wanted and started[:1] == wanted[:1] and started != bare else (0, bare)


@contextlib.contextmanager
def _native_output_muted() -> Iterator[Callable[[], Any]]:
    """The runner prints each token and its timings. Yields a context in which the standard output works again."""
    original, null = os.dup(1), os.open(os.devnull, os.O_WRONLY)

    def point_to(descriptor: int) -> None:
        flush_standard_output()
        os.dup2(descriptor, 1)

    @contextlib.contextmanager
    def unmuted() -> Iterator[None]:
        point_to(original)
        try:
            yield
        finally:
            point_to(null)

    point_to(null)
    try:
        yield unmuted
    finally:
        point_to(original)
        os.close(original)
        os.close(null)
