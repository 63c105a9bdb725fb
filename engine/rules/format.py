"""Format 1 of rule files. schema/rules.schema.json is generated from these models."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema, model_validator

from engine import limits
from engine.rules import versions

FORMAT = 1
ANY_OP = "*"

Verdict = Literal["cpu", "decompose", "repair", "warn", "not_ane", "eligible"]
Scope = Literal["node", "boundary", "partition", "state", "mil"]
Grade = Literal["reproduced", "measured", "documented", "reported"]
Precision = Literal["fp16", "fp32"]

_VERDICTS_BY_SCOPE = {
    "node": ("cpu", "decompose", "repair", "warn", "not_ane"),
    "boundary": ("cpu", "repair", "warn", "not_ane"),
    "partition": ("cpu", "repair", "warn", "not_ane"),
    "state": ("cpu", "warn"),
    "mil": ("not_ane", "warn", "eligible"),
}


def _as_text(value: Any) -> Any:
    if isinstance(value, list | dict):
        raise ValueError("YAML read this as a list or a mapping; put text that starts with [ or { in quotes")
    return str(value) if isinstance(value, bool | int | float) else value


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _accepts(*types: str) -> WithJsonSchema:
    return WithJsonSchema({"type": list(types)})


Text = Annotated[str, BeforeValidator(_as_text)]
Code = Annotated[str, BeforeValidator(_as_text), _accepts("string", "boolean", "number")]
Names = Annotated[
    list[str], BeforeValidator(_as_list), WithJsonSchema({"type": ["array", "string"], "items": {"type": "string"}})
]
Target = Annotated[int, BeforeValidator(versions.parse_target), _accepts("string", "number")]
Range = Annotated[str, BeforeValidator(versions.normalize_range), _accepts("string", "number")]
IosRange = Annotated[str, BeforeValidator(versions.normalize_ios_range), _accepts("string", "number")]


class Spec(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class Applies(Spec):
    ios: IosRange | None = Field(None, description="Deployment targets, such as '>=18'.")
    coremltools: Range | None = None
    executorch: Range | None = None
    precision: Precision | None = None

    def holds(self, environment: versions.Environment) -> bool:
        for_target = versions.in_range(str(environment.ios), self.ios)
        return for_target and self.precision in (None, environment.precision) and self.fits_libraries(environment)

    def fits_libraries(self, environment: versions.Environment) -> bool:
        libraries = ("coremltools", "executorch")
        return all(versions.may_have_fault(name, getattr(environment, name), getattr(self, name)) for name in libraries)

    def __str__(self) -> str:
        return ", ".join(f"{name} {allowed}" for name, allowed in self if allowed) or "always"


class Evidence(Spec):
    grade: Grade
    source: str | None = Field(None, description="An address, or a description where there is none.")
    note: str | None = None


class Passes(Spec):
    skip: Names = Field([], description="MIL passes left out for the node's partition.")
    add: Names = Field([], description="MIL passes run after the usual ones.")


class Example(Spec):
    """Every other key is an input: a tensor such as 'f32[2,4]', or a list of values."""

    model_config = ConfigDict(extra="allow")

    call: Code = Field(description="An expression over the inputs, calling aten.* (or mil.* for a mil rule).")
    fires: bool | str = Field(True, description="true, false, or the name of the case that fires.")
    near: Names = Field([], description="For an example that does not fire: the cases that it narrowly misses.")
    target: Target | None = None
    precision: Precision | None = None

    @property
    def inputs(self) -> dict[str, Any]:
        return self.model_extra or {}


class Case(Spec):
    """One way for a rule to fire. What it leaves out comes from the rule."""

    when: Code
    ops: Names = Field([], description="Limits the case to some of the rule's ops.")
    reason: Text | None = None
    help: Text | None = None
    convert: Code | None = None
    passes: Passes | None = None


class Converted(Spec):
    """How the rule shows in the converted program."""

    ops: Names
    when: Code | None = None
    reason: Text


class RuleSpec(Spec):
    id: str = Field(pattern=r"^\w[\w.-]*$", max_length=100)
    summary: Text
    why: Text | None = Field(None, description="The background, for the reference.")
    scope: Scope = "node"
    ops: Names = Field([], description="Ops such as aten.add or aten.add.Tensor; '*' is every op.")
    except_ops: Names = []
    modules: Names = Field([], description="Module paths or globs. The rule sees only nodes inside them.")
    applies: Applies = Applies.model_construct()
    let: dict[str, Code] = Field({}, max_length=limits.LET_NAMES)
    when: Code | None = None
    cases: dict[str, Case] = {}
    unless_converted: bool = Field(False, description="Quiet when another rule's convert builds the op by itself.")
    verdict: Verdict
    reason: Text | None = Field(None, description="Shown when the rule fires; {expressions} are filled in.")
    help: Text | None = None
    convert: Code | None = Field(None, description="Builds the op from mil.*; optional unless the verdict is repair.")
    passes: Passes | None = None
    rewrite: dict[str, Code] = Field({}, description="New values for the call's arguments, set before partitioning.")
    converted: Converted | None = None
    evidence: list[Evidence] = []
    examples: list[Example] = []

    @model_validator(mode="before")
    @classmethod
    def _expand_short_cases(cls, data: Any) -> Any:
        if isinstance(data, dict) and isinstance(data.get("cases"), dict):
            cases = {name: c if isinstance(c, dict) else {"when": c} for name, c in data["cases"].items()}
            return {**data, "cases": cases}
        return data

    @model_validator(mode="after")
    def _check_whole(self) -> RuleSpec:
        if self.verdict not in (allowed := _VERDICTS_BY_SCOPE[self.scope]):
            raise ValueError(f"a {self.scope} rule's verdict is one of {', '.join(allowed)}")
        if self.scope in ("node", "mil") and not (self.ops or self.modules):
            raise ValueError("missing key 'ops'; write ops: ['*'] for every op")
        if self.scope in ("partition", "state") and (self.ops or self.modules):
            raise ValueError(f"a {self.scope} rule takes no ops or modules")
        branches: list[Case | RuleSpec] = [*self.cases.values()] or [self]
        repairs = [b.convert or b.passes or self.convert or self.passes or self.rewrite for b in branches]
        if self.verdict == "repair" and not all(repairs):
            raise ValueError("a repair needs convert, passes or rewrite")
        if any(repairs) and (self.scope in ("state", "mil") or self.verdict == "decompose"):
            raise ValueError("convert, passes and rewrite do not go with scope state or mil, or with decompose")
        if self.scope == "partition" and any(branch.convert for branch in [self, *branches]):
            raise ValueError("a partition rule repairs with passes, not with convert")
        if self.rewrite and self.scope != "node":
            raise ValueError("only a node rule can rewrite a call")
        for example in self.examples:
            for name in [example.fires, *example.near]:
                if isinstance(name, str) and name not in self.cases:
                    raise ValueError(f"an example names the case {name!r}, but the cases are {list(self.cases)}")
        return self

    @property
    def has_fix(self) -> bool:
        """Whether it carries a conversion that waits for `fix`."""
        parts: list[Case | RuleSpec] = [self, *self.cases.values()]
        return self.verdict != "repair" and any(part.convert or part.passes for part in parts)


class CostSpec(Spec):
    """An estimate of an op's arithmetic. An op without one costs a FLOP for each element of its result."""

    ops: Names
    flops: Code


class FileSpec(Spec):
    format: Literal[1] = 1
    target: Target | None = Field(None, description="The deployment target, such as iOS18.")
    include: Names = Field([], description="Paths or globs relative to this file, or names of bundled packs.")
    rules: list[RuleSpec] = []
    costs: list[CostSpec] = []
