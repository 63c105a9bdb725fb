"""The outcome of `engine verify`, as data and as text."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any, Literal

from engine.language.rules.chips import SIMULATION
from engine.numerics.thresholds import LARGE_LOSS_DB, LARGE_LOSS_KL
from engine.terminal import counted, plain, share, table

MEANING = (
    "This is the meaning of the converted program, computed by a reference interpreter, not a run on Apple hardware."
)
SUMS_HELP = "A lowering with the rules scales such products. Give it samples like these inputs."
_LISTED_WARNINGS = _LISTED_LAYERS = _LISTED_TIES = 5


@dataclass(frozen=True)
class OutputComparison:
    call: str
    output: int
    passed: bool
    # The largest error; None when it is not a finite number or the shapes differ.
    error: float | None
    allowed: float
    problem: str
    snr_db: float | None = None
    # Elements that differ only because eager is within rounding of a threshold or a tie.
    near_ties: int = 0
    # For an output that looks like logits: the share of rows with the same argmax as eager.
    top1: float | None = None
    # "input" and "buffer" are values that the model mutates. `output` is then a position among the inputs or buffers.
    kind: Literal["output", "input", "buffer"] = "output"
    # None for an output that the model does not name.
    name: str | None = None
    # With the Neural Engine's simulated sums. None if no product is predicted there, or if it is not a finite number.
    neural_engine_snr_db: float | None = None


Cause = Literal[
    "rewrite",
    "converter",
    "pass",
    "float16 range",
    "float16 rounding",
    "Neural Engine sums",
    "quantization",
    "initial state",
    "state between methods",
    "outside Core ML",
    "unknown",
]


@dataclass(frozen=True)
class Culprit:
    cause: Cause
    detail: str
    node: str | None = None
    op: str | None = None
    source: str | None = None
    code: str | None = None
    pass_name: str | None = None


@dataclass(frozen=True)
class SumWarning:
    """The op that loses most to the Neural Engine's simulated sums, in a call that ordinary float16 gets right."""

    call: str
    node: str | None
    op: str | None
    source: str | None
    # The peak of its running sum, and whether that overflows. If not, its products are too small.
    reach: float
    certain: bool
    detail: str


@dataclass(frozen=True)
class Tie:
    """A node at which rounding made the lowered program choose otherwise than eager, in `flips` of its `choices`."""

    call: str
    node: str
    op: str
    source: str | None
    flips: int
    choices: int


@dataclass(frozen=True)
class LayerLoss:
    module: str
    # Its estimated share of the squared error that all compressed weights cause.
    share: float


@dataclass(frozen=True)
class CompressionLoss:
    """The lowered model against the float one, on the samples or the example."""

    # Of the worst output.
    snr_db: float
    # For a language model: the mean over tokens, in nats, and the share of tokens whose likeliest next one is the same.
    kl_divergence: float | None
    top1: float | None
    # The costliest comes first.
    layers: list[LayerLoss]

    @property
    def is_large(self) -> bool:
        return self.snr_db < LARGE_LOSS_DB or (self.kl_divergence or 0) > LARGE_LOSS_KL

    def __str__(self) -> str:
        text = f"{self.snr_db:.1f} dB against the float model"
        if self.kl_divergence is not None and self.top1 is not None:
            text += f", KL divergence {self.kl_divergence:.3g}, top-1 agreement {share(self.top1, 1)}"
        return text


@dataclass
class Verification:
    precision: str
    delegates: int
    outputs: list[OutputComparison] = field(default_factory=list)
    # What is known to fail at run time whatever the values.
    faults: list[str] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    culprit: Culprit | None = None
    notes: list[str] = field(default_factory=list)
    warnings: list[SumWarning] = field(default_factory=list)
    # None if no weight is compressed, or the float model is not known.
    compression: CompressionLoss | None = None
    # The limits on the compression's loss that were asked for and not met.
    exceeded: list[str] = field(default_factory=list)
    ties: list[Tie] = field(default_factory=list)
    # The number of ops that were also run with the Neural Engine's sums.
    simulated_products: int = 0

    @property
    def status(self) -> Literal["passed", "failed", "not checked"]:
        if self.faults or self.exceeded or not all(output.passed for output in self.outputs):
            return "failed"
        return "not checked" if self.not_checked else "passed"

    @property
    def passed(self) -> bool:
        return self.status == "passed"

    def __bool__(self) -> bool:
        return self.passed

    def to_dict(self) -> dict[str, Any]:
        return {"status": self.status, "passed": self.passed, **dataclasses.asdict(self), "meaning": MEANING}

    def __str__(self) -> str:
        return describe_verification(self)


