"""An export folder that is being run. Its parts are loaded when they are first used."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor

from engine.backend.coreml.pte_files import read_pte
from engine.driver.export.inference.answer import TaskAnswer
from engine.driver.export.manifest import MODEL, PREPROCESSOR, Manifest
from engine.errors import EngineError, first_line
from engine.runtime.execution.input_validation import declared_inputs
from engine.runtime.execution.native import RUNTIME_DESCRIPTIONS, CoreMLKind, NativeProgram


def copied_results(outputs: list[Tensor]) -> Any:
    """A method's one result, or a tuple of several. They are copied, since the next call reuses their memory."""
    return outputs[0].clone() if len(outputs) == 1 else tuple(each.clone() for each in outputs)


class OpenedFolder:
    # Whether a window of sound in which the model hears no speech gives no text.
    skips_silence = True

    def __init__(self, path: Path, manifest: Manifest, trust_remote_code: bool) -> None:
        self.path, self.manifest, self._trusted = path, manifest, trust_remote_code
        self.notes: list[str] = []

    @property
    def context(self) -> int:
        assert self.manifest.context is not None
        return self.manifest.context

    def load(self, loader: Any, what: str) -> Any:
        try:
            return loader.from_pretrained(self.path, local_files_only=True, trust_remote_code=self._trusted)
        except Exception as error:
            if "trust_remote_code" in str(error) and not self._trusted:
                raise EngineError(
                    f"the {what} in {self.path} is the checkpoint's own code; if you trust it, pass --trust-remote-code"
                ) from error
            raise EngineError(f"cannot load the {what} in {self.path}: {first_line(error)}") from error

    @functools.cached_property
    def tokenizer(self) -> Any:
        return self.load(transformers.AutoTokenizer, "tokenizer")

    @functools.cached_property
    def generation(self) -> Any:
        return self.load(transformers.GenerationConfig, "generation settings")

    @functools.cached_property
    def program(self) -> NativeProgram:
        return NativeProgram(read_pte(self.path / MODEL))

    @functools.cached_property
    def _mel_step(self) -> NativeProgram:
        return NativeProgram(read_pte(self.path / PREPROCESSOR))

    def call(self, method: str, *inputs: Tensor) -> Any:
        return copied_results(self.program(method, *inputs))

    def features(self, sound: Tensor) -> Tensor:
        """The log-mel features of one window."""
        return copied_results(self._mel_step("forward", sound))

    def picture_size(self) -> list[int]:
        return list(declared_inputs(self.program.file, "forward")[0].sizes[-2:])

    def answer(self, coreml: CoreMLKind | None = None, **content: Any) -> TaskAnswer:
        coreml = coreml or self.program.coreml
        return TaskAnswer(coreml, RUNTIME_DESCRIPTIONS[coreml], notes=list(dict.fromkeys(self.notes)), **content)
