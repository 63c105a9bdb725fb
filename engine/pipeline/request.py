"""What one partitioner is asked to do."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from engine.executorch.settings import Settings
from engine.planning.planner import Options


@dataclass(frozen=True)
class Request:
    settings: Settings
    compile_specs: list[Any]
    options: Options
    trial: bool
    samples: list[Any] | None
    full_graph: bool
    # Whether to record, for each node, the rules that did not fire. Only explanations need them.
    explains: bool