def describe_verification(report: Verification) -> str:
    calls = len({output.call for output in report.outputs})
    lines = [
        f"{report.status}: {counted(report.delegates, 'delegate')} at {report.precision}, "
        f"{counted(calls, 'call')} against eager"
    ]
    if (loss := report.compression) and loss.is_large:
        lines[0] += f"; warning: compression loses much, {loss}"
    lines += [output_table(report.outputs)] * bool(report.outputs)
    lines += [f"fault: {fault}" for fault in report.faults] + [f"not checked: {text}" for text in report.not_checked]
    if culprit := report.culprit:
        lines.append(f"culprit: {culprit.cause}" + (f", at {culprit.node} ({culprit.op})" if culprit.node else ""))
        lines += [f"  {mark} {text}" for mark, text in (("-->", culprit.source), (" | ", culprit.code)) if text]
        lines += [f"  {culprit.detail}"] + [f"  {SUMS_HELP}"] * (culprit.cause == "Neural Engine sums")
    lines += _describe_ties(report.ties)
    lines += _describe_compression(report.compression) + [f"over the limit: {text}" for text in report.exceeded]
    lines += _describe_warnings(report.warnings) + report.notes
    if report.simulated_products:
        products = counted(report.simulated_products, "product")
        lines.append(f'"ANE dB" is for the {products} predicted on the Neural Engine. {SIMULATION}')
    return plain("\n".join([*lines, MEANING]))


def output_table(outputs: list[OutputComparison]) -> str:
    head, rows = ["call", "output", "error", "allowed", "dB", "ANE dB", "top-1", ""], list(map(_row, outputs))
    shown = [n for n in range(len(head)) if any(row[n] for row in rows)]
    return table([[row[n] for n in shown] for row in (head, *rows)], "  ")


def _describe_compression(loss: CompressionLoss | None) -> list[str]:
    if loss is None:
        return []
    rows = [[share(layer.share, 1), layer.module] for layer in loss.layers[:_LISTED_LAYERS]]
    layers = ["  the layers that cost most, by estimate:", table(rows, "    ")] if rows else []
    return [f"compression: {loss}. The table above judges only the conversion.", *layers]


def _describe_ties(ties: list[Tie]) -> list[str]:
    lines = []
    for tie in ties[:_LISTED_TIES]:
        flips = f"rounding flips {tie.flips:,} of {counted(tie.choices, 'choice')}"
        lines.append(f"tie: {tie.call}, at {tie.node} ({tie.op}): {flips}")
        lines += [f"  --> {tie.source}"] * bool(tie.source)
    if more := ties[_LISTED_TIES:]:
        lines.append(f"tie: {counted(sum(tie.flips for tie in more), 'more flip')}, which --format json lists")
    return lines + ["  Either side of a tie is right, so eager took the lowered program's from there on."] * bool(ties)


def _describe_warnings(warnings: list[SumWarning]) -> list[str]:
    lines = []
    for warning in warnings[:_LISTED_WARNINGS]:
        lines.append(f"warning: {warning.call}, at {warning.node} ({warning.op}): {warning.detail}")
        lines += [f"  --> {warning.source}"] * bool(warning.source)
    if more := warnings[_LISTED_WARNINGS:]:
        lines.append(f"warning: the same applies to {counted(len(more), 'more op')}")
    return lines + [f"  {SUMS_HELP}"] * bool(warnings)


def _row(output: OutputComparison) -> list[str]:
    ties = f": {output.near_ties:,} differ, where eager is within rounding of a threshold or a tie"
    return [
        output.call,
        plain(f"{output.kind} " * (output.kind != "output") + output.name) if output.name else str(output.output),
        "-" if output.error is None else f"{output.error:.3g}",
        f"{output.allowed:.3g}",
        "-" if output.snr_db is None else f"{output.snr_db:.1f}",
        "" if output.neural_engine_snr_db is None else f"{output.neural_engine_snr_db:.1f}",
        "" if output.top1 is None else share(output.top1, 1),
        "ok" + ties * bool(output.near_ties) if output.passed else f"MISS: {output.problem}",
    ]
