"""Records each delegate's inputs by running the whole program in torch on the sample calls, in order."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind

from engine.executorch.samples import Sample
from engine.facts.program import weights_of
from engine.planning.layout import Layout


class DelegateInputs:
    def __init__(self, layout: Layout, method: str, programs: Mapping[str, Any], samples: Sequence[Sample]) -> None:
        """`programs` are the edge programs with their real weights.

        They are captured now, before ExecuTorch removes some.
        """
        self._method, self._samples = method, samples
        self._programs = {name: (p.graph_module, p.graph_signature, weights_of(p)) for name, p in programs.items()}
        # ExecuTorch renames a delegate's inputs but not its ops, so an input is identified by a consumer.
        self._names = {
            (reader.fx.name, reader.fx.all_input_nodes.index(value.fx)): value.fx.name
            for value in {value for partition in layout.partitions for value in partition.entering}
            for reader in value.readers
            if value.fx in reader.fx.all_input_nodes
        }

    def of(self, delegate: Any) -> list[dict[str, torch.Tensor]]:
        """Returns the delegate's inputs and state for each call, under the delegate's own names."""
        names: dict[str, str] = {}
        # coremltools names a state after its buffer, and not after its placeholder.
        states = delegate.graph_signature.inputs_to_buffers
        for fx in delegate.graph.find_nodes(op="placeholder"):
            keys = [(user.name, user.all_input_nodes.index(fx)) for user in fx.users]
            names.update((states.get(fx.name, fx.name), self._names[key]) for key in keys if key in self._names)
        return [{own: values[name] for own, name in names.items() if name in values} for values in self._recorded]

    @functools.cached_property
    def _recorded(self) -> list[dict[str, torch.Tensor]]:
        last = max((n for n, sample in enumerate(self._samples) if sample.method == self._method), default=-1)
        buffers: dict[str, torch.Tensor] = {}
        recorded = []
        for number, sample in enumerate(self._samples[: last + 1]):
            wanted = set(self._names.values()) if sample.method == self._method else set()
            try:
                values = _run(*self._programs[sample.method], sample.inputs, wanted, buffers, writes=number < last)
            except Exception:  # An op may have no eager kernel, or refuse a made-up example. It may still lower.
                break
            recorded += [values] * (sample.method == self._method)
        return recorded


def _run(
    module: Any,
    signature: Any,
    weights: Mapping[str, Any],
    inputs: list[Any],
    wanted: Collection[str],
    buffers: dict[str, torch.Tensor],
    writes: bool,
) -> dict[str, torch.Tensor]:
    """Computes only the wanted values and, with `writes`, the buffers' new values."""
    outputs = zip(signature.output_specs, module.graph.output_node().args[0], strict=True)
    written = {spec.target: fx for spec, fx in outputs if writes and spec.kind == OutputKind.BUFFER_MUTATION}
    kept = {fx for fx in module.graph.nodes if fx.name in wanted} | set(written.values())
    # In reverse order, the first consumer found is the value's last use.
    needed, last_reads = set(kept), {}
    for fx in reversed(module.graph.nodes):
        if fx in needed:
            last_reads[fx] = [source for source in fx.all_input_nodes if source not in needed]
            needed.update(fx.all_input_nodes)

    given, walk = iter(inputs), torch.fx.Interpreter(module)
    for spec, fx in zip(signature.input_specs, module.graph.find_nodes(op="placeholder"), strict=True):
        stored = spec.kind != InputKind.USER_INPUT
        walk.env[fx] = buffers.get(spec.target, weights.get(spec.target)) if stored else next(given)
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        for fx in module.graph.nodes:
            if fx in needed and fx.op != "placeholder":
                walk.env[fx] = walk.run_node(fx)
                for source in last_reads[fx]:
                    del walk.env[source]
    buffers |= {name: walk.env[fx] for name, fx in written.items()}
    return {fx.name: walk.env[fx].detach() for fx in kept if torch.is_tensor(walk.env[fx])}
