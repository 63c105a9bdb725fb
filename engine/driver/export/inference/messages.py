"""The turns of a conversation, as transformers takes them. Imports no torch."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from engine.errors import EngineError, first_line
from engine.output_files import read_bytes

Messages = list[dict[str, Any]]
_FORM = 'such as {"role": "user", "content": "Hello"}'


def read_messages(path: Path) -> Messages:
    content = read_bytes(path)
    try:
        data = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise EngineError(f"{path} is not JSON: {first_line(error, 120)}") from None
    # A chat request, and a line of a data set, have the list under this key.
    return checked_messages(data.get("messages") if isinstance(data, dict) else data, str(path))


def checked_messages(messages: Any, name: str = "messages") -> Messages:
    if not (isinstance(messages, list) and messages):
        raise EngineError(f"{name} must be a list of at least one turn, {_FORM}")
    for number, turn in enumerate(messages, start=1):
        is_turn = isinstance(turn, dict) and isinstance(turn.get("role"), str)
        if not (is_turn and (isinstance(turn.get("content"), str | list) or turn.get("tool_calls"))):
            raise EngineError(f"turn {number} of {name} needs a role and a content, {_FORM}")
    return messages
