"""Reads YAML within resource limits, keeping the source location of every value."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from engine import limits
from engine.errors import LimitError, Location, RuleError
from engine.language.expressions.parser import Source

KeyPath = tuple[str | int, ...]

# YAML 1.2's spellings only, so that `on`, `no` and `1:30` stay text.
_WORDS = {"true": True, "True": True, "false": False, "False": False, "null": None, "~": None, "": None}
_INTEGER = re.compile(r"[-+]?[0-9]{1,30}")
_FLOAT = re.compile(r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+)([eE][-+]?[0-9]+)?")
_NOT_FINITE = {".inf": "inf", "-.inf": "-inf", ".nan": "nan"}


class WrittenFloat(float):
    """A float that remembers its spelling: as a version, 18.10 is not 18.1."""

    text: str

    def __str__(self) -> str:
        return self.text


@dataclass
class _Node:
    value: Any
    start: Any
    key_start: Any = None
    children: dict[str | int, _Node] = field(default_factory=dict)
    # Its size once aliases are expanded.
    count: int = 1
    characters: int = 0
    depth: int = 0


def _hint(error: yaml.MarkedYAMLError, text: str) -> str:
    position = error.problem_mark.index if error.problem_mark else 0
    if "cannot start any token" in str(error.problem):
        character = text[position : position + 1]
        return "; indent with spaces, not tabs" if character == "\t" else f"; quote text that starts with {character!r}"
    if ":\N{NO-BREAK SPACE}" in text[:position] or "\n\N{NO-BREAK SPACE}" in text[:position]:
        return "; the file has no-break spaces where YAML needs plain ones"
    if "mapping values" in str(error.problem) or "expected key" in str(error.problem):
        return "; an expression that holds ': ' or starts with a quote or a bracket must be quoted"
    return ""


class Document:
    def __init__(self, name: str, text: str) -> None:
        self.name, self.text = name, text
        try:
            self._root = self._build()
        except yaml.MarkedYAMLError as error:
            where = self._location(error.problem_mark or error.context_mark)
            raise RuleError(where, f"not valid YAML: {error.problem}{_hint(error, text)}") from None
        except yaml.YAMLError as error:
            raise RuleError(Location(name), f"not valid YAML: {str(error).splitlines()[0]}") from None
        self.data = self._root.value

    def __reduce__(self) -> tuple[Any, ...]:
        return Document, (self.name, self.text)

    @classmethod
    def read(cls, path: Path, name: str) -> Document:
        try:
            if path.stat().st_size > limits.FILE_BYTES:
                raise LimitError(name, f"a rule file may have {limits.FILE_BYTES:,} bytes")
            return cls(name, path.read_text(encoding="utf-8-sig"))
        except UnicodeDecodeError as error:
            raise RuleError(name, f"not UTF-8 text (byte {error.start}); save the file as UTF-8") from None
        except OSError as error:
            raise RuleError(name, f"cannot be read: {error.strerror}") from None

    def where(self, path: KeyPath, key: bool = False) -> Location:
        """Returns the location of a value or its key.

        For a missing path, returns that of the nearest enclosing value.
        """
        node = self._find(path)
        return self._location(node.key_start if key and node.key_start else node.start)

    def source(self, path: KeyPath, text: str) -> Source:
        return Source(text, lambda offset: self._within(self._find(path), text, offset))

    def _find(self, path: KeyPath) -> _Node:
        node = self._root
        for step in path:
            node = node.children.get(step, node)
        return node

    def _within(self, node: _Node, text: str, offset: int) -> Location:
        """Maps an offset in a value to its location in the file, skipping quotes, indentation and folded lines."""
        position = node.start.index
        for character in text[: offset + 1]:
            if not character.isspace():
                found = self.text.find(character, position)
                position = position if found < 0 else found + 1
        position = max(position - 1, node.start.index)
        return Location(
            self.name, self.text.count("\n", 0, position) + 1, position - self.text.rfind("\n", 0, position)
        )

    def _location(self, mark: Any) -> Location:
        return Location(self.name, mark.line + 1, mark.column + 1) if mark else Location(self.name)

    def _build(self) -> _Node:
        """Builds the tree from parser events without recursion, so that exceeding a limit stops the work at once."""
        documents = _Node([], None)
        open_nodes: list[tuple[_Node, str | None]] = [(documents, None)]
        keys: list[_Node | None] = [None]
        anchors: dict[str, _Node] = {}
        for event in yaml.parse(self.text, Loader=yaml.CSafeLoader):
            where = self._location(event.start_mark)
            if tag := getattr(event, "tag", None):
                raise RuleError(where, f"YAML tags such as {tag} are not read; quote text that starts with !")
            if isinstance(event, yaml.CollectionStartEvent):
                if len(open_nodes) > limits.YAML_DEPTH:
                    raise LimitError(where, f"values may nest {limits.YAML_DEPTH} deep")
                empty: Any = {} if isinstance(event, yaml.MappingStartEvent) else []
                open_nodes.append((_Node(empty, event.start_mark), event.anchor))
                keys.append(None)
                continue
            if isinstance(event, yaml.CollectionEndEvent):
                (node, anchor), _ = open_nodes.pop(), keys.pop()
            elif isinstance(event, yaml.ScalarEvent):
                value = event.value if event.style else _plain_value(event.value)
                node, anchor = _Node(value, event.start_mark, characters=len(event.value)), event.anchor
            elif isinstance(event, yaml.AliasEvent):
                if event.anchor not in anchors:
                    raise RuleError(where, f"*{event.anchor} refers to no finished &{event.anchor} before it")
                node, anchor = _Node(**vars(anchors[event.anchor])), None
            else:
                continue
            if anchor:
                anchors[anchor] = node
            parent = open_nodes[-1][0]
            if isinstance(parent.value, dict) and keys[-1] is None:
                keys[-1] = node
            else:
                self._attach(parent, keys[-1], node, where)
                keys[-1] = None
        if len(documents.value) != 1:
            problem = "holds several YAML documents; use one" if documents.value else "the file is empty"
            raise RuleError(Location(self.name), problem)
        return documents.children[0]

    def _attach(self, parent: _Node, key: _Node | None, node: _Node, where: Location) -> None:
        parent.count += node.count
        parent.characters += node.characters
        parent.depth = max(parent.depth, node.depth + 1)
        if parent.count > limits.YAML_VALUES or parent.characters > limits.EXPANDED_TEXT:
            allowed = f"{limits.YAML_VALUES:,} values and {limits.EXPANDED_TEXT:,} characters"
            raise LimitError(where, f"with its aliases expanded, a file may hold {allowed}")
        if node.depth > limits.YAML_DEPTH:
            raise LimitError(where, f"values may nest {limits.YAML_DEPTH} deep")
        if key is None:
            parent.children[len(parent.value)] = node
            parent.value.append(node.value)
        elif isinstance(key.value, list | dict):
            raise RuleError(self._location(key.start), "a key must be a name; quote text that starts with a brace")
        elif key.value == "<<" and isinstance(node.value, dict):
            parent.value.update({name: value for name, value in node.value.items() if name not in parent.value})
        elif (name := str(key.value)) in parent.children:
            first = self._location(parent.children[name].key_start).line
            raise RuleError(self._location(key.start), f"duplicate key {name!r}, first given on line {first}")
        else:
            node.key_start = key.start
            parent.children[name], parent.value[name] = node, node.value


def _plain_value(text: str) -> Any:
    if text in _WORDS:
        return _WORDS[text]
    if _INTEGER.fullmatch(text):
        return int(text)
    if text in _NOT_FINITE or _FLOAT.fullmatch(text):
        number = WrittenFloat(_NOT_FINITE.get(text, text))
        number.text = text
        return number
    return text
