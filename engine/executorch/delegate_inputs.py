"""Records each delegate's inputs by running the whole program in torch on the samples and the probes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind

from engine.executorch.samples import Sample
from engine.facts.program import weights_of
from engine.numerics.probes import InputSource, Probes
from engine.planning.layout import Layout

NamedValues = dict[str, torch.Tensor]


class DelegateInputs:
    def __init__(
        self,
        layout: Layout,
        method: str,
        programs: Mapping[str, Any],
        samples: Sequence[Sample],
        make_probes: Callable[[list[list[Any]]], Probes],
    ) -> None:
        """`programs` are the edge programs with their real weights.

        They are captured now, before ExecuTorch removes some.
        """
        self._method, self._samples, self._make_probes = method, samples, make_probes
        self._probes: Probes | None = None
        self._recorded: dict[InputSource, list[NamedValues]] = {}
        # The buffers that earlier calls had written, before each of this method's samples.
        self._buffers: list[NamedValues] = []
        self._programs = {name: (p.graph_module, p.graph_signature, weights_of(p)) for name, p in programs.items()}
        # ExecuTorch renames a delegate's inputs but not its ops, so an input is identified by a consumer.
        self._names = {
            (reader.fx.name, reader.fx.all_input_nodes.index(value.fx)): value.fx.name
            for value in {value for partition in layout.partitions for value in partition.entering}
            for reader in value.readers
            if value.fx in reader.fx.all_input_nodes
        }

    @property
    def notes(self) -> list[str]:
        return self._probes.notes if self._probes else []

    def of(self, delegate: Any, source: InputSource) -> list[NamedValues]:
        """Returns the delegate's inputs and state for each call, under the delegate's own names."""
        names: dict[str, str] = {}
        # coremltools names a state after its buffer, and not after its placeholder.
        states = delegate.graph_signature.inputs_to_buffers
        for fx in delegate.graph.find_nodes(op="placeholder"):
            keys = [(user.name, user.all_input_nodes.index(fx)) for user in fx.users]
            names.update((states.get(fx.name, fx.name), self._names[key]) for key in keys if key in self._names)
        return [{own: values[name] for own, name in names.items() if name in values} for values in self._from(source)]

    def _from(self, source: InputSource) -> list[NamedValues]:
        if source not in self._recorded:
            self._recorded[source] = self._run_samples() if source is InputSource.SAMPLES else self._run_probes(source)
        return self._recorded[source]

    def _run_samples(self) -> list[NamedValues]:
        last = max((n for n, sample in enumerate(self._samples) if sample.method == self._method), default=-1)
        buffers: NamedValues = {}
        recorded = []
        for number, sample in enumerate(self._samples[: last + 1]):
            is_own, before = sample.method == self._method, dict(buffers)
            wanted = set(self._names.values()) if is_own else set()
            try:
                values = _run(*self._programs[sample.method], sample.inputs, wanted, buffers, writes=number < last)
            except Exception:  # An op may have no eager kernel, or refuse a made-up example. It may still lower.
                break
            recorded += [values] * is_own
            self._buffers += [before] * is_own
        return recorded

    def _run_probes(self, source: InputSource) -> list[NamedValues]:
        """Each probe starts from the state of the sample that it was made from, and leaves none behind."""
        if not (count := len(self._from(InputSource.SAMPLES))):
            return []
        own = [sample.inputs for sample in self._samples if sample.method == self._method]
        probes = self._probes = self._probes or self._make_probes(own[:count])
        wanted, buffers, recorded = set(self._names.values()), self._buffers[probes.loudest], []
        for inputs in probes.of(source):
            with contextlib.suppress(Exception):  # The model need not accept every probe.
                recorded.append(_run(*self._programs[self._method], inputs, wanted, buffers, writes=False))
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
