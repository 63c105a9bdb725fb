"""Records each delegate's inputs by running the whole program in torch on the samples and the probes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind

from engine.backend.executorch.samples import Sample
from engine.errors import first_line
from engine.graph.evaluation.eager import EagerInterpreter
from engine.graph.inputs.probes import InputSource, Probes
from engine.graph.planning.layout import Layout
from engine.graph.program import weights_of

NamedValues = dict[str, torch.Tensor]
# A buffer that holds less than this is taken to be a mask.
_MASK_FILL = -1e8


@dataclass(frozen=True)
class _OwnCall:
    sample: Sample
    # The buffers that earlier calls had written.
    buffers: NamedValues
    # Whether torch failed on a part of it.
    failed: bool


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
        self._own: list[_OwnCall] = []
        # What torch failed on, with the first error for each source.
        self._failures: dict[InputSource, tuple[list[str], str]] = {}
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
        failures = [
            f"Torch fails on {', '.join(dict.fromkeys(calls))} ({error}), so the ops from there on were not "
            "measured on those inputs."
            for calls, error in self._failures.values()
        ]
        return failures + (self._probes.notes if self._probes else [])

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
            values, error = _run(*self._programs[sample.method], sample.inputs, wanted, buffers, writes=number < last)
            self._note(InputSource.SAMPLES, sample.label, error)
            if is_own:
                recorded.append(values)
                self._own.append(_OwnCall(sample, before, bool(error)))
        return recorded

    def _run_probes(self, source: InputSource) -> list[NamedValues]:
        """Each probe starts from the state of the sample that it was made from, and leaves none behind."""
        if not self._from(InputSource.SAMPLES):
            return []
        probes = self._probes = self._probes or self._probes_of_a_valid_call()
        wanted, buffers, recorded = set(self._names.values()), self._own[probes.largest_call].buffers, []
        for inputs in probes.of(source):
            values, error = _run(*self._programs[self._method], inputs, wanted, buffers, writes=False)
            self._note(source, source.value, error)
            recorded.append(values)
        return recorded

    def _probes_of_a_valid_call(self) -> Probes:
        """A sample that the model refuses, as for an id past its vocabulary, would spoil every probe made from it."""
        self._own = [call for call in self._own if not call.failed] or self._own
        program = self._programs[self._method]
        results = {fx.name for fx in program[0].graph.output_node().all_input_nodes}
        while True:
            probes = self._make_probes([call.sample.inputs for call in self._own])
            call = self._own[probes.largest_call]
            if len(self._own) == 1 or not _run(*program, call.sample.inputs, results, call.buffers, writes=False)[1]:
                return probes
            del self._own[probes.largest_call]

    def _note(self, source: InputSource, call: str, error: str | None) -> None:
        if error:
            self._failures.setdefault(source, ([], error))[0].append(call)


def buffer_peaks(programs: Mapping[str, Any], samples: Sequence[Sample]) -> dict[str, float]:
    """Returns the largest magnitude that the samples write to each float buffer. A mask's value is not counted."""
    buffers: NamedValues = {}
    peaks: dict[str, float] = {}
    for sample in samples:
        program = programs[sample.method]
        # A failure is told of when the delegates' inputs are recorded.
        _run(
            program.graph_module, program.graph_signature, weights_of(program), sample.inputs, (), buffers, writes=True
        )
        for name, value in buffers.items():
            if value.is_floating_point() and value.numel():
                counted = torch.where(value.isfinite() & (value > _MASK_FILL), value, 0)
                peaks[name] = max(peaks.get(name, 0.0), float(counted.abs().max()))
    return peaks


def _run(
    module: Any,
    signature: Any,
    weights: Mapping[str, Any],
    inputs: list[Any],
    wanted: Collection[str],
    buffers: NamedValues,
    writes: bool,
) -> tuple[NamedValues, str | None]:
    """Computes only the wanted values and, with `writes`, the buffers' new values.

    If an op fails, this returns its error, and all the values that do not depend on it.
    """
    outputs = zip(signature.output_specs, module.graph.output_node().args[0], strict=True)
    written = {spec.target: fx for spec, fx in outputs if writes and spec.kind == OutputKind.BUFFER_MUTATION}
    kept = {fx for fx in module.graph.nodes if fx.name in wanted} | set(written.values())
    fed, given = iter(inputs), {}
    for spec, fx in zip(signature.input_specs, module.graph.find_nodes(op="placeholder"), strict=True):
        stored = spec.kind != InputKind.USER_INPUT
        given[fx] = buffers.get(spec.target, weights.get(spec.target)) if stored else next(fed)
    # An op may have no eager kernel, or refuse its inputs. It may still lower.
    failures: list[str] = []
    values = EagerInterpreter(module).run_part(
        kept, given, lambda fx, error: failures.append(f"{fx.name}: {first_line(error, 160)}")
    )
    buffers |= {name: values[fx] for name, fx in written.items() if fx in values}
    tensors = {fx.name: value.detach() for fx, value in values.items() if torch.is_tensor(value)}
    return tensors, next(iter(failures), None)
