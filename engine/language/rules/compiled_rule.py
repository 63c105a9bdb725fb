"""Rules as predicates, reasons and conversions, ready to run."""

from __future__ import annotations

import fnmatch
import functools
from collections.abc import Callable
from dataclasses import dataclass, field

from engine.language.expressions.compiler import Expression
from engine.language.expressions.frame import Frame
from engine.language.patterns.parser import PatternForm
from engine.language.rules.format import Assumptions, Passes, Scope
from engine.language.rules.rule_file import Rule


@dataclass(frozen=True)
class Branch:
    """A case of a rule, or the whole of a rule that has none."""

    name: str | None
    ops: frozenset[str] | None
    when: Expression | None
    reason: Callable[[Frame], str]
    help: str | None
    convert: Expression | None
    passes: Passes | None
    replace: Expression | None = None
    match: tuple[PatternForm, ...] = ()
    # For a guard: the points of the conversion at which it is evaluated.
    before: frozenset[str] = frozenset()
    assumes: Assumptions = field(default_factory=Assumptions, compare=False)
    # The reason once its repair is made, which says what was done.
    repaired: Callable[[Frame], str] | None = None

    @property
    def precomputes(self) -> bool:
        """Whether its replacement only saves work at run time."""
        return self.replace is not None and self.replace.source.text.strip() == "stored()"

    @property
    def replaces_converter(self) -> bool:
        """Whether its conversion builds the op itself, without calling coremltools' converter."""
        return self.convert is not None and not any(name.startswith("stock") for name in self.convert.calls)


@dataclass(frozen=True, eq=False)
class CompiledRule:
    rule: Rule
    scope: Scope
    # None stands for every op.
    ops: frozenset[str] | None
    except_ops: frozenset[str]
    when: Expression | None
    branches: tuple[Branch, ...]
    # The ops that its patterns look through, and every name that one of them binds.
    through: frozenset[str] = frozenset()
    bound: frozenset[str] = frozenset()

    @functools.cached_property
    def has_patterns(self) -> bool:
        return any(branch.match for branch in self.branches)

    @functools.cached_property
    def changes_graph(self) -> bool:
        return any(branch.replace for branch in self.branches)

    @property
    def repairs_portable_kernel(self) -> bool:
        return self.when is not None and "runs_outside" in self.when.calls

    @functools.cached_property
    def points(self) -> frozenset[str]:
        return frozenset(point for branch in self.branches for point in branch.before)

    @property
    def sees_whole_program(self) -> bool:
        return bool(self.points) and not self.rule.spec.ops and not self.has_patterns

    def covers(self, op: str) -> bool:
        return (self.ops is None or op in self.ops) and op not in self.except_ops

    def covers_module(self, module: str) -> bool:
        patterns = self.rule.spec.modules
        return not patterns or any(module_matches(module, pattern) for pattern in patterns)


@dataclass(frozen=True)
class ForOps:
    """A cost, or the condition on which ops are looked through."""

    ops: frozenset[str]
    expression: Expression | None


def module_matches(module: str, pattern: str) -> bool:
    """Whether the pattern matches the module or one of its ancestors."""
    return fnmatch.fnmatchcase(module, pattern) or fnmatch.fnmatchcase(module, f"{pattern}.*")
