"""Shows what ExecuTorch's LLM runner makes of a text. The runner has its own tokenizer, and no way to call it alone."""

from __future__ import annotations

import functools
import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from executorch.exir import EdgeCompileConfig, to_edge
from torch import Tensor

from engine.backend.executorch.pte_writer import to_executorch
from engine.runtime.execution.isolation import ChildCrashed, in_child

_LONGEST = 4096


@dataclass(frozen=True)
class Prompt:
    text: str
    # The runner's `num_bos`.
    starts: int
    # How many of its tokens to report. Past its end, they are token 0.
    count: int


class _Echo(torch.nn.Module):
    """A language model that remembers the prompt at position 0, and answers each call with the next of its tokens."""

    prompt: Tensor
    said: Tensor

    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.vocabulary = vocabulary
        self.register_buffer("prompt", torch.zeros(_LONGEST, dtype=torch.long))
        self.register_buffer("said", torch.zeros(1, dtype=torch.long))

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        is_new = positions[:1] == 0
        padded = torch.nn.functional.pad(tokens[0], (0, _LONGEST - tokens.shape[1]))
        self.prompt.copy_(torch.where(is_new, padded, self.prompt))
        self.said.copy_(torch.where(is_new, 0, self.said + 1))
        return torch.zeros(1, self.vocabulary).scatter(1, self.prompt[self.said][None], 1.0)


@functools.cache
def _echo_program(vocabulary: int) -> bytes:
    length = torch.export.Dim("length", min=1, max=_LONGEST - 2)
    example = torch.zeros(1, 3, dtype=torch.long), torch.arange(3)
    program = torch.export.export(_Echo(vocabulary), example, dynamic_shapes=({1: length}, {0: length}))
    constants = {"get_max_seq_len": _LONGEST, "get_max_context_len": _LONGEST, "enable_dynamic_shape": True}
    config = EdgeCompileConfig(_check_ir_validity=False)
    return to_executorch(to_edge(program, constants, config)).buffer


def echoed_pieces(tokenizer_json: str, vocabulary: int, prompts: Sequence[Prompt]) -> list[list[bytes]] | None:
    """The piece of text that the runner gives for each token of each prompt. None if it cannot use the tokenizer."""
    with tempfile.TemporaryDirectory() as scratch:
        model, tokenizer = Path(scratch, "echo.pte"), Path(scratch, "tokenizer.json")
        model.write_bytes(_echo_program(vocabulary))
        tokenizer.write_bytes(tokenizer_json.encode())
        try:
            return in_child(functools.partial(_echo, model, tokenizer, prompts))
        except (RuntimeError, ChildCrashed):
            return None


def _echo(model: Path, tokenizer: Path, prompts: Sequence[Prompt]) -> list[list[bytes]]:
    for descriptor in (1, 2):  # The runner prints each token and its timings.
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner

    runner = TextLLMRunner(str(model), str(tokenizer))

    def next_piece(text: str, starts: int) -> bytes:
        pieces: list[str] = []
        config = GenerationConfig(echo=False, max_new_tokens=1, temperature=0.0, num_bos=starts)
        try:
            runner.generate(text, config, pieces.append)
        except UnicodeDecodeError as error:  # The binding raises on a part of a character.
            return error.object
        return pieces[0].encode()

    found = []
    for prompt in prompts:
        runner.reset()
        found.append([next_piece(prompt.text, prompt.starts), *(next_piece("a", 0) for _ in range(prompt.count - 1))])
    return found
