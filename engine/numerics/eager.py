"""Runs an FX graph in torch, op by op, as it is or perturbed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.export.graph_signature import InputKind, OutputKind

from engine.facts.tensors import FLOAT16_MAX
from engine.numerics.perturbation import Perturbation


def run_program(program: Any, walk: Any, data: Mapping[str, Any], inputs: list[Any]) -> list[Any]:
    """The user's outputs. What the program writes is written into `data`'s tensors and into `inputs`."""
    signature, given = program.graph_signature, iter(inputs)
    args = [next(given) if s.kind == InputKind.USER_INPUT else data[s.target] for s in signature.input_specs]
    by_name = {spec.arg.name: value for spec, value in zip(signature.input_specs, args, strict=True)}
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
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


class EagerInterpreter(torch.fx.Interpreter):
    def __init__(
        self,
        module: Any,
        perturbation: Perturbation | None = None,
        extreme: set[Any] | None = None,
        keep_values: bool = False,
    ) -> None:
        super().__init__(module, garbage_collect_values=not keep_values)
        self.perturbation, self.extreme, self.extra_traceback = perturbation, extreme, False
        self._perturbed: set[Any] = set()

    def run_node(self, node: Any) -> Any:
        if node.op != "call_function":
            return super().run_node(node)
        if self.perturbation:
            self._perturb_weights(node, self.perturbation)
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        if node.target is torch.ops.higher_order.cond:
            return EagerInterpreter(args[1] if args[0] else args[2], self.perturbation, self.extreme).run(*args[3])
        if getattr(node.target, "__name__", "") == "wrap_with_set_grad_enabled":
            return EagerInterpreter(args[1], self.perturbation, self.extreme).run(*args[2:])
        result = self.perturbation.call(node, args, kwargs) if self.perturbation else node.target(*args, **kwargs)
        if self.extreme is not None and _is_extreme(result):
            self.extreme.add(node)
        return result

    def _perturb_weights(self, node: Any, perturbation: Perturbation) -> None:
        """Each as it is first read, so that no copy of all the weights is ever held."""
        for source in node.all_input_nodes:
            if source.op == "placeholder" and source not in self._perturbed:
                self._perturbed.add(source)
                value = self.env[source]
                moved = perturbation.stored(value)
                # Inputs and buffers come perturbed, and must stay the tensors that the caller reads back.
                self.env[source] = value if identical(value, moved) else moved


def _is_extreme(value: Any) -> bool:
    if not isinstance(value, Tensor) or not value.is_floating_point() or not value.numel() or value.element_size() < 2:
        return False
    low, high = value.aminmax()
    return not (float(low) >= -FLOAT16_MAX and float(high) <= FLOAT16_MAX)
