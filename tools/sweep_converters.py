"""Checks coremltools' converters, with the node rules on and the trial conversion off, call by call against torch.

    python -m tools.sweep_converters --per-op 20 --target 17 --constants

No program is exported and no MIL pass runs, so it covers thousands of calls a minute. It finds converters that crash
or compute something else. tools/sweep.py covers the rest of a lowering.
"""

from __future__ import annotations

import argparse
import contextlib
import operator
import sys
from collections import Counter
from typing import Any

import torch
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import Function, types
from torch.export import graph_signature as gs

from engine import torch_internals
from engine.authoring.fuzz.operator_samples import OperatorSample
from engine.backend.coreml import internals, specs
from engine.backend.coreml.conversion.expressions import Conversion, convert_call
from engine.backend.coreml.conversion.trial import check_conversion
from engine.backend.executorch.internals import decomposition_table, libraries
from engine.backend.executorch.settings import Settings
from engine.errors import first_line
from engine.graph.facts.graph import GraphSource
from engine.graph.planning.layout import Layout
from engine.graph.planning.planner import Options, lay_out
from engine.graph.planning.verdicts import RuleEvaluator
from engine.language.rules.rulebook import Rulebook
from engine.numerics.dtypes import dtype_name
from engine.numerics.interpreter.execution import Interpreter, NotChecked
from engine.numerics.tolerance import Tolerance
from engine.process_settings import silence
from tools.samples import samples


class Sweep(torch_internals.TorchDispatchMode):
    """Sees each ATen call that a sample makes, and decomposes those that would not be kept whole."""

    def __init__(self, rulebook: Rulebook, constants: bool) -> None:
        super().__init__()
        self.rulebook, self.constants = rulebook, constants
        self.outcomes: Counter[str] = Counter()
        self.faults: Counter[Any] = Counter()
        self.seen: dict[str, bool] = {}

    def __torch_dispatch__(self, op: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = OperatorSample(op, tuple(args), kwargs or {})
        support = libraries()
        aliases = op._schema.is_mutable or op.is_view or (op._can_decompose() and not support.decomposes(op))
        whole = support.has_converter(op) and not (
            aliases and (support.decomposes(op) or op._can_decompose() or op._schema.is_mutable)
        )
        whole = whole and "empty" not in str(op)  # Its values are whatever was in memory.
        if whole and str(call) not in self.seen:
            self.seen[str(call)] = self._stays(call)
        if not (whole and self.seen[str(call)]) and (support.decomposes(op) or op._can_decompose()):
            with self:
                result = decomposition_table().get(op, op.decompose)(*args, **call.kwargs)
            if result is not NotImplemented:
                return result
        return op(*args, **call.kwargs)

    def _stays(self, call: OperatorSample) -> bool:
        tensors = [tensor.clone(memory_format=torch.contiguous_format) for tensor in call.tensors]
        wanted = call(*tensors)
        fx = torch.fx.Graph()
        inputs = [fx.placeholder("p_weight" if self.constants and i else "x") for i in range(len(tensors))]
        node = OperatorSample(lambda *a, **k: fx.call_function(call.op, a, k), call.args, call.kwargs)(*inputs)
        for each, value in zip([*inputs, node], [*tensors, wanted], strict=True):
            each.meta["val"] = value
        first = fx.call_function(operator.getitem, (node, 0)) if isinstance(wanted, list | tuple) and wanted else node
        fx.output([first])
        weights = {each.name: tensor for each, tensor in zip(inputs, tensors, strict=True)}
        source = GraphSource(fx, self.rulebook.environment, libraries(), _signature(inputs, first), weights)
        layout = lay_out(source, RuleEvaluator(self.rulebook), Options())
        inside = layout.decisions[node].inside
        outcome, detail = self._compare(layout, weights, wanted) if inside else ("refused", "")
        self.outcomes[outcome] += 1
        self.faults[call.op, outcome] += bool(detail)
        if detail and self.faults[call.op, outcome] <= 3:
            print(outcome, call, detail, sep="\t", flush=True)
        return inside

    def _compare(self, layout: Layout, data: dict[str, Any], wanted: Any) -> tuple[str, str]:
        graph, call = layout.graph, layout.graph.calls[0]
        fed = {value.fx.name: value for value in graph.inputs if not value.folds}
        try:
            declared = {
                name: mb.placeholder(v.shape, _mil_dtype(data[name]), allow_rank0_input=True) for name, v in fed.items()
            }
            function = Function(declared, opset_version=internals.opset(graph.environment.ios))
            with internals.building(function):
                operands = {
                    v.fx: mb.const(val=v.stored.numpy().copy()) if v.folds else function.inputs[v.fx.name]
                    for v in graph.inputs
                }
                results = convert_call(
                    call, Conversion.of(layout.of(call).firings, graph.environment), operands.__getitem__
                )
                check_conversion(self.rulebook, call, results, list(operands.values()))
                function.set_outputs([result for result in results if result is not None])
        except Exception as error:
            return "crash", first_line(error, 140)
        try:
            found = Interpreter(function).run({name: data[name] for name in fed})
        except NotChecked:
            return "not checked", ""
        except Exception as error:
            return "wrong", first_line(error, 140)
        tolerance = Tolerance("fp16" if any(v.dtype == "float16" for v in graph.inputs) else "fp32")
        problems = [
            tolerance.compare(got, want).problem
            for got, want in zip(found, torch_internals.tree_leaves(wanted), strict=False)
        ]
        return ("wrong", max(problems)) if any(problems) else ("right", "")


def _signature(inputs: list[Any], result: Any) -> Any:
    kinds = {True: gs.InputKind.PARAMETER, False: gs.InputKind.USER_INPUT}
    given = [gs.InputSpec(kinds[fx.name.startswith("p_")], gs.TensorArgument(fx.name), fx.name) for fx in inputs]
    return gs.ExportGraphSignature(
        given, [gs.OutputSpec(gs.OutputKind.USER_OUTPUT, gs.TensorArgument(result.name), None)]
    )


def _mil_dtype(tensor: torch.Tensor) -> Any:
    return types.string_to_builtin(dtype_name(tensor.dtype).replace("64", "32").replace("float", "fp"))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--per-op", type=int, default=20)
    parser.add_argument("--ops", default="", help="only ops whose name holds one of these comma-separated words")
    parser.add_argument("--target", type=int, default=18)
    parser.add_argument("--precision", default="fp32", help="which rules apply; values are always computed in float32")
    parser.add_argument("--constants", action="store_true", help="every tensor but the first is a weight")
    parser.add_argument("--fix", action="store_true")
    args = parser.parse_args()
    torch.set_num_threads(1)
    sweep = Sweep(Settings(None, specs.specs_for(args.precision), args.fix).book(args.target), args.constants)
    with silence():
        for sample in samples(args.seed, args.per_op, args.ops):
            tensors = [tensor.detach().clone() for tensor in sample.tensors]
            # A sample that torch cannot decompose says nothing about coremltools.
            with (
                contextlib.suppress(RuntimeError, AssertionError, TypeError, IndexError, ValueError),
                torch.inference_mode(),
                sweep,
            ):
                sample(*tensors)
    print(dict(sweep.outcomes))
    return int(sweep.outcomes["crash"] + sweep.outcomes["wrong"] > 0)


if __name__ == "__main__":
    sys.exit(main())
