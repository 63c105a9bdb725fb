"""The tokens that tell a multilingual model its language, from the user's option or the checkpoint's settings."""

from __future__ import annotations

import re
from typing import Any

from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from engine.errors import EngineError, near_matches

# A language's token as M2M100, NLLB and mBART write it, which the decoder starts with.
_IN_THE_ANSWER = re.compile(r"__([a-z]{2,3})__|([a-z]{3}_[A-Z][a-z]{3})|([a-z]{2})_[A-Z]{2}")
# As Marian and MADLAD write it, before the source.
_IN_THE_SOURCE = re.compile(r">>(\w+)<<|<2([a-z]{2,3}(?:_\w+)?)>")
_MOST_LISTED = 120


def spoken_languages(settings: Any, asked: str | None) -> list[int]:
    """The tokens of the languages that a sound may be in. A model for one language has none."""
    tokens = (getattr(settings, "lang_to_id", None) or {}) if getattr(settings, "is_multilingual", True) else {}
    known = {name.strip("<|>"): token for name, token in tokens.items()}
    if name := asked if asked is not None else known and getattr(settings, "language", None):
        return [_chosen(known, TO_LANGUAGE_CODE.get(code := str(name).strip("<|>").lower(), code))]
    return [token for token in _forced(settings) if token in known.values()] or list(known.values())


def speech_task(settings: Any, asked_language: str | None) -> list[int]:
    """The token that says whether to transcribe or to translate, where `generate` gives the model one."""
    known = (getattr(settings, "task_to_id", None) or {}) if getattr(settings, "is_multilingual", True) else {}
    if known and (saved := getattr(settings, "task", None)):
        if saved not in known:
            raise EngineError(f"generation_config.json sets `task` to {saved!r}, and the model has {', '.join(known)}")
        return [known[saved]]
    if "transcribe" in known and (asked_language or getattr(settings, "language", None)):
        return [known["transcribe"]]
    return [token for token in _forced(settings) if token in known.values()]


def no_speech_token(tokenizer: Any) -> int | None:
    added = tokenizer.get_added_vocab()
    return added.get("<|nospeech|>", added.get("<|nocaptions|>"))


def _forced(settings: Any) -> list[int]:
    """Older checkpoints list the first tokens by position. A saved language or task replaces that list."""
    is_replaced = getattr(settings, "language", None) or getattr(settings, "task", None)
    listed = () if is_replaced else getattr(settings, "forced_decoder_ids", None) or ()
    return [token for _, token in listed if token is not None]


class TranslatorLanguages:
    def __init__(self, tokenizer: Any) -> None:
        vocabulary = tokenizer.get_vocab()
        self._tokenizer, self.in_the_answer = tokenizer, hasattr(tokenizer, "src_lang")
        matches = map((_IN_THE_ANSWER if self.in_the_answer else _IN_THE_SOURCE).fullmatch, vocabulary)
        # Each language's token, by its code.
        self.tokens = dict(sorted((match[match.lastindex or 0], match[0]) for match in matches if match))
        self.ids = {vocabulary[token] for token in self.tokens.values()}

    def is_saved_in(self, settings: Any) -> bool:
        return bool({settings.forced_bos_token_id, settings.decoder_start_token_id} & self.ids)

    def token(self, code: str) -> str:
        return code if code in self.tokens.values() else _chosen(self.tokens, code)

    def set_source(self, code: str) -> None:
        if not self.in_the_answer:
            raise EngineError("this model is not told the language of its source, so leave out --source-language")
        self._tokenizer.src_lang = self.token(code).strip("_")

    def without_a_target(self) -> list[str]:
        """Notes for when neither the user nor the checkpoint names one. Many Marian models have a main language."""
        problem = f"model translates into several languages, so give --language; {_codes(self.tokens)}"
        if len(self.tokens) > 1 and self.in_the_answer:
            raise EngineError(f"the {problem}")
        return [f"The {problem}."] * (len(self.tokens) > 1)


def _chosen(known: dict[str, Any], code: str) -> Any:
    if not known:
        raise EngineError(f"the model has no language {code!r}; it has only one, so leave out --language")
    if (found := {name.lower(): token for name, token in known.items()}.get(code.lower())) is None:
        close = [name for name in known if name.startswith(code.lower())]
        hint = near_matches(code, known) if len(known) > _MOST_LISTED and not close else ""
        raise EngineError(f"the model has no language {code!r}{hint or f'; {_codes(known, close)}'}")
    return found


def _codes(known: dict[str, Any], close: list[str] | None = None) -> str:
    if len(known) <= _MOST_LISTED:
        return f"its codes are {', '.join(sorted(known))}"
    return f"its {len(known)} codes include {', '.join(sorted(close or known)[:8])}"
