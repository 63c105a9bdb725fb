"""A set of rules and the target that it is for."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from engine.errors import EngineError, near_matches
from engine.language.rules.definitions import Definitions
from engine.language.rules.rule_file import Cost, Definition, LookThroughEntry, Rule, RuleFile, Time


@dataclass(frozen=True)
class RuleSet:
    rules: dict[str, Rule] = field(default_factory=dict)
    costs: tuple[Cost, ...] = ()
    files: tuple[RuleFile, ...] = ()
    target: int | None = None
    # The file that set the target, for errors.
    target_source: str = ""
    # A pack has a target and includes, and is used alone. Other rule sets are added to the bundled rules.
    is_pack: bool = False
    # Those of rules/definitions.yaml, which every file can name.
    definitions: tuple[Definition, ...] = ()
    transparent: tuple[LookThroughEntry, ...] = ()

    @property
    def times(self) -> list[Time]:
        return [time for file in self.files for time in file.times]

    @property
    def own_or_all(self) -> list[Rule]:
        """The rules to test: the user's, without the bundled ones that their file only includes."""
        return [rule for rule in self if not rule.bundled] or list(self)

    def definitions_for(self, file: RuleFile) -> Definitions:
        """Returns the definitions that a file can name: the shared ones, and then its own."""
        owners = [each for each in self.files if each.shares_definitions] if file.shares_definitions else [file]
        return _visible((*self.definitions, *(each for owner in owners for each in owner.definitions)))

    def __iter__(self) -> Iterator[Rule]:
        return iter(self.rules.values())

    def __len__(self) -> int:
        return len(self.rules)

    def __contains__(self, rule_id: str) -> bool:
        return rule_id in self.rules

    def __getitem__(self, rule_id: str) -> Rule:
        if rule_id not in self.rules:
            raise EngineError(f"unknown rule {rule_id!r}{near_matches(rule_id, self.rules)}")
        return self.rules[rule_id]

    def __repr__(self) -> str:
        return f"RuleSet({len(self)} rules, target={self.target and f'iOS{self.target}'})"

    def __deepcopy__(self, memo: object) -> RuleSet:
        return self

    def then(self, later: RuleSet) -> RuleSet:
        """Merges two sets. A later rule replaces an earlier one with the same id, and keeps its later position."""
        if self.target and later.target and self.target != later.target:
            first, second = (
                f"{self.target_source} is for iOS{self.target}",
                f"{later.target_source} for iOS{later.target}",
            )
            raise EngineError(f"two deployment targets: {first} and {second}")
        return RuleSet(
            {name: rule for name, rule in self.rules.items() if name not in later.rules} | later.rules,
            tuple(dict.fromkeys(self.costs + later.costs)),
            tuple(dict.fromkeys(self.files + later.files)),
            self.target or later.target,
            self.target_source or later.target_source,
            self.is_pack or later.is_pack,
            tuple(dict.fromkeys(self.definitions + later.definitions)),
            tuple(dict.fromkeys(self.transparent + later.transparent)),
        )


_visible = functools.lru_cache(maxsize=256)(Definitions)


def check_ids(option: str, given: Iterable[str], known: Iterable[str]) -> None:
    choices = list(known)
    for rule_id in given:
        if rule_id not in choices:
            raise EngineError(f"{option}: unknown rule {rule_id!r}{near_matches(str(rule_id), choices)}")
