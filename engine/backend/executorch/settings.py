"""A partitioner's rules and options, checked, and the Rulebook that they give for each target."""

from __future__ import annotations

import copy
import json
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

from engine.backend.coreml import internals, specs
from engine.backend.coreml.vocabulary import LANGUAGE, check_rules
from engine.errors import EngineError
from engine.graph import ops
from engine.graph.planning.rule_ids import check_rule_ids
from engine.language.rules.devices import OLDEST, Device
from engine.language.rules.format import FORMAT
from engine.language.rules.loader import Rules, read_rules, with_bundled, with_times
from engine.language.rules.rule_file import RuleFile
from engine.language.rules.rulebook import Rulebook
from engine.language.rules.ruleset import RuleSet
from engine.language.rules.versions import TARGETS
from engine.language.rules.yaml_document import Document
from engine.process_settings import collector_paused

OLDEST_TARGET = TARGETS[0]
SKIPPED_BY_NAME = "skipped-by-name"


class Settings:
    @collector_paused()
    def __init__(
        self,
        rules: Rules,
        compile_specs: Sequence[Any] = (),
        fix: bool | Collection[str] = False,
        ignore: Collection[str] = (),
        skip_ops: Collection[str] = (),
        device: Device = OLDEST,
    ) -> None:
        self.given, asked = read_rules(rules), specs.target_of(compile_specs)
        if asked and self.given.target and asked != self.given.target:
            first = f"{self.given.target_source} is for iOS{self.given.target}"
            raise EngineError(f"two deployment targets: {first}, but compile_specs ask for iOS{asked}")
        self.target, self.precision = self.given.target or asked, specs.precision_of(compile_specs)
        self.fix = fix if isinstance(fix, bool) else _names(fix)
        self.ignore, self.device = _names(ignore), device
        self._skipped = _skipping_rule(_names(skip_ops))
        # For testing rules; see Rulebook.observer.
        self.observer: Callable[..., None] | None = None
        self._rules: dict[int, RuleSet] = {}
        self._rulebooks: dict[int, Rulebook] = {}

        known = check_rules(self.rules_at(self.target or OLDEST_TARGET))
        check_rule_ids(known, self.ignore, [] if isinstance(self.fix, bool) else self.fix)

    def ignoring(self, rule_id: str) -> Settings:
        changed = copy.copy(self)
        changed.ignore, changed._rulebooks = _names([*self.ignore, rule_id]), {}
        return changed

    def rules_at(self, ios: int) -> RuleSet:
        if ios not in self._rules:
            self._rules[ios] = with_bundled(self.given, ios).then(self._skipped)
        return self._rules[ios]

    def book(self, ios: int) -> Rulebook:
        if ios not in self._rulebooks:
            environment = replace(internals.environment(ios, self.precision), device=self.device)
            self._rulebooks[ios] = Rulebook(self.rules_at(ios), LANGUAGE, environment, self.fix, self.ignore)
            self._rulebooks[ios].observer = self.observer
        return self._rulebooks[ios]

    def rulebook_for_saved(self, ios: int) -> Rulebook:
        """Returns the rulebook for a saved model.

        It uses the model's target, not the pack's, and keeps every device's rules.
        """
        rules = with_times(self.rules_at(self.target or ios))
        environment = replace(internals.environment(ios, self.precision), device=None)
        rulebook = Rulebook(rules, LANGUAGE, environment, ignore=self.ignore)
        rulebook.observer = self.observer
        return rulebook

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_rules": {}, "_rulebooks": {}}


def _names(given: Collection[str] | None) -> list[str]:
    return [given] if isinstance(given, str) else list(given or ())


def _skipping_rule(names: list[str]) -> RuleSet:
    """Expresses `skip_ops_for_coreml_delegation` as an ordinary `cpu` rule."""
    try:
        skipped = sorted({op for name in names if name != "getitem" for op in ops.resolve_loosely(name)})
    except ValueError as error:
        raise EngineError(f"skip_ops_for_coreml_delegation: {error}") from None
    if not skipped:
        return RuleSet()
    rule = {
        "id": SKIPPED_BY_NAME,
        "summary": "named in skip_ops_for_coreml_delegation",
        "ops": skipped,
        "verdict": "cpu",
    }
    file = RuleFile(Document("skip_ops_for_coreml_delegation", json.dumps({"format": FORMAT, "rules": [rule]})))
    return RuleSet({SKIPPED_BY_NAME: file.rules[0]})
