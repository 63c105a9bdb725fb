"""The entry to running a folder, for the command and for Python. It refuses what it can before torch is imported."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from engine.errors import EngineError
from engine.hub.extra import require_extra
from engine.hub.manifest import CHECKS, PLAN, REPORT, TaskName, read_manifest
from engine.hub.running.answer import Question, TaskAnswer


def ask(path: Path, question: Question, trust_remote_code: bool, listener: Callable[[str], None]) -> TaskAnswer:
    """`listener` gets each new piece of a text."""
    manifest = read_manifest(path)
    question.check(path, manifest)
    if lost := [name for name in manifest.files if name not in (CHECKS, PLAN, REPORT) and not (path / name).exists()]:
        raise EngineError(f"{path} has lost its {lost[0]}; export it again")
    require_extra("transformers")
    from engine.hub.running import decoding, encoders, llm_runner, speech
    from engine.hub.running.opened import OpenedFolder

    folder = OpenedFolder(path, manifest, trust_remote_code)
    match manifest.task:
        case TaskName.text_generation:
            return llm_runner.generate_text(folder, question, listener)
        case TaskName.speech_to_text:
            return speech.transcribe(folder, question, listener)
        case TaskName.text_to_text:
            return decoding.transform_text(folder, question, listener)
        case TaskName.sentence_embeddings:
            return encoders.embed_text(folder, question)
        case TaskName.text_classification:
            return encoders.classify_text(folder, question)
        case TaskName.image_classification:
            return encoders.classify_picture(folder, question)
