"""Finds the ops between a signal's power and its log, as in a log-mel front end.

From quiet speech to full scale, a power spans more than float16 can hold, so no one scale fits it.
"""

from __future__ import annotations

from typing import Any

from engine.backend.coreml.float16.scales import float_operands, is_stored
from engine.backend.coreml.float16.survey import Survey, kind_of
from engine.graph.op_groups import ops_in_group
from engine.numerics.dtypes import FLOAT16_MAX
from engine.numerics.thresholds import ATTENUATION, LEAST_HEADROOM, PROMISED_HEADROOM

# From the amplified probe to the attenuated one, a value that follows the square of the input falls by more than this.
_FASTER_THAN_THE_INPUT = (ATTENUATION / PROMISED_HEADROOM) ** 1.5
# Below this, float16 has lost most of its digits.
_NEARLY_UNDERFLOWED = 2.0**-17


class PowerChains:
    def __init__(self, function: Any) -> None:
        self._order = {op: position for position, op in enumerate(function.operations)}
        chains = {op: self._leading_to(op) for op in function.operations if kind_of(op) in ops_in_group("MIL_LOGS")}
        # For each log that a power may reach, the ops on the way.
        self.candidates = {log: ops for log, ops in chains.items() if any(map(self._is_power, ops))}

    def beyond_float16(self, attenuated: Survey, amplified: Survey, full_scale: Survey) -> list[Any]:
        """Returns the ops of each chain that underflows when attenuated or overflows at full scale, with its log."""
        found: list[Any] = []
        for log, ops in self.candidates.items():
            powers: dict[Any, Any] = {}
            for op, result in ((each, result) for each in ops for result in each.outputs):
                falls = attenuated.peaks.get(result, 0) < _FASTER_THAN_THE_INPUT * amplified.peaks.get(result, 0)
                powers |= {result: op} if falls or not powers.keys().isdisjoint(float_operands(op)) else {}
            underflows = attenuated.smallest.get(float_operands(log)[0], 1) < _NEARLY_UNDERFLOWED
            overflows = any(full_scale.peaks.get(result, 0) * LEAST_HEADROOM > FLOAT16_MAX for result in powers)
            found += [*powers.values(), log] if powers and (underflows or overflows) else []
        return list(dict.fromkeys(found))

    def _leading_to(self, log: Any) -> list[Any]:
        """Returns, in order, the ops before the log whose results grow and shrink with their operands."""
        names = ("MIL_SCALE_PRESERVING", "MIL_SCALE_PRODUCTS", "MIL_SCALE_QUOTIENTS", "MIL_POWERS")
        passing, reached, pending = frozenset().union(*map(ops_in_group, names)), set[Any](), [log]
        while pending:
            producers = {variable.op for variable in float_operands(pending.pop())} - reached
            passed = [op for op in producers if op in self._order and kind_of(op) in passing]
            reached.update(passed)
            pending += passed
        return sorted(reached, key=self._order.__getitem__)

    def _is_power(self, op: Any) -> bool:
        is_product = kind_of(op) in ops_in_group("MIL_SCALE_PRODUCTS") and not any(map(is_stored, float_operands(op)))
        return is_product or kind_of(op) in ops_in_group("MIL_POWERS")
