"""What a plan records. Plain data; schema/plan.schema.json is generated from it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from engine.language.rules.format import Grade, Verdict
from engine.language.rules.rulebook import Kind

PLAN_FORMAT: Literal[1] = 1
Placement = Literal["coreml", "cpu"]

# The ids of findings that come from the engine's own trials and measurements, not from a rule file.
TRIAL = "trial-conversion"
PASS_CRASH = "mil-pass-crash"
PASS_CHANGES_VALUES = "mil-pass-changes-values"
FLOAT16_RANGE = "float16-range"
FLOAT16_ERROR = "float16-error"
ANE_SUMS = "ane-sums"
MEASURED = (FLOAT16_RANGE, FLOAT16_ERROR, ANE_SUMS)
FLOAT32_WORK = "float32-share"
NO_KERNEL = "no-portable-kernel"
DELEGATE_SIZE = "delegate-size"
MODEL_TOO_LARGE = "ane-model-size"
IGNORABLE = (NO_KERNEL, DELEGATE_SIZE, MODEL_TOO_LARGE, FLOAT32_WORK, *MEASURED)
BUILT_IN = (*IGNORABLE, TRIAL, PASS_CRASH, PASS_CHANGES_VALUES)


@dataclass(frozen=True)
class Evidence:
    grade: Grade
    source: str | None = None


@dataclass(frozen=True)
class Finding:
    rule: str
    case: str | None
    verdict: Verdict
    reason: str
    help: str | None = None
    evidence: list[Evidence] = field(default_factory=list)
    # The values that the condition read, keyed by the expression that read them.
    values: dict[str, str] = field(default_factory=dict)
    # The rule's file and line.
    place: str | None = None
    # The node that led to this finding, by its place outside Core ML or by its rescale.
    cause: str | None = None
    # The op that the finding was made for, if the node is one of its pieces.
    decomposed_from: str | None = None
    # For a finding from a trial conversion or a measurement: a rule that would predict it.
    draft: dict[str, Any] | None = None
    # For a rule's repair that only float16 needs: what it does.
    for_float16: Literal["rewritten", "rescaled"] | None = None
    kind: Kind = "fired"
    # For a repair that scales a value: the factor.
    scale: float | None = None

    @property
    def rescales(self) -> bool:
        return self.for_float16 == "rescaled" or (self.rule, self.verdict) == (FLOAT16_RANGE, "repair")

    @property
    def follows_rescale(self) -> bool:
        """Whether the node is rescaled only along with another, where a peak was measured or a rule fired."""
        return self.rescales and not (self.draft or self.place)


@dataclass(frozen=True)
class QuietRule:
    rule: str
    condition: str
    values: dict[str, str]
    # If it nearly fired: its last clause, which alone was false, or the part of its pattern that was missing.
    lacks: str | None = None


@dataclass
class NodePlan:
    name: str
    op: str
    placement: Placement
    partition: int | None
    module: str
    # The model's own file and line, and the text of that line.
    source: str | None
    code: str | None
    flops: int
    # The nodes whose results it reads.
    inputs: list[str]
    findings: list[Finding]
    # The torch function that the model called, which may have become several nodes.
    function: str | None = None

    @property
    def refusals(self) -> list[Finding]:
        """The findings that keep it outside Core ML."""
        whole = (f for f in self.findings if f.verdict == "decompose" and not f.decomposed_from)
        return [*(f for f in self.findings if f.verdict == "cpu"), *whole] if self.placement == "cpu" else []


@dataclass(frozen=True)
class Float16Headroom:
    """The value of a delegate that comes nearest to overflowing, on the samples and the probes."""

    # How many times larger it may become.
    times: float
    # Its largest magnitude, after any rescale, and the magnitude at which it overflows.
    peak: float
    limit: float
    node: str | None = None
    # How many times larger the method's float inputs may become, up to the loud probe's 8. A value can grow much faster
    # than they do. None if there are no such inputs, or if the delegate did not run on that probe.
    input_times: float | None = None


@dataclass(frozen=True)
class Float16Accuracy:
    """A delegate's worst signal to noise against float32, on its samples."""

    snr_db: float
    # With the Neural Engine's sums, which is a simulation.
    neural_engine_snr_db: float


@dataclass
class PartitionPlan:
    id: int
    nodes: list[str]
    inputs: list[str]
    outputs: list[str]
    skipped_passes: list[str]
    added_passes: list[str]
    # None if the delegate is not float16, or was not measured.
    float16_room: Float16Headroom | None = None
    # None also if it may not use the Neural Engine, or has too little work for it.
    float16_accuracy: Float16Accuracy | None = None


@dataclass(frozen=True)
class StoredWeight:
    """A large constant of a delegate, as the file holds it."""

    # The module and the node that read it.
    module: str
    node: str | None
    shape: list[int]
    # In words, such as "int4 in blocks of 32".
    format: str
    # The bits of each element, and all its bytes, with scales and palettes.
    bits: int
    bytes: int
    # What the format is expected to do to the Neural Engine.
    neural_engine: str
    # The modules, or else the nodes, that read the same stored copy.
    also_read_by: list[str] = field(default_factory=list)
    # Of its stored bytes, so that two listings of one weight can be told from two weights.
    checksum: int | None = None
    # If the methods share weights: its delegate's number. Those of one number hold equal weights only once.
    shared_in: int | None = None


@dataclass
class StateUse:
    node: str
    op: str
    role: Literal["reads", "writes", "reads the new value"]
    placement: Placement
    partition: int | None


@dataclass
class StatePlan:
    name: str
    # "coreml" is Core ML state; "cpu" is a buffer of the ExecuTorch program.
    placement: Placement
    partition: int | None
    reason: str
    uses: list[StateUse]
    findings: list[Finding]


@dataclass(frozen=True)
class Summary:
    delegates: int
    ops: int
    ops_in_coreml: int
    flops: int
    flops_in_coreml: int


@dataclass
class PlanRecord:
    format: Literal[1]
    target: str
    precision: str
    partitions: list[PartitionPlan]
    nodes: list[NodePlan]
    method: str = "forward"
    state: list[StatePlan] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    weights: list[StoredWeight] = field(default_factory=list)
    # The format that `max_size` chose for each weight, by the weight's name in the model.
    chosen_formats: dict[str, str] = field(default_factory=dict)

    @property
    def summary(self) -> Summary:
        inside = [node for node in self.nodes if node.placement == "coreml"]
        total, kept = (sum(node.flops for node in nodes) for nodes in (self.nodes, inside))
        return Summary(len(self.partitions), len(self.nodes), len(inside), total, kept)
