"""The compile specs of each delegate. The first spec of a key wins, so specs are replaced and never appended."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import coremltools as ct
from executorch.backends.apple.coreml.compiler import CoreMLBackend
from executorch.backends.apple.coreml.compiler.coreml_preprocess import MULTIMETHOD_WEIGHT_SHARING_STRATEGY

from engine import torch_internals
from engine.backend.coreml import internals
from engine.errors import EngineError
from engine.graph.program import user_inputs
from engine.language.rules.versions import TARGETS

PRECISIONS = {"fp16": ct.precision.FLOAT16, "fp32": ct.precision.FLOAT32}
_BESIDE_THE_CPU = {
    "all": {"gpu", "neural_engine"},
    "cpu_and_ne": {"neural_engine"},
    "cpu_and_gpu": {"gpu"},
    "cpu_only": set(),
}
QUANTIZER_KEY = "op_linear_quantizer_config"
NO_SHARING = CoreMLBackend.generate_multimethod_weight_sharing_strategy_compile_spec(
    MULTIMETHOD_WEIGHT_SHARING_STRATEGY.DISABLED
)


def with_specs(given: Sequence[Any], *own: Any) -> list[Any]:
    """`own` take the place of the given specs that have their keys."""
    return [*own, *(spec for spec in given if all(spec.key != mine.key for mine in own))]


def specs_for(precision: str, compute_units: str = "all") -> list[Any]:
    if precision not in PRECISIONS:
        raise EngineError(f"precision is fp16 or fp32, not {precision!r}")
    if compute_units.upper() not in ct.ComputeUnit.__members__:
        raise EngineError(f"compute_units is all, cpu_and_ne, cpu_and_gpu or cpu_only, not {compute_units!r}")
    return CoreMLBackend.generate_compile_specs(
        ct.ComputeUnit[compute_units.upper()], compute_precision=PRECISIONS[precision]
    )


def enumerated_shapes_spec(program: Any, shapes: Mapping[str, list[list[int]]]) -> Any:
    try:
        return CoreMLBackend.generate_enumerated_shapes_compile_spec(program, dict(shapes))
    except (AssertionError, ValueError) as error:
        raise EngineError(f"--shapes: {error}") from None


def is_enumerated(specs: Sequence[Any]) -> bool:
    return CoreMLBackend.enumerated_shapes_from_compile_specs(specs) is not None


def enumerated_inputs(specs: Sequence[Any], program: Any) -> dict[int, list[list[int]]]:
    """Returns the enumerated shapes of the program's inputs, by position."""
    listed = CoreMLBackend.enumerated_shapes_from_compile_specs(specs)
    by_form = internals.enumerated_by_form(listed) if listed else {}
    forms = (tuple(map(str, getattr(fx.meta.get("val"), "shape", ()))) for fx in user_inputs(program))
    return {position: by_form[form] for position, form in enumerate(forms) if form in by_form}


def enumerate_inner_inputs(specs: list[Any], delegate: Any) -> None:
    """Lists the shapes of a delegate that reads values of an earlier one. The specs list only the model's inputs."""
    given = internals.enumerated_by_form(CoreMLBackend.enumerated_shapes_from_compile_specs(specs))
    examples = {fx.name: fx.meta["val"] for fx in delegate.graph.find_nodes(op="placeholder")}
    forms = {name: tuple(map(str, examples[name].shape)) for name in delegate.graph_signature.user_inputs}
    dynamic = {name: form for name, form in forms.items() if not all(map(str.isdigit, form))}
    if set(dynamic.values()) == set(given) or not dynamic:
        return
    shapes: dict[str, list[list[int]]] = {name: [] for name in dynamic}
    for turn in zip(*given.values(), strict=True):
        sizes = {
            text: size for form, shape in zip(given, turn, strict=True) for text, size in zip(form, shape, strict=True)
        }
        for name in dynamic:
            shapes[name].append(torch_internals.shape_where(examples[name], sizes))
    specs[:] = with_specs(specs, enumerated_shapes_spec(delegate, shapes))


def sharing_asked(specs: Sequence[Any]) -> bool | None:
    """Whether the user wants methods to share weights; None if the specs do not say."""
    return next((spec.value != NO_SHARING.value for spec in specs if spec.key == NO_SHARING.key), None)


def target_of(specs: Sequence[Any]) -> int | None:
    asked = CoreMLBackend.min_deployment_target_from_compile_specs(specs)
    target = next((ios for ios in TARGETS if internals.opset(ios) == asked), None)
    if asked is not None and target is None:
        raise EngineError(f"compile_specs ask for {asked.name}, but ExecuTorch needs iOS{TARGETS[0]} or later")
    return target


def precision_of(specs: Sequence[Any]) -> str:
    asked = CoreMLBackend.model_compute_precision_from_compile_specs(specs)
    return next(name for name, precision in PRECISIONS.items() if precision == asked)


def allows_neural_engine(specs: Sequence[Any]) -> bool:
    return "neural_engine" in _BESIDE_THE_CPU[compute_units_of(specs)]


def compute_units_of(specs: Sequence[Any]) -> str:
    # A spec that was read from a file holds a list of bytes.
    given = [replace(spec, value=bytes(spec.value)) for spec in specs]
    return CoreMLBackend.compute_unit_from_compile_specs(given).name.lower()


def compute_units_without(given: str, avoided: Collection[str]) -> str:
    left = _BESIDE_THE_CPU[given].difference(avoided)
    return next(name for name, units in _BESIDE_THE_CPU.items() if units == left)


def remove_compute_units(specs: list[Any], avoided: Collection[str]) -> None:
    """Takes the GPU or the Neural Engine out of a delegate's specs, which the runtime loads its model with."""
    given = compute_units_of(specs)
    if (name := compute_units_without(given, avoided)) != given:
        own = CoreMLBackend.generate_compute_unit_compile_spec(ct.ComputeUnit[name.upper()])
        specs[:] = with_specs(specs, own)


def passes_in(specs: Sequence[Any]) -> list[str]:
    return list(CoreMLBackend.pass_pipeline_from_compile_specs(specs).passes)


def delegate_specs(given: Sequence[Any], ios: int, skip: list[str], add: list[str]) -> list[Any]:
    own = [CoreMLBackend.generate_minimum_deployment_target_compile_spec(internals.opset(ios))]
    if skip or add:
        passes = [name for name in passes_in(given) if name not in skip] + add
        own.append(CoreMLBackend.generate_pass_pipeline_compile_spec(passes))
    return with_specs(given, *own)


def remove_skipped_passes(specs: list[Any], skipped: Sequence[str]) -> None:
    """Removes the passes that were always skipped from a converted delegate's specs, so that they record what ran."""
    listed = passes_in(specs)
    if never_run := [name for name in set(skipped) if 0 < listed.count(name) <= skipped.count(name)]:
        specs[:] = delegate_specs(specs, target_of(specs) or TARGETS[0], never_run, [])
