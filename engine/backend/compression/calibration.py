"""Runs a model on calls, to find its learned weights and how sensitive its results are to each."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export.graph_signature import OutputKind
from torch.nn import functional

from engine import torch_internals
from engine.backend.compression.sensitivity import Sensitivity
from engine.backend.compression.weight_matrix import LearnedWeight
from engine.backend.executorch.samples import Sample
from engine.graph import ops
from engine.graph.evaluation.eager import EagerInterpreter, cloned, run_program, widened
from engine.graph.inputs.input_roles import predicts_tokens
from engine.graph.op_groups import ops_in_group
from engine.graph.program import returned_nodes, weights_of
from engine.numerics.thresholds import MASK_CONSTANT, SMALLEST_WEIGHT

# Of a convolution's positions, at most this many are used from one call.
_MOST_POSITIONS = 2048
_READERS = ("PRODUCTS_BY_ROWS", "PRODUCTS_BY_COLUMNS", "ROW_SELECTIONS", "OTHER_WEIGHT_READERS")


def storage_of(tensor: Tensor) -> int:
    """The same for a tied weight under all its names, and in every program that was exported from the model."""
    return tensor.data_ptr()


class Calibration:
    """Without `measures`, it only finds the weights."""

    def __init__(self, programs: Mapping[str, Any], samples: Sequence[Sample], measures: bool) -> None:
        self.measures = measures
        self.weights: dict[LearnedWeight, Sensitivity] = {}
        # The first error that a call raised. The weights that it had reached are known all the same.
        self.problem: Exception | None = None
        self._candidates: dict[int, LearnedWeight] = {}
        # The tensors that the calls run on, which are float32 where the model has bfloat16.
        self._running: dict[int, Tensor] = {}
        data = {method: self._data_of(program) for method, program in programs.items()}
        self._by_memory = {
            running.untyped_storage().data_ptr(): self._candidates[key]
            for key, running in self._running.items()
            if key in self._candidates and running.untyped_storage().nbytes() == running.nbytes
        }
        # In a forked process this makes torch's thread pool anew, which the threads of a backward pass would race for.
        torch.set_num_threads(torch.get_num_threads())
        self._generator, buffers = torch.Generator().manual_seed(0), dict[str, Tensor]()
        for sample in samples:
            program = programs[sample.method]
            for name in program.graph_signature.buffers:
                initial = data[sample.method][name]
                buffers[name] = (
                    buffers[name].detach()
                    if name in buffers and buffers[name].shape == initial.shape
                    else cloned(initial)
                )
            try:
                inputs = [cloned(widened(value)) for value in sample.inputs]
                run_program(program, _Walk(program, self), data[sample.method] | buffers, inputs)
            except Exception as error:
                self.problem = self.problem or error

    def _data_of(self, program: Any) -> dict[str, Any]:
        data, parameters = weights_of(program), set(program.graph_signature.parameters)
        for name, tensor in data.items():
            if type(tensor) not in (Tensor, torch.nn.Parameter):
                continue
            if name not in parameters or not _may_be_weight(tensor):
                data[name] = widened(tensor.detach())
                continue
            if (key := storage_of(tensor)) not in self._candidates:
                self._candidates[key], running = LearnedWeight(tensor), widened(tensor.detach())
                # A weight is recognized by its memory, so it must have that to itself.
                self._running[key] = (
                    running if running.untyped_storage().nbytes() == running.nbytes else running.clone()
                )
            data[name] = self._running[key]
            self._candidates[key].names += [name] * (name not in self._candidates[key].names)
        return data

    def observe(self, op: str, args: Sequence[Any], result: Any) -> Any:
        """Notes a call that reads a weight, and returns the result to go on with."""
        tensors = [leaf for leaf in torch_internals.tree_leaves(args) if torch.is_tensor(leaf)]
        read = [(t, weight) for t in tensors if (weight := self._by_memory.get(t.untyped_storage().data_ptr()))]
        if not read or not torch.is_tensor(result) or not result.is_floating_point():
            return result
        operand, weight = read[-1]
        others = [t.detach().clone() for t in tensors if t is not operand and t.is_floating_point() and self.measures]
        record = self._recorder(op, args, operand, weight, others)
        if not self.measures:
            return result
        tapped = result if result.requires_grad else result.requires_grad_()
        tapped.register_hook(lambda gradient: record(gradient.float().nan_to_num(0, 0, 0)))
        return tapped.clone()  # The model may change its result in place.

    def _recorder(
        self, op: str, args: Sequence[Any], operand: Tensor, weight: LearnedWeight, others: list[Tensor]
    ) -> Callable[[Tensor], None]:
        """Returns what to do with the gradient of the call's result."""
        by_columns = op in ops_in_group("PRODUCTS_BY_COLUMNS") and operand is args[-1]
        is_product = by_columns or (op in ops_in_group("PRODUCTS_BY_ROWS") and operand is args[1])
        summed = operand.dim() - 1 - by_columns
        is_transposed = is_product and operand.stride(summed) != weight.tensor.stride(-1)
        if weight not in self.weights:
            is_convolution = op in ops_in_group("CONVOLUTIONS")
            weight.transposed, weight.channel_axes = is_transposed, 1 if is_convolution else weight.tensor.dim() - 1
            self.weights[weight] = Sensitivity(weight.rows, weight.columns)
        sensitivity = self.weights[weight]

        def record(gradient: Tensor) -> None:
            if op in ops_in_group("ROW_SELECTIONS") and gradient.shape[-1:] == (weight.columns,):
                sensitivity.add_uncorrelated(gradient.reshape(-1, weight.columns).square().sum(0))
            elif is_product and is_transposed == weight.transposed and operand.shape[summed] == weight.columns:
                inputs = others[-1 if by_columns else 0].float().expand(*gradient.shape[:-1], weight.columns)
                sensitivity.add_products(inputs.reshape(-1, weight.columns), gradient.reshape(-1, gradient.shape[-1]))
            elif patches := _patches(op, args, others, gradient):
                sensitivity.add_products(*patches)
            else:
                level = float(others[0].float().square().mean()) if others else 1 / weight.columns
                sensitivity.add_uncorrelated(level * float(gradient.square().sum()))

        return record

    def probe(self, program: Any, outputs: list[Any]) -> None:
        """Sends a random gradient back from the results, scaled so that every call and output counts alike."""
        total = torch.zeros(())
        for node, output in zip(returned_nodes(program), outputs, strict=True):
            if torch.is_tensor(output) and output.is_floating_point() and output.requires_grad and output.numel():
                values = output.detach().float().nan_to_num(0, 0, 0)
                noise = torch.randn(values.shape, generator=self._generator)
                if predicts_tokens(program, node):
                    # With this covariance, the squared change is twice the KL divergence.
                    shares = values.softmax(-1)
                    noise = noise * shares.sqrt()
                    noise = (noise - shares * noise.sum(-1, keepdim=True)) / math.sqrt(values[..., 0].numel())
                else:
                    noise = noise / values.masked_fill(values < MASK_CONSTANT, 0).norm().clamp(min=1e-20)
                total = total + (output * noise).sum()
        # A model may have no float result, or change in place a value that its gradient needs.
        with contextlib.suppress(RuntimeError):
            total.backward()


