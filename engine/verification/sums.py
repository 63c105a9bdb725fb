"""Warns of sums that fit float16, and so pass in the interpreter, but not the Neural Engine's accumulator."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from engine.coreml import specs
from engine.coreml.float16.sums import SumTracker
from engine.coreml.language import LANGUAGE
from engine.rules.chips import ACCUMULATOR
from engine.rules.loading import bundled_definitions
from engine.runtime.delegates import SavedDelegate
from engine.verification.diagnosis.float16 import blame_op
from engine.verification.result import SumWarning


class SumWarnings:
    def __init__(self, delegates: list[SavedDelegate]) -> None:
        # A finished file comes with no rules.
        groups = bundled_definitions().definitions_for(bundled=True)
        self._sums = SumTracker(lambda name: groups.resolve(name, LANGUAGE.resolve), ACCUMULATOR.limit)
        allowed = [delegate for delegate in delegates if specs.allows_neural_engine(delegate.compile_specs)]
        self._delegates = {delegate.saved.function: delegate for delegate in allowed}
        self._warned: set[Any] = set()

    def __call__(self, op: Any, arguments: dict[str, Any], results: list[Tensor]) -> None:
        if op.enclosing_block in self._delegates and op not in self._warned and _is_float16(op):
            self._sums(op, arguments, results)

    def new_warnings(self, call: str) -> Iterator[SumWarning]:
        """Yields the new warnings. Each op is reported once, for the first call on which it reaches the limit."""
        for op, sum_peak in self._sums.reached.items():
            if op not in self._warned:
                self._warned.add(op)
                at = blame_op(self._delegates[op.enclosing_block], op, "float16 range", "")
                certain = sum_peak.at_least >= ACCUMULATOR.limit
                peak = sum_peak.at_least if certain else sum_peak.at_most
                yield SumWarning(call, at.node, at.op, at.source, peak, certain, str(sum_peak))


def _is_float16(op: Any) -> bool:
    return bool(op.outputs) and op.outputs[0].is_tensor_or_scalar_of("fp16")
