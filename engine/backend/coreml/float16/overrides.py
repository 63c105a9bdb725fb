"""What the rules and the model's signature decide about a delegate's float16, before anything is measured."""

from __future__ import annotations

from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from typing import Any

from engine.backend.coreml import internals


@dataclass(frozen=True)
class RuleScale:
    rule: str
    node: str
    scale: float


@dataclass(frozen=True)
class Float16Overrides:
    """The float16 settings that rules give a delegate's nodes, by debug handle."""

    float32: Set[int] = frozenset()
    scales: Mapping[Any, RuleScale] = field(default_factory=dict)
    # Whether other methods use the same weights. They can be shared only if none is scaled.
    shares_weights: bool = False
    # The names of the delegate's outputs that the model itself returns.
    returned: Set[str] = frozenset()
    # The names of those that are float32 or float64 in torch.
    float32_outputs: Set[str] = frozenset()

    def scaled_results(self, function: Any) -> dict[Any, RuleScale]:
        """By each scaled node's MIL result: the value with its name, or else the last one built for it."""
        results = dict[Any, Any]()
        for op in function.operations if self.scales else ():
            handle, result = internals.debug_handle(op), op.outputs[0]
            if handle in self.scales and result.val is None and result.is_tensor_or_scalar_of("fp32"):
                is_settled = handle in results and results[handle].name == self.scales[handle].node
                results[handle] = results[handle] if is_settled else result
        return {result: self.scales[handle] for handle, result in results.items()}
