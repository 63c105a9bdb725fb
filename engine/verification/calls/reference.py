"""Which program a lowering is held to.

Eager bfloat16 is some 20 dB from what a deep model means, and would excuse any fault smaller than that. So a method
that was widened is held to the same model in float32.
"""

from __future__ import annotations

from typing import Any

import torch

from engine.rewriting.widening import widen
from engine.runtime.edge import has_bfloat16_inside
from engine.runtime.runner import Runner


def float32_reference(program: Any, runner: Runner, method: str) -> Any | None:
    """None where the lowering computes in the model's own dtypes."""
    if not has_bfloat16_inside(program) or runner.keeps_bfloat16(method):
        return None
    functional = program.run_decompositions({})
    widen(functional, torch.bfloat16)
    return functional
