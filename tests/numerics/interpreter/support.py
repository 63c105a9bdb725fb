"""Builds MIL functions with the real Builder, and holds the table of kernel cases."""

from dataclasses import dataclass

import numpy as np
import torch
from coremltools import target
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import Function, types

from engine.numerics.interpreter.execution import Interpreter

CASES = {}


def cases(*op_types):
    """Registers a generator of `Call`s, which is given the op type and a `Draw`."""

    def add(generator):
        for op_type in op_types:
            CASES.setdefault(op_type, []).append(generator)
        return generator

    return add


@dataclass
class Call:
    """One use of an op. Without `expected`, the results must equal coremltools' value inference."""

    arguments: dict
    expected: object = None
    opset: target = target.iOS18


class Draw:
    """Seeded random arguments."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def int(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def ints(self, count, low, high):
        return [self.int(low, high) for _ in range(count)]

    def flag(self):
        return bool(self.int(0, 1))

    def shape(self, rank=None):
        return self.ints(rank or self.int(1, 4), 2, 5)

    def axis(self, x):
        return self.int(-x.ndim, x.ndim - 1)

    def floats(self, shape=None, low=-3.0, high=3.0):
        return torch.tensor(self.rng.uniform(low, high, self.shape() if shape is None else shape), dtype=torch.float32)

    def integers(self, shape, low, high, dtype=torch.int32):
        return torch.tensor(self.rng.integers(low, high + 1, shape)).to(dtype)

    def bools(self, shape):
        return self.integers(shape, 0, 1, torch.bool)


def spec(*shape, dtype=types.fp32):
    return mb.TensorSpec(shape, dtype=dtype)


def build(body, opset=target.iOS18, **specs):
    with Function(specs, opset_version=opset) as function:
        outputs = body(**function.inputs)
        function.set_outputs(list(outputs) if isinstance(outputs, list | tuple) else [outputs])
    return function


def spec_of(tensor):
    return spec(*tensor.shape, dtype=types.numpy_type_to_builtin_type(tensor.numpy().dtype))


def run(body, opset=target.iOS18, **inputs):
    function = build(body, opset, **{name: spec_of(value) for name, value in inputs.items()})
    return Interpreter(function).run(inputs)


def to_numpy(value):
    if isinstance(value, torch.Tensor):
        return value.detach().numpy().copy()[()]
    return tuple(map(to_numpy, value)) if isinstance(value, tuple) else value


def assert_matches(actual, expected):
    expected = np.asarray(to_numpy(expected))
    assert tuple(actual.shape) == expected.shape
    assert actual.dtype in (torch.float32, torch.int64, torch.bool)
    np.testing.assert_allclose(actual.double().numpy(), expected.astype(np.float64), rtol=1e-4, atol=2e-5)
