"""One lowering of a whole program: what its methods and their partitioners must agree on."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from engine.backend.coreml import specs
from engine.backend.executorch.internals import Caller, keep_needed_copies, restore_ranges
from engine.backend.executorch.refusals import require_copies
from engine.backend.executorch.samples import Sample, examples_of, read_samples
from engine.backend.executorch.settings import Settings
from engine.driver.pipeline.compression import compress
from engine.driver.pipeline.method import MethodStages
from engine.driver.pipeline.request import Request
from engine.driver.pipeline.selftest import check_libraries
from engine.driver.pipeline.target import STATEFUL_TARGET, choose_target
from engine.errors import EngineError, near_matches
from engine.graph.evaluation.example_values import ExampleValues
from engine.graph.facts.finite_masks import large_inputs
from engine.graph.facts.integer_bounds import integer_inputs
from engine.graph.input_writes import shared_buffers
from engine.graph.program import user_inputs
from engine.language.rules.compiled_rule import module_matches
from engine.language.rules.rulebook import Rulebook

_SHARED_BUFFERS = (
    "This method shares a buffer with another. Make the file with `engine lower` or engine.to_executorch(). Only two "
    "loaders can run it: Python's Runtime, and the C++ Module with share_memory_arenas. Load every method before "
    "running one. Swift, Objective-C, the LLM and speech runners and bundled programs give each method its own copy "
    "of the buffer, and so give wrong results without an error; for those, export a single method."
)
_PRIVATE_BUFFERS = (
    "This method keeps a buffer outside Core ML. Make the file with `engine lower` or engine.to_executorch(). After a "
    "plain edge.to_executorch(), the other methods overwrite the buffer in Python's Runtime, and in a C++ Module with "
    "share_memory_arenas."
)
_STATE_NEEDS_SDK = "Core ML state needs ExecuTorch's runtime built with the Xcode 16 SDK or a later one."
_SAMPLES_FOR_REWRITES = 3


class ProgramStages:
    def __init__(self, caller: Caller, requests: Sequence[tuple[str, Request]]) -> None:
        """`requests` pairs each method with each of our partitioners that it was given."""
        check_libraries()
        keep_needed_copies()
        for name, _ in requests:
            require_copies(caller.exported[name])
        shared = shared_buffers(caller.exported)
        ios = choose_target(caller.exported, requests)
        self.methods: list[MethodStages] = []
        self._samples: dict[MethodStages, list[Sample]] = {}
        for name, request in requests:
            samples = read_samples(request.samples, caller.exported) if request.samples else []
            examples = _example_values(name, caller.exported[name], samples)
            self.methods.append(MethodStages(name, request, request.settings.target or ios, shared[name], examples))
            self._samples[self.methods[-1]] = samples
        for method in self.methods:
            calls = [*examples_of(caller.exported), *self._samples[method]]
            inputs = [call.inputs for call in calls if call.method == method.name]
            method.large_inputs, method.integer_inputs = large_inputs(inputs), integer_inputs(inputs)
        self._exported = [weakref.ref(program) for program in caller.exported.values()]
        names_modules = any(rule.spec.modules for m in self.methods for rule in m.request.settings.rules_at(m.ios))
        self._modules = _module_paths(caller.exported.values()) if names_modules else set()
        self._steps_taken: set[tuple[MethodStages, str]] = set()

    def compress_weights(self, caller: Caller) -> None:
        """The first partitioner that asks for compression decides it for all methods, since they may share weights."""
        if (asking := next((method for method in self.methods if method.request.compression), None)) is None:
            return
        if not caller.keywords:
            raise EngineError("weights can be compressed only under to_edge_transform_and_lower")
        compression = asking.request.decided or compress(caller, asking.request, asking.ios)
        for method in (method for method in self.methods if method.request.compression):
            method.compressed, method.compression = compression.by_name(caller.exported[method.name]), compression

    def next_step(self, caller: Caller, settings: Settings, step: str) -> MethodStages | None:
        """The method for which ExecuTorch is calling the partitioner. None if the call is from another lowering."""
        if [id(program()) for program in self._exported] != list(map(id, caller.exported.values())):
            return None
        for method in self.of(settings):
            if method.name == caller.method and (method, step) not in self._steps_taken:
                self._steps_taken.add((method, step))
                return method
        return None

    def of(self, settings: Settings) -> list[MethodStages]:
        return [method for method in self.methods if method.request.settings is settings]

    def plan_and_tag(self, method: MethodStages, program: Any, caller: Caller) -> None:
        own = examples_of({method.name: caller.exported[method.name]})
        restore_ranges(program, caller.exported[method.name])
        method.plan_and_tag(program, caller, self._samples.get(method) or own)
        method.add_notes(_unmatched_modules(method.request.settings.book(method.ios), self._modules))
        method.add_notes([_SHARED_BUFFERS] * bool(method.shared))
        in_coreml = {state.partition is not None for state in method.plan.state} if method.plan else set()
        method.add_notes([_PRIVATE_BUFFERS] * (False in in_coreml and len(caller.exported) > 1 and not method.shared))
        method.add_notes([_STATE_NEEDS_SDK] * (True in in_coreml))
        # ExecuTorch converts all methods' first partitioners together, then their second ones.
        together = [
            other for other in self.methods if self._position_in_chain(other) == self._position_in_chain(method)
        ]
        if all(other.plan for other in together):
            _settle_sharing(together)

    def _position_in_chain(self, method: MethodStages) -> int:
        return [other for other in self.methods if other.name == method.name].index(method)


def _settle_sharing(methods: list[MethodStages]) -> None:
    """Turns weight sharing off where it would fail or raise the target. ExecuTorch reads the specs only later."""
    counts = [len(method.delegate_specs) for method in methods if method.delegate_specs]
    asked = {specs.sharing_asked(method.request.compile_specs) for method in methods} - {None}
    alike, new_enough = len(set(counts)) == 1, methods[0].ios >= STATEFUL_TARGET
    if len(counts) < 2 or (all(asked) if asked else alike and new_enough):
        return
    why = f"sharing needs iOS{STATEFUL_TARGET}" if alike else "their numbers of delegates differ"
    for method in methods:
        for own in method.delegate_specs:
            own[:] = specs.with_specs(own, specs.NO_SHARING)
        method.add_notes([] if asked else [f"The methods do not share weights: {why}."])


def _example_values(method: str, program: Any, samples: Sequence[Sample]) -> ExampleValues:
    """The calls that a method's rewrites are compared on."""
    calls = [("the example's values", example) for example in examples_of({method: program})]
    own = [(f"the values of samples[{n}]", sample) for n, sample in enumerate(samples) if sample.method == method]
    names = [fx.name for fx in user_inputs(program)]
    chosen = calls + own[:_SAMPLES_FOR_REWRITES]
    return ExampleValues({label: dict(zip(names, call.inputs, strict=False)) for label, call in chosen})


def _module_paths(programs: Iterable[Any]) -> set[str]:
    graphs = [m.graph for program in programs for m in program.graph_module.modules() if hasattr(m, "graph")]
    stacks = (fx.meta.get("nn_module_stack") or {} for graph in graphs for fx in graph.nodes)
    return {path for stack in stacks for path, _ in stack.values()}


def _unmatched_modules(book: Rulebook, paths: set[str]) -> list[str]:
    return [
        f"Rule {rule.id} ({rule.place}): {pattern!r} matches no module{near_matches(pattern, paths - {''}) or '.'}"
        for rule in dict.fromkeys(compiled.rule for compiled in book.compiled)
        for pattern in rule.spec.modules
        if not any(module_matches(path, pattern) for path in paths)
    ]
