"""The outcome of `engine export`, as data and as a short summary. Imports no torch."""

from __future__ import annotations

import dataclasses
import math
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine.driver.export.manifest import MODEL, PREPROCESSOR, REPORT, TOKENIZER, Manifest, Prefill, TaskName
from engine.graph.planning.plan import Plan
from engine.graph.planning.plan_text import headline
from engine.runtime.verification.result import CompressionLoss, Verification
from engine.terminal import counted, plain, share, table

_MEANING = (
    "The Neural Engine share is a prediction, and the values are an interpreter's. Nothing ran on Apple hardware."
)
_FORWARD = f'Module(filePath: "{MODEL}"), then forward({{inputs}})'
_IN_AN_APP = {
    TaskName.text_generation: f'TextRunner(modelPath: "{MODEL}", tokenizerPath: "{TOKENIZER}")',
    TaskName.speech_to_text: f"{PREPROCESSOR} for the features, then Seq2SeqRunner on {MODEL}",
    TaskName.text_to_text: f'Module(filePath: "{MODEL}"), then encoder once and text_decoder for each token',
}
_SHOWN_KEYS = {"source", "task", "context", "prefill", "chunk", "tokenizer_problem", "files"}
_TO_TRY = {
    TaskName.speech_to_text: "--input speech.m4a",
    TaskName.question_answering: '--prompt "QUESTION" --pair "PASSAGE"',
}


@dataclass(frozen=True)
class Export:
    folder: Path
    manifest: Manifest
    # The size of model.pte in bytes.
    size: int
    plans: list[Plan]
    # By method: the share of its work that is predicted to run on the Neural Engine, from 0 to 1, if it is known.
    neural_engine_share: dict[str, float | None]
    # On inputs that the lowering never saw, against the published model with the weights that the file stores.
    conversion_snr_db: float
    verification: Verification
    notes: list[str] = dataclasses.field(default_factory=list)
    # On the same inputs, against the published model with its own weights. None if no weight is compressed.
    compression: CompressionLoss | None = None
    # The conversion's figure with the Neural Engine's simulated sums. None if no product is predicted there.
    neural_engine_snr_db: float | None = None

    @property
    def snr_db(self) -> float:
        """Against the published model."""
        return self.compression.snr_db if self.compression else self.conversion_snr_db

    def to_dict(self) -> dict[str, Any]:
        methods = [
            {
                "name": plan.method,
                "target": plan.target,
                "precision": plan.precision,
                **dataclasses.asdict(plan.summary),
                "neural_engine_share": self.neural_engine_share[plan.method],
            }
            for plan in self.plans
        ]
        with_sums = self.neural_engine_snr_db
        return {
            "output": str(self.folder),
            **self.manifest.model_dump(mode="json", include=_SHOWN_KEYS),
            "bytes": self.size,
            "methods": methods,
            "snr_db": self.snr_db if math.isfinite(self.snr_db) else None,
            "conversion_snr_db": self.conversion_snr_db if math.isfinite(self.conversion_snr_db) else None,
            "compression": self.compression and dataclasses.asdict(self.compression),
            "neural_engine_snr_db": with_sums if with_sums is not None and math.isfinite(with_sums) else None,
            "verification": self.verification.to_dict(),
            "notes": self.notes,
            "meaning": _MEANING,
        }

    def __str__(self) -> str:
        manifest, several = self.manifest, len(self.plans) > 1
        context = f", with a context of {counted(manifest.context, 'token')}" if manifest.context else ""
        shares = [
            f"{method} " * several + ("an unknown share" if part is None else share(part, 1))
            for method, part in self.neural_engine_share.items()
        ]
        with_sums = self.neural_engine_snr_db
        meaning = f"{_MEANING} The Neural Engine's activation tables are not simulated." if with_sums else _MEANING
        given = _TO_TRY.get(manifest.task, '--prompt "..."' if manifest.context else "--input picture.heic")
        in_an_app = _FORWARD.format(inputs=", ".join(manifest.inputs)) if manifest.inputs else _IN_AN_APP[manifest.task]
        if problem := manifest.tokenizer_problem:
            in_an_app = f"{_FORWARD.format(inputs='tokens, positions')}, with a tokenizer of your own: {problem}"
        against = "the published model" + " with the same compressed weights" * bool(self.compression)
        rows = [
            ["size", f"{self.size / 1e6:,.1f} MB in {MODEL}"],
            *(["" if number else "delegates", headline(plan)] for number, plan in enumerate(self.plans)),
            ["Neural Engine", f"{', '.join(shares)} of the work, predicted; {REPORT} has the reasons"],
            ["conversion", f"{self.conversion_snr_db:.1f} dB against {against}, on inputs that were not samples"],
            *([["", f"{with_sums:.1f} dB with the Neural Engine's simulated sums"]] if with_sums is not None else []),
            *([["compression", f"{self.compression}, on the same inputs"]] if self.compression else []),
            *self._prefill_rows(),
            ["try it", f"engine run {shlex.quote(str(self.folder))} {given}"],
            ["in an app", in_an_app],
        ]
        first = f"wrote {self.folder}: {manifest.source} for {manifest.task}{context}"
        return plain("\n".join([first, table(rows, "  "), *self.notes, meaning]))

    def _prefill_rows(self) -> list[list[str]]:
        if self.manifest.prefill is None or self.manifest.context is None:
            return []
        costs = {
            Prefill.chunked: f"up to {self.manifest.chunk} tokens a call, padded to one shape in Core ML",
            Prefill.token: f"one token a call, so up to {counted(self.manifest.context - 1, 'call')} for a prompt",
            Prefill.ranged: "one call for a prompt; its range of sizes keeps every call off the Neural Engine",
        }
        return [[f"--prefill {self.manifest.prefill}", costs[self.manifest.prefill]]]
