"""Lower PyTorch models to Core ML through ExecuTorch, by declarative rules.

The names below are imported on first use, so that `engine rules` starts without torch.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from engine.process import logging_disabled

if TYPE_CHECKING:
    from engine.api import (
        explain,
        export,
        extract,
        interpret,
        load_rules,
        neural_engine,
        run,
        run_checks,
        save_checks,
        verify,
    )
    from engine.errors import EngineError, LoweringError, RuleError
    from engine.executorch.saving import to_executorch
    from engine.pipeline.integration import export_llm, with_rules
    from engine.pipeline.partitioner import RulesPartitioner
    from engine.planning.plan import Plan
    from engine.rules.ruleset import RuleSet
    from engine.runtime.simulator.backend import simulate

_MODULE_OF = {
    "EngineError": "engine.errors",
    "LoweringError": "engine.errors",
    "Plan": "engine.planning.plan",
    "RuleError": "engine.errors",
    "RuleSet": "engine.rules.ruleset",
    "RulesPartitioner": "engine.pipeline.partitioner",
    "explain": "engine.api",
    "export": "engine.api",
    "export_llm": "engine.pipeline.integration",
    "extract": "engine.api",
    "interpret": "engine.api",
    "load_rules": "engine.api",
    "neural_engine": "engine.api",
    "run": "engine.api",
    "run_checks": "engine.api",
    "save_checks": "engine.api",
    "simulate": "engine.runtime.simulator.backend",
    "to_executorch": "engine.executorch.saving",
    "verify": "engine.api",
    "with_rules": "engine.pipeline.integration",
}
__all__ = [
    "EngineError",
    "LoweringError",
    "Plan",
    "RuleError",
    "RuleSet",
    "RulesPartitioner",
    "explain",
    "export",
    "export_llm",
    "extract",
    "interpret",
    "load_rules",
    "neural_engine",
    "run",
    "run_checks",
    "save_checks",
    "simulate",
    "to_executorch",
    "verify",
    "with_rules",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'engine' has no attribute {name!r}")
    with logging_disabled():  # The libraries log a dozen notices as they are imported.
        return getattr(importlib.import_module(_MODULE_OF[name]), name)
