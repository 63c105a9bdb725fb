"""The functions that build a MIL op as several smaller ones."""

import pytest
import torch
from torch.nn import functional

from engine.backend.coreml.conversion.tensors import MilTensor, call
from engine.backend.coreml.passes import split_ops
from tests.backend.decompositions.support import count_of, function_of, replace, run, stored
from tests.models import values

X, WEIGHT, BIAS = values(2, 4, 9), values(6, 9), values(6)
KERNEL = values(6, 2, 5)


def assert_in_parts(wanted, body, split, count, *tensors):
    """The last op of `body` becomes `count` ops of its kind."""
    function = function_of(body, tensors)
    last = function.outputs[0].op
    replace(function, last, split)
    torch.testing.assert_close(run(function, tensors), wanted)
    assert count_of(last.op_type, function) == count


@pytest.mark.parametrize(
    ("split", "count"),
    [
        (lambda frame: split_ops.concat_of_parts(frame, -1, 4, weight=0, bias=0), 2),
        (lambda frame: split_ops.concat_of_parts(frame, -2, 1, x=-2), 4),
        (lambda frame: split_ops.sum_of_parts(frame, split_ops.spans(9, 4), x=-1, weight=1), 3),
    ],
    ids=["outputs", "rows", "sums"],
)
def test_a_linear_layer(split, count):
    wanted = functional.linear(X, WEIGHT, BIAS)
    assert_in_parts(wanted, lambda x: call("linear", x=x, weight=stored(WEIGHT), bias=stored(BIAS)), split, count, X)


def test_a_matmul_has_no_bias_to_leave_out():
    def split(frame):
        return split_ops.sum_of_parts(frame, [[0, 2], [2, 9]], x=-1, y=-1)

    assert_in_parts(X @ WEIGHT.T, lambda x, y: call("matmul", x=x, y=y, transpose_y=True), split, 2, X, WEIGHT)


@pytest.mark.parametrize(
    ("split", "count"),
    [
        (lambda frame: split_ops.conv_by_group(frame, 2, whole_weight=False), 2),
        (lambda frame: split_ops.conv_by_group(frame, 2, whole_weight=True), 2),
        (lambda frame: split_ops.kernel_in_parts(frame, [2]), 3),
        (lambda frame: split_ops.input_in_parts(frame, 2, 11), 3),
    ],
    ids=["groups", "groups with the whole weight", "kernel", "input"],
)
def test_a_dilated_convolution(split, count):
    def body(x):
        return call(
            "conv",
            x=x,
            weight=stored(KERNEL),
            bias=stored(BIAS),
            pad_type="custom",
            pad=[3, 3],
            dilations=[2],
            groups=2,
        )

    assert_in_parts(functional.conv1d(X, KERNEL, BIAS, 1, 3, 2, 2), body, split, count, X)


def test_a_max_pool():
    def body(x):
        return call("max_pool", x=x, kernel_sizes=[7], strides=[2], pad_type="custom", pad=[3, 3])

    assert_in_parts(functional.max_pool1d(X, 7, 2, 3), body, lambda frame: split_ops.maximum_in_steps(frame, 3), 3, X)


@pytest.mark.parametrize("mask", [values(7, 3), values(1, 3), values(3)])
def test_attention_in_slices_of_unequal_length(mask):
    def split(frame):
        queries, keys, mask = map(MilTensor, frame.subject.op.program.function.inputs.values())
        return split_ops.attention_in_slices(frame, queries, keys, True, None, 2.0, mask, slices=3)

    def body(queries, keys, mask):
        return call(
            "matmul", x=call("softmax", x=call("matmul", x=queries, y=keys, transpose_y=True) / 2 + mask), y=keys
        )

    queries, keys = values(2, 7, 4), values(2, 3, 4)
    wanted = functional.scaled_dot_product_attention(queries, keys, keys, mask.expand(7, 3))
    # Two for each slice, and the old scores, which a later pass removes.
    assert_in_parts(wanted, body, split, 7, queries, keys, mask)


@pytest.mark.parametrize(
    ("size", "entry_bytes", "lengths"), [(100, 1, [100]), (128, 1, [43, 43, 42]), (64, 1, [32, 32]), (16, 64, [])]
)
def test_no_span_is_near_a_multiple_of_the_period(size, entry_bytes, lengths):
    assert [stop - start for start, stop in split_ops.stall_free_spans(size, entry_bytes, 64, 4)] == lengths
