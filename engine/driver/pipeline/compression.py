"""Compresses the weights of a whole program, once for all its methods, before the first of them is rewritten."""

from __future__ import annotations

import copy
import gc
from collections.abc import Mapping, Sequence
from typing import Any

from executorch.exir import to_edge_transform_and_lower

from engine.backend.compression.format_selection import Compression, Compressor
from engine.backend.executorch.internals import Caller
from engine.backend.executorch.pte_writer import to_executorch
from engine.backend.executorch.samples import Sample, examples_of, read_samples
from engine.driver.pipeline.request import Request
from engine.graph.inputs.probes import InputSource, Probes

# The file that is finally made may differ from a trial's by its identifiers, and by float16 repairs for more samples.
_SPARE_BYTES, _SPARE_BYTES_A_NODE = 256, 16
# The search for ops to keep in float32 takes minutes on more nodes than this, so their trial leaves it bytes instead.
_MOST_NODES_SEARCHED, _SPARE_BYTES_AN_UNSEARCHED_NODE = 1000, 64


def compress(caller: Caller, request: Request, ios: int) -> Compression:
    asked, own = request.compression, request.calibration
    asked.require_target(ios)
    programs, calls = (own.programs, own.samples) if own else (caller.exported, request.samples)
    samples = read_samples(calls or [], programs)
    unsampled = {name: program for name, program in programs.items() if all(s.method != name for s in samples)}
    examples = examples_of(unsampled)
    samples += examples + (_probes(programs, examples) if asked.max_size else [])
    compressor = Compressor(asked, programs, samples, bool(calls or asked.max_size), ios)
    if not asked.max_size:
        return compressor.as_asked()
    nodes = sum(len(program.graph.nodes) for program in caller.exported.values())
    searches = nodes <= _MOST_NODES_SEARCHED
    spare = _SPARE_BYTES + nodes * (_SPARE_BYTES_A_NODE if searches else _SPARE_BYTES_AN_UNSEARCHED_NODE)

    def size_with(chosen: Compression) -> tuple[int, bool]:
        measured = _trial(caller, chosen, spare, searches)
        gc.collect()  # A lowering leaves several copies of the weights in reference cycles.
        return measured

    return compressor.to_size(asked.max_size, size_with)


def _probes(programs: Mapping[str, Any], examples: Sequence[Sample]) -> list[Sample]:
    """One example says little about which weights matter."""
    made = ((each.method, Probes(programs[each.method], [each.inputs], {})) for each in examples)
    sources = (InputSource.STAND_IN, InputSource.OTHER_IDS)
    return [Sample(method, inputs) for method, probes in made for source in sources for inputs in probes.of(source)]


def _trial(caller: Caller, compression: Compression, spare: int, searches: bool) -> tuple[int, bool]:
    """Lowers the program as the caller does. Returns the file's size, and whether it has just one delegate."""
    copies: dict[int, Any] = {}
    for each in (each for chain in caller.partitioners.values() for each in chain):
        copies[id(each)] = each.for_trial(compression, searches) if hasattr(each, "for_trial") else copy.copy(each)
    chains = {name: [copies[id(each)] for each in chain] for name, chain in caller.partitioners.items()}
    edge = to_edge_transform_and_lower(dict(caller.exported), partitioner=chains, **caller.keywords)
    delegates = sum(len(plan.partitions) for each in copies.values() for plan in getattr(each, "plans", ()))
    return len(to_executorch(edge).buffer) + spare, delegates == 1
