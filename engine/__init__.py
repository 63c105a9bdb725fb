"""Lower PyTorch models to Core ML through ExecuTorch, by declarative rules.

The names below are imported on first use, so that `engine rules` starts without torch.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from engine.process_settings import logging_disabled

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
    from engine.backend.executorch.pte_writer import to_executorch
    from engine.driver.pipeline.integration import export_llm, with_rules
    from engine.driver.pipeline.partitioner import RulesPartitioner
    from engine.errors import EngineError, LoweringError, RuleError
    from engine.graph.planning.plan import Plan
    from engine.language.rules.ruleset import RuleSet
    from engine.runtime.execution.simulator.backend import simulate

_MODULE_OF = {
    "EngineError": "engine.errors",
    "LoweringError": "engine.errors",
    "Plan": "engine.graph.planning.plan",
    "RuleError": "engine.errors",
    "RuleSet": "engine.language.rules.ruleset",
    "RulesPartitioner": "engine.driver.pipeline.partitioner",
    "explain": "engine.api",
    "export": "engine.api",
    "export_llm": "engine.driver.pipeline.integration",
    "extract": "engine.api",
    "interpret": "engine.api",
    "load_rules": "engine.api",
    "neural_engine": "engine.api",
    "run": "engine.api",
    "run_checks": "engine.api",
    "save_checks": "engine.api",
    "simulate": "engine.runtime.execution.simulator.backend",
    "to_executorch": "engine.backend.executorch.pte_writer",
    "verify": "engine.api",
    "with_rules": "engine.driver.pipeline.integration",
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
