"""Loads what a user passes as `rules` into a RuleSet: packs, paths and includes."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from engine import limits
from engine.errors import EngineError, LimitError, Location, RuleError, near_matches
from engine.language.rules import migration
from engine.language.rules.paths import BUNDLED, DATA
from engine.language.rules.rule_file import Rule, RuleFile
from engine.language.rules.ruleset import RuleSet
from engine.language.rules.versions import TARGETS, parse_target
from engine.language.rules.yaml_document import Document

RuleSource = str | os.PathLike[str] | RuleSet
Rules = RuleSource | Sequence[RuleSource] | None

PACKS = [f"ios{target}" for target in TARGETS]


def read_rules(rules: Rules) -> RuleSet:
    """Loads and validates the files. Expressions are checked later, when they are compiled, which needs torch."""
    if rules is None or isinstance(rules, RuleSet):
        return RuleSet() if rules is None else rules
    if isinstance(rules, str | os.PathLike):
        path = _resolve(os.fspath(rules), Path(), os.fspath(rules))
        return _load_bundled(path, _bundled_version()) if path.is_relative_to(BUNDLED) else _load(path)
    if not isinstance(rules, list | tuple):
        raise EngineError(f"rules is a path, a pack's name, a rule set or a list of these, not {type(rules).__name__}")
    return functools.reduce(RuleSet.then, map(read_rules, rules), RuleSet())


def _load(path: Path) -> RuleSet:
    return _Walk(loaded=shared_definitions()).load(path)


@functools.lru_cache(maxsize=16)
def _load_bundled(path: Path, version: object) -> RuleSet:
    return _load(path)


def _bundled_version() -> object:
    """Returns a key that changes when a bundled file does, since a contributor may edit one while a process runs."""
    paths = [os.path.join(folder, name) for folder, _, names in os.walk(BUNDLED) for name in names]
    return tuple((path, status.st_mtime_ns, status.st_size) for path in paths for status in [os.stat(path)])


def shared_definitions() -> RuleSet:
    """Returns rules/definitions.yaml, which every file may use without including it."""
    file = _read(BUNDLED / "definitions.yaml")
    return RuleSet(definitions=tuple(file.definitions), transparent=tuple(file.transparent))


@functools.cache
def bundled_group(name: str) -> frozenset[str]:
    """Returns the ops of a shared group or of one in rules/analyses, as the file writes them."""
    shared, files = shared_definitions(), map(_read, sorted(BUNDLED.glob("analyses/*.yaml")))
    owner = next((file for file in files if name in file.spec.groups), shared.definitions[0].file)
    return frozenset(shared.definitions_for(owner).members(name))


def with_bundled(rules: RuleSet, target: int) -> RuleSet:
    """Returns the rules that a lowering runs: a pack as it is, or other rules added to the target's bundled pack."""
    return rules if rules.is_pack else read_rules(BUNDLED / f"ios{target}.yaml").then(rules)


def with_times(rules: RuleSet) -> RuleSet:
    """Adds the bundled time estimates, which every pack uses whatever it includes."""
    return read_rules(BUNDLED / "ane" / "times.yaml").then(rules)


def split_by_target(sources: Sequence[str]) -> dict[str, RuleSet]:
    """Returns a rule set for each pack, with the other files added to each. With one pack or none, returns one set."""
    loaded = {source: read_rules(source) for source in sources}
    packs = {source: rules for source, rules in loaded.items() if rules.is_pack}
    if len(packs) < 2:
        return {"": read_rules(list(loaded.values()))}
    extra = [rules for rules in loaded.values() if not rules.is_pack]
    return {source: read_rules([pack, *extra]) for source, pack in packs.items()}


def _resolve(written: str, folder: Path, blame: Location | str) -> Path:
    path = folder / written
    if os.path.isfile(path):
        return path
    shape = Path(written)
    name = shape.stem if shape.parent == Path("rules") and shape.suffix == ".yaml" else written
    try:
        return BUNDLED / f"ios{parse_target(name)}.yaml"
    except ValueError:
        pass
    if os.path.exists(path):
        raise RuleError(blame, f"{written} is a folder or a device, not a rule file")
    beside = [str(shape.with_name(p.name)) for p in path.parent.glob("*.y*ml")] if os.path.isdir(path.parent) else []
    hint = near_matches(name, PACKS) or near_matches(written, beside) or f"; the packs are {', '.join(PACKS)}"
    raise RuleError(blame, f"no such rule file or pack{'' if blame == written else f': {written}'}{hint}")


