"""The entry to running a folder, for the command and for Python. It refuses what it can before torch is imported."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from engine.driver.export.dependencies import require_extra
from engine.driver.export.inference.answer import Question, TaskAnswer
from engine.driver.export.manifest import CHECKS, PLAN, REPORT, TaskName, read_manifest
from engine.errors import EngineError

if TYPE_CHECKING:
    from engine.driver.export.inference.conversation import Conversation
    from engine.driver.export.inference.session import OpenedFolder


def ask(path: Path, question: Question, trust_remote_code: bool, listener: Callable[[str], None]) -> TaskAnswer:
    """`listener` gets each new piece of a text."""
    return answer_from(_opened(path, question, trust_remote_code), question, listener)


def start_chat(path: Path, question: Question, trust_remote_code: bool) -> Conversation:
    """`question` has the options for every turn."""
    if (task := read_manifest(path).task) != TaskName.text_generation:
        raise EngineError(f"--chat does not apply to {task}; leave it out")
    if question.raw:
        raise EngineError("--chat needs the chat template, so leave out --raw")
    folder = _opened(path, replace(question, prompt="", messages=None), trust_remote_code)
    from engine.driver.export.inference.conversation import Conversation, require_template

    require_template(folder.tokenizer)
    return Conversation(folder)


def _opened(path: Path, question: Question, trust_remote_code: bool) -> OpenedFolder:
    manifest = read_manifest(path)
    if manifest.unfinished:
        raise EngineError(f"the export into {path} was stopped while it replaced the files; export it again")
    question.check(path, manifest)
    if lost := [name for name in manifest.files if name not in (CHECKS, PLAN, REPORT) and not (path / name).exists()]:
        raise EngineError(f"{path} has lost its {lost[0]}; export it again")
    require_extra("transformers")
    from engine.driver.export.inference.session import OpenedFolder

    return OpenedFolder(path, manifest, trust_remote_code)


def answer_from(folder: OpenedFolder, question: Question, listener: Callable[[str], None]) -> TaskAnswer:
    from engine.driver.export.inference import conversation, encoders, greedy_decoder, speech

    match folder.manifest.task:
        case TaskName.text_generation:
            return conversation.Conversation(folder).answer(question, listener)
        case TaskName.speech_to_text:
            return (speech.transcribe_frames if folder.manifest.is_ctc else speech.transcribe)(
                folder, question, listener
            )
        case TaskName.text_to_text:
            return greedy_decoder.transform_text(folder, question, listener)
        case TaskName.sentence_embeddings:
            return encoders.embed_text(folder, question)
        case TaskName.text_classification:
            return encoders.classify_text(folder, question)
        case TaskName.token_classification:
            return encoders.tag_text(folder, question)
        case TaskName.question_answering:
            return encoders.find_answer(folder, question)
        case TaskName.image_classification:
            return encoders.classify_picture(folder, question)
        case TaskName.image_embeddings:
            return encoders.embed_picture(folder, question)
        case TaskName.object_detection:
            return encoders.detect_objects(folder, question)