class _Walk(EagerInterpreter):
    def __init__(self, program: Any, calibration: Calibration) -> None:
        super().__init__(program.graph_module, widens=True)
        self._program, self._calibration = program, calibration

    def run(self, *args: Any) -> Any:
        with torch.set_grad_enabled(self._calibration.measures):
            with _Watching(self._calibration):
                results = super().run(*args)
            specs = self._program.graph_signature.output_specs
            returned = [r for spec, r in zip(specs, results, strict=True) if spec.kind == OutputKind.USER_OUTPUT]
            if self._calibration.measures:
                self._calibration.probe(self._program, returned)
        return results


class _Watching(torch.overrides.TorchFunctionMode):
    """Sees every op, also those in the bodies of higher-order ones."""

    def __init__(self, calibration: Calibration) -> None:
        super().__init__()
        self._calibration, self._readers = calibration, frozenset().union(*map(ops_in_group, _READERS))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_reader = torch_internals.overload_of(func) and ops.name_of(func) in self._readers
        return self._calibration.observe(ops.name_of(func), args, result) if is_reader else result


def _may_be_weight(tensor: Tensor) -> bool:
    if not tensor.is_floating_point() or tensor.dim() < 2 or tensor.numel() < SMALLEST_WEIGHT or tensor.is_meta:
        return False
    low, high = map(float, tensor.detach().aminmax())
    return MASK_CONSTANT < low <= high < -MASK_CONSTANT


def _patches(op: str, args: Sequence[Any], others: list[Tensor], gradient: Tensor) -> tuple[Tensor, Tensor] | None:
    """For a plain convolution in one or two dimensions: its inputs and gradients, with a row for each position."""
    given = ops.bind(op, tuple(args), {}) if op in ops_in_group("FORWARD_CONVOLUTIONS") else {}
    if given.get("groups") != 1 or isinstance(given["padding"], str) or gradient.dim() != given["weight"].dim():
        return None
    if (axes := gradient.dim() - 2) > 2:
        return None

    def pair(sizes: Sequence[int], unset: int) -> list[int]:
        return [unset] * (2 - axes) + list(sizes) * (axes // len(sizes))

    image = others[0].float() if axes == 2 else others[0].float().unsqueeze(2)
    window = pair(given["weight"].shape[2:], 1), pair(given["dilation"], 1), pair(given["padding"], 0)
    inputs = functional.unfold(image, *window, pair(given["stride"], 1)).mT.flatten(0, 1)
    step = math.ceil(len(inputs) / _MOST_POSITIONS)
    return inputs[::step], gradient.flatten(2).mT.flatten(0, 1)[::step] * math.sqrt(step)