def _read(path: Path) -> RuleFile:
    real = path.resolve()
    if real.is_relative_to(BUNDLED):
        status = real.stat()
        return _read_bundled(real, status.st_mtime_ns, status.st_size)
    return RuleFile(Document.read(path, os.path.normpath(path)))


@functools.cache
def _read_bundled(path: Path, *version: int) -> RuleFile:
    return RuleFile(Document.read(path, path.relative_to(DATA).as_posix()), bundled=True)


@functools.cache
def _old_definitions() -> RuleSet:
    document = Document.read(migration.DEFINITIONS, migration.DEFINITIONS.name)
    return RuleSet(files=(RuleFile(document, bundled=True),))


@dataclass
class _Walk:
    """A file and all that it includes, each read once."""

    open_files: dict[Path, str] = field(default_factory=dict)
    done: set[Path] = field(default_factory=set)
    loaded: RuleSet = field(default_factory=RuleSet)

    def load(self, path: Path) -> RuleSet:
        file, real = _read(path), path.resolve()
        document = file.document
        self.open_files[real] = document.name
        self.done.add(real)
        if file.shares_definitions:
            self.loaded = _old_definitions().then(self.loaded)
        for position, pattern in enumerate(file.spec.include):
            where = document.where(("include", position))
            for included in _expand(pattern, path, where):
                self._include(included, where)
        del self.open_files[real]
        self._require_distinct_names(file)
        own = RuleSet(self._by_id(file.rules), tuple(file.costs), (file,), transparent=tuple(file.transparent))
        if file.spec.target:
            own = replace(own, target=file.spec.target, target_source=document.name, is_pack=bool(file.spec.include))
        try:
            self.loaded = self.loaded.then(own)
        except EngineError as error:
            raise RuleError(document.where(("target",)), str(error)) from None
        return self.loaded

    def _include(self, path: Path, where: Location) -> None:
        real = path.resolve()
        if real in self.open_files:
            raise RuleError(where, f"include cycle: {' -> '.join([*self.open_files.values(), self.open_files[real]])}")
        if len(self.open_files) > limits.INCLUDE_DEPTH or len(self.done) > limits.FILES:
            raise LimitError(where, f"includes may reach {limits.FILES} files and nest {limits.INCLUDE_DEPTH} deep")
        if real not in self.done:
            self.load(path)

    def _require_distinct_names(self, file: RuleFile) -> None:
        others = [each for each in self.loaded.files if each.shares_definitions and not each.bundled]
        earlier = {each.name: each for other in others for each in other.definitions}
        for each in file.definitions if file.shares_definitions else ():
            if each.name in earlier:
                problem = f"{each.name} is already defined, at {earlier[each.name].where()}"
                raise RuleError(each.where(key=True), problem)

    def _by_id(self, rules: list[Rule]) -> dict[str, Rule]:
        own: dict[str, Rule] = {}
        for rule in rules:
            earlier = own.get(rule.id) or self.loaded.rules.get(rule.id)
            # A user's file may replace a bundled rule that it includes.
            if earlier and not (earlier.bundled and not rule.bundled):
                raise RuleError(rule.where("id"), f"duplicate id {rule.id!r}, first given at {earlier.place}")
            own[rule.id] = rule
        return own


def _expand(pattern: str, including: Path, where: Location) -> list[Path]:
    folder, name = os.path.split(pattern)
    if "**" in name or any(wildcard in folder for wildcard in "*?["):
        raise RuleError(where, "a wildcard may stand only in the file's name, as in folder/*.yaml")
    if any(wildcard in name for wildcard in "*?["):
        base = including.parent / folder
        matches = sorted(base.glob(name)) if os.path.isdir(base) else []
        found = [path for path in matches if path.is_file() and not path.samefile(including)]
        if not matches:
            raise RuleError(where, f"{pattern} matches no file")
    else:
        found = [_resolve(pattern, including.parent, where)]
    for path in found:
        if path.suffix.lower() not in (".yaml", ".yml"):
            raise RuleError(where, f"only .yaml files can be included, not {path.name}")
    return found
