"""The keys of a rule file. schema/rules.schema.json is generated from these models."""

from __future__ import annotations

import keyword
import math
import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema, model_validator

from engine import limits
from engine.language.rules import devices, versions
from engine.language.rules.weight_formats import FORMATS, known_format

FORMAT = 3
ANY_OP = "*"
# The points other than passes that a MIL rule can name in `before`.
PARTITIONING, SAVING = "partitioning", "saving"

Verdict = Literal["cpu", "decompose", "repair", "float32", "warn", "not_ane", "eligible"]
Scope = Literal["node", "boundary", "partition", "state", "mil"]
Grade = Literal["reproduced", "measured", "documented", "reported"]
Precision = Literal["fp16", "fp32"]
Unit = Literal["neural_engine", "gpu"]
# What Core ML runs an op on: the Neural Engine, or one of two implementations on the CPU.
Backend = Literal["ane", "bnns", "classic_cpu"]

_VERDICTS_BY_SCOPE = {
    "node": ("cpu", "decompose", "repair", "float32", "warn", "not_ane"),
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
Patterns = Annotated[
    list[Text], BeforeValidator(_as_list), WithJsonSchema({"type": ["array", "string"], "items": {"type": "string"}})
]
Target = Annotated[int, BeforeValidator(versions.parse_target), _accepts("string", "number")]
Range = Annotated[str, BeforeValidator(versions.normalize_range), _accepts("string", "number")]
IosRange = Annotated[str, BeforeValidator(versions.normalize_ios_range), _accepts("string", "number")]
WeightFormatName = Annotated[str, AfterValidator(known_format), WithJsonSchema({"enum": list(FORMATS)})]
Chip = Annotated[str, BeforeValidator(devices.parse_chip)]
Os = Annotated[str, BeforeValidator(devices.parse_os), _accepts("string", "number")]
ChipRange = Annotated[str, BeforeValidator(devices.normalize_chip_range)]
OsRange = Annotated[str, BeforeValidator(devices.normalize_os_range), _accepts("string", "number")]


def _power_of_two(number: float) -> float:
    if not 2**-24 <= number <= 2**12 or number == 1 or math.frexp(number)[0] != 0.5:
        raise ValueError(f"a scale is a power of two other than 1 and up to 4096, such as 0.0625, and {number} is not")
    return number


PowerOfTwo = Annotated[float, AfterValidator(_power_of_two)]


class Spec(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class OnDevices(Spec):
    chip: ChipRange | None = Field(None, description="Chips in the order of their release, such as '<M4'.")
    os: OsRange | None = Field(None, description="The OS that the device runs, such as '<27' or 'macOS 15'.")

    def holds(self, environment: versions.Environment) -> bool:
        return environment.device is None or environment.device.within(self.chip, self.os, environment.ios)

    def __str__(self) -> str:
        return ", ".join(f"{name} {allowed}" for name, allowed in self if allowed) or "always"


class Applies(OnDevices):
    ios: IosRange | None = Field(None, description="Deployment targets, such as '>=18'.")
    coremltools: Range | None = None
    executorch: Range | None = None
    precision: Precision | None = None

    def holds(self, environment: versions.Environment) -> bool:
        for_target = versions.in_range(str(environment.ios), self.ios) and super().holds(environment)
        return for_target and self.precision in (None, environment.precision) and self.fits_libraries(environment)

    def fits_libraries(self, environment: versions.Environment) -> bool:
        libraries = ("coremltools", "executorch")
        return all(versions.may_have_fault(name, getattr(environment, name), getattr(self, name)) for name in libraries)


class EvidenceSpec(Spec):
    grade: Grade
    source: str | None = Field(None, description="An address, or a description where there is none.")
    note: str | None = None


class Passes(Spec):
    skip: Names = Field([], description="MIL passes left out for the node's partition.")
    add: Names = Field([], description="MIL passes run after the usual ones or, with `before`, at that point.")
    spare: Names = Field([], description="With `before`: passes that run, but leave this op as it is.")


class Assumptions(Spec):
    """What a `replace` or a `convert` needs in order to be right. It is not tried on generated values beyond that."""

    finite: bool | Names = Field(default=False, description="No input is infinite: true, or the names of arguments.")
    largest_float: float | None = Field(default=None, gt=0, description="No finite input has a larger magnitude.")
    largest_integer: int | None = Field(default=None, ge=1, description="No integer input has a larger magnitude.")
    steps_fit: bool = Field(default=False, description="Its intermediate results are within float16's range.")
    rounds_at_peak: bool = Field(default=False, description="It rounds at the size of a result's largest element.")
    clamps_from: float | None = Field(default=None, gt=0, description="A result this large may be any of its sign.")

    @classmethod
    def of_all(cls, parts: Sequence[Assumptions]) -> Assumptions:
        """Returns what several repairs of one op assume together."""
        names = sorted({name for part in parts if isinstance(part.finite, list) for name in part.finite})
        return cls(
            finite=any(part.finite is True for part in parts) or names or False,
            largest_float=min(filter(None, (part.largest_float for part in parts)), default=None),
            largest_integer=min(filter(None, (part.largest_integer for part in parts)), default=None),
            steps_fit=any(part.steps_fit for part in parts),
            rounds_at_peak=any(part.rounds_at_peak for part in parts),
            clamps_from=min(filter(None, (part.clamps_from for part in parts)), default=None),
        )

    def __str__(self) -> str:
        finite = "no input" if self.finite is True else f"none of {', '.join(self.finite or ())}"
        large = "an infinite result" if self.clamps_from == math.inf else f"a result from {self.clamps_from or 0:,g} on"
        clauses = {
            f"{finite} is infinite": self.finite,
            f"no finite input is beyond {self.largest_float or 0:,g}": self.largest_float,
            f"no integer input is beyond {self.largest_integer or 0:,}": self.largest_integer,
            "its intermediate results fit in float16": self.steps_fit,
            "each element is rounded at the size of the largest": self.rounds_at_peak,
            f"{large} may be clamped": self.clamps_from,
        }
        return "; ".join(clause for clause, holds in clauses.items() if holds)


class Example(Spec):
    """Every other key is an input: a tensor such as 'f32[2,4]', or a list of values."""

    model_config = ConfigDict(extra="allow")

    call: Code = Field(description="An expression over the inputs, calling aten.* (or mil.* for a mil rule).")
    fires: bool | str | list[str] = Field(True, description="true, false, or the name of each case that fires.")
    near: Names = Field([], description="For an example that does not fire: the cases that it narrowly misses.")
    target: Target | None = None
    precision: Precision | None = None
    chip: Chip | None = Field(None, description="By default, the oldest that the rule and the case apply to.")
    os: Os | None = None
    compute_units: Literal["all", "cpu_and_ne", "cpu_and_gpu", "cpu_only"] = "all"
    ignore: Names = Field([], description="Rules that are off, since they would get to the call first.")
    methods: int = Field(1, ge=1, le=2, description="2 lowers the call as two methods of one program.")

    @property
    def cases(self) -> list[str]:
        """The cases that are expected to fire."""
        return [] if isinstance(self.fires, bool) else _as_list(self.fires)

    @property
    def inputs(self) -> dict[str, Any]:
        return self.model_extra or {}


class Case(Spec):
    """One way for a rule to fire. What it leaves out comes from the rule."""

    when: Code | None = None
    match: Patterns = []
    let: dict[str, Code] = Field({}, max_length=limits.LET_NAMES, description="Names for this case alone.")
    before: Names = []
    ops: Names = Field([], description="Limits the case to some of the rule's ops.")
    applies: OnDevices = Field(OnDevices.model_construct(), description="Limits the case to some chips or systems.")
    reason: Text | None = None
    fixed: Text | None = None
    help: Text | None = None
    convert: Code | None = None
    replace: Code | None = None
    passes: Passes | None = None
    assumes: Assumptions | None = None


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
    before: Names = Field([], description="In the scope mil: the passes it guards, 'partitioning' or 'saving'.")
    match: Patterns = Field([], description="The ops that end at the node, such as x * rsqrt(y); or several spellings.")
    through: Names = Field([], description="More ops that `match` looks through, where they read one computed tensor.")
    let: dict[str, Code] = Field({}, max_length=limits.LET_NAMES)
    when: Code | None = None
    cases: dict[str, Case] = {}
    needs_fix: bool = Field(False, description="A rewrite for speed alone: without `fix`, the rule is off.")
    verdict: Verdict
    overrules: Names = Field([], description="In the scope mil: the rules whose findings this one overrides.")
    reason: Text | None = Field(None, description="Shown when the rule fires; {expressions} are filled in.")
    fixed: Text | None = Field(None, description="Replaces `reason` once `fix` has made the repair: what it did.")
    help: Text | None = None
    convert: Code | None = Field(None, description="Builds the op from mil.*; optional unless the verdict is repair.")
    replace: Code | None = Field(None, description="The ops that replace the node in the graph.")
    passes: Passes | None = None
    assumes: Assumptions | None = None
    scale: PowerOfTwo | None = Field(None, description="In float16, the result is stored multiplied by this factor.")
    widen: Literal["bfloat16"] | None = Field(None, description="The whole method computes this dtype as float32.")
    avoids: Unit | None = Field(None, description="Before saving: takes this out of the delegate's compute units.")
    weights: WeightFormatName | None = Field(None, description="The format of the learned weights in `modules`.")
    converted: Converted | None = None
    evidence: list[EvidenceSpec] = []
    examples: list[Example] = []

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, data: Any) -> Any:
        if isinstance(data, dict) and isinstance(data.get("cases"), dict):
            cases = {name: c if isinstance(c, dict) else {"when": c} for name, c in data["cases"].items()}
            return {**data, "cases": cases}
        return data

    @model_validator(mode="after")
    def _check_whole(self) -> RuleSpec:
        branches: list[Case | RuleSpec] = [*self.cases.values()] or [self]
        if self.is_guard:
            self._check_guard(branches)
        elif self.verdict not in (allowed := _VERDICTS_BY_SCOPE[self.scope]):
            hint = ", unless it has `before`" * (self.scope == "mil")
            raise ValueError(f"a {self.scope} rule's verdict is one of {', '.join(allowed)}{hint}")
        else:
            self._check_repairs(branches)
        matches = [self.match or branch.match for branch in branches]
        if self.scope in ("node", "mil") and not (self.ops or self.modules or self.is_guard or all(matches)):
            raise ValueError("missing key 'ops'; write ops: ['*'] for every op")
        if self.scope in ("partition", "state") and (self.ops or self.modules):
            raise ValueError(f"a {self.scope} rule takes no ops or modules")
        if any(matches) and self.scope not in ("node", "mil"):
            raise ValueError("only a node rule or a mil rule can have a `match`")
        if self.overrules and (self.scope != "mil" or self.is_guard):
            raise ValueError("`overrules` goes with `scope: mil`, and not with `before`")
        has_conditions = self.ops or self.when or self.cases or self.match or self.convert or self.replace
        if self.weights and (has_conditions or not self.modules or self.verdict != "repair"):
            raise ValueError("a rule with `weights` has `modules` and the verdict repair, and no ops or conditions")
        parts = [self, *branches]
        if any(part.assumes for part in parts) and not any(part.convert or part.replace for part in parts):
            raise ValueError("`assumes` goes with `replace` or `convert`")
        if any(part.fixed for part in parts) and (self.verdict == "repair" or not self.has_fix):
            raise ValueError("`fixed` goes with an optional conversion; a repair says what it does in `reason`")
        if self.avoids and (self.before != [SAVING] or any(case.before for case in self.cases.values())):
            raise ValueError(f"`avoids` goes with `scope: mil` and `before: {SAVING}`")
        if self.through and not any(matches):
            raise ValueError("`through` goes with `match`")
        for example in self.examples:
            for name in [*example.cases, *example.near]:
                if name not in self.cases:
                    raise ValueError(f"an example names the case {name!r}, but the cases are {list(self.cases)}")
        return self

    @property
    def _changes_call(self) -> bool:
        return bool(self.scale or self.widen or self.weights)

    def _repairs(self, branch: Case | RuleSpec) -> bool:
        in_parts = any(part.convert or part.replace or part.passes for part in (self, branch))
        return in_parts or self._changes_call or bool(self.avoids)

    def _check_repairs(self, branches: list[Case | RuleSpec]) -> None:
        parts = [self, *branches]
        if self.verdict == "repair" and not all(map(self._repairs, branches)):
            raise ValueError("a repair needs convert, replace or passes")
        if any(map(self._repairs, branches)) and (self.scope in ("state", "mil") or self.verdict == "decompose"):
            raise ValueError(
                "repairs do not go with scope state, with scope mil unless it has `before`, or with decompose"
            )
        if self.scope == "partition" and any(part.convert for part in parts):
            raise ValueError("a partition rule repairs with passes, not with convert")
        if self.scope != "node" and (self._changes_call or any(part.replace for part in parts)):
            raise ValueError("only a node rule can have replace, scale or widen")
        if any(part.passes and part.passes.spare for part in parts):
            raise ValueError("`spare` goes with `before`")

    def _check_guard(self, branches: list[Case | RuleSpec]) -> None:
        if self.scope != "mil" or self.modules:
            raise ValueError("`before` goes with `scope: mil`, and not with modules")
        if self._changes_call or any(part.convert for part in [self, *branches]):
            raise ValueError("with `before`, a rule repairs with replace or passes")
        for branch in branches:
            if not (points := branch.before or self.before):
                raise ValueError("a case lacks `before`, which another has")
            allowed = ("cpu",) if PARTITIONING in points else ("repair", "warn", "not_ane")
            if self.verdict not in allowed or (PARTITIONING in points and (len(points) > 1 or self._repairs(branch))):
                raise ValueError(
                    f"before {PARTITIONING} the verdict is cpu alone; "
                    f"before a pass or {SAVING}, repair or warn, or not_ane"
                )
            if SAVING in points and self.verdict == "repair" and not self._repairs(branch):
                raise ValueError(
                    f"before {SAVING} there is no pass to skip, so a repair needs replace, passes or avoids"
                )

    def devices_of(self, case: str | None) -> OnDevices:
        """Returns the devices on which both the rule and the given case apply."""
        parts = [self.applies, *([self.cases[case].applies] if case in self.cases else [])]
        both = {key: ",".join(filter(None, (getattr(part, key) for part in parts))) or None for key in ("chip", "os")}
        return OnDevices.model_construct(None, **both)

    @property
    def is_guard(self) -> bool:
        """Whether it is evaluated during the conversion to Core ML."""
        return bool(self.before or any(case.before for case in self.cases.values()))

    @property
    def has_fix(self) -> bool:
        """Whether it has a conversion that is applied only with `fix`."""
        parts: list[Case | RuleSpec] = [self, *self.cases.values()]
        waits = self.scale or self.widen or any(part.convert or part.replace or part.passes for part in parts)
        return self.needs_fix or (self.verdict != "repair" and bool(waits or self.avoids))


class CostSpec(Spec):
    """An estimate of an op's arithmetic. An op without one costs a FLOP for each element of its result."""

    ops: Names
    flops: Code


class TimeSpec(Spec):
    """An estimate of a MIL op's time on each backend, in microseconds. The expressions may name `flops`."""

    ops: Names
    when: Code | None = None
    ane: Code
    bnns: Code | None = Field(None, description="A CPU backend that is left out does not take the op.")
    classic_cpu: Code | None = None

    @model_validator(mode="after")
    def _check_cpu(self) -> TimeSpec:
        if self.bnns is None and self.classic_cpu is None:
            raise ValueError("missing key 'bnns' or 'classic_cpu'; every op has a time on the CPU")
        return self


Microseconds = Annotated[float, Field(ge=0, le=1e15)]


class ChargesSpec(Spec):
    """What Core ML adds to the ops' times when it picks their backends, in microseconds."""

    launch: dict[Backend, Microseconds] = Field(description="For each run of ops on this backend.")
    switch: Microseconds = Field(description="For each change of backend.")
    finish: dict[Backend, Microseconds] = Field(description="If the last op is on this backend.")


class LookThrough(Spec):
    """Ops that only forward their one computed operand, so that every `match` looks through them."""

    ops: Names
    when: Code | None = None


def _spelled(pattern: str, problem: str) -> AfterValidator:
    def check(name: str) -> str:
        if not re.fullmatch(pattern, name) or keyword.iskeyword(name):
            raise ValueError(problem)
        return name

    return AfterValidator(check)


GroupName = Annotated[
    str, _spelled("[A-Z][A-Z0-9_]*", "a group's or a pattern's name is in capitals, such as CONVOLUTIONS")
]
LetName = Annotated[str, _spelled("[a-z_][a-z0-9_]*", "a file's `let` has a name in lower case, such as is_scalar")]


class FileSpec(Spec):
    format: Literal[1, 2, 3] = Field(1, description="Write 3 in a new file.")
    target: Target | None = Field(None, description="The deployment target, such as iOS18.")
    include: Names = Field([], description="Paths or globs relative to this file, or names of bundled packs.")
    groups: dict[GroupName, Names] = Field({}, description="Lists of ops, for `ops`, patterns and expressions.")
    let: dict[LetName, Code] = Field({}, description="Expressions that any rule of this file may name.")
    patterns: dict[GroupName, Text] = Field({}, description="Parts of patterns, which a `match` in this file may name.")
    look_through: list[LookThrough] = []
    rules: list[RuleSpec] = []
    costs: list[CostSpec] = []
    times: list[TimeSpec] = []
    charges: ChargesSpec | None = None
