"""One rule file, read and validated."""

from __future__ import annotations

import functools
import typing
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel, ValidationError

from engine.errors import Location, RuleError, near_matches
from engine.language.expressions.parser import Source
from engine.language.rules import migration
from engine.language.rules.format import FORMAT, CostSpec, FileSpec, LookThrough, RuleSpec, TimeSpec
from engine.language.rules.yaml_document import Document, KeyPath


@dataclass(eq=False)
class FileEntry:
    """An entry at the key path `path` of a rule file."""

    file: RuleFile = field(repr=False)
    path: KeyPath
    # The compiler's cache, keyed by the visible definitions, so that many rule sets can share the work.
    compiled: dict[Any, Any] = field(default_factory=dict, repr=False, kw_only=True)

    @property
    def document(self) -> Document:
        return self.file.document

    @property
    def bundled(self) -> bool:
        return self.file.bundled

    def where(self, *path: str | int, key: bool = False) -> Location:
        return self.document.where((*self.path, *path), key)

    def source(self, text: str, *path: str | int) -> Source:
        return self.document.source((*self.path, *path), text)

    def __getstate__(self) -> dict[str, Any]:
        """Closures cannot be pickled, so a copy is compiled again."""
        return vars(self) | {"compiled": {}}


@dataclass(eq=False)
class Rule(FileEntry):
    spec: RuleSpec

    @property
    def id(self) -> str:
        return self.spec.id

    @functools.cached_property
    def place(self) -> str:
        return f"{self.document.name}:{self.where().line}"


@dataclass(eq=False)
class Cost(FileEntry):
    spec: CostSpec


@dataclass(eq=False)
class Time(FileEntry):
    spec: TimeSpec


@dataclass(eq=False)
class LookThroughEntry(FileEntry):
    spec: LookThrough


@dataclass(eq=False)
class Definition(FileEntry):
    """A group of ops, a file's `let`, or a part of patterns."""

    name: str
    value: list[str] | str

    @property
    def is_pattern(self) -> bool:
        return self.path[0] == "patterns"


class RuleFile:
    def __init__(self, document: Document, bundled: bool = False) -> None:
        _require_known_format(document)
        self.document, self.bundled, is_old = document, bundled, migration.is_old(document.data)
        # The file's content, with the keys and names of the newest format.
        self.data = migration.migrated(document.data) if is_old else document.data
        self.spec, self.shares_definitions = _validate(self.data, document), is_old
        self.rules = [Rule(self, ("rules", i), spec) for i, spec in enumerate(self.spec.rules)]
        self.costs = [Cost(self, ("costs", i), spec) for i, spec in enumerate(self.spec.costs)]
        self.times = [Time(self, ("times", i), spec) for i, spec in enumerate(self.spec.times)]
        listed = enumerate(self.spec.look_through)
        self.transparent = [LookThroughEntry(self, ("look_through", i), spec) for i, spec in listed]
        named: dict[str, Any] = {"groups": self.spec.groups, "let": self.spec.let, "patterns": self.spec.patterns}
        self.definitions = [
            Definition(self, (key, name), name, value) for key in named for name, value in named[key].items()
        ]


def _require_known_format(document: Document) -> None:
    if not isinstance(document.data, dict):
        raise RuleError(document.where(()), "a rule file is a mapping; put the list of rules under `rules:`")
    written = document.data.get("format", FORMAT)
    if isinstance(written, int) and written > FORMAT:
        problem = f"format {written} is newer than this release reads (format {FORMAT}); upgrade coreml-rules"
        raise RuleError(document.where(("format",)), problem)


def _validate(data: dict[str, Any], document: Document) -> FileSpec:
    try:
        return FileSpec.model_validate(data)
    except ValidationError as error:
        # A mistyped key also shows as a missing one, and the first is the cause.
        raise _explain(document, min(error.errors(), key=lambda e: e["type"] != "extra_forbidden")) from None


def _explain(document: Document, error: Any) -> RuleError:
    path, kind = tuple(step for step in error["loc"] if step != "[key]"), error["type"]
    key = next((step for step in reversed(path) if isinstance(step, str)), "")
    if kind == "extra_forbidden":
        known = list(_model_at(path[:-1]).model_fields)
        hint = near_matches(key, known) or f"; the keys here are {', '.join(known)}"
        return RuleError(document.where(path, key=True), f"unknown key {key!r}{hint}")
    if kind == "missing":
        problem = f"missing key {key!r}"
    elif kind == "value_error":
        problem = str(error["ctx"]["error"])
    elif kind == "literal_error":
        expected, found = error["ctx"]["expected"], str(error["input"])[:80]
        problem = f"{key} is {expected}, not {found!r}{near_matches(found, expected.split(chr(39))[1::2])}"
    else:
        problem = f"{key}: {error['msg'][0].lower()}{error['msg'][1:]}"
    return RuleError(document.where(path), problem)


def _model_at(path: KeyPath) -> type[BaseModel]:
    model: type[BaseModel] = FileSpec
    for step in path:
        if isinstance(step, str) and step in model.model_fields:
            annotation = model.model_fields[step].annotation
            inner = [annotation, *typing.get_args(annotation)]
            model = next((t for t in inner if isinstance(t, type) and issubclass(t, BaseModel)), model)
    return model
