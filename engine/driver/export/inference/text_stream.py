"""Turns tokens into text as they come."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

Listener = Callable[[str], None]
_INCOMPLETE = "\ufffd"


class TextStream:
    def __init__(self, tokenizer: Any, listener: Listener, after: Sequence[int] = (), strip: bool = False) -> None:
        """after: the tokens that the text continues. Some tokenizers drop the space before a text's first word.
        strip: whether to leave out spaces at the start of the text.
        """
        self._tokenizer, self._listener, self._after, self._strip = tokenizer, listener, list(after), strip
        self._skipped = len(self._decode(self._after))
        self.tokens: list[int] = []
        self._sent = 0

    @property
    def text(self) -> str:
        text = self._decode(self._after + self.tokens)[self._skipped :]
        return text.lstrip() if self._strip else text

    def add(self, token: int) -> None:
        self.tokens.append(token)
        self._send(self.text.rstrip(_INCOMPLETE))  # A character may be spread over several tokens.

    def finish(self) -> dict[str, Any]:
        """Returns the fields of the answer."""
        self._send(self.text)
        return {"text": self.text, "tokens": self.tokens}

    def _decode(self, tokens: list[int]) -> str:
        # Cleaning up spaces would change text that has been sent already.
        return self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def _send(self, text: str) -> None:
        if len(text) > self._sent:
            self._listener(text[self._sent :])
            self._sent = len(text)
