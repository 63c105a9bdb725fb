"""Runs an FX graph in torch, op by op: whole or in part, as it is or perturbed."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.export.graph_signature import InputKind, OutputKind

from engine.graph.program import checks_metadata, cone
from engine.numerics.dtypes import FLOAT16_MAX
from engine.numerics.perturbation import Perturbation

# Takes a node, its arguments and its result, and returns the result to go on with.
Chooser = Callable[[Any, Any, Any, Any], Any]


@contextlib.contextmanager
def repeatable() -> Iterator[None]:
    """Ops keep no gradients and draw the same random numbers each time. The caller's generator is left as it was."""
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield


def run_program(program: Any, walk: Any, data: Mapping[str, Any], inputs: list[Any]) -> list[Any]:
    """Runs the program and returns the user's outputs. Mutations are written back into `data` and `inputs`."""
    signature, given = program.graph_signature, iter(inputs)
    args = [next(given) if s.kind == InputKind.USER_INPUT else data[s.target] for s in signature.input_specs]
    by_name = {spec.arg.name: value for spec, value in zip(signature.input_specs, args, strict=True)}
    with repeatable():
        results = list(zip(signature.output_specs, map(cloned, walk.run(*args)), strict=True))
        for spec, result in results:
            if spec.kind == OutputKind.BUFFER_MUTATION:
                data[spec.target].copy_(result)
            elif spec.kind == OutputKind.USER_INPUT_MUTATION:
                by_name[spec.target].copy_(result)
    return [result for spec, result in results if spec.kind == OutputKind.USER_OUTPUT]


def cloned(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else value


def identical(first: Any, second: Any) -> bool:
    if first is second or not isinstance(first, Tensor):
        return True
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    return torch.equal(first, second) or bool(((first == second) | (first.isnan() & second.isnan())).all())


_NO_MODULE = torch.nn.Module()


class EagerInterpreter(torch.fx.Interpreter):
    def __init__(
        self,
        module: Any,
        perturbation: Perturbation | None = None,
        extreme: set[Any] | None = None,
        *,
        weights: Iterable[Any] = (),
        exact: Container[Any] = (),
        widens: bool = False,
        keep_values: bool = False,
        choose: Chooser | None = None,
    ) -> None:
        """perturbation: perturbs each op's result, and each of `weights`, which are read-only placeholders.
        exact: the ops that the perturbation leaves alone.
        extreme: collects the nodes that give a NaN, or a value too large for float16.
        widens: computes in float32 where the graph says bfloat16. The caller casts the arguments.
        choose: sees each op's result, and may replace it.
        """
        graph = module if isinstance(module, torch.fx.Graph) else module.graph
        super().__init__(_NO_MODULE if graph is module else module, not keep_values, graph)
        self.perturbation, self.extreme, self.extra_traceback = perturbation, extreme, False
        self._unperturbed, self._exact, self._widens, self._choose = set(weights), exact, widens, choose

    def run_part(
        self,
        wanted: Collection[Any],
        given: Mapping[Any, Any],
        on_error: Callable[[Any, Exception], None] | None = None,
    ) -> dict[Any, Any]:
        """Computes the wanted nodes from the given ones, and runs no other op.

        With `on_error`, an op that fails is reported to it, and what depends on that op is left out of the result.
        """
        needed, sources = cone(wanted, lambda node: node not in given)
        last_reader = {source: node for node in needed for source in node.all_input_nodes if source not in wanted}
        self.env = {node: given[node] for node in sources}
        with repeatable():
            for node in needed:
                try:
                    if all(source in self.env for source in node.all_input_nodes):
                        self.env[node] = self.run_node(node)
                except Exception as error:
                    if on_error is None:
                        raise
                    on_error(node, error)
                for source in node.all_input_nodes:
                    if last_reader.get(source) is node:
                        self.env.pop(source, None)
        return self.env

    def run_node(self, node: Any) -> Any:
        if node.op != "call_function":
            return super().run_node(node)
        if self._widens and checks_metadata(node):
            return None
        if self.perturbation:
            # Perturb each weight at its first use, so that copies of all weights never exist at once.
            for source in self._unperturbed.intersection(node.all_input_nodes):
                self._unperturbed.remove(source)
                self.env[source] = self.perturbation.weight(self.env[source])
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        if body := self._body(node, args):
            inner = EagerInterpreter(body[0], self.perturbation, self.extreme, widens=self._widens, choose=self._choose)
            return inner.run(*body[1])
        declared = getattr(node.meta.get("val"), "dtype", None)
        if self._widens:
            args, kwargs, declared = torch.fx.node.map_aggregate((args, kwargs, declared), widened)
        if self.perturbation and node not in self._exact:
            result = self.perturbation.call(node.target, args, kwargs, declared)
        else:
            result = node.target(*args, **kwargs)
        if self._choose:
            result = self._choose(node, args, kwargs, result)
        if self.extreme is not None and _is_extreme(result):
            self.extreme.add(node)
        return result

    def _body(self, node: Any, args: Any) -> tuple[Any, Any] | None:
        """The graph that a higher-order op runs, and its arguments."""
        name = getattr(node.target, "__name__", "")
        if node.target is torch.ops.higher_order.cond:
            return args[1] if args[0] else args[2], args[3]
        if name == "wrap_with_set_grad_enabled":
            return args[1], args[2:]
        if name == "wrap_with_autocast" and self._widens and args[1] != torch.float16:
            return args[4], args[5:]
        return None


def widened(value: Any) -> Any:
    """A bfloat16 tensor, or the dtype itself, as float32. Anything else is returned as it is."""
    if isinstance(value, Tensor):
        return value.detach().float() if value.dtype == torch.bfloat16 else value
    return torch.float32 if value is torch.bfloat16 else value


def _is_extreme(value: Any) -> bool:
    if not isinstance(value, Tensor) or not value.is_floating_point() or not value.numel() or value.element_size() < 2:
        return False
    low, high = value.aminmax()
    return not (float(low) >= -FLOAT16_MAX and float(high) <= FLOAT16_MAX)
