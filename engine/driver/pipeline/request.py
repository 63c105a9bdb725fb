"""What one partitioner is asked to do."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from engine.backend.compression.format_selection import Compression, CompressionRequest
from engine.backend.coreml import specs
from engine.backend.executorch.settings import Settings
from engine.errors import EngineError
from engine.graph.planning.planner import Options
from engine.language.rules.versions import TARGETS
from engine.language.rules.weight_formats import parse_compression


@dataclass(frozen=True)
class CalibrationSet:
    """Programs that share their weights with those to lower, and are quicker to measure, with their calls."""

    programs: Mapping[str, Any]
    samples: list[Any]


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
    compression: CompressionRequest = field(default_factory=CompressionRequest)
    # Stands in for the program and its samples while weights are compressed.
    calibration: CalibrationSet | None = None
    # In a trial lowering for `max_size`: the compression to measure.
    decided: Compression | None = None


def compression_request(
    weights: str | None, max_size: int | str | None, settings: Settings, compile_specs: list[Any]
) -> CompressionRequest:
    request = CompressionRequest(
        *parse_compression(weights, max_size),
        settings.book(settings.target or TARGETS[-1]).weight_rules
        if any(r.spec.weights for r in settings.given)
        else (),
        specs.compute_units_of(compile_specs) == "cpu_and_ne",
    )
    if request and any(spec.key == specs.QUANTIZER_KEY for spec in compile_specs):
        raise EngineError("compile_specs ask for the backend's weight quantizer, so weights would be compressed twice")
    if settings.target:
        request.require_target(settings.target)
    return request
